// The interface of preprocess.cuh, whose tiles are blocks of queries.
#pragma once

#include "attention/interfaces/backward.cuh"

namespace jax_flash {

constexpr bool kHasLseCotangent = config::has_lse_cotangent;  // `d_lse` exists.
constexpr bool kHasSinkGradient = config::has_sink_gradient;  // `d_sinks` is requested.

struct Params : BackwardParams {
  const Element *out, *d_out;  // [batch * q_length, head_count, kValueDim]
  const int8_t* out_residual;  // Shaped like `out`: see out_residual.cuh.
  const float *lse, *d_lse;    // [batch * q_length, head_count]
  const float* lse_residual;   // With kHasScoreMod, shaped like `lse`.
  const float* sinks;          // [batch, head_count]
  BATCH_STRIDES(out_batch);
  BATCH_STRIDES(d_out_batch);
  BATCH_STRIDES(out_residual_batch);
  BATCH_STRIDES(lse_batch);
  BATCH_STRIDES(d_lse_batch);
  BATCH_STRIDES(lse_residual_batch);
  BATCH_STRIDES(sinks_batch);
  float* d_sinks;     // One partial sum per dQ tile.
  int counter_count;  // The size of `counters`.
};

}  // namespace jax_flash
