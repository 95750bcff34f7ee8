// Maps a work index of the dense forward pass to its work tile, and iterates over that tile's KV blocks.
#pragma once

#include "attention/block_mask.cuh"
#include "attention/forward/work_tile.cuh"
#include "attention/tile_descriptor.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// The first key of a tile must be aligned if keys are the contiguous axis of a copy, as for transposed FP8
// values and a staged bias. In varlen FP8, a block must also not extend into the next sequence.
constexpr int kKeyAlignment = kFp8 && kIsVarlen ? kBlockKeys : kFp8 || kBiasStageCount ? 16 : 1;

INLINE void make_work_tile(const Params& params, const TileOrder& order, int work_index, WorkTile& tile) {
  const auto [batch_head, index] = order[work_index];
  const uint32_t head_group_count = uint32_t(params.head_count) / params.packed_head_count;
  const int batch = tile.batch = batch_head / head_group_count;
  const int head = tile.head = batch_head % head_group_count * params.packed_head_count;
  TileDescriptor descriptor;
  descriptor.load_descriptor(params, batch, tile.query_tile = order.tiles_per_batch_head - 1 - index);
  tile.token = descriptor.first_row;
  tile.mask_bounds = descriptor.mask_bounds;
  tile.first_query = descriptor.get_query_extent(params, params.q_batch(batch)).start;
  tile.first_key = descriptor.get_key_extent(params, params.k_batch(batch)).start;
  tile.first_value = kFp8 ? 128 * descriptor.get_first_opposite_tile()
                          : descriptor.get_key_extent(params, params.v_batch(batch)).start;
  tile.destination = {descriptor.get_query_extent(params, batch).start,
                      descriptor.get_query_extent(params).size, params.dropout_scale};
  if constexpr (kHasMods)
    tile.vmap_index = batch / params.sequence_count, tile.sequence = descriptor.sequence;
  tile.scale = load_head_scale(params.scale, params.scale_batch, params.scale_head_count, batch, head,
                               params.head_count);
  if constexpr (kFp8 || !kHasWgmma) {  // The sm80 backend may receive FP8 inputs already upcast.
    tile.destination.value_scale *=
        load_head_scale(params.value_scale, params.value_scale_batch, params.value_scale_head_count, batch,
                        head, params.head_count);
  }
  if constexpr (kHasMask) {
    const BlockMask block_mask = BlockMask::from_tile(params, batch, head, tile.query_tile);
    tile.key_ranges = BlockMask::get_column_ranges(params, batch, head, tile.query_tile);
    if (block_mask.is_noncontiguous()) {
      tile.kv_block_count = block_mask.get_block_count(),
      tile.last_key = block_mask.get_last_block(kBlockKeys) * kBlockKeys;
    } else {
      tile.set_key_range(block_mask.get_bounding_range(), kKeyAlignment);
    }
  } else {
    tile.set_key_range(
        tile.mask_bounds.get_key_range({max(tile.token, 0), tile.token + params.tile_row_count}),
        kKeyAlignment);
  }
}

// Iterates over a tile's non-empty KV blocks, from the last to the first. There is at least one.
struct KvBlockIterator {
  BlockMask block_mask;
  bool is_noncontiguous;
  int key, remaining_count;

  INLINE KvBlockIterator(const Params& params, const WorkTile& tile)
      : block_mask(BlockMask::from_tile(params, tile.batch, tile.head, tile.query_tile)),
        is_noncontiguous(kHasMask && block_mask.is_noncontiguous()),
        key(tile.last_key),
        remaining_count(tile.kv_block_count) {}

  // Returns whether the mask mod must be evaluated for each score of this block.
  INLINE bool is_partial() const { return is_noncontiguous && block_mask.is_partial(key / kBlockKeys); }

  INLINE bool advance() {
    if (--remaining_count == 0) return false;
    key = is_noncontiguous ? block_mask.find_previous_block(key / kBlockKeys) * kBlockKeys : key - kBlockKeys;
    return true;
  }
};

INLINE bool is_fully_masked(const Params& params, int batch_head) {
  const int batch = batch_head / (uint32_t(params.head_count) / params.packed_head_count);
  const MaskBounds mask_bounds =
      reinterpret_cast<const MaskBounds*>(params.mask_bounds)[params.mask_bounds_batch(batch)];
  return mask_bounds.get_key_range({0, mask_bounds.q_length}).empty();
}

}  // namespace jax_flash
