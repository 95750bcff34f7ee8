// The work tile of the backward pass: its query blocks, and its position in the reductions of dQ, dK and dV.
#pragma once

#include "attention/backward/interface.cuh"
#include "attention/backward/row_statistics.cuh"
#include "attention/block_mask.cuh"
#include "attention/tile_descriptor.cuh"
#include "common/partial_accumulator.cuh"
#include "common/semaphore.cuh"
#include "common/tile_scheduler.cuh"

namespace jax_flash {

constexpr int kConsumerWarpCount = 8;

using Statistics = RowStatistics<kBlockQueries>;

// One KV block, against `heads_per_split` of the query heads that share its KV head.
struct WorkTile : TileDescriptor {
  float scale;
  int batch, kv_head, split, key_tile, key_block;
  int vmap_index;
  int last_query_block, query_block_count;
  // Without kHasMask: the end of the previous KV block's query blocks, and the beginning of the next one's.
  int previous_end, next_begin;
  int is_noncontiguous;
  const Interval* query_ranges;  // With kHasMask, one for each key.

  INLINE int get_first_head(const Params& params) const {
    return (kv_head * params.split_count + split) * params.heads_per_split;
  }
  INLINE BlockMask get_block_mask(const Params& params, int other_key_block) const {
    return BlockMask::from_tile(params, batch, get_first_head(params),
                                key_tile - key_block + other_key_block);
  }

  // Returns the index of the RowStatistics and the semaphore of one head's query block.
  INLINE int get_query_tile(const Params& params, int block, int head) const {
    return get_query_tile_index(params, batch, head, get_first_opposite_tile() + block);
  }
  INLINE float* get_dq_accum_tile(const Params& params, int block, int head) const {
    return get_dq_accum(params, batch, head, get_first_dq_accum_tile() + block);
  }

  // Returns the KV blocks that add to the dQ tile of `block` and `head`.
  INLINE DqWriters get_dq_writers(const Params& params, int block, int head) const {
    if constexpr (kHasMask) {
      return reinterpret_cast<const DqWriters*>(params.dq_writers)[get_query_tile(params, block, head)];
    }
    const Interval key_blocks = mask_bounds.get_key_range(make_interval(block * kBlockQueries, kBlockQueries))
                                    .get_block_range(kBlockKeys);
    return {key_blocks.begin, key_blocks.end - 1, key_blocks.size()};
  }

  INLINE ReductionPosition get_reduction_position(const Params& params, int block, int head) const {
    if constexpr (!kHasMask) return {block >= previous_end, block < next_begin};
    const DqWriters writers = get_dq_writers(params, block, head);
    return {key_block == writers.first, key_block == writers.last};
  }

  // With `is_deterministic`, a dQ tile's semaphore is one more than the last KV block that has added to it.
  // Returns the value at which this tile may add.
  INLINE int get_semaphore_target(const Params& params, int block, ReductionPosition position) const {
    if (position.is_first) return 0;
    int other_key_block = key_block - 1;
    while (kHasMask && !get_block_mask(params, other_key_block).is_visited(block)) --other_key_block;
    return other_key_block + 1;
  }

  // Query blocks run from last to first, so that concurrent KV blocks read the same Q and add to the same dQ
  // at about the same time. A previous block must exist.
  INLINE int find_previous_query_block(const Params& params, int block) const {
    return kHasMask ? get_block_mask(params, key_block).find_previous_block(block) : block - 1;
  }

  INLINE bool is_partial(const Params& params, int block) const {
    return kHasMask && get_block_mask(params, key_block).is_partial(block);
  }
};

// No tile is assigned statically, because a tile waits on semaphores for tiles with lower indices.
INLINE TileScheduler make_tile_scheduler(const Params& params) {
  return {params.counters + params.tile_counter_index, 0};
}

INLINE void make_work_tile(const Params& params, const TileOrder& order, int work_index, WorkTile& tile) {
  const auto [batch_head, key_tile] = order[work_index];
  // The splits of one GQA group are far apart in the order, so that each rarely waits for the previous one.
  const uint32_t batch_heads_per_split = uint32_t(params.batch_head_count) / params.split_count,
                 batch_and_head = batch_head % batch_heads_per_split;
  tile.batch = batch_and_head / params.kv_head_count;
  tile.kv_head = batch_and_head % params.kv_head_count;
  tile.split = batch_head / batch_heads_per_split;
  tile.load_descriptor(params, tile.batch, tile.key_tile = key_tile);
  const int key_block = tile.key_block = uint32_t(tile.first_row) / kBlockKeys;
  tile.scale = params.scale[params.scale_batch(tile.batch)];
  const auto get_query_blocks = [&](int other_key_block) INLINE_LAMBDA {
    return tile.mask_bounds.get_query_range(make_interval(other_key_block * kBlockKeys, kBlockKeys))
        .get_block_range(kBlockQueries);
  };
  if constexpr (kHasMods) tile.vmap_index = tile.batch / params.sequence_count;
  if constexpr (kHasMask) {
    tile.last_query_block = tile.get_block_mask(params, key_block).get_last_block(kBlockQueries);
    tile.is_noncontiguous = tile.get_block_mask(params, key_block).is_noncontiguous();
    tile.query_ranges =
        BlockMask::get_column_ranges(params, tile.batch, tile.get_first_head(params), key_tile);
    tile.query_block_count = tile.get_block_mask(params, key_block).get_block_count();
    return;
  }
  const Interval query_blocks = get_query_blocks(key_block);
  tile.last_query_block = query_blocks.end - 1;
  tile.query_block_count = query_blocks.size();
  tile.previous_end = key_block > 0 ? get_query_blocks(key_block - 1).end : 0;
  const Interval next = get_query_blocks(key_block + 1);
  tile.next_begin = next.empty() ? query_blocks.end : next.begin;
}

// Reduces dK and dV over the splits of a GQA group, in order, with one semaphore per warp. Returns true in
// the last split, where `accumulate` has left the total in registers.
template <class Accumulate>
INLINE bool reduce_over_splits(const Params& params, const WorkTile& tile, Accumulate accumulate) {
  mark_phase(Phase::consumer_epilogue);
  const int split = make_warp_uniform(tile.split);
  const ReductionPosition position{split == 0, split == params.split_count - 1};
  if (params.split_count > 1) {
    const int index = (tile.batch * params.kv_head_count + tile.kv_head) * params.tile_count + tile.key_tile;
    int* const semaphore =
        params.counters + params.dkv_semaphore_index + index * kConsumerWarpCount + threadIdx.x / 32;
    if (!position.is_first)
      spin_until([&]() INLINE_LAMBDA { return make_warp_uniform(load_semaphore(semaphore)) >= split; });
    accumulate(position, params.dkv_accum + int64_t(index) * kBlockKeys * kDkvColumns);
    __syncwarp();
    if (!position.is_last && get_lane_index() == 0) signal_semaphore(semaphore);
  }
  return position.is_last;
}

}  // namespace jax_flash
