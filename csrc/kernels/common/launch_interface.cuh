// The compile-time constants and run-time parameters that every kernel has.
//
// A kernel declares its constants from the values in `config`, which its Python launcher passes under the
// same names. It declares its parameters in `struct Params`, whose layout Python reads back from the compiled
// kernel. A parameter that the launcher omits is zero.
#pragma once

#include "common/types.cuh"
#include "generated/config.cuh"

namespace jax_flash {

// The target's hardware features: see `Feature` in device.py.
constexpr bool kHasTma = config::has_tma;
constexpr bool kHasClusters = config::has_clusters;
constexpr bool kHasPdl = config::has_pdl;
constexpr bool kHasStmatrix = config::has_stmatrix;
constexpr bool kHasVectorReduction = config::has_vector_reduction;
constexpr bool kHasWgmma = config::has_wgmma;
constexpr bool kHasFp8Mma = config::has_fp8_mma;

constexpr int kSmemCapacity = config::smem_capacity;  // The maximum shared memory of one CTA, in bytes.
constexpr bool kProfiled = config::profiled;          // The kernel records a trace: see profile.cuh.
constexpr bool kTrapOnStall = config::trap_on_stall;  // JAX_FLASH_TRAP_ON_STALL is set: see `spin_until`.
// The kernel calls the functions of pdl.cuh itself. Otherwise its entry point calls them first.
constexpr bool kHasManualPdlWait = config::has_manual_pdl_wait;

// An array that is loaded with TMA where that exists, and through a pointer elsewhere.
template <class T>
using TmaOperand = conditional_t<kHasTma, TensorMap, const T*>;

// Returns the axis count of the BatchStrides parameter `name`. It is 1 unless vmap axes are partly broadcast.
constexpr int get_batch_rank(const char* name) {
  const config::BatchRanks ranks;
  for (const auto& [other_name, rank] : ranks.entries) {
    for (int i = 0; name[i] == other_name[i]; ++i) {
      if (name[i] == 0) return rank;
    }
  }
  return 1;
}

// Declares the parameter `name`, which maps a batch index to the batch index of one operand.
#define BATCH_STRIDES(name) BatchStrides<get_batch_rank(#name)> name

struct LaunchParams {
  int has_successor;   // Another kernel of the same custom call follows.
  uint32_t* trace;     // With kProfiled, the buffer of profile.cuh.
  int trace_shape[4];  // Its shape.
};

}  // namespace jax_flash
