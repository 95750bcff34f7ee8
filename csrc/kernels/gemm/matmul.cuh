// Kernel: a grouped GEMM whose epilogue stores the result, with an optional bias and row scatter.
#pragma once

#include "gemm/interface.cuh"
#include "gemm/mainloop.cuh"

namespace jax_flash {

struct StoreEpilogue : NoEpilogueInputs {
  static INLINE void apply(const Params& params, const WorkTile&, const OutputCoord& coord, int,
                           const Vector8<Output> (&vectors)[kNSubtileCount]) {
    UNROLL
    for (int subtile = 0; subtile < kNSubtileCount; ++subtile) {
      if (!coord.is_valid || coord.columns[subtile] >= params.shape_n) continue;
      get_vector(params.out, coord.scattered_row, params.shape_n, coord.columns[subtile]) = vectors[subtile];
    }
  }
};

constexpr int kSmemBytes = kGemmSmemBytes<Output, StoreEpilogue>;

INLINE void run(const Params& params) {
  run_gemm_with_epilogue<Output, StoreEpilogue>(params, [&]() INLINE_LAMBDA {
    if constexpr (!kIsKGrouped && !kScatter) zero_ungrouped_rows(params, params.out);
  });
}

}  // namespace jax_flash
