// The register layouts that `mma.sync` and wgmma share, and the multiplication of one warp's 16 rows.
//
// An instruction contracts over 32 bytes of K. Sums are rounded to nearest in float32, unlike the hardware's,
// which are truncated.
#pragma once

#include "warp.h"

namespace jax_flash::simulator {

inline constexpr int kWarpRows = 16, kContractionBytes = 32, kMaxK = 32, kMaxN = 256;

// An input element type, which converts bytes of a row to floats.
class ElementDecoder {
 public:
  explicit ElementDecoder(const Type& type) : table_(get_decoding_table(type)), bytes_(type.get_bytes()) {}

  int get_bytes() const { return bytes_; }

  // Writes the elements in `byte_count` bytes to every `stride`-th float of `target`.
  void decode(const void* source, int byte_count, float* target, int stride = 1) const {
    const auto decode_as = [&]<class Bits>(const Bits* bits) {
      for (size_t i = 0; i < byte_count / sizeof(Bits); ++i) target[i * stride] = table_[bits[i]];
    };
    bytes_ == 1 ? decode_as(static_cast<const uint8_t*>(source))
                : decode_as(static_cast<const uint16_t*>(source));
  }

 private:
  const float* table_;
  int bytes_;
};

// D (16 x N) += A (16 x K) @ B (K x N)
template <int kCapacityN>
struct WarpMatmul {
  int shape_n, shape_k;
  float a[kWarpRows][kMaxK], b[kMaxK][kCapacityN];

  WarpMatmul(int shape_n, int shape_k) : shape_n(shape_n), shape_k(shape_k) {}

  // Register `r` of a lane holds 4 bytes of the row `lane / 4 + 8 * (r % 2)`, from byte `4 * (lane % 4) + 16
  // * (r / 2)`.
  void load_a(const Warp& warp, const std::vector<Register>& registers, const ElementDecoder& element) {
    for (int r = 0; r < 4; ++r) {
      for (int group = 0; group < 8; ++group)
        element.decode(warp.get_lanes<uint32_t>(registers[r]) + 4 * group, 16,
                       &a[group + 8 * (r % 2)][r / 2 * shape_k / 2]);
    }
  }

  // Accumulator `i` of a lane is in the row `lane / 4 + 8 * (i / 2 % 2)` and the column
  // `8 * (i / 4) + 2 * (lane % 4) + i % 2`. Without `addends`, the sums start at zero.
  void accumulate(Warp& warp, const std::vector<Register>& destinations,
                  const std::vector<Register>* addends) const {
    float sums[kWarpRows][kCapacityN];
    for (int row = 0; row < kWarpRows; ++row) {
      for (int first = 0; first < shape_n; first += 8) {
        using Vector = float __attribute__((vector_size(32), aligned(4)));
        Vector sum{};
        for (int k = 0; k < shape_k; ++k) sum += a[row][k] * *reinterpret_cast<const Vector*>(&b[k][first]);
        *reinterpret_cast<Vector*>(&sums[row][first]) = sum;
      }
    }
    for (size_t i = 0; i < destinations.size(); ++i) {
      Lanes<uint32_t> results;
      for (int lane = 0; lane < kWarpSize; ++lane) {
        const float addend = addends ? from_storage<float>(warp.get_lanes<float>((*addends)[i])[lane]) : 0;
        const float sum = addend + sums[lane / 4 + 8 * (i / 2 % 2)][8 * (i / 4) + 2 * (lane % 4) + i % 2];
        results[lane] = sum == sum ? to_storage(sum) : kCanonicalNan;
      }
      warp.set_lanes(destinations[i], results, kAllLanes);
    }
  }
};

}  // namespace jax_flash::simulator
