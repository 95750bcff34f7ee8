// The interface of transpose_values.cuh.
#pragma once

#include "attention/interfaces/tiles.cuh"

namespace jax_flash {

constexpr int kValueDim = config::value_dim;   // The head dimension of V.
constexpr bool kIsVarlen = config::is_varlen;  // A batch row holds several packed sequences.
constexpr bool kHasMods = false;

// The tiles are blocks of 128 keys.
struct Params : LaunchParams, TileTableParams {
  const float8* v;  // [batch * kv_length, kv_head_count, kValueDim]
  BATCH_STRIDES(v_batch);
  float8* transposed;  // [batch, kv_head_count, kValueDim, 128 * tile_count]
  int kv_head_count;
};

}  // namespace jax_flash
