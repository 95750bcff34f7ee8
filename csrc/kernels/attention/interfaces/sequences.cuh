// The parameters that locate each sequence in the operands of split-KV attention: see sequence_info.cuh.
#pragma once

#include "common/launch_interface.cuh"

namespace jax_flash {

struct SequenceParams {
  const int* mask_bounds;   // MaskBounds[batch], for sequences that fill their page table.
  const int* kv_lengths;    // [batch], or null for dense keys.
  const int* query_starts;  // With kIsVarlen, [batch]: each sequence's first token.
  const int* layer;         // The layer of a stacked cache, or null for dense keys.
  BATCH_STRIDES(mask_bounds_batch);
  BATCH_STRIDES(kv_lengths_batch);
  BATCH_STRIDES(query_starts_batch);
  BATCH_STRIDES(layer_batch);
  BATCH_STRIDES(q_batch);
  BATCH_STRIDES(k_batch);
  BATCH_STRIDES(v_batch);
  BATCH_STRIDES(out_batch);
  int q_length;           // The size of the token axis of q.
  int sequence_count;     // Sequences per vmap index.
  int cache_token_count;  // Tokens per batch index of k and v.
  int tokens_per_layer;
};

}  // namespace jax_flash
