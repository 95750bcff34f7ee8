// The interface of combine.cuh.
#pragma once

#include "attention/interfaces/outputs.cuh"
#include "attention/interfaces/scheduler_metadata.cuh"

namespace jax_flash {

constexpr bool kHasScoreMod = config::has_score_mod;               // The LSEs have residuals.
constexpr int kParallelSplitCount = config::parallel_split_count;  // The splits that a warp reads at once.

struct Params : LaunchParams, OutputParams<Operand>, PartialOutputParams, SchedulerMetadataParams {
  int q_length;            // The size of the token axis of q.
  int sequence_count;      // Sequences per vmap index.
  int varlen_token_count;  // For varlen, the tokens of all vmap indices. Otherwise it is 0.
};

}  // namespace jax_flash
