// The constants and parameters that all kernels of the attention backward pass share. Those from kBlockKeys
// on are `BackwardTileShape` in configs.py.
#pragma once

#include "attention/interfaces/mods.cuh"
#include "attention/interfaces/tiles.cuh"

namespace jax_flash {

using Element = config::element;              // The type of Q, K, V, dO and their gradients.
constexpr int kHeadDim = config::head_dim;    // The head dimension of Q and K.
constexpr int kValueDim = config::value_dim;  // The head dimension of V and O.

constexpr int kBlockKeys = config::block_keys;        // Keys per work tile.
constexpr int kBlockQueries = config::block_queries;  // Queries per mainloop iteration.
constexpr int kWarpQueries = config::warp_queries;    // The queries whose scores one warp holds.
constexpr int kDqColumns = config::dq_columns;        // The padded width of dq_accum.
constexpr int kDkvColumns = config::dkv_columns;   // The padded width of dkv_accum, for dK and dV together.
constexpr bool kStagesBias = config::stages_bias;  // TMA loads a dense bias along with Q.

// A dQ tile is one block of queries of one head.
struct BackwardParams : LaunchParams, TileTableParams, BlockMaskParams {
  Element* dq;      // [batch * q_length, head_count, kHeadDim]
  float* dq_accum;  // [batch, head_count, dq_accum_tile_count, kBlockQueries * kDqColumns], in register order
  float* statistics;  // One RowStatistics per dQ tile.
  int* dq_writers;    // With kHasMask, one DqWriters per dQ tile.
  int* counters;  // One semaphore per dQ tile. Each main launch's tile counter and dK/dV semaphores follow.
  const float* scale;  // [batch]: the softmax scale.
  BATCH_STRIDES(scale_batch);
  int head_count;
  int query_tile_count;     // dQ tiles per batch row and head.
  int dq_accum_tile_count;  // The same for dq_accum, which omits sequences with a single KV block.
};

}  // namespace jax_flash
