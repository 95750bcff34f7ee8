// The parameters with which dense and varlen attention kernels locate a tile.
#pragma once

#include "common/launch_interface.cuh"

namespace jax_flash {

// The tiles along the queries or along the keys: see tile_descriptor.cuh.
struct TileTableParams {
  const int* mask_bounds;  // One MaskBounds per batch row, or with kIsVarlen one TileDescriptor per tile.
  BATCH_STRIDES(mask_bounds_batch);
  const int* used_tile_count;  // With kIsVarlen, how many tiles of the longest table are in use.
  int tile_count;              // Tiles per batch row. With kIsVarlen, it is an upper bound.
  int tile_row_count;          // Tokens per tile.
  int first_row;               // The first tile's first token, which is negative if it has idle subtiles.
  int q_length, kv_length;     // The sizes of the token axes of q, and of k and v.
  int sequence_count;          // The size of the batch axis, which follows the vmap axes.
};

// With kHasMask, the results of compute_block_mask.cuh: see block_mask.cuh.
struct BlockMaskParams {
  int* block_masks;    // uint2[batch][mask_count][mask_tile_count][mask_word_count]
  int* column_ranges;  // Interval[batch][mask_count][mask_tile_count][tile_row_count]
  int mask_count;      // head_count / heads_per_mask
  int heads_per_mask;  // It is `head_count`, unless the mask depends on the head.
  int mask_tile_count, mask_word_count;
};

// A dense bias that TMA stages in shared memory: see sm90_bias.cuh.
struct BiasParams {
  TensorMap bias;  // [batch, bias_head_count, q_length, kv_length]
  BATCH_STRIDES(bias_batch);
  int bias_head_count;  // It is `head_count`, or 1 if the bias is broadcast.
};

}  // namespace jax_flash
