// The constants and parameters of every kernel that writes the results of the attention forward pass.
#pragma once

#include "common/launch_interface.cuh"

namespace jax_flash {

using Operand = config::operand;               // The type of Q, and of the MMAs' operands.
constexpr int kValueDim = config::value_dim;   // The head dimension of V and O.
constexpr bool kHasSinks = config::has_sinks;  // Each head has a sink logit.
constexpr bool kTraining = config::training;   // A backward pass follows, which needs `out_residual`.
constexpr bool kCompensatesPv = config::compensates_pv;  // A second MMA corrects the rounding of P.

template <class Output>
struct OutputParams {
  Output* out;           // [batch * q_length, head_count, kValueDim]
  float* lse;            // [batch * q_length, head_count]
  float* lse_residual;   // With kHasScoreMod, shaped like `lse`: see row_normalization.cuh.
  int8_t* out_residual;  // With kTraining, shaped like `out`: see out_residual.cuh.
  int head_count;        // Query heads.
  const float* sinks;    // [batch, head_count]
  BATCH_STRIDES(sinks_batch);
};

struct ScaleParams {
  const float* scale;  // [batch, scale_head_count]: the softmax scale, times the descale factors of Q and K.
  const float* value_scale;  // [batch, value_scale_head_count]: the descale factor of V.
  BATCH_STRIDES(scale_batch);
  BATCH_STRIDES(value_scale_batch);
  int scale_head_count, value_scale_head_count;
};

}  // namespace jax_flash
