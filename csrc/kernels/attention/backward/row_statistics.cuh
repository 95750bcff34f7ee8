// The data that preprocess.cuh writes for the main backward kernel, per head and block of queries.
#pragma once

#include "common/types.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

template <int kRows>
struct alignas(16) RowStatistics {
  // `lse[0]` is the base-2 LSE. With kHasScoreMod it is the natural LSE, and `lse[1]` is its base-2 residual:
  // see `LogSumExp`. A fully masked row has plus infinity, so that its probabilities are 0.
  float lse[1 + kHasScoreMod][kRows];
  float delta[kRows];  // rowsum(O * dO) - dLSE
};

// The KV blocks that add to one dQ tile: the first, the last, and how many. With kHasMask they need not be
// adjacent.
struct alignas(16) DqWriters {
  int first, last, count;
};

INLINE int get_query_tile_index(const Params& params, int batch, int head, int tile) {
  return (batch * params.head_count + head) * params.query_tile_count + tile;
}

template <class Parameters>
INLINE float* get_dq_accum(const Parameters& params, int batch, int head, int tile) {
  return params.dq_accum + (int64_t(batch * params.head_count + head) * params.dq_accum_tile_count + tile) *
                               kBlockQueries * kDqColumns;
}

}  // namespace jax_flash
