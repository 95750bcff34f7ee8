// The interface of sm80_prefill.cuh and sm90_prefill.cuh.
#pragma once

#include "attention/interfaces/forward_mainloop.cuh"
#include "attention/interfaces/split_kv.cuh"

namespace jax_flash {

constexpr int kTmaBoxKeys =
    config::tma_box_keys;  // Keys per TMA box. With 0, K and V are loaded with `cp.async`.
constexpr int kProducerRegisterCount = config::producer_register_count;  // Per thread, on sm90.
constexpr bool kReadOnce = false, kIsMla = false;

struct Params : SplitKvParams {
  TmaOperand<Operand> q;            // [tokens, head_count, kHeadDim]
  TmaOperand<Stored> k_map, v_map;  // `k` and `v`, for kTmaBoxKeys.
  int tokens_per_subtile;           // 64 / packed_head_count
};

}  // namespace jax_flash
