// The grouped GEMM mainloop on `mma.sync`. It is persistent, and all eight warps copy and compute.
//
//   result += lhs[:, k-block] @ rhs[k-block, :], with `cp.async` running kStageCount - 1 k-blocks ahead
//
// A warp holds 32 columns of both N subtiles, and every fourth MMA tile along M, so that a short tile
// shortens the work of all warps equally.
#pragma once

#include "arch/sm80/cp_async.cuh"
#include "common/convert.cuh"
#include "common/global_store.cuh"
#include "common/promotion.cuh"
#include "common/tile_scheduler.cuh"
#include "gemm/interface.cuh"
#include "gemm/sm80_load.cuh"

namespace jax_flash {

constexpr int kMmaTilesPerWarp = kBlockM / 64;
constexpr int kStageCount = clamp((kSmemCapacity - 2048) / sizeof(Stage), 2, 6);

using Stages = Stage[kStageCount];
using Result = Accumulator<64>[kMmaTilesPerWarp];
using LhsLoader = SmemFragmentLoader<LhsTile, kIsMnMajor, MmaTileSpacing<4>>;
using RhsLoader =
    SmemFragmentLoader<RhsTile, !kTransposedRhs, MmaTileSpacing<4, 2>>;  // Its tiles span both N subtiles.

// Warp 0 finds each tile one iteration ahead. Its TileFinder state is stored here because it would not fit in
// registers.
struct SharedStorage {
  Stages stages;
  TileFinder<64> finders[32];
  WorkTile tiles[2];

  // A negative `batch` ends the work.
  INLINE void find_tile(const Params& params, int iteration) {
    TileFinder<64> finder = iteration == 0 ? TileFinder<64>() : finders[get_lane_index()];
    int work_index = blockIdx.x + iteration * gridDim.x;
    if (params.tile_counter && iteration > 0)
      work_index = TileScheduler{params.tile_counter, int(gridDim.x)}.claim_as_warp();
    const bool found = finder.seek(params, work_index);
    finders[get_lane_index()] = finder;
    if (get_lane_index() == 0 && found) tiles[iteration % 2] = finder.get_tile(params);
    if (get_lane_index() == 0 && !found) tiles[iteration % 2].batch = -1;
  }
};

template <class T, class EpilogueOp>
constexpr int kGemmSmemBytes = sizeof(SharedStorage);
static_assert(sizeof(SharedStorage) <= kSmemCapacity);

// The position of a warp's fragments in a tile.
struct WarpTileCoord {
  int row_tile, column_half;

  INLINE int get_row(int m, int thread_row) const {
    return 64 * m + 16 * row_tile + get_lane_index() / 4 + 8 * thread_row;
  }

  // Returns the first of the thread's two columns in `column_group`, of which it has eight.
  INLINE int get_column(const Params& params, const WorkTile& tile, int column_group) const {
    return get_rhs_column(params, tile, column_group / 4) + 32 * column_half +
           get_fragment_column(column_group % 4);
  }
};

// The register operands for a quarter of a k-block.
template <int kCount>
struct KSlice {
  uint32_t a_registers[kCount][4], b_registers[4][4];

  INLINE void load(const Stage& stage, WarpTileCoord warp_coord, int k) {
    const uint32_t lhs = LhsLoader(stage.lhs, warp_coord.row_tile).get_lane_address<false>();
    const uint32_t rhs = RhsLoader(stage.rhs[0], 2 * warp_coord.column_half).get_lane_address<true>();
    UNROLL
    for (int m = 0; m < kCount; ++m) LhsLoader::load(a_registers[m], lhs, m, k);
    UNROLL
    for (int n = 0; n < 4; ++n) RhsLoader::load(b_registers[n], rhs, n, k);
  }

  INLINE void accumulate_into(Result& result) const {
    UNROLL
    for (int i = 0; i < 8 * kCount; ++i) {
      const int m = i / 8, column_group = i % 8;
      issue_mma<Element>(result[m].values + 4 * column_group, a_registers[m],
                         b_registers[column_group / 2] + column_group % 2 * 2);
    }
  }
};

// In FP8, each k-block accumulates from zero, and is then scaled and promoted. Scales are `[k-blocks, MN]`.
struct BlockScales {
  float rows[kMmaTilesPerWarp][2];
  float2 columns[kScalePerColumn ? 8 : 1];

