// Kernel: the attention backward pass on `mma.sync`. It is persistent, and all eight warps copy and compute.
//
// A CTA keeps one KV block in shared memory. Each iteration processes one block of queries of one head, in
// two phases with a barrier between them, while `cp.async` loads the next Q and dO:
//
//   1. All warps:   S.T = K @ Q.T and dP.T = V @ dO.T. P.T and dS.T go to shared memory.
//   2. Warps 0-3:   dV += P.T @ dO
//      Warps 4-7:   dK += dS.T @ Q
//      All warps:   dQ = dS @ K, which is added atomically to dq_accum. postprocess.cuh converts that.
#pragma once

#include "arch/sm80/cp_async.cuh"
#include "arch/sm80/tile_copy.cuh"
#include "attention/backward/interface.cuh"
#include "attention/backward/score_gradients.cuh"
#include "attention/backward/sm80_warp_layout.cuh"
#include "common/semaphore.cuh"

namespace jax_flash {

constexpr int kThreadCount = 32 * kConsumerWarpCount;
constexpr int kQueryWarpCount = kBlockQueries / kWarpQueries;
constexpr int kKeyTilesPerWarp = ceil_div(kBlockKeys / 16 * kQueryWarpCount, kConsumerWarpCount);
constexpr int kScoreWarpCount = kBlockKeys / 16 / kKeyTilesPerWarp * kQueryWarpCount;

using Copy = TileCopy<kThreadCount>;
using DkvLayout = WarpLayout<kBlockKeys, (kHeadDim > kValueDim ? kHeadDim : kValueDim), 4>;
using QueryTile = SharedTile<Element, kBlockQueries, kHeadDim>;
using DOutTile = SharedTile<Element, kBlockQueries, kValueDim>;
using KeyTile = SharedTile<Element, kBlockKeys, kHeadDim>;
using ValueTile = SharedTile<Element, kBlockKeys, kValueDim>;
using ScoreTile = SharedTile<Element, kBlockKeys, 2 * kBlockQueries>;  // It holds P.T, and then dS.T.
constexpr int kFirstDsTile = kBlockQueries / 16;

template <int kCount>
struct Buffers {
  KeyTile k;
  ValueTile v;
  QueryTile q[kCount];
  DOutTile d_out[kCount];
  ScoreTile scores;
  Statistics statistics[kCount];
  RelativeTable tables[kConsumerWarpCount];
  WorkTile tile;
};

constexpr int kStageCount = sizeof(Buffers<2>) <= kSmemCapacity ? 2 : 1;
using SharedStorage = Buffers<kStageCount>;
constexpr int kSmemBytes = sizeof(SharedStorage);
static_assert(kSmemBytes <= kSmemCapacity);

struct Iteration {
  int block, head;
};

class BackwardMainloopSm80 {
 public:
  INLINE BackwardMainloopSm80(const Params& params, SharedStorage& smem)
      : params_(params), smem_(smem), warp_(get_warp_index()) {}

  // The next tile's operands load while this tile's gradients are stored.
  INLINE void run() {
    WorkTile& tile = smem_.tile;
    for (bool has_tile = start_next_tile(tile); has_tile;) {
      for (auto& part : dk_or_dv_) part.clear();
      run_mainloop(tile);
      score_gradient_.finish_tile(params_);
      const WorkTile finished = tile;
      __syncthreads();
      has_tile = start_next_tile(tile);
      store_dk_dv(finished);
    }
  }

 private:
  INLINE bool computes_dk() const { return warp_ >= 4; }  // The other warps compute dV.

  INLINE bool start_next_tile(WorkTile& tile) {
    mark_phase(Phase::consumer_prologue);
    const TileOrder order = make_tile_order(params_);
    const int work_index = threadIdx.x == 0 ? make_tile_scheduler(params_).claim() : order.get_tile_count();
    if (work_index < order.get_tile_count()) make_work_tile(params_, order, work_index, tile);
    if (!__syncthreads_or(work_index < order.get_tile_count())) return false;
    if (tile.query_block_count == 0) return true;
    const auto start_copy = [&](auto& target, const Element* source, int batch_row, int dim) INLINE_LAMBDA {
      Copy::copy_rows_async(
          target,
          source + (int64_t(tile.get_key_extent(params_, batch_row).start) * params_.kv_head_count +
                    tile.kv_head) *
                       dim,
          params_.kv_head_count * dim, tile.first_row, tile.mask_bounds.kv_length);
    };
    start_copy(smem_.k, params_.k, params_.k_batch(tile.batch), kHeadDim);
    start_copy(smem_.v, params_.v, params_.v_batch(tile.batch), kValueDim);
    start_query_copy(tile, {tile.last_query_block, tile.get_first_head(params_)},
                     tile.query_block_count * params_.heads_per_split % kStageCount);
    return true;
  }

