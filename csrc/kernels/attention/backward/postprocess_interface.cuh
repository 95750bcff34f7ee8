// The interface of postprocess.cuh, whose tiles are blocks of queries.
#pragma once

#include "attention/interfaces/backward.cuh"

namespace jax_flash {

constexpr bool kHasDqAccum = true;

struct Params : BackwardParams {};

}  // namespace jax_flash
