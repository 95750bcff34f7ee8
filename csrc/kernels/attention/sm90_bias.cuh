// TMA addressing for a dense bias.
#pragma once

#include "arch/sm90/tma.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// Returns a view of the first `q_length` rows of one head's `[queries, keys]` matrix.
template <class Parameters>
INLINE TmaSequenceView make_bias_view(const Parameters& params, int batch, int head, int q_length) {
  const int matrix =
      params.bias_batch(batch) * params.bias_head_count + min(head, params.bias_head_count - 1);
  return {params.bias, matrix * params.q_length, q_length};
}

}  // namespace jax_flash
