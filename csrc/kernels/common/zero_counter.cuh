// Kernel: one thread sets a tile counter to zero. Unlike a memset, a kernel can overlap the next launch by
// PDL.
#pragma once

#include "common/launch_interface.cuh"

namespace jax_flash {

struct Params : LaunchParams {
  int* counter;
};

constexpr int kThreadCount = 1, kSmemBytes = 0;

INLINE void run(const Params& params) { *params.counter = 0; }

}  // namespace jax_flash
