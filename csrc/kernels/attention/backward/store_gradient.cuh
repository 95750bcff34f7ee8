// Stores a fragment of dQ, dK or dV.
#pragma once

#include "attention/tile_descriptor.cuh"
#include "common/global_store.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// Stores `gradient * scale` to a warp's 16 tokens of a `[tokens, stride]` array, up to the end of `sequence`.
template <class Writer, int kColumns>
INLINE void store_gradient(Writer&& writer, const Accumulator<kColumns>& gradient, float scale,
                           Element* base_pointer, TokenExtent sequence, int first_token, int stride,
                           int columns = kColumns) {
  Element* rows[2];
  UNROLL
  for (int thread_row = 0; thread_row < 2; ++thread_row) {
    const int token = first_token + get_lane_index() / 4 + 8 * thread_row;
    rows[thread_row] =
        token < sequence.size ? base_pointer + int64_t(sequence.start + token) * stride : nullptr;
  }
  writer.write(gradient, {scale, scale}, rows, columns);
}

}  // namespace jax_flash
