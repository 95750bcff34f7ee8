// The softmax denominators and LSEs of a thread's two rows, after the last KV block.
#pragma once

#include "common/warp.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// A natural log-sum-exp, stored as the unevaluated sum `value + residual`. With a row maximum of -1e9, a
// single float would lose the logarithm of the row sum. Only score mods produce such rows, so otherwise
// `residual` is 0.
struct LogSumExp {
  float value = -infinity(), residual = 0;

  static INLINE LogSumExp from_terms(float row_max, float log_sum) {
    const float value = row_max + log_sum;
    return {value, kHasScoreMod && value != -infinity() ? (row_max - value) + log_sum : 0};
  }

  // `residuals` is accessed only with kHasScoreMod.
  static INLINE LogSumExp load(const float* values, const float* residuals, int64_t index) {
    return {__ldcg(values + index), kHasScoreMod ? __ldcg(residuals + index) : 0};
  }

  INLINE void store(float* values, float* residuals, int64_t index) const {
    values[index] = value;
    if constexpr (kHasScoreMod) residuals[index] = residual;
  }

  // Returns exp(*this - other). `other` must be finite.
  INLINE float get_weight(LogSumExp other) const {
    const float difference = value - other.value;
    return __expf(kHasScoreMod ? difference + (residual - other.residual) : difference);
  }
};

struct RowNormalization {
  float inverse_row_sum[2];
  LogSumExp lse[2];

  INLINE void set_denominator(int thread_row, float sum) {
    inverse_row_sum[thread_row] = sum == 0 ? 0 : __fdividef(1, sum);
  }

  // Adds exp(term) to the denominator. `term` is an attention sink, or the LSE over other keys.
  INLINE void add_to_denominator(int thread_row, LogSumExp term) {
    if (term.value == -infinity()) return;
    const LogSumExp maximum{fmaxf(lse[thread_row].value, term.value)};
    const float key_weight = lse[thread_row].get_weight(maximum), sum = key_weight + term.get_weight(maximum);
    inverse_row_sum[thread_row] *= __fdividef(key_weight, sum);
    lse[thread_row] = LogSumExp::from_terms(maximum.value, __logf(sum));
  }
};

}  // namespace jax_flash
