// The interface of prepare_scheduler.cuh.
#pragma once

#include "attention/interfaces/scheduler_metadata.cuh"
#include "attention/interfaces/sequences.cuh"

namespace jax_flash {

constexpr bool kHasDecode = config::has_decode;    // The decode kernel follows.
constexpr bool kHasPrefill = config::has_prefill;  // The prefill kernel follows.
constexpr bool kIsVarlen = config::is_varlen;      // The queries are packed.
// If positive, splits are batch-invariant, and each sequence has at most this many partial tokens.
constexpr int kFixedSplitCapacity = config::fixed_split_capacity;

struct Params : LaunchParams, SchedulerMetadataParams, SequenceParams {
  // The decode kernel.
  int max_decode_q_length;
  int partition_count;  // Stream-K partitions, over all waves.
  int wave_count;       // Partitions per worker while decode overlaps prefill.
  int log2_keys_per_cost_unit;
  int overhead_cost;                       // The cost of one sequence's prologue and epilogue.
  float decode_nanoseconds_per_cost_unit;  // For one SM. It is 0 unless decode overlaps prefill.

  // The prefill kernel.
  int packed_head_count, tile_row_count, head_group_count;  // See SplitKvParams.
  int worker_count;                                         // Resident CTAs.
  int overhead_key_count;                                   // The cost of one tile's prologue and epilogue.
  int partial_tile_capacity;          // The tiles that `partial_out` holds, per head group.
  float prefill_nanoseconds_per_key;  // For one tile of every head group.
};

}  // namespace jax_flash