  template <class Parameters>
  INLINE void load(const Parameters& params, const WorkTile& tile, WarpTileCoord warp_coord, int k_block) {
    const int64_t total_k_block_count = ceil_div(params.shape_k, kBlockK),
                  global_k_block = tile.k_range.begin / kBlockK + k_block;
    const int rhs_matrix = kIsKGrouped ? params.rhs_batch(tile.batch) : tile.get_weight_index(params);
    const float* const lhs_scales =
        params.lhs_scales +
        (params.lhs_batch(tile.batch) * total_k_block_count + global_k_block) * params.lhs_scale_stride;
    const float* const rhs_scales =
        params.rhs_scales + (rhs_matrix * total_k_block_count + global_k_block) * params.rhs_scale_stride;
    UNROLL
    for (int i = 0; i < 2 * kMmaTilesPerWarp; ++i)
      rows[i / 2][i % 2] =
          __ldg(lhs_scales + min(tile.rows.begin + warp_coord.get_row(i / 2, i % 2), tile.rows.end - 1));
    if constexpr (!kScalePerColumn) columns[0].x = __ldg(rhs_scales + tile.n_tile);
    UNROLL
    for (int column_group = 0; column_group < 8 * kScalePerColumn; ++column_group) {
      const int column = min(warp_coord.get_column(params, tile, column_group), params.rhs_scale_stride - 2);
      columns[column_group] = __ldg(reinterpret_cast<const float2*>(rhs_scales + column));
    }
  }