  INLINE void start_query_copy(const WorkTile& tile, Iteration iteration, int stage) {
    const auto start_copy = [&](auto& target, const Element* source, int batch_row, int dim) INLINE_LAMBDA {
      Copy::copy_rows_async(
          target,
          source + (int64_t(tile.get_query_extent(params_, batch_row).start) * params_.head_count +
                    iteration.head) *
                       dim,
          params_.head_count * dim, iteration.block * kBlockQueries, tile.mask_bounds.q_length);
    };
    start_copy(smem_.q[stage], params_.q, params_.q_batch(tile.batch), kHeadDim);
    start_copy(smem_.d_out[stage], params_.d_out, params_.d_out_batch(tile.batch), kValueDim);
    const Statistics* const statistics =
        reinterpret_cast<const Statistics*>(params_.statistics) + get_query_tile(tile, iteration);
    if (threadIdx.x < sizeof(Statistics) / 16) {
      cp_async_zfill(get_smem_address(&smem_.statistics[stage]) + 16 * threadIdx.x,
                     reinterpret_cast<const uint4*>(statistics) + threadIdx.x, true);
    }
    commit_cp_async();
  }

  INLINE int get_query_tile(const WorkTile& tile, Iteration iteration) const {
    return tile.get_query_tile(params_, iteration.block, iteration.head);
  }

  // A next iteration must exist.
  INLINE Iteration get_next_iteration(const WorkTile& tile, Iteration iteration) const {
    const int first_head = tile.get_first_head(params_);
    if (iteration.head + 1 < first_head + params_.heads_per_split)
      return {iteration.block, iteration.head + 1};
    return {tile.find_previous_query_block(params_, iteration.block), first_head};
  }

  INLINE void run_mainloop(const WorkTile& tile) {
    Iteration iteration{make_warp_uniform(tile.last_query_block),
                        make_warp_uniform(tile.get_first_head(params_))};
    using Promoted = PromotedAccumulator<8 * DkvLayout::Part::kColumnGroupCount>;
    Promoted promoted[DkvLayout::kMmaTilesPerWarp];
    NO_UNROLL
    for (uint32_t remaining_count = make_warp_uniform(tile.query_block_count) * params_.heads_per_split;
         remaining_count > 0; --remaining_count) {
      const int stage = remaining_count % kStageCount;
      wait_cp_async<0>();
      __syncthreads();
      // One warpgroup issues its copies before phase 1 and the other after it, which keeps the tensor cores
      // busy.
      const bool prefetches = kStageCount == 2 && remaining_count > 1;
      if (prefetches && !computes_dk())
        start_query_copy(tile, get_next_iteration(tile, iteration), stage ^ 1);
      if (kScoreWarpCount == kConsumerWarpCount || warp_ < kScoreWarpCount)
        compute_score_gradients(tile, iteration, stage);
      if (prefetches && computes_dk()) start_query_copy(tile, get_next_iteration(tile, iteration), stage ^ 1);
      __syncthreads();
      accumulate_dk_dv(stage);
      if (kStageCount == 1 && remaining_count > 1)
        __syncthreads(), start_query_copy(tile, get_next_iteration(tile, iteration), 0);
      accumulate_dq(tile, iteration);
      if (remaining_count > 1) iteration = get_next_iteration(tile, iteration);
      if (Promoted::is_due<kBlockQueries>(remaining_count - 1)) {
        UNROLL
        for (int m = 0; m < DkvLayout::kMmaTilesPerWarp; ++m) promoted[m].promote(dk_or_dv_[m]);
      }
    }
    UNROLL
    for (int m = 0; m < DkvLayout::kMmaTilesPerWarp; ++m) promoted[m].restore(dk_or_dv_[m]);
  }

  INLINE void compute_score_gradients(const WorkTile& tile, Iteration iteration, int stage) {
    const int key_tile = warp_ / kQueryWarpCount * kKeyTilesPerWarp,
              query_tile = warp_ % kQueryWarpCount * kWarpQueries / 16;
    mark_phase(Phase::consumer_qk_gemm);
    Scores p[kKeyTilesPerWarp] = {}, d_p[kKeyTilesPerWarp] = {};
    // S.T = K @ Q.T and dP.T = V @ dO.T
    accumulate_mma<kHeadDim>(p, SmemFragmentLoader<KeyTile, false>(smem_.k, key_tile),
                             SmemFragmentLoader<QueryTile, false>(smem_.q[stage], query_tile));
    accumulate_mma<kValueDim>(d_p, SmemFragmentLoader<ValueTile, false>(smem_.v, key_tile),
                              SmemFragmentLoader<DOutTile, false>(smem_.d_out[stage], query_tile));
    mark_phase(Phase::consumer_softmax);
    const WarpRowStatistics statistics(smem_.statistics[stage], 16 * query_tile);
    const int first_query = iteration.block * kBlockQueries + 16 * query_tile,
              first_key = tile.first_row + 16 * key_tile;
    const Interval unmasked =
        tile.mask_bounds.get_unmasked_query_range(make_interval(first_key, 16 * kKeyTilesPerWarp));
    UNROLL
    for (int m = 0; m < kKeyTilesPerWarp; ++m) {
      const WarpScoreBlock block{params_,
                                 tile,
                                 smem_.tables[warp_],
                                 nullptr,
                                 iteration.head,
                                 first_query,
                                 first_key + 16 * m,
                                 tile.is_partial(params_, iteration.block),
                                 unmasked.contains(make_interval(first_query, kWarpQueries))};
      if constexpr (kHasMods)
        __syncwarp();  // Stops ptxas from interleaving the MMA tiles, which would spill.
      block.fill_table();
      score_gradient_.prefetch(statistics);
      score_gradient_.compute_p_and_ds(block, statistics, tile.scale, p[m], d_p[m], NoOp{});
      store_fragments(smem_.scores, key_tile + m, query_tile, p[m]);
      store_fragments(smem_.scores, key_tile + m, kFirstDsTile + query_tile, d_p[m]);
    }
  }

