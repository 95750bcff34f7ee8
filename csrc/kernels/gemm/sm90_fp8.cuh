// Kernel: the block-scaled FP8 grouped GEMM on sm90. It is persistent and warp-specialized.
//
// Warp roles:
//   Consumers   kBlockM / 64 warpgroups of 64 rows each.
//   Producer 0  Schedules tiles, and loads operands and scales with TMA. A cluster multicasts lhs.
//   Producer 1  Zeroes the rows that belong to no group.
//
// FP8 wgmma accumulates with less than float32 precision, so each k-block of 128 starts from zero, and is
// promoted with ordinary FMAs. The wgmmas of the other warpgroups overlap that promotion:
//
//   part = lhs[:, k-block] @ rhs[:, k-block].T
//   total += lhs_scale * rhs_scale * part
//
// Both operands are K-major. Their scales are `[k-blocks, MN]`, with MN padded to a multiple of 4.
#pragma once

#include "arch/sm90/tma.cuh"
#include "arch/sm90/wgmma.cuh"
#include "common/global_store.cuh"
#include "gemm/interface.cuh"
#include "gemm/sm90_tile_scheduler.cuh"

namespace jax_flash {

constexpr int kWarpgroupCount = kBlockM / 64, kConsumerWarpCount = 4 * kWarpgroupCount,
              kThreadCount = 32 * kConsumerWarpCount + kThreadsPerWarpgroup;
constexpr int kBlockK = 128, kBlockN = 128, kRowsPerCta = kBlockM / kClusterSize;

struct Stage {
  SharedTile<float8, kBlockM, kBlockK> lhs;
  SharedTile<float8, kBlockN, kBlockK> rhs;
};

// Bulk copies start at a multiple of 16 bytes, which can be up to three scales before the tile's first row.
struct alignas(16) Scales {
  float rows[kBlockM + 4];
  float columns[kScalePerColumn ? kBlockN : 4];
};

constexpr int kStageCount =
    (kSmemCapacity - kConsumerWarpCount * sizeof(RowWriter<4>) - 1024) / (sizeof(Stage) + sizeof(Scales));

struct SharedStorage {
  Stage stages[kStageCount];
  Scales scales[kStageCount];
  RowWriter<4> writers[kConsumerWarpCount];
  Pipeline<kStageCount, kClusterSize> pipeline;
  Queue queue;
};

constexpr int kSmemBytes = sizeof(SharedStorage);
static_assert(kSmemBytes <= kSmemCapacity);

// Loads a tile's scales for one k-block after another, clipped to the array.
struct ScaleLoader {
  const float* start;
  int stride;
  uint32_t bytes;

  INLINE ScaleLoader(const float* scales, int64_t k_block, int stride, int first_index, int max_count)
      : start(scales + k_block * stride + first_index / 4 * 4),
        stride(stride),
        bytes(4 * clamp(stride - first_index / 4 * 4, 0, max_count)) {}