  template <int kCount>
  INLINE void promote(Result& part, Result& total) const {
    UNROLL
    for (int m = 0; m < kCount; ++m) {
      UNROLL
      for (int i = 0; i < part[m].kSize; ++i) {
        const float2 pair = columns[kScalePerColumn ? i / 4 : 0];
        total[m].values[i] +=
            part[m].values[i] * (rows[m][i / 2 % 2] * (kScalePerColumn && i % 2 ? pair.y : pair.x));
      }
      part[m].clear();
    }
  }
};

// Multiplies the first kCount MMA tiles of each warp. The barrier of a k-block precedes its last MMAs, which
// then overlap the first `ldmatrix` of the next k-block.
template <int kCount>
INLINE void multiply_tile(const Params& params, Stages& stages, const WorkTile& tile,
                          WarpTileCoord warp_coord, OperandLoader& loader, Result& result) {
  mark_phase(Phase::consumer_gemm);
  KSlice<kCount> slices[2];
  Result part = {};
  PromotedAccumulator<64> promoted[kCount];
  wait_cp_async<kStageCount - 2>();
  __syncthreads();
  slices[0].load(stages[0], warp_coord, 0);
  NO_UNROLL
  for (int k_block = 0, stage = 0, free_stage = kStageCount - 1,
           k_block_count = make_warp_uniform(ceil_div(tile.k_range.size(), kBlockK));
       k_block < k_block_count; ++k_block) {
    BlockScales scales;
    if constexpr (kFp8) scales.load(params, tile, warp_coord, k_block);
    UNROLL
    for (int k = 0; k < 4; ++k) {
      if (k == 3) {
        wait_cp_async<kStageCount - 2>();
        __syncthreads();
        free_stage = stage, stage = stage + 1 < kStageCount ? stage + 1 : 0;
      }
      if constexpr (kFp8)
        slices[k % 2].accumulate_into(part), __syncwarp();  // FP8 has no registers for two slices at once.
      slices[(k + 1) % 2].load(stages[stage], warp_coord, (k + 1) % 4);
      if (k == 0) loader.start_rhs_copy(params, stages[free_stage]);
      if (k == (kStageCount > 2)) loader.start_lhs_copy(params, stages[free_stage], 64 * kCount);
      if constexpr (!kFp8) slices[k % 2].accumulate_into(result);
    }
    if constexpr (kFp8) scales.promote<kCount>(part, result);
    if (PromotedAccumulator<64>::is_due<kBlockK>(k_block)) {
      UNROLL
      for (int m = 0; m < kCount; ++m) promoted[m].promote(result[m]);
    }
  }
  UNROLL
  for (int m = 0; m < kCount; ++m) promoted[m].restore(result[m]);
  wait_cp_async<0>();
  __syncthreads();
}

template <class T>
INLINE Vector8<T> make_vector(const Accumulator<64>& source, int subtile, int thread_row) {
  Words<4> parts[sizeof(T) / 2];
  UNROLL
  for (int column_group = 0; column_group < 4; ++column_group) {
    const float* const pair = source.values + 16 * subtile + 4 * column_group + 2 * thread_row;
    if constexpr (sizeof(T) == 2) {
      parts[0].words[column_group] = pack_pair<T>(pair[0], pair[1]);
    } else {
      for (int i = 0; i < 2; ++i) parts[i].words[column_group] = __float_as_uint(pair[i]);
    }
  }
  for (Words<4>& part : parts) part = ShuffleTransposer<4>{}.transpose_quad(part);
  Vector8<T> vector;
  UNROLL
  for (int i = 0; i < 2 * sizeof(T); ++i)
    vector.words[i] = parts[i % (sizeof(T) / 2)].words[i / (sizeof(T) / 2)];
  return vector;
}

template <class T, class EpilogueOp>
INLINE void run_epilogue(const Params& params, const WorkTile& tile, WarpTileCoord warp_coord,
                         Result& result) {
  mark_phase(Phase::consumer_epilogue);
  if (params.bias) {
    UNROLL
    for (int i = 0; i < 16; ++i) {
      const float value = load_bias(params, tile, warp_coord.get_column(params, tile, i / 2) + i % 2);
      UNROLL
      for (int row = 0; row < 2 * kMmaTilesPerWarp; ++row) result[row / 2].at(row % 2, i) += value;
    }
  }
  Vector8<T> vectors[2 * kMmaTilesPerWarp][2];  // In 16 bits, this frees half of the registers.
  UNROLL
  for (int i = 0; i < 4 * kMmaTilesPerWarp; ++i)
    vectors[i / 2][i % 2] = make_vector<T>(result[i / 4], i % 2, i / 2 % 2);
  OutputCoord coords[2 * kMmaTilesPerWarp];
  UNROLL
  for (int i = 0; i < 2 * kMmaTilesPerWarp; ++i) {
    OutputCoord& coord = coords[i];
    coord.is_valid = warp_coord.get_row(i / 2, i % 2) < tile.rows.size();
    coord.row = get_first_row(params, tile) + warp_coord.get_row(i / 2, i % 2);
    coord.scattered_row = kScatter && coord.is_valid ? __ldg(params.scatter_indices + coord.row) : coord.row;
    UNROLL
    for (int subtile = 0; subtile < 2; ++subtile)
      coord.columns[subtile] =
          get_rhs_column(params, tile, subtile) + 32 * warp_coord.column_half + 8 * (get_lane_index() % 4);
  }
  auto fetched = EpilogueOp::fetch(params, coords[0]);
  UNROLL
  for (int i = 0; i < 2 * kMmaTilesPerWarp; ++i) {
    if (64 * (i / 2) >= tile.rows.size()) break;
    const auto current = fetched;
    if (i + 1 < 2 * kMmaTilesPerWarp) fetched = EpilogueOp::fetch(params, coords[i + 1]);
    EpilogueOp::apply(params, tile, coords[i], current, vectors[i]);
  }
}

// The persistent tile loop. The next tile's first k-blocks load during the current tile's epilogue. At the
// end, one warp of every CTA runs `idle_warp_task`.
template <class T, class EpilogueOp, class IdleWarpTask = NoOp>
INLINE void run_gemm_with_epilogue(const Params& params, IdleWarpTask idle_warp_task = {}) {
  SharedStorage& smem = get_shared_storage<SharedStorage>();
  const int warp = get_warp_index();
  const WarpTileCoord warp_coord{warp / 2, warp % 2};
  OperandLoader loader;
  const auto start_tile = [&](const WorkTile& tile) INLINE_LAMBDA {
    if (make_warp_uniform(tile.batch) < 0) return false;
    loader.start_tile(params, tile);
    NO_UNROLL
    for (int stage = 0; stage < kStageCount - 1; ++stage)
      loader.start_rhs_copy(params, smem.stages[stage]), loader.start_lhs_copy(params, smem.stages[stage]);
    return true;
  };
  if (warp == 0) smem.find_tile(params, 0);
  __syncthreads();
  for (int iteration = 0, has_tile = start_tile(smem.tiles[0]); has_tile; ++iteration) {
    const WorkTile& tile = smem.tiles[iteration % 2];
    __syncthreads();  // All warps have finished the previous tile.
    if (warp == 0) smem.find_tile(params, iteration + 1);
    Result result = {};
    dispatch_block_m<64>(make_warp_uniform(tile.rows.size()), [&](auto rows) INLINE_LAMBDA {
      multiply_tile<rows / 64>(params, smem.stages, tile, warp_coord, loader, result);
    });
    has_tile = start_tile(smem.tiles[1 - iteration % 2]);
    run_epilogue<T, EpilogueOp>(params, tile, warp_coord, result);
  }
  if (warp == 0) idle_warp_task();
}

}  // namespace jax_flash
