// The gated activation of the MoE layer, which activation.py generates for each call.
#pragma once

#include "common/scalar_math.cuh"

namespace jax_flash {

// The activation's value, and its partial derivatives.
struct Activation {
  float value, d_gate, d_up;
};

INLINE Activation evaluate_activation(float gate, float up);

}  // namespace jax_flash

#include "generated/functions.cuh"
