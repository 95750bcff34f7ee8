// Loads the operands of the 16-bit sm90 GEMM into shared memory: with TMA, or for a gathered lhs with
// `cp.async`.
//
// The CTAs of a cluster need the same lhs tile. Each loads kRowsPerCta of its rows, and multicasts them.
#pragma once

#include "arch/sm80/cp_async.cuh"
#include "arch/sm90/tma.cuh"
#include "gemm/epilogue_op.cuh"
#include "gemm/interface.cuh"
#include "gemm/sm90_tile_scheduler.cuh"

namespace jax_flash {

constexpr int kBlockK = 64;
constexpr bool kCooperative = kNSubtileCount == 1;

// lhs keeps its global-memory layout, in which the groups partition its rows. Those are M, or with
// kIsKGrouped K.
using LhsTile = SharedTile<Element, kIsKGrouped ? kBlockK : kBlockM, kIsKGrouped ? kBlockM : kBlockK>;
using RhsTile = SharedTile<Element, 64, 64>;
constexpr int kRowsPerCta = (kIsKGrouped ? kBlockK : kBlockM) / kClusterSize;

struct Stage {
  RhsTile rhs[2];  // The tile's two N subtiles.
  LhsTile lhs;

  INLINE auto get_rhs_operand(int subtile) const {
    if constexpr (kTransposedRhs)
      return rhs[subtile].get_k_major_operand();
    else
      return rhs[subtile].get_mn_major_operand();
  }
  INLINE auto get_lhs_operand() const {
    if constexpr (kIsKGrouped)
      return lhs.get_mn_major_operand();
    else
      return lhs.get_k_major_operand();
  }
  INLINE uint8_t* get_cta_lhs(int atom) { return lhs.atoms[atom][get_cluster_rank() * kRowsPerCta]; }
};

// These locate a tile in the stored lhs: its rows, and where this CTA's part of one k-block starts.
INLINE Interval get_lhs_rows(const WorkTile& tile) { return kIsKGrouped ? tile.k_range : tile.rows; }
INLINE int get_lhs_row_count(const Params& params) { return kIsKGrouped ? params.shape_k : params.shape_m; }
INLINE int get_cta_row(int k_block) {
  return (kIsKGrouped ? k_block * kBlockK : 0) + get_cluster_rank() * kRowsPerCta;
}
INLINE int get_lhs_column(const WorkTile& tile, int k_block) {
  return kIsKGrouped ? tile.rows.begin : k_block * kBlockK;
}

template <int kStageCount>
struct OperandPipeline {
  static constexpr int kGatherThreadCount = 64;
  using State = PipelineState<kStageCount>;
  Stage stages[kStageCount];
  Pipeline<kStageCount, kClusterSize> pipeline;
  Barrier gather_barriers[kStageCount];

  INLINE void init() {
    pipeline.init(kCooperative ? 8 : 4, 1 + kGather);
    for (Barrier& barrier : gather_barriers) barrier.init(kGatherThreadCount);
  }

  // One thread calls this to issue all TMA loads of `tile`.
  INLINE void load(const Params& params, const WorkTile& tile, State& state) {
    const Interval rows = get_lhs_rows(tile);
    const TmaSequenceView lhs{
        params.lhs, params.lhs_batch(tile.batch) * get_lhs_row_count(params) + rows.begin, rows.size()};
    const int rhs_rows = kTransposedRhs ? get_rhs_width(params) : tile.k_range.size();
    const int rhs_start = kIsKGrouped ? params.rhs_batch(tile.batch) * params.shape_k + rows.begin
                                      : tile.get_weight_index(params) * rhs_rows;
    const TmaSequenceView rhs{params.rhs, rhs_start, rhs_rows};
    const int k_block_count = tile.get_k_block_count<kBlockK>(),
              columns[] = {get_rhs_column(params, tile, 0), get_rhs_column(params, tile, 1)};
    NO_UNROLL
    for (int k_block = 0; k_block < k_block_count; ++k_block, state.advance()) {
      Stage& stage = stages[state.stage()];
      Barrier& full_barrier =
          pipeline.acquire_stage(state, sizeof(Stage) - kGather * sizeof(LhsTile) / kClusterSize);
      UNROLL
      for (int subtile = 0; subtile < 2; ++subtile) {
        const int k = k_block * kBlockK;
        rhs.load_box(&stage.rhs[subtile], kTransposedRhs ? columns[subtile] : k, 0,
                     kTransposedRhs ? k : columns[subtile], full_barrier);
      }
      UNROLL
      for (int atom = 0; atom < (kGather ? 0 : LhsTile::kSwizzleAtomCount); ++atom) {
        lhs.load_box<kClusterSize>(stage.get_cta_lhs(atom), get_cta_row(k_block), 0,
                                   get_lhs_column(tile, k_block) + 64 * atom, full_barrier);
      }
    }
  }

