// The parameters that hold the results of prepare_scheduler.cuh: see scheduler_metadata.cuh.
#pragma once

#include "common/launch_interface.cuh"

namespace jax_flash {

struct SchedulerMetadataParams {
  int* sequence_infos;   // SequenceInfo[batch_size]
  int* prefix_sums;      // [kPrefixSumCount][batch_size + 1]
  int* scheduler_state;  // One SchedulerState.
  int batch_size;        // The sequences of all vmap indices.
};

// The normalized results of each KV split, which combine.cuh merges.
struct PartialOutputParams {
  float* partial_out;           // [partial tokens, head_count, kValueDim]
  float* partial_lse;           // [partial tokens, head_count]
  float* partial_lse_residual;  // With kHasScoreMod, shaped like `partial_lse`.
};

}  // namespace jax_flash
