// Reads the scheduler metadata, and maps work indices and stream-K partitions to sequences and KV splits.
#pragma once

#include "attention/forward_epilogue.cuh"
#include "attention/split_kv/scheduler_metadata.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

INLINE SequenceInfo& get_sequence_info(const Params& params, int batch) {
  if constexpr (kIsSingleLaunch) return (&get_shared_storage<SequenceInfo>())[threadIdx.x / 32];
  return reinterpret_cast<SequenceInfo*>(params.sequence_infos)[batch];
}

INLINE SchedulerState& get_scheduler_state(const Params& params) {
  return *reinterpret_cast<SchedulerState*>(params.scheduler_state);
}
INLINE const int* get_prefix_sums(const Params& params, PrefixSumKind kind) {
  return params.prefix_sums + kind * (params.batch_size + 1);
}

// One unit of work: a query tile of some packed heads of one sequence, against one KV split.
struct SplitCoord {
  int batch, head, tile, split;

  // Head groups vary fastest and splits slowest, so that tiles that read the same pages run at the same time.
  // A sequence's last query tile comes first, since it attends to the most keys.
  static INLINE SplitCoord from_work_index(const Params& params, uint32_t work_index) {
    const int* const prefix_sums = get_prefix_sums(params, kWorkTileSum);
    const int index = work_index / params.head_group_count,
              batch = search_prefix_sums(prefix_sums, params.batch_size, index);
    const uint32_t index_in_sequence = index - prefix_sums[batch];
    const uint32_t tile_count = count_tiles(get_sequence_info(params, batch).token_count,
                                            params.packed_head_count, params.tile_row_count);
    return {batch, int(work_index % params.head_group_count * params.packed_head_count),
            int(tile_count - 1 - index_in_sequence % tile_count), int(index_in_sequence / tile_count)};
  }

  INLINE Interval get_token_range(const Params& params) const {
    return get_tile_token_range(tile, params.packed_head_count, params.tile_row_count);
  }

  INLINE QueryRow get_row(const Params& params, int within_tile) const {
    const uint32_t row = tile * params.tile_row_count + within_tile;
    return {int(row / params.packed_head_count), int(head + row % params.packed_head_count)};
  }

  INLINE float get_scale(const Params& params) const {
    return load_head_scale(params.scale, params.scale_batch, params.scale_head_count, batch, head,
                           params.head_count);
  }

  INLINE OutputDestination get_destination(const Params& params, const SequenceInfo& sequence) const {
    const float value_scale =
        params.dropout_scale * load_head_scale(params.value_scale, params.value_scale_batch,
                                               params.value_scale_head_count, batch, head, params.head_count);
    if (sequence.split_count == 1) return {sequence.first_output, sequence.token_count, value_scale, false};
    return {sequence.first_partial + split * sequence.token_count, sequence.token_count, value_scale, true};
  }
};

// Iterates over the sequences that overlap one stream-K partition.
class KvPartition {
 public:
  INLINE KvPartition(const Params& params, int index)
      : index_(index),
        batch_(search_prefix_sums(get_prefix_sums(params, kDecodeCostSum), params.batch_size,
                                  get_cost_range(params).begin) -
               1) {}

  INLINE bool advance(const Params& params) {
    while (++batch_ < params.batch_size &&
           get_sequence_cost_range(params).begin < get_cost_range(params).end) {
      if (!get_sequence_cost_range(params).intersect(get_cost_range(params)).empty()) return true;
    }
    return false;
  }

  INLINE SplitCoord get_coord(const Params& params, int head, int tile) const {
    return {batch_, head, tile,
            int(index_ - uint32_t(get_sequence_cost_range(params).begin) /
                             get_scheduler_state(params).cost_per_partition)};
  }

  // Returns this partition's part of `keys`, which are the keys that the current sequence attends to.
  INLINE Interval get_key_range(const Params& params, Interval keys, int block_keys) const {
    const Interval sequence_range = get_sequence_cost_range(params);
    return get_partition_key_range(
        keys, get_cost_range(params).intersect(sequence_range).rebase(sequence_range.begin),
        sequence_range.size(), block_keys);
  }

 private:
  INLINE Interval get_cost_range(const Params& params) const {
    return make_interval(index_ * get_scheduler_state(params).cost_per_partition,
                         get_scheduler_state(params).cost_per_partition);
  }
  INLINE Interval get_sequence_cost_range(const Params& params) const {
    return {get_prefix_sums(params, kDecodeCostSum)[batch_],
            get_prefix_sums(params, kDecodeCostSum)[batch_ + 1]};
  }

  int index_, batch_;
};

}  // namespace jax_flash
