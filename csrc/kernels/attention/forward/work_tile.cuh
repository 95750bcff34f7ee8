// The work tile of the forward pass, which dense attention and split-KV prefill share.
//
// A tile has kSubtileCount subtiles of 64 rows, of which each warp of a warpgroup holds 16. A row is one head
// of one token. With GQA packing, `packed_head_count` heads that share a KV head occupy adjacent rows.
#pragma once

#include "attention/forward_epilogue.cuh"
#include "attention/mask_bounds.cuh"
#include "common/smem_tile.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

constexpr int kSubtileCount = kWarpgroupCount * kSubtilesPerWarpgroup;
constexpr bool kFp8 = is_same_v<Operand, float8>;
// The producers gather K and V with `cp.async` instead of TMA.
constexpr bool kUsesCpAsync = kHasWgmma && kIsSplitKv && !kTmaBoxKeys;
constexpr bool kHasBlockMask = kHasMask && !kIsSplitKv, kAnalyzesMask = kHasMask && kIsSplitKv;

struct WorkTile {
  MaskBounds mask_bounds;
  OutputDestination destination;
  float scale;
  int batch, head, token;
  int first_query;           // The sequence's first token in q.
  int vmap_index, sequence;  // `batch` in the coordinates that mods receive.
  // KV blocks run from last to first, which puts the masked blocks of a causal tile at its start.
  int last_key, kv_block_count;
  // These three are for dense attention. In FP8, `first_value` is a column of the transposed V.
  int query_tile, first_key, first_value;
  int key_end;                 // With kIsSplitKv, keys from here on must not be read.
  const Interval* key_ranges;  // With kHasBlockMask, one for each token.
  // With kAnalyzesMask, KV blocks that are skipped, and KV blocks that need no evaluation of the mask mod.
  Interval masked_keys, unmasked_keys;

  // Without kHasBlockMask, returns the start of the KV block that is processed after the one at `key`.
  INLINE int get_next_key(int key) const {
    return (kAnalyzesMask && key == masked_keys.end ? masked_keys.begin : key) - kBlockKeys;
  }
  INLINE bool is_partial(int key) const {
    return kAnalyzesMask && !unmasked_keys.contains(make_interval(key, kBlockKeys));
  }

  // An empty range becomes one block past the last key, which reads no memory and produces zeros.
  INLINE void set_key_range(Interval keys, int alignment = 1) {
    const int begin =
        (keys.empty() ? mask_bounds.kv_length + alignment - 1 : keys.begin) / alignment * alignment;
    kv_block_count = keys.empty() ? 1 : ceil_div(keys.end - begin, kBlockKeys);
    last_key = begin + (kv_block_count - 1) * kBlockKeys;
  }

  // A subtile that lies before the sequence's start is moved past its end, so that it stores nothing.
  INLINE int get_first_token(const Params& params, int subtile_index) const {
    const int first_token = token + subtile_index * params.tokens_per_subtile;
    return first_token < 0 ? destination.token_count : first_token;
  }
};

using Scores = Accumulator<kBlockKeys>;
using KeyTile = SharedTile<Operand, kBlockKeys, kHeadDim>;
using ValueTile = conditional_t<kFp8, SharedTile<Operand, kValueDim, kBlockKeys>,
                                SharedTile<Operand, kBlockKeys, kValueDim>>;

}  // namespace jax_flash
