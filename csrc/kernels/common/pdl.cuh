// Programmatic dependent launch (PDL), which overlaps a kernel's prologue with the end of its predecessor.
#pragma once

#include "common/launch_interface.cuh"

namespace jax_flash {

// Allows the next kernel to start, once every CTA has called this. The last launch of a custom call does not
// signal, because its successor is an XLA kernel that may load before it waits.
INLINE void launch_dependents(const LaunchParams& params) {
  if constexpr (kHasPdl) {
    if (params.has_successor) asm volatile("griddepcontrol.launch_dependents;");
  }
}

// Waits for the previous kernel to finish. Call it before accessing anything that that kernel reads or
// writes.
INLINE void wait_grid_dependency() {
  if constexpr (kHasPdl) asm volatile("griddepcontrol.wait;" ::: "memory");
}

}  // namespace jax_flash
