// The constants and parameters that the decode, prefill and MLA kernels share.
#pragma once

#include "attention/interfaces/mods.cuh"
#include "attention/interfaces/outputs.cuh"
#include "attention/interfaces/scheduler_metadata.cuh"

namespace jax_flash {

constexpr bool kIsSplitKv = true, kMergesState = false;
// There is no scheduler metadata. Shared memory starts with each warp's SequenceInfo instead.
constexpr bool kIsSingleLaunch = config::is_single_launch;

using Stored = config::stored;                      // The type of the KV cache: Operand, or FP8.
constexpr bool kPaged = config::paged;              // Otherwise K and V are dense, and have no page table.
constexpr int kRopeDim = config::rope_dim;          // The columns of K that RoPE rotates, or 0.
constexpr bool kInterleaved = config::interleaved;  // RoPE pairs adjacent columns.

struct SplitKvParams : LaunchParams,
                       OutputParams<Operand>,
                       PartialOutputParams,
                       ScaleParams,
                       ModParams,
                       SchedulerMetadataParams {
  const Stored *k, *v;    // [layers * page_count * page_size, kv_head_count, head dimension]
  const int* page_table;  // [batch, max_page_count]
  BATCH_STRIDES(page_table_batch);
  int max_page_count;               // Pages per sequence.
  int page_count;                   // Pages per layer of the cache.
  int page_size;                    // Tokens per page.
  int page_reciprocal, page_shift;  // They divide by `page_size`: see `get_page_index`.
  int kv_head_count;
  int gqa_group_size;     // head_count / kv_head_count
  int packed_head_count;  // GQA packing: the query heads in one tile.
  int tile_row_count;     // Rows per query tile.
  int head_group_count;   // The work tiles per KV split or partition: head groups, or for MLA decode query
                          // tiles.
  int rope_frequencies[kRopeDim ? kRopeDim / 2 : 1];  // In units of 2^-32 revolutions per position.
};

}  // namespace jax_flash