  INLINE void accumulate_dk_dv(int stage) {
    mark_phase(Phase::consumer_dkv_gemm);
    const DkvLayout layout{warp_ % 4};
    if (computes_dk()) {
      // dK += dS.T @ Q
      accumulate_mma<kBlockQueries, DkvLayout::get_columns_per_warp(kHeadDim)>(
          dk_or_dv_, SmemFragmentLoader<ScoreTile, false>(smem_.scores, layout.get_row_tile(), kFirstDsTile),
          SmemFragmentLoader<QueryTile, true, DkvLayout::Columns>(smem_.q[stage], layout.get_column_tile()));
    } else {
      // dV += P.T @ dO
      accumulate_mma<kBlockQueries, DkvLayout::get_columns_per_warp(kValueDim)>(
          dk_or_dv_, SmemFragmentLoader<ScoreTile, false>(smem_.scores, layout.get_row_tile()),
          SmemFragmentLoader<DOutTile, true, DkvLayout::Columns>(smem_.d_out[stage],
                                                                 layout.get_column_tile()));
    }
  }

  // dQ = dS @ K. With `is_deterministic`, each warp waits for the previous KV block, and then signals the
  // semaphore.
  INLINE void accumulate_dq(const WorkTile& tile, Iteration iteration) {
    mark_phase(Phase::consumer_dq_gemm);
    // With mods, no registers are free for addresses that the compiler would hoist out of the mainloop.
    const DqLayout layout{kHasMods ? int(prevent_hoisting(warp_)) : warp_};
    DqLayout::Part dq[DqLayout::kMmaTilesPerWarp] = {};
    accumulate_mma<kBlockKeys>(
        dq, SmemFragmentLoader<ScoreTile, true>(smem_.scores, kFirstDsTile + layout.get_row_tile()),
        SmemFragmentLoader<KeyTile, true, DqLayout::Columns>(smem_.k, layout.get_column_tile()));
    if (!DqLayout::needs_dq_accum(params_, tile))
      return layout.store_dq(params_, dq, tile, tile.batch, iteration.head, iteration.block);

    int* const semaphore = params_.counters + get_query_tile(tile, iteration);
    int target = 0;
    if (params_.is_deterministic) {
      target = tile.get_semaphore_target(
          params_, iteration.block, tile.get_reduction_position(params_, iteration.block, iteration.head));
      spin_until([&]() INLINE_LAMBDA {
        return make_warp_uniform(load_semaphore(semaphore)) >= kConsumerWarpCount * target;
      });
    }
    layout.for_each_accum_element(dq, tile.get_dq_accum_tile(params_, iteration.block, iteration.head),
                                  [](float term, float* sum) INLINE_LAMBDA { reduce_add_global(sum, term); });
    if (params_.is_deterministic) {
      __syncwarp();
      if (get_lane_index() == 0) signal_semaphore(semaphore, tile.key_block + 1 - target);
    }
  }

  INLINE void store_dk_dv(const WorkTile& tile) {
    const bool has_total =
        reduce_over_splits(params_, tile, [&](ReductionPosition position, float* dkv_accum) INLINE_LAMBDA {
          constexpr int kPartElements = DkvLayout::Part::kSize * kThreadsPerWarpgroup;
          static_assert(2 * DkvLayout::kMmaTilesPerWarp * kPartElements <= kBlockKeys * kDkvColumns);
          UNROLL
          for (int m = 0; m < DkvLayout::kMmaTilesPerWarp; ++m)
            PartialAccumulator{dkv_accum + (2 * m + computes_dk()) * kPartElements}.accumulate_partial(
                position, dk_or_dv_[m]);
        });
    if (!has_total) return;
    const int dim = computes_dk() ? kHeadDim : kValueDim;
    DkvLayout{warp_ % 4}.store(dk_or_dv_, computes_dk() ? tile.scale : 1,
                               (computes_dk() ? params_.dk : params_.dv) + tile.kv_head * dim,
                               tile.get_key_extent(params_, tile.batch), tile.first_row,
                               params_.kv_head_count * dim, dim);
  }

  const Params& params_;
  SharedStorage& smem_;
  const int warp_;
  ScoreGradient score_gradient_;
  DkvLayout::Part dk_or_dv_[DkvLayout::kMmaTilesPerWarp];
};

INLINE void run(const Params& params) {
  BackwardMainloopSm80(params, get_shared_storage<SharedStorage>()).run();
}

}  // namespace jax_flash
