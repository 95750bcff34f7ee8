// Online softmax for a thread's two rows.
//
// Exponents are relative to `row_max_`, which may lag behind the true maximum as long as nothing overflows.
// Most KV blocks therefore need neither a maximum nor a rescale of O: see `try_update_without_rescale`.
//
// `scale` is positive, and converts scores to base-2 exponents. Without a score mod, `row_max_` includes it.
// A mod can produce any finite score, such as -1e9. With kHasScoreMod, `row_max_` is therefore an unscaled
// score that is subtracted before the multiplication by `scale`, and `scale` is kLog2E.
#pragma once

#include "attention/row_normalization.cuh"
#include "common/convert.cuh"
#include "common/fragment.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// In training, O is divided by the sum of the probabilities after rounding to 16 bits, as the tensor cores
// read them. The weights in O then sum to exactly 1, which the backward pass's `delta` requires.
constexpr bool kHasRoundedSum = kTraining && !kCompensatesPv;

class Softmax {
 public:
  // The per-row scales by which the accumulated O must be multiplied.
  struct Rescale {
    float scales[2];

    INLINE bool is_needed() const { return __any_sync(kAllLanes, scales[0] != 1 || scales[1] != 1); }
  };

  // Updates the row maxima, and replaces `scores` with unnormalized probabilities.
  template <int kKeyCount>
  INLINE Rescale update_with_rescale(Accumulator<kKeyCount>& scores, float scale) {
    Rescale rescale;
    UNROLL
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      rescale.scales[thread_row] =
          update_row_max(thread_row, fmaxf(compute_row_max(scores, thread_row, scale), row_max_[thread_row]));
      row_sum_[thread_row] += exponentiate(scores, thread_row, scale, row_max_[thread_row]);
    }
    if constexpr (kHasRoundedSum && kHasDropout) {
      PackedFragment<Operand, kKeyCount> rounded;
      rounded.assign(scores);
      add_row_sums(rounded, rounded_row_sum_);
    }
    return rescale;
  }

  // The update for FP8's small range: each row's largest probability in this block becomes 256, and
  // `block_scales` convert this block's P @ V back to the units of `row_max_`. `row_max_` is updated, and
  // `rescale_output` called, only if the block's maximum exceeds it by more than kHeadroom in base 2.
  template <int kKeyCount, class RescaleOutput>
  INLINE void update_for_fp8(Accumulator<kKeyCount>& scores, float scale, float (&block_scales)[2],
                             RescaleOutput rescale_output) {
    constexpr int kHeadroom = 8;
    const float maxima[] = {compute_row_max(scores, 0, scale), compute_row_max(scores, 1, scale)};
    if (__any_sync(kAllLanes, to_exponent(maxima[0] - row_max_[0]) > kHeadroom ||
                                  to_exponent(maxima[1] - row_max_[1]) > kHeadroom)) {
      rescale_output(Rescale{update_row_max(0, fmaxf(maxima[0], row_max_[0])),
                             update_row_max(1, fmaxf(maxima[1], row_max_[1]))});
    }
    UNROLL
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      block_scales[thread_row] = fast_exp2(
          to_exponent(maxima[thread_row] - replace_negative_infinity(row_max_[thread_row])) - kHeadroom);
      row_sum_[thread_row] = fmaf(exponentiate<kHeadroom>(scores, thread_row, scale, maxima[thread_row]),
                                  block_scales[thread_row], row_sum_[thread_row]);
      asm volatile(
          ""
          : "+f"(row_sum_[thread_row]));  // Stops the additions from sinking and extending live ranges.
    }
  }

  // Computes `probabilities` against the current `row_max_`. Returns false, having changed only
  // `probabilities`, if any row of the warp could overflow. `wait_for_registers` must wait until
  // `probabilities` is writable; it runs after the first kEarlyExpCount exponentials, which use free
  // registers.
  template <int kEarlyExpCount, class T, int kKeyCount, class WaitForRegisters>
  INLINE bool try_update_without_rescale(const Accumulator<kKeyCount>& scores, float scale,
                                         PackedFragment<T, kKeyCount>& probabilities,
                                         WaitForRegisters wait_for_registers) {
    Accumulator<kKeyCount> powers;
    const float shifts[] = {to_exponent(row_max_[0]), to_exponent(row_max_[1])};
    float sums[2] = {-0.f, -0.f};  // Adding to -0 needs no instruction.
    UNROLL
    for (int i = 0; i < scores.kSize; ++i) {
      if (i == kEarlyExpCount) wait_for_registers();
      const int thread_row = i / 2 % 2;
      powers.values[i] = fast_exp2(fmaf(scores.values[i], scale, -shifts[thread_row]));
      sums[thread_row] += powers.values[i];
      asm volatile("" : "+f"(sums[thread_row]));
    }
    probabilities.assign(powers);
    fence_operand(probabilities);
    const bool is_inexact = kHasScoreMod && fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > kMaxExactShift;
    if (!__all_sync(kAllLanes, sums[0] + sums[1] <= kMaxProbability && !is_inexact)) return false;
    row_sum_[0] += sums[0], row_sum_[1] += sums[1];
    return true;
  }

  // Call this with each block's probabilities, before the next update. With dropout, some of them are zero by
  // then, so `update_with_rescale` has already added them.
  template <class T, int kKeyCount>
  INLINE void add_rounded_sums(const PackedFragment<T, kKeyCount>& probabilities) {
    if constexpr (kHasRoundedSum && !kHasDropout) {
      add_row_sums(probabilities, rounded_row_sum_);
      asm volatile("" : "+f"(rounded_row_sum_[0]), "+f"(rounded_row_sum_[1]));
    }
  }

  // Reduces the row sums over the quad. A fully masked row gets an inverse sum of 0 and an LSE of minus
  // infinity.
  template <bool kUsesRoundedSum = kHasRoundedSum>
  INLINE RowNormalization finalize_rows() const {
    RowNormalization normalization;
    UNROLL
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      const float sum = quad_sum(row_sum_[thread_row]);
      normalization.set_denominator(thread_row,
                                    kUsesRoundedSum ? quad_sum(rounded_row_sum_[thread_row]) : sum);
      normalization.lse[thread_row] = kHasScoreMod ? LogSumExp::from_terms(row_max_[thread_row], __logf(sum))
                                                   : LogSumExp{(row_max_[thread_row] + __log2f(sum)) * kLn2};
    }
    return normalization;
  }

 private:
  static constexpr float kMaxProbability = 1 << 15;  // This is finite in float16.
  // Up to this magnitude, rounding `row_max_ * kLog2E` changes a probability by less than 2^-14.
  static constexpr float kMaxExactShift = 1 << 11;

  static INLINE float replace_negative_infinity(float maximum) {
    return maximum == -infinity() ? 0 : maximum;
  }

  // Converts a value in the units of `row_max_` to a base-2 exponent.
  static INLINE float to_exponent(float x) { return kHasScoreMod ? x * kLog2E : x; }

  // Returns the row's maximum, in the units of `row_max_`.
  template <int kKeyCount>
  static INLINE float compute_row_max(Accumulator<kKeyCount>& scores, int thread_row, float scale) {
    float maxima[2] = {scores.at(thread_row, 0), scores.at(thread_row, 1)};
    UNROLL
    for (int i = 2; i < scores.kRowSize; ++i) maxima[i % 2] = fmaxf(maxima[i % 2], scores.at(thread_row, i));
    const float maximum = quad_max(fmaxf(maxima[0], maxima[1]));
    return kHasScoreMod ? maximum : __fmul_rn(maximum, scale);
  }

  // Maps a score equal to `maximum` to 2^kMaxExponent, and returns the sum of the thread's part of the row.
  template <int kMaxExponent = 0, int kKeyCount>
  static INLINE float exponentiate(Accumulator<kKeyCount>& scores, int thread_row, float scale,
                                   float maximum) {
    const float shift = replace_negative_infinity(maximum);
    float sum = -0.f;
    UNROLL
    for (int i = 0; i < scores.kRowSize; ++i) {
      float& x = scores.at(thread_row, i);
      sum += x = fast_exp2(kHasScoreMod ? fmaf(__fsub_rn(x, shift), kLog2E, kMaxExponent)
                                        : fmaf(x, scale, kMaxExponent ? kMaxExponent - shift : -shift));
    }
    return sum;
  }

  template <class T, int kKeyCount>
  static INLINE void add_row_sums(const PackedFragment<T, kKeyCount>& probabilities, float (&sums)[2]) {
    UNROLL
    for (int i = 0; i < kKeyCount / 4; ++i) {
      const float2 pair = unpack_pair<T>(probabilities.registers[i]);
      sums[i % 2] += pair.x + pair.y;
    }
  }

  // Returns the scale by which the accumulated row of O must be multiplied.
  INLINE float update_row_max(int thread_row, float new_max) {
    const float scale = fast_exp2(to_exponent(row_max_[thread_row] - replace_negative_infinity(new_max)));
    row_max_[thread_row] = new_max;
    row_sum_[thread_row] *= scale, rounded_row_sum_[thread_row] *= scale;
    return scale;
  }

  float row_max_[2] = {-infinity(), -infinity()};
  float row_sum_[2] = {}, rounded_row_sum_[2] = {};  // These cover this thread's columns only.
};

}  // namespace jax_flash
