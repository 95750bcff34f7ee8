// Kernel: a K-grouped GEMM on sm90 that stores `[N, M]`, which is the layout of the mainloop's accumulators.
#pragma once

#include "common/global_store.cuh"
#include "gemm/interface.cuh"
#include "gemm/sm90_mainloop.cuh"

namespace jax_flash {

struct TransposedStoreEpilogue {
  RowWriter<4> writers[4];

  INLINE void prepare(const Params&, const WorkTile&, int) {}

  INLINE void store(const Params& params, const WorkTile& tile, Result& result, int warpgroup) {
    Output* const base_pointer = params.out +
                                 int64_t(tile.get_output_index(params)) * params.shape_n * params.shape_m +
                                 tile.rows.begin;
    UNROLL
    for (int subtile = 0; subtile < kNSubtileCount; ++subtile) {
      Output* output_rows[2];
      UNROLL
      for (int thread_row = 0; thread_row < 2; ++thread_row) {
        const int column = get_rhs_column(params, tile, get_first_n_subtile(warpgroup) + subtile) +
                           get_fragment_row(thread_row);
        output_rows[thread_row] =
            column < params.shape_n ? base_pointer + int64_t(column) * params.shape_m : nullptr;
      }
      writers[get_warpgroup_thread_index() / 32].write(result[subtile], {1, 1}, output_rows,
                                                       tile.rows.size());
    }
  }
};

constexpr int kSmemBytes = sizeof(SharedStorage<TransposedStoreEpilogue>);

INLINE void run(const Params& params) {
  run_gemm<TransposedStoreEpilogue>(params, [] {});
}

}  // namespace jax_flash
