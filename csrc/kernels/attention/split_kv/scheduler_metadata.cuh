// How split-KV attention divides a batch of variable-length sequences. This header also compiles for the
// host.
//
// A row is one head of one token, and `packed_head_count` heads that share a KV head form a head group.
//
// Sequences with q_length <= max_decode_q_length go to the decode kernel, which is balanced as in stream-K:
// each costs (kv_length >> log2_keys_per_cost_unit) + overhead_cost, and the prefix sum of the costs is
// divided equally among the workers. One partition can hold many short sequences, or one KV split of a long
// one.
//
// The other sequences go to the prefill kernel. Their rows are divided into query tiles, and all tiles of a
// sequence have the same number of KV splits.
#pragma once

#include "attention/mask_bounds.cuh"

namespace jax_flash {

// prepare_scheduler.cuh writes one of these per sequence. Each `first_` field is a token index into its
// array.
struct alignas(16) SequenceInfo {
  MaskBounds mask_bounds;
  int first_query, first_key, first_value;
  int first_output, token_count;
  int split_count, first_partial;  // If there are several splits, each writes `token_count` partial rows.
  int vmap_index, sequence;        // The batch index in the coordinates that mods receive.
  int has_invalid_page;            // Any thread that looks up an invalid page id sets it.
};

static_assert(sizeof(SequenceInfo) == 64);

struct alignas(16) SchedulerState {
  int partition_counter, tile_counter;  // The counters of the decode and prefill tile schedulers.
  int cost_per_partition, prefill_cta_count;
};

// The metadata has one exclusive prefix sum over the sequences for each of these.
enum PrefixSumKind { kDecodeCostSum, kWorkTileSum, kCombinedTokenSum, kPrefixSumCount };

// Returns the position of the last entry of `prefix_sums` that is at most `index`.
INLINE int search_prefix_sums(const int* prefix_sums, int count, int index) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (prefix_sums[middle] <= index) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

INLINE int count_tiles(int token_count, int packed_head_count, int tile_row_count) {
  return ceil_div(token_count * packed_head_count, tile_row_count);
}

INLINE Interval get_tile_token_range(int tile, int packed_head_count, int tile_row_count) {
  return {int(uint32_t(tile * tile_row_count) / packed_head_count),
          ceil_div((tile + 1) * tile_row_count, packed_head_count)};
}

// A split is a multiple of `block_keys`, so only the mask bounds can end a KV block early.
INLINE Interval get_split_key_range(Interval keys, int split, int split_count, int block_keys) {
  const int keys_per_split = round_up(ceil_div(keys.size(), split_count), block_keys);
  return make_interval(keys.begin + split * keys_per_split, keys_per_split).intersect(keys);
}

// Returns the keys for `cost_range`, a part of the sequence's `total_cost`, also on block boundaries.
INLINE Interval get_partition_key_range(Interval keys, Interval cost_range, int total_cost, int block_keys) {
  const int block_count = ceil_div(keys.size(), block_keys);
  const auto get_key = [&](int cost) INLINE_LAMBDA {
    return keys.begin + block_keys * (cost >= total_cost
                                          ? block_count
                                          : min(int(float(cost) / total_cost * block_count), block_count));
  };
  return Interval{get_key(cost_range.begin), get_key(cost_range.end)}.intersect(keys);
}

// A summary of the prefill sequences, in which every tile counts the keys of its sequence's last tile.
struct PrefillLoad {
  float tile_count, total_keys;
  int max_keys;
};

// Models the prefill kernel's dynamic scheduler. Times are in keys.
struct PrefillCostModel {
  int worker_count, head_group_count;
  int overhead;  // The prologue and epilogue of one work tile.
  int capacity;  // The number of tiles that the partial-result buffer holds.

  // Estimates the runtime if the longest sequence has `split_count` splits, and no split of another sequence
  // is longer. It returns 1e30 if the partial results might not fit.
  INLINE float estimate_runtime(PrefillLoad load, int split_count) const {
    const float keys = ceil_div(load.max_keys, split_count), full_split_count = load.total_keys / keys;
    if (split_count > 1 &&
        !(load.tile_count * split_count <= capacity || 2.01f * full_split_count <= capacity))
      return 1e30f;
    const float work_tile_count = load.tile_count + full_split_count * (split_count - 1) / split_count;
    // Dynamic scheduling balances the work, up to a tail of kTailFraction of one split.
    constexpr float kTailFraction = 0.6f;
    const float balanced_time =
        head_group_count * (load.total_keys + overhead * work_tile_count) / worker_count +
        kTailFraction * keys;
    const float wave_time =
        int64_t((head_group_count * load.tile_count * split_count + worker_count - 1) / worker_count) *
        (keys + overhead);
    const float dynamic_time = balanced_time > keys + overhead ? balanced_time : keys + overhead;
    return wave_time < dynamic_time ? wave_time : dynamic_time;
  }
};

}  // namespace jax_flash
