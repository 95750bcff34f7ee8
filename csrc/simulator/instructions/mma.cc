// `mma.sync`, and `ldmatrix` and `stmatrix`, which move its operands.
#include "tensor_core.h"

namespace jax_flash::simulator {
namespace {

Execute decode_multiplication(Decoder& decoder) {
  for (const char* modifier : {"sync", "aligned", "row", "col", "f32"}) decoder.require(modifier);
  const auto [shape_m, shape_n, shape_k] = decoder.parse_shape();
  const ElementDecoder a_element(decoder.parse_type()), b_element(decoder.parse_type());
  decoder.require("f32");
  if (shape_m != kWarpRows || shape_n != 8 || shape_k * a_element.get_bytes() != kContractionBytes)
    fail("its shape is not implemented");
  const std::vector<Register> d = decoder.get_destinations(0), a = decoder.get_sources(1),
                              b = decoder.get_sources(2), c = decoder.get_sources(3);

  return [=, shape_k = shape_k](Warp& warp, LaneMask mask) {
    if (!warp.converge_aligned(mask)) return;
    WarpMatmul<8> matmul(8, shape_k);
    matmul.load_a(warp, a, a_element);
    // Register `r` of a lane holds 4 bytes of the column `lane / 4`, from byte `4 * (lane % 4) + 16 * r`.
    for (int r = 0; r < 2; ++r) {
      for (int column = 0; column < 8; ++column)
        b_element.decode(warp.get_lanes<uint32_t>(b[r]) + 4 * column, 16, &matmul.b[r * shape_k / 2][column],
                         8);
    }
    matmul.accumulate(warp, d, &c);
  };
}

// Each register is one 8 x 8 matrix of 16-bit values, of which a lane holds two adjacent ones. Lanes 8m to 8m
// + 7 give the addresses of matrix m's rows.
Execute decode_matrix_transfer(Decoder& decoder, Access access) {
  for (const char* modifier : {"sync", "aligned", "m8n8", "b16"}) decoder.require(modifier);
  decoder.ignore({"x1", "x2", "x4"});
  const bool is_load = access == Access::kRead, transposes = decoder.accept("trans");
  const Space space = decoder.parse_space();
  const std::vector<Register> matrices = is_load ? decoder.get_destinations(0) : decoder.get_sources(1);
  const AddressOperand address = decoder.get_address(is_load ? 1 : 0);

  return [=](Warp& warp, LaneMask mask) {
    if (!warp.converge_aligned(mask)) return;
    uint16_t* rows[kWarpSize];
    for (size_t lane = 0; lane < 8 * matrices.size(); ++lane)
      rows[lane] =
          reinterpret_cast<uint16_t*>(warp.access_memory(space, warp.get(address, lane), lane, 16, access));
    for (size_t m = 0; m < matrices.size(); ++m) {
      Lanes<uint32_t> words;
      if (!is_load) std::memcpy(&words, warp.get_lanes<uint32_t>(matrices[m]), sizeof words);
      uint16_t* const elements = reinterpret_cast<uint16_t*>(words.data());
      for (int i = 0; i < 64; ++i) {
        uint16_t& stored = transposes ? rows[8 * m + i % 8][i / 8] : rows[8 * m + i / 8][i % 8];
        is_load ? elements[i] = stored : stored = elements[i];
      }
      if (is_load) warp.set_lanes(matrices[m], words, kAllLanes);
    }
  };
}

}  // namespace

Execute decode_mma(Decoder& decoder) {
  const std::string& name = decoder.get_name();
  if (name == "mma") return decode_multiplication(decoder);
  if (name == "ldmatrix") return decode_matrix_transfer(decoder, Access::kRead);
  if (name == "stmatrix") return decode_matrix_transfer(decoder, Access::kWrite);
  return {};
}

}  // namespace jax_flash::simulator
