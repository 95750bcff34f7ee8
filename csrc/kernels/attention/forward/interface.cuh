// The interface of the dense forward kernels: sm80.cuh, sm90.cuh and sm90_fp8.cuh.
#pragma once

#include "attention/interfaces/forward_mainloop.cuh"
#include "attention/interfaces/tiles.cuh"

namespace jax_flash {

constexpr bool kIsSplitKv = false;
constexpr int kTmaBoxKeys = 0;  // There are no pages.
// `out` and `lse` hold a float32 attention state over other keys, into which the results are merged.
constexpr bool kMergesState = config::merges_state;

using Output = conditional_t<kMergesState, float, conditional_t<sizeof(Operand) == 1, bfloat16, Operand>>;

struct Params : BiasParams,
                LaunchParams,
                OutputParams<Output>,
                ScaleParams,
                ModParams,
                TileTableParams,
                BlockMaskParams {
  TmaOperand<Operand> q;  // [batch * q_length, head_count, kHeadDim]
  TmaOperand<Operand> k;  // [batch * kv_length, kv_head_count, kHeadDim]
  // [batch * kv_length, kv_head_count, kValueDim], or in FP8 [batch, kv_head_count, kValueDim,
  // transposed_v_stride]
  TmaOperand<Operand> v;
  BATCH_STRIDES(q_batch);
  BATCH_STRIDES(k_batch);
  BATCH_STRIDES(v_batch);
  int transposed_v_stride;
  int kv_head_count;
  int gqa_group_size;           // head_count / kv_head_count
  int packed_head_count;        // GQA packing: the query heads in one tile.
  int tokens_per_subtile;       // 64 / packed_head_count
  int batch_head_count;         // batch * head_count / packed_head_count
  int batch_heads_per_section;  // See tile_order.cuh.
  int* tile_counter;            // It starts at 0, and is null if the grid has one CTA per tile.
};

}  // namespace jax_flash
