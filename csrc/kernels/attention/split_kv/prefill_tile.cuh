// Converts a SplitCoord to the work tile of the forward mainloops.
#pragma once

#include "attention/forward/work_tile.cuh"
#include "attention/split_kv/mask_analysis.cuh"
#include "attention/split_kv/tile_scheduler.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// Finds the blocks around the tile's middle one on which the mask mod is constant. They exclude the last
// block, with which the mainloop starts.
INLINE void find_constant_blocks(const MaskAnalysis& analysis, WorkTile& tile) {
  tile.masked_keys = tile.unmasked_keys = {0, 0};
  if (tile.kv_block_count < 2) return;
  const int later_count = tile.kv_block_count / 2, key = tile.last_key - later_count * kBlockKeys;
  const ValueRange range = analysis.bound(make_interval(key, kBlockKeys));
  if (!range.is_exact()) return;
  Interval& keys = range.low ? tile.unmasked_keys : tile.masked_keys;
  keys.begin = analysis.extend(key, -1, tile.kv_block_count - 1 - later_count, range.low);
  keys.end = analysis.extend(key + kBlockKeys, 1, later_count - 1, range.low);
  tile.kv_block_count -= tile.masked_keys.size() / kBlockKeys;
}

INLINE void make_work_tile(const Params& params, const SplitTileScheduler& scheduler, WorkTile& tile) {
  const SplitCoord coord = scheduler.get_coord(params);
  const SequenceInfo& sequence = get_sequence_info(params, coord.batch);
  // The idle subtiles go to the sequence's first tile, which is the cheapest one under a causal mask.
  const int idle_subtile_count =
      kSubtileCount - 1 - (ceil_div(sequence.token_count, params.tokens_per_subtile) - 1) % kSubtileCount;
  tile.batch = coord.batch, tile.head = coord.head;
  tile.token = (coord.tile * kSubtileCount - idle_subtile_count) * params.tokens_per_subtile;
  tile.mask_bounds = sequence.mask_bounds;
  tile.first_query = sequence.first_query;
  tile.scale = coord.get_scale(params);
  tile.destination = coord.get_destination(params, sequence);
  if constexpr (kHasMods) tile.vmap_index = sequence.vmap_index, tile.sequence = sequence.sequence;
  const Interval tokens = make_interval(tile.token, kSubtileCount * params.tokens_per_subtile)
                              .intersect({0, tile.mask_bounds.q_length});
  const MaskAnalysis analysis(params, sequence, coord.head, tokens);
  const Interval keys = tile.mask_bounds.get_key_range(tokens);
  tile.key_end = keys.end;
  tile.set_key_range(get_split_key_range(analysis.trim(align_to_tma_box(keys)), coord.split,
                                         sequence.split_count, kBlockKeys));
  if constexpr (kAnalyzesMask) find_constant_blocks(analysis, tile);
}

}  // namespace jax_flash
