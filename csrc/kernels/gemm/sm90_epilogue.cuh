// The sm90 GEMM epilogue. It adds the bias, transposes the accumulators through shared memory 16 rows at a
// time, and passes the rows to an EpilogueOp.
#pragma once

#include "gemm/interface.cuh"
#include "gemm/sm90_mainloop.cuh"

namespace jax_flash {

template <class T, class EpilogueOp>
struct RowEpilogue {
  static constexpr int kChunkCount = kBlockM / 16;
  // An odd number of 16-byte chunks per row avoids bank conflicts along a column.
  alignas(16) T staging[2][16][64 * kNSubtileCount + 16 / sizeof(T)];
  int scatter_indices[kScatter ? kBlockM : 1];

  // Runs before the mainloop, while the warpgroup would otherwise wait for the ping-pong barrier.
  INLINE void prepare(const Params& params, const WorkTile& tile, int warpgroup) {
    sync_warpgroup(warpgroup);  // All threads have finished reading the previous tile's rows.
    if constexpr (kScatter) {
      for (int row = get_warpgroup_thread_index(); row < tile.rows.size(); row += kThreadsPerWarpgroup) {
        scatter_indices[row] = params.scatter_indices[get_first_row(params, tile) + row];
      }
      sync_warpgroup(warpgroup);
    }
  }

  INLINE void store(const Params& params, const WorkTile& tile, Result& result, int warpgroup) {
    if constexpr (kScatter) {
      for (int row = get_warpgroup_thread_index(); row < tile.rows.size(); row += kThreadsPerWarpgroup)
        EpilogueOp::prefetch(params, tile, scatter_indices[row]);
    }
    if (params.bias) add_bias(params, tile, result, warpgroup);
    if constexpr (sizeof(T) == 2) {
      PackedFragment<T, kBlockM> packed[kNSubtileCount];  // Rounding first frees half of the registers.
      UNROLL
      for (int subtile = 0; subtile < kNSubtileCount; ++subtile)
        packed[subtile].assign(result[subtile]), fence_operand(packed[subtile]);
      transpose_and_apply(params, tile, packed, warpgroup);
    } else {
      transpose_and_apply(params, tile, result, warpgroup);
    }
  }

 private:
  static INLINE void add_bias(const Params& params, const WorkTile& tile, Result& result, int warpgroup) {
    UNROLL
    for (int i = 0; i < 2 * kNSubtileCount; ++i) {
      const int subtile = i / 2, thread_row = i % 2;
      const int column = get_rhs_column(params, tile, get_first_n_subtile(warpgroup) + subtile) +
                         get_fragment_row(thread_row);
      const float value = load_bias(params, tile, column);
      UNROLL
      for (int row = 0; row < result[0].kRowSize; ++row) result[subtile].at(thread_row, row) += value;
    }
  }

  template <class Fragment>
  INLINE void transpose_and_apply(const Params& params, const WorkTile& tile,
                                  const Fragment (&subtiles)[kNSubtileCount], int warpgroup) {
    const int thread_row = get_warpgroup_thread_index() / 8, thread_column = threadIdx.x % 8 * 8,
              row_count = make_warp_uniform(tile.rows.size());
    OutputCoord first_coord{.row = get_first_row(params, tile) + thread_row};
    UNROLL
    for (int subtile = 0; subtile < kNSubtileCount; ++subtile)
      first_coord.columns[subtile] =
          get_rhs_column(params, tile, get_first_n_subtile(warpgroup) + subtile) + thread_column;
    const auto get_coord = [&](int chunk) INLINE_LAMBDA {
      OutputCoord coord = first_coord;
      coord.is_valid = 16 * chunk + thread_row < row_count;
      coord.row += 16 * chunk;
      coord.scattered_row = kScatter ? scatter_indices[16 * chunk + thread_row] : coord.row;
      return coord;
    };

    auto fetched = EpilogueOp::fetch(params, get_coord(0));
    UNROLL
    for (int chunk = 0; chunk < kChunkCount; ++chunk) {
      if (16 * chunk >= row_count) break;
      UNROLL
      for (int subtile = 0; subtile < kNSubtileCount; ++subtile)
        stage_chunk(chunk, subtile, subtiles[subtile]);
      sync_warpgroup(warpgroup);
      Vector8<T> vectors[kNSubtileCount];
      UNROLL
      for (int subtile = 0; subtile < kNSubtileCount; ++subtile)
        vectors[subtile] = *reinterpret_cast<const Vector8<T>*>(
            &staging[chunk % 2][thread_row][64 * subtile + thread_column]);
      const auto current = fetched;
      if (chunk + 1 < kChunkCount) fetched = EpilogueOp::fetch(params, get_coord(chunk + 1));
      EpilogueOp::apply(params, tile, get_coord(chunk), current, vectors);
    }
  }

  INLINE void stage_chunk(int chunk, int subtile, const PackedFragment<T, kBlockM>& source) {
    const int column = 64 * subtile + get_warpgroup_thread_index() / 32 * 16 + get_lane_index() / 8 % 2 * 8;
    const uint32_t* const registers = source.get_k_slice(chunk);
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
            get_smem_address(&staging[chunk % 2][get_lane_index() / 16 * 8 + get_lane_index() % 8][column])),
        "r"(registers[0]), "r"(registers[1]), "r"(registers[2]), "r"(registers[3])
        : "memory");
  }

  INLINE void stage_chunk(int chunk, int subtile, const Accumulator<kBlockM>& source) {
    UNROLL
    for (int i = 0; i < 8; ++i) {
      staging[chunk % 2][get_fragment_column(i / 4) + i % 2][64 * subtile + get_fragment_row(i / 2 % 2)] =
          source.values[8 * chunk + i];
    }
  }
};

template <class T, class EpilogueOp>
constexpr int kGemmSmemBytes = sizeof(SharedStorage<RowEpilogue<T, EpilogueOp>>);

template <class T, class EpilogueOp, class IdleWarpTask = NoOp>
INLINE void run_gemm_with_epilogue(const Params& params, IdleWarpTask idle_warp_task = {}) {
  run_gemm<RowEpilogue<T, EpilogueOp>>(params, idle_warp_task);
}

}  // namespace jax_flash