  // kGatherThreadCount threads call this, eight per row. Row `r` of lhs is row `gather_indices[r]` of
  // `gather_source`.
  INLINE void gather(const Params& params, const WorkTile& tile, State& state) {
    mark_phase(Phase::producer_load_operands);
    constexpr int kPassCount = kRowsPerCta / 8;
    const int thread_row = threadIdx.x % kGatherThreadCount / 8, thread_chunk = threadIdx.x % 8;
    const int width = kIsKGrouped ? params.shape_m : params.shape_k, rows = get_lhs_rows(tile).size();
    const int* const gather_indices =
        params.gather_indices + tile.batch * get_lhs_row_count(params) + get_lhs_rows(tile).begin;
    // An index load returns only after the `cp.async` copies that precede it. With kIsKGrouped the rows
    // change with every k-block, so a warp loads its four indices per pass for eight k-blocks at once.
    int loaded_indices[kPassCount];
    NO_UNROLL
    for (int k_block = 0, k_block_count = make_warp_uniform(tile.get_k_block_count<kBlockK>());
         k_block < k_block_count; ++k_block, state.advance()) {
      if (kIsKGrouped ? k_block % 8 == 0 : k_block == 0) {
        const int first = kIsKGrouped ? get_cta_row(k_block + get_lane_index() / 4) + thread_row / 4 * 4 +
                                            get_lane_index() % 4
                                      : get_cta_row(0) + thread_row;
        UNROLL
        for (int pass = 0; pass < kPassCount; ++pass)
          loaded_indices[pass] = first + 8 * pass < rows ? __ldg(gather_indices + first + 8 * pass) : -1;
      }
      int source_rows[kPassCount];
      UNROLL
      for (int pass = 0; pass < kPassCount; ++pass)
        source_rows[pass] = kIsKGrouped
                                ? shuffle_from_lane(loaded_indices[pass], k_block % 8 * 4 + thread_row % 4)
                                : loaded_indices[pass];
      pipeline.wait_empty(state);
      UNROLL
      for (int atom = 0; atom < LhsTile::kSwizzleAtomCount; ++atom) {
        const int column = get_lhs_column(tile, k_block) + 64 * atom + 8 * thread_chunk;
        const uint32_t target = get_smem_address(stages[state.stage()].get_cta_lhs(atom)) + 128 * thread_row +
                                16 * (thread_chunk ^ thread_row);
        UNROLL
        for (int pass = 0; pass < kPassCount; ++pass) {
          cp_async_zfill(target + 1024 * pass,
                         params.gather_source + column + int64_t(source_rows[pass]) * width,
                         source_rows[pass] >= 0 && column < width);
        }
      }
      gather_barriers[state.stage()].arrive_after_cp_async();
    }
  }

  // One thread calls this. It makes each gathered part visible to wgmma, and copies it to the cluster's other
  // CTA.
  INLINE void multicast_gathered_tile(const WorkTile& tile, State& state) {
    NO_UNROLL
    for (int remaining_count = tile.get_k_block_count<kBlockK>(); remaining_count > 0;
         --remaining_count, state.advance()) {
      gather_barriers[state.stage()].wait(state.parity());
      fence_async_proxy();
      Barrier& full_barrier = pipeline.full_barriers[state.stage()];
      UNROLL
      for (int atom = 0; atom < (kClusterSize - 1) * LhsTile::kSwizzleAtomCount; ++atom) {
        copy_to_peer_cta(stages[state.stage()].get_cta_lhs(atom), 128 * kRowsPerCta, get_cluster_rank() ^ 1,
                         full_barrier);
      }
      full_barrier.arrive();
    }
  }
};

}  // namespace jax_flash
