// The work tile of MLA, whose rows are all heads of some tokens.
#pragma once

#include "attention/split_kv/tile_scheduler.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

struct WorkTile : SplitCoord {
  MaskBounds mask_bounds;
  Interval keys;
  OutputDestination destination;

  INLINE int get_block_count() const { return max(ceil_div(keys.size(), kBlockKeys), 1); }

  // Returns the keys that every row of the tile attends to.
  INLINE Interval get_unmasked_keys(const Params& params) const {
    return mask_bounds.get_unmasked_key_range(get_token_range(params).intersect({0, mask_bounds.q_length}));
  }

  INLINE void apply_mask(Accumulator<kBlockKeys>& scores, const QueryRow (&rows)[2], int key) const {
    UNROLL
    for (int thread_row = 0; thread_row < 2; ++thread_row)
      scores.mask_row(thread_row, mask_bounds.get_row_key_range(rows[thread_row].token).rebase(key),
                      -infinity());
  }

  // Returns the scales of the latent scores and of the rope scores, which differ for FP8 caches.
  INLINE float2 get_scales(const Params& params) const {
    const float* const batch_scales = params.scale + params.scale_head_count * params.scale_batch(batch);
    return {batch_scales[0], batch_scales[params.scale_head_count - 1]};
  }
};

// An empty `keys` becomes one block past the last key, which reads no memory and produces zeros.
INLINE void make_mla_tile(const Params& params, SplitCoord coord, Interval keys, WorkTile& tile) {
  const SequenceInfo& sequence = get_sequence_info(params, coord.batch);
  tile = {coord, sequence.mask_bounds, keys.empty() ? make_interval(sequence.mask_bounds.kv_length, 0) : keys,
          coord.get_destination(params, sequence)};
}

// A CTA processes the same query tile of every sequence in its partition.
INLINE void make_partition_tile(const Params& params, const KvPartition& partition, WorkTile& tile) {
  const SplitCoord coord = partition.get_coord(params, 0, blockIdx.x % params.head_group_count);
  const MaskBounds mask_bounds = get_sequence_info(params, coord.batch).mask_bounds;
  make_mla_tile(
      params, coord,
      partition.get_key_range(params, align_to_tma_box(mask_bounds.get_key_range({0, mask_bounds.q_length})),
                              kBlockKeys),
      tile);
}

INLINE void make_split_tile(const Params& params, const SplitTileScheduler& scheduler, WorkTile& tile) {
  const SplitCoord coord = scheduler.get_coord(params);
  const SequenceInfo& sequence = get_sequence_info(params, coord.batch);
  const Interval keys = align_to_tma_box(sequence.mask_bounds.get_key_range(coord.get_token_range(params)));
  make_mla_tile(params, coord, get_split_key_range(keys, coord.split, sequence.split_count, kBlockKeys),
                tile);
}

}  // namespace jax_flash
