// wgmma. Each warp computes its 16 rows when it issues the instruction, and then holds the registers and the
// shared memory that the instruction uses until a wait needs its group.
#include "grid.h"
#include "tensor_core.h"

namespace jax_flash::simulator {
namespace {

// One operand in shared memory, as its 64-bit descriptor lays it out.
class SharedMatrix {
 public:
  SharedMatrix(uint64_t descriptor, bool is_mn_major)
      : start_(get_field(descriptor, 0)),
        leading_stride_(get_field(descriptor, 16)),
        group_stride_(get_field(descriptor, 32)),
        swizzle_bytes_(256 >> (descriptor >> 62)),
        is_mn_major_(is_mn_major) {
    if (descriptor >> 62 == 0 || descriptor >> 49 & 7)
      fail("descriptors with no swizzle, or with a base offset, are not implemented");
  }

  // Calls `visit(offset, mn, k)` for each 16-byte chunk of the MN indices from `begin` to `end`. Its elements
  // run along MN if the operand is MN-major, and otherwise along K.
  template <class Visit>
  void for_each_chunk(int begin, int end, int element_bytes, Visit visit) const {
    const int chunk_size = 16 / element_bytes, shape_k = kContractionBytes / element_bytes;
    for (int mn = begin; mn < end; mn += is_mn_major_ ? chunk_size : 1) {
      for (int k = 0; k < shape_k; k += is_mn_major_ ? 1 : chunk_size) {
        // Eight rows of `swizzle_bytes_` form one swizzle atom.
        const uint32_t row = is_mn_major_ ? k : mn, byte = (is_mn_major_ ? mn : k) * element_bytes;
        const uint32_t atom = start_ + row / 8 * group_stride_ + byte / swizzle_bytes_ * leading_stride_;
        visit(apply_swizzle(atom + row % 8 * swizzle_bytes_ + byte % swizzle_bytes_, swizzle_bytes_),
              mn - begin, k);
      }
    }
  }

 private:
  static uint32_t get_field(uint64_t descriptor, int shift) { return (descriptor >> shift & 0x3fff) * 16; }

  uint32_t start_, leading_stride_, group_stride_, swizzle_bytes_;
  bool is_mn_major_;
};

// `wgmma.mma_async d, a, b, scale_d, scale_a, scale_b{, transpose_a}{, transpose_b}`
Execute decode_multiplication(Decoder& decoder) {
  const auto [shape_m, shape_n, shape_k] = decoder.parse_shape();
  decoder.require("f32");
  const ElementDecoder a_element(decoder.parse_type()), b_element(decoder.parse_type());
  const std::vector<Register> accumulators = decoder.get_destinations(0);
  decoder.exempt_from_register_hazards();  // successive wgmma instructions may accumulate into the same
                                           // registers
  const std::vector<Register> a = decoder.get_sources(1, true);
  const Register b = decoder.get_source(2, true), scale_d = decoder.get_source(3);
  const bool is_a_shared = a.size() == 1;
  const size_t operand_count = decoder.get_operand_count();
  const bool transposes_a = is_a_shared && operand_count > 6 && decoder.get_immediate(6);
  const bool transposes_b = operand_count > 6 && decoder.get_immediate(operand_count - 1);
  if (decoder.get_immediate(4) != 1 || decoder.get_immediate(5) != 1)
    fail("negated inputs are not implemented");
  if (shape_m != 64 || shape_k * a_element.get_bytes() != kContractionBytes)
    fail("its shape is not implemented");

  return [=, shape_n = shape_n, shape_k = shape_k](Warp& warp, LaneMask mask) {
    if (!warp.converge_warpgroup(mask)) return;
    SharedMemory& memory = warp.cta.shared_memory;
    WarpMatmul<kMaxN> matmul(shape_n, shape_k);
    std::vector<uint32_t> held_offsets;
    held_offsets.reserve(2 * (kWarpRows + shape_n));
    const auto hold = [&, location = warp.get_location()](uint32_t offset) {
      held_offsets.push_back(offset);
      return memory.hold(offset, 16, Access::kRead, location);
    };
    if (is_a_shared) {
      const int first_row = warp.index % 4 * kWarpRows;
      SharedMatrix(warp.get(a[0], 0), transposes_a)
          .for_each_chunk(first_row, first_row + kWarpRows, a_element.get_bytes(),
                          [&](uint32_t offset, int m, int k) {
                            a_element.decode(hold(offset), 16, &matmul.a[m][k], transposes_a ? kMaxK : 1);
                          });
    } else {
      matmul.load_a(warp, a, a_element);
      for (const Register operand : a) warp.hold_for_wgmma(operand, false);
    }
    SharedMatrix(warp.get(b, 0), transposes_b)
        .for_each_chunk(0, shape_n, b_element.get_bytes(), [&](uint32_t offset, int n, int k) {
          b_element.decode(hold(offset), 16, &matmul.b[k][n], transposes_b ? 1 : kMaxN);
        });
    matmul.accumulate(warp, accumulators, warp.get(scale_d, 0) ? &accumulators : nullptr);
    for (const Register accumulator : accumulators) warp.hold_for_wgmma(accumulator, true);
    warp.wgmma_operations.add([&memory, offsets = std::move(held_offsets)] {
      for (const uint32_t offset : offsets) memory.release(offset, 16, Access::kRead);
    });
  };
}

}  // namespace

Execute decode_wgmma(Decoder& decoder) {
  if (decoder.get_name() != "wgmma") return {};
  decoder.require("sync"), decoder.require("aligned");
  if (decoder.accept("mma_async")) return decode_multiplication(decoder);
  if (decoder.accept("fence")) return [](Warp& warp, LaneMask mask) { warp.converge_warpgroup(mask); };
  if (decoder.accept("commit_group")) {
    return [](Warp& warp, LaneMask mask) {
      if (warp.converge_warpgroup(mask)) warp.wgmma_operations.commit();
    };
  }
  decoder.require("wait_group");
  return [pending_count = decoder.get_immediate(0)](Warp& warp, LaneMask mask) {
    if (warp.converge_warpgroup(mask)) warp.wgmma_operations.wait(pending_count);
  };
}

}  // namespace jax_flash::simulator
