// Runs the steps of one custom call, and interleaves their warps by a seed.
#pragma once

#include "kernel.h"
#include "memory.h"
#include "program.h"

namespace jax_flash::simulator {

struct Settings {
  // With an even seed, a copy that signals an mbarrier completes only once no warp can run. With an odd one,
  // such copies also complete at random times.
  uint64_t seed;
  uint32_t max_resident_cta_count;  // of one launch
};

// `kernels` has one entry for each step of `program`, which is null for a fill.
void run_program(const Program& program, const std::vector<std::shared_ptr<const Kernel>>& kernels,
                 const std::vector<Buffer>& buffers, Settings settings);

}  // namespace jax_flash::simulator
