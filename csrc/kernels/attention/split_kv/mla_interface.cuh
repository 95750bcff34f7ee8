// The interface of sm80_mla.cuh and sm90_mla.cuh. `v` is the cache of latents, and `k` that of the keys' rope
// parts.
#pragma once

#include "attention/interfaces/split_kv.cuh"

namespace jax_flash {

constexpr int kMlaRopeDim =
    config::mla_rope_dim;              // The width of the rope parts. That of the latents is kValueDim.
constexpr int kHeadDim = kMlaRopeDim;  // The width of `k`.
constexpr int kTileRows = config::tile_rows;    // Rows per query tile.
constexpr int kBlockKeys = config::block_keys;  // Keys per KV block.
constexpr int kTmaBoxKeys =
    config::tma_box_keys;  // Keys per TMA box. With 0, pages are loaded with `cp.async`.
constexpr bool kUsesStreamK =
    config::uses_stream_k;  // The batch is scheduled as decode, instead of as prefill.
constexpr bool kReadOnce = false, kIsMla = true;

struct Params : SplitKvParams {
  TmaOperand<Operand> q;            // [tokens * head_count, kValueDim]
  TmaOperand<Operand> q_rope;       // [tokens * head_count, kMlaRopeDim]
  TmaOperand<Stored> k_map, v_map;  // `k` and `v`, for kTmaBoxKeys.
};

}  // namespace jax_flash