  INLINE void load_next(float* target, Barrier& full_barrier) {
    if (bytes) bulk_load(target, start, bytes, full_barrier);
    start += stride;
  }
};

INLINE int get_rhs_scale_index(const WorkTile& tile) {
  return kScalePerColumn ? kBlockN * tile.n_tile : tile.n_tile;
}

INLINE void load_tile(const Params& params, SharedStorage& smem, const WorkTile& tile,
                      PipelineState<kStageCount>& state) {
  const int lhs_matrix = params.lhs_batch(tile.batch);
  const int rhs_matrix = kIsKGrouped ? params.rhs_batch(tile.batch) : tile.get_weight_index(params);
  const TmaSequenceView lhs{params.lhs, lhs_matrix * params.shape_m + tile.rows.begin, tile.rows.size()};
  const TmaSequenceView rhs{params.rhs, rhs_matrix * params.shape_n, params.shape_n};
  const int64_t total_k_block_count = ceil_div(params.shape_k, kBlockK),
                first_k_block = tile.k_range.begin / kBlockK;
  ScaleLoader rows(params.lhs_scales, lhs_matrix * total_k_block_count + first_k_block,
                   params.lhs_scale_stride, tile.rows.begin, sizeof(Scales::rows) / 4);
  ScaleLoader columns(params.rhs_scales, rhs_matrix * total_k_block_count + first_k_block,
                      params.rhs_scale_stride, get_rhs_scale_index(tile), sizeof(Scales::columns) / 4);
  const int column = kBlockN * tile.n_tile, first_cta_row = get_cluster_rank() * kRowsPerCta;
  NO_UNROLL
  for (int k = tile.k_range.begin, end = tile.k_range.end; k < end; k += kBlockK, state.advance()) {
    Stage& stage = smem.stages[state.stage()];
    Barrier& full_barrier = smem.pipeline.acquire_stage(state, sizeof(Stage) + rows.bytes + columns.bytes);
    rhs.load_box(&stage.rhs, column, 0, k, full_barrier);
    lhs.load_box<kClusterSize>(stage.lhs.atoms[0][first_cta_row], first_cta_row, 0, k, full_barrier);
    rows.load_next(smem.scales[state.stage()].rows, full_barrier);
    columns.load_next(smem.scales[state.stage()].columns, full_barrier);
  }
}

INLINE void multiply_tile(const Params& params, SharedStorage& smem, const WorkTile& tile, int warpgroup,
                          PipelineState<kStageCount>& state) {
  mark_phase(Phase::consumer_gemm);
  const int k_block_count = make_warp_uniform(ceil_div(tile.k_range.size(), kBlockK));
  if (make_warp_uniform(tile.rows.size()) <= 64 * warpgroup) {
    NO_UNROLL
    for (int k_block = 0; k_block < k_block_count; ++k_block)
      smem.pipeline.wait_full(state), smem.pipeline.release_stage(state);
    return;
  }
  const int row_scale_index = tile.rows.begin % 4 + 64 * warpgroup + get_fragment_row(0),
            rhs_scale_index = get_rhs_scale_index(tile) % 4;
  Accumulator<kBlockN> total, part;
  total.clear();
  NO_UNROLL
  for (int k_block = 0; k_block < k_block_count; ++k_block) {
    smem.pipeline.wait_full(state);
    const Stage& stage = smem.stages[state.stage()];
    const Scales& scales = smem.scales[state.stage()];
    float row_scales[] = {scales.rows[row_scale_index], scales.rows[row_scale_index + 8]};
    const float rhs_scale = kScalePerColumn ? 1 : scales.columns[rhs_scale_index];
    // part = lhs @ rhs.T
    issue_wgmma<kBlockK>(part, stage.lhs.get_k_major_operand(64 * warpgroup), stage.rhs.get_k_major_operand(),
                         false);
    row_scales[0] *= rhs_scale, row_scales[1] *= rhs_scale;
    asm volatile("" : "+f"(row_scales[0]), "+f"(row_scales[1]));
    wait_wgmma<0>(part);
    if constexpr (kScalePerColumn) {
      UNROLL
      for (int column_group = 0; column_group < part.kColumnGroupCount; ++column_group) {
        const float2 pair =
            *reinterpret_cast<const float2*>(scales.columns + get_fragment_column(column_group));
        UNROLL
        for (int i = 0; i < 4; ++i) part.values[4 * column_group + i] *= i % 2 ? pair.y : pair.x;
      }
    }
    smem.pipeline.release_stage(state);
    UNROLL
    for (int i = 0; i < part.kSize; ++i)
      total.values[i] = fmaf(part.values[i], row_scales[i / 2 % 2], total.values[i]);
  }

  const int column = kBlockN * tile.n_tile;
  mark_phase(Phase::consumer_epilogue);
  Output* rows[2];
  UNROLL
  for (int thread_row = 0; thread_row < 2; ++thread_row) {
    const int row = tile.rows.begin + 64 * warpgroup + get_fragment_row(thread_row);
    rows[thread_row] =
        row < tile.rows.end
            ? params.out + int64_t(tile.get_output_index(params) * params.shape_m + row) * params.shape_n +
                  column
            : nullptr;
  }
  smem.writers[threadIdx.x / 32].write(total, {1, 1}, rows, params.shape_n - column);
}

INLINE void run(const Params& params) {
  SharedStorage& smem = get_shared_storage<SharedStorage>();
  if (threadIdx.x == 0) {
    smem.queue.init(kConsumerWarpCount);
    smem.pipeline.init(kConsumerWarpCount);
  }
  fence_barrier_init<kClusterSize>();

  const int warp = get_warp_index();
  PipelineState<kStageCount> state;
  if (warp < kConsumerWarpCount) {
    if constexpr (kWarpgroupCount > 1) allocate_registers<kWarpgroupCount == 2 ? 232 : 160>();
    smem.queue.for_each_work_tile<true>(
        [&](const WorkTile& tile) INLINE_LAMBDA { multiply_tile(params, smem, tile, warp / 4, state); });
    return;
  }
  if constexpr (kWarpgroupCount > 1) deallocate_registers<kWarpgroupCount == 2 ? 40 : 32>();
  if (warp == kConsumerWarpCount) {
    run_tile_scheduler<64>(params, smem.queue,
                           [&](const WorkTile& tile) INLINE_LAMBDA { load_tile(params, smem, tile, state); });
    if (kClusterSize > 1 && elect_one()) smem.pipeline.drain(state);
  } else if (!kIsKGrouped && warp == kConsumerWarpCount + 1) {
    zero_ungrouped_rows(params, params.out);
  }
}

}  // namespace jax_flash
