// The interface of decode.cuh and cluster_decode.cuh.
#pragma once

#include "attention/interfaces/sequences.cuh"
#include "attention/interfaces/split_kv.cuh"

namespace jax_flash {

constexpr int kHeadDim = config::head_dim;      // The head dimension of Q and K.
constexpr int kBlockKeys = config::block_keys;  // Keys per KV block.
constexpr int kWarpCount = config::warp_count;  // Workers per CTA.
constexpr bool kReadOnce = true;                // K and V are loaded with the evict-first L2 policy.
constexpr bool kIsMla = false;

// Only cluster_decode.cuh uses the SequenceParams.
struct Params : SplitKvParams, SequenceParams {
  const Operand* q;       // [tokens, head_count, kHeadDim]
  int static_work_count;  // The work indices that are assigned without the counter: one per warp, or 0.
  int cluster_size;       // In cluster_decode.cuh, the CTAs per head group of a sequence: 1, 2, 4 or 8.
};

}  // namespace jax_flash
