// Builds a sequence's SequenceInfo from the operands.
#pragma once

#include "attention/interfaces/sequences.cuh"
#include "attention/split_kv/scheduler_metadata.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

INLINE MaskBounds load_mask_bounds(const SequenceParams& params, int batch) {
  const MaskBounds bounds =
      reinterpret_cast<const MaskBounds*>(params.mask_bounds)[params.mask_bounds_batch(batch)];
  return params.kv_lengths ? bounds.truncate_kv_length(params.kv_lengths[params.kv_lengths_batch(batch)])
                           : bounds;
}

INLINE SequenceInfo make_sequence_info(const SequenceParams& params, int batch, MaskBounds mask_bounds,
                                       int token_count, int split_count, int first_partial) {
  const int start = kIsVarlen ? params.query_starts[params.query_starts_batch(batch)] : 0;
  // A `layer_index` of -1 marks a layer out of range, in which every page is invalid.
  const int layer_index = params.layer ? params.layer[params.layer_batch(batch)] : 0;
  const int layer = max(layer_index, 0) * params.tokens_per_layer;
  return {mask_bounds,
          params.q_batch(batch) * params.q_length + start,
          params.k_batch(batch) * params.cache_token_count + layer,
          params.v_batch(batch) * params.cache_token_count + layer,
          params.out_batch(batch) * params.q_length + start,
          token_count,
          split_count,
          first_partial,
          batch / params.sequence_count,
          batch % params.sequence_count,
          layer_index < 0 && !mask_bounds.get_key_range({0, token_count}).empty()};
}

}  // namespace jax_flash
