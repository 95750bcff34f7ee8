// The 16-bit grouped GEMM mainloop on sm90. It is persistent and warp-specialized.
//
// Warp roles:
//   Consumers       Two warpgroups.
//   Producer 0      Schedules tiles, and issues the TMA loads.
//   Producer 1      With kGather, multicasts the gathered rows. Otherwise it runs `idle_warp_task`.
//   Producers 2, 3  With kGather, gather the rows of lhs.
//
// It computes the transpose, result.T += rhs.T @ lhs.T, which puts a group's rows on wgmma's N axis, whose
// size each tile can choose. The consumers process alternate tiles in ping-pong order, so that one's epilogue
// overlaps the other's mainloop. With kCooperative they share one taller tile instead, which reads less from
// L2.
#pragma once

#include "arch/sm90/wgmma.cuh"
#include "common/promotion.cuh"
#include "gemm/interface.cuh"
#include "gemm/sm90_load.cuh"

namespace jax_flash {

constexpr int kWarpgroupCount = 2, kConsumerWarpCount = 4 * kWarpgroupCount,
              kThreadCount = 32 * kConsumerWarpCount + kThreadsPerWarpgroup;
// With kIsKGrouped, M is lhs's contiguous axis, so tiles must start at a cache line.
constexpr int kMAlignment = kIsKGrouped ? 64 : 16;

using Result =
    Accumulator<kBlockM>[kNSubtileCount];  // One `[64 columns, kBlockM rows]` accumulator per N subtile.

INLINE int get_first_n_subtile(int warpgroup) { return kCooperative ? warpgroup : 0; }

// An Epilogue is one warpgroup's shared-memory buffer, with the methods `prepare` and `store`.
template <class Epilogue>
struct SharedStorage {
  static constexpr int kStageCount =
      (kSmemCapacity - kWarpgroupCount * sizeof(Epilogue) - 2048) / sizeof(Stage);
  OperandPipeline<kStageCount> operands;
  Epilogue epilogues[kWarpgroupCount];
  Queue queue;
};

template <class Epilogue>
INLINE void run_consumer(const Params& params, SharedStorage<Epilogue>& smem, int warpgroup) {
  const PingPongBarrier<kCooperative ? 1 : kWarpgroupCount> pingpong(warpgroup);
  PipelineState<SharedStorage<Epilogue>::kStageCount> state;
  int tile_warpgroup = 0;
  PromotedAccumulator<kBlockM> promoted[kNSubtileCount];
  smem.queue.template for_each_work_tile<true>([&](const WorkTile& tile) INLINE_LAMBDA {
    const int k_block_count = make_warp_uniform(tile.get_k_block_count<kBlockK>());
    const bool is_assigned = kCooperative || tile_warpgroup == warpgroup;
    tile_warpgroup ^= 1;
    if (!is_assigned) return state.skip(k_block_count);

    mark_phase(Phase::consumer_gemm);
    smem.epilogues[warpgroup].prepare(params, tile, warpgroup);
    Result result;
    UNROLL
    for (int subtile = 0; subtile < kNSubtileCount; ++subtile)
      result[subtile].clear(), fence_operand(result[subtile]);
    const int rows = make_warp_uniform(tile.rows.size());
    pingpong.wait();
    dispatch_block_m<kMAlignment>(rows, [&](auto width) INLINE_LAMBDA {
      auto release_state = state;
      int k_block = 0;
      NO_UNROLL
      do {
        if (PromotedAccumulator<kBlockM>::is_due<kBlockK>(k_block)) {
          wait_wgmma<0>(result[0], result[kNSubtileCount - 1]);
          UNROLL
          for (int subtile = 0; subtile < kNSubtileCount; ++subtile)
            promoted[subtile].template promote<width>(result[subtile]), fence_operand(result[subtile]);
        }
        smem.operands.pipeline.wait_full(state);
        const Stage& stage = smem.operands.stages[state.stage()];
        // result.T += rhs.T @ lhs.T
        issue_wgmma<kBlockK, width>(result[0], stage.get_rhs_operand(get_first_n_subtile(warpgroup)),
                                    stage.get_lhs_operand(), true);
        wait_wgmma<1>();
        if (k_block > 0) smem.operands.pipeline.release_stage(release_state);
        if constexpr (!kCooperative)
          issue_wgmma<kBlockK, width>(result[kNSubtileCount - 1], stage.get_rhs_operand(1),
                                      stage.get_lhs_operand(), true);
        state.advance();
      } while (++k_block < k_block_count);
      pingpong.arrive();
      wait_wgmma<0>(result[0], result[kNSubtileCount - 1]);
      smem.operands.pipeline.release_stage(release_state);
    });
    // The columns past `width` receive unspecified values, which the epilogue does not store.
    UNROLL
    for (int subtile = 0; subtile < kNSubtileCount; ++subtile) promoted[subtile].restore(result[subtile]);
    mark_phase(Phase::consumer_epilogue);
    smem.epilogues[warpgroup].store(params, tile, result, warpgroup);
  });
}

// Without kGather, one otherwise idle producer warp of every CTA runs `idle_warp_task`.
template <class Epilogue, class IdleWarpTask>
INLINE void run_gemm(const Params& params, IdleWarpTask idle_warp_task) {
  SharedStorage<Epilogue>& smem = get_shared_storage<SharedStorage<Epilogue>>();
  static_assert(sizeof(smem) <= kSmemCapacity);
  if (threadIdx.x == 0) {
    smem.queue.init(kConsumerWarpCount + 3 * kGather);
    smem.operands.init();
  }
  fence_barrier_init<kClusterSize>();

  const int warp = get_warp_index();
  if (warp < kConsumerWarpCount) {
    allocate_registers<232>();
    run_consumer(params, smem, warp / 4);
    return;
  }
  deallocate_registers<40>();
  const int producer_warp = warp - kConsumerWarpCount;
  PipelineState<SharedStorage<Epilogue>::kStageCount> state;
  if (producer_warp == 0) {
    run_tile_scheduler<kMAlignment>(params, smem.queue, [&](const WorkTile& tile) INLINE_LAMBDA {
      smem.operands.load(params, tile, state);
    });
    if (kClusterSize > 1 && elect_one()) smem.operands.pipeline.drain(state);
  } else if constexpr (!kGather) {
    if (producer_warp == 1) idle_warp_task();
  } else if (producer_warp > 1) {
    smem.queue.template for_each_work_tile<true>(
        [&](const WorkTile& tile) INLINE_LAMBDA { smem.operands.gather(params, tile, state); });
  } else if (elect_one()) {
    smem.queue.for_each_work_tile([&](const WorkTile& tile)
                                      INLINE_LAMBDA { smem.operands.multicast_gathered_tile(tile, state); });
  }
}

}  // namespace jax_flash
