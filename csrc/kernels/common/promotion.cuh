// Two-level accumulation for very long contractions.
//
// The tensor cores truncate when they add to an accumulator. A sum of N terms of one sign comes out about
// N * 6e-9 too small, which is 0.65% for 2^20 keys. Where a contraction can be long enough for that to
// matter, kPromotionLength is positive. After that many terms, a thread adds its accumulator to a float32
// copy in local memory, with correct rounding, and clears it. With a kPromotionLength of 0, this file
// generates no code.
#pragma once

#include "common/fragment.cuh"
#include "common/launch_interface.cuh"

namespace jax_flash {

constexpr int kPromotionLength = config::promotion_length;  // See `get_promotion_length`.

// Declare it as a separate local variable. As a member, it would force the enclosing object out of registers.
template <int kColumns>
class PromotedAccumulator {
 public:
  INLINE PromotedAccumulator() {
    if constexpr (kPromotionLength > 0) store(kScaleIndex, {});
  }

  // Returns whether to promote when `block_count` blocks of kBlockLength terms remain.
  template <int kBlockLength>
  static INLINE bool is_due(uint32_t block_count) {
    constexpr int kInterval = ceil_div(kPromotionLength, kBlockLength);
    if constexpr (kInterval > 0) return block_count > 0 && block_count % kInterval == 0;
    return false;
  }

  // Returns whether to promote between the terms `index` and `next_index`. kPromotionLength is a power of
  // two.
  static INLINE bool is_due_between(int index, int next_index) {
    return kPromotionLength > 0 && (index ^ next_index) >= kPromotionLength;
  }

  // Multiplies the rows of the total by `scales`: `accumulator` now, and the promoted part when it is next
  // read.
  INLINE void scale_rows(Accumulator<kColumns>& accumulator, const float (&scales)[2]) {
    accumulator.scale_rows(scales);
    if constexpr (kPromotionLength > 0) {
      // The accesses are scalar because the softmax leaves too few registers for a vector.
      UNROLL
      for (int thread_row = 0; thread_row < 2; ++thread_row)
        asm volatile("{ .reg .f32 x; ld.local.f32 x, [%0]; mul.f32 x, x, %1; st.local.f32 [%0], x; }" ::"l"(
                         __cvta_generic_to_local(vectors_) + 16 * kScaleIndex + 4 * thread_row),
                     "f"(scales[thread_row]));
    }
  }

  // Adds the first kUsedColumns columns of `accumulator` to the promoted part, and clears it.
  template <int kUsedColumns = kColumns>
  INLINE void promote(Accumulator<kColumns>& accumulator) {
    if constexpr (kPromotionLength > 0) {
      restore<kUsedColumns>(accumulator);
      UNROLL
      for (int column_group = 0; column_group < kUsedColumns / 8; ++column_group) {
        const float* const values = accumulator.values + 4 * column_group;
        store(column_group, {values[0], values[1], values[2], values[3]});
      }
      store(kScaleIndex, {1, 1});
      accumulator.clear();
    }
  }

  // Moves the promoted part back into `accumulator`, which then holds the total.
  template <int kUsedColumns = kColumns>
  INLINE void restore(Accumulator<kColumns>& accumulator) {
    if constexpr (kPromotionLength > 0) {
      const float4 scales = load(kScaleIndex);
      if (!__any_sync(kAllLanes, scales.x != 0 || scales.y != 0)) return;
      store(kScaleIndex, {});
      UNROLL
      for (int column_group = 0; column_group < kUsedColumns / 8; ++column_group) {
        // Without the barrier, ptxas hoists more loads than there are free registers.
        if (column_group % 2 == 0) __syncwarp();
        const float4 promoted = load(column_group);
        float* const values = accumulator.values + 4 * column_group;
        values[0] = fmaf(promoted.x, scales.x, values[0]), values[1] = fmaf(promoted.y, scales.x, values[1]);
        values[2] = fmaf(promoted.z, scales.y, values[2]), values[3] = fmaf(promoted.w, scales.y, values[3]);
      }
    }
  }

 private:
  // The last vector holds the pending scales of the two rows. Both are 0 while nothing is promoted.
  static constexpr int kScaleIndex = kColumns / 8;

  // Inline PTX keeps the compiler from moving `vectors_` into registers.
  INLINE float4 load(int index) const {
    float4 x;
    asm volatile("ld.local.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
                 : "l"(__cvta_generic_to_local(vectors_) + 16 * index));
    return x;
  }

  INLINE void store(int index, float4 x) {
    asm volatile(
        "st.local.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_local(vectors_) + 16 * index),
        "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w));
  }

  float4 vectors_[kScaleIndex + 1];
};

}  // namespace jax_flash
