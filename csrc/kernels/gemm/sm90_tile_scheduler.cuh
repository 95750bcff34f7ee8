// The tile scheduler warp of the sm90 GEMMs.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "common/tile_scheduler.cuh"
#include "gemm/interface.cuh"
#include "gemm/work_tile.cuh"

namespace jax_flash {

// Produces a cluster's work indices. A counter balances the load, and keeps tiles that share operands close
// in time, which L2 reuse needs. Short launches have no counter, and assign tiles round-robin.
class ClusterTileScheduler {
 public:
  static constexpr int kSlotCount = 8;

  // Passes each work index from the cluster's CTA 0 to CTA 1. Tiles of empty groups use no operand stage, so
  // only `pipeline` keeps CTA 0 from running further ahead. It uses CTA 0's empty barriers and CTA 1's full
  // barriers.
  struct BroadcastBuffer {
    Pipeline<kSlotCount> pipeline;
    int work_indices[kSlotCount];
  };

  INLINE ClusterTileScheduler(int* counter, BroadcastBuffer& broadcast)
      : counter_(counter), broadcast_(broadcast) {}

  // Runs `work` in one lane, and returns the next work index, whose atomic overlaps `work`.
  template <class Work>
  INLINE int fetch_next_index(int work_index, Work work) {
    const int cluster_count = gridDim.x / kClusterSize;
    int next = 0;
    if (elect_one()) {
      // The static count is added after `work`, since an addition here would wait for the atomic.
      const int claimed = counter_ && get_cluster_rank() == 0 ? TileScheduler{counter_, 0}.claim() : 0;
      work();
      next = counter_ ? broadcast_index(cluster_count + claimed) : work_index + cluster_count;
    }
    return __reduce_max_sync(kAllLanes, next);
  }

  // The elected lane calls this. CTA 0 must not exit while CTA 1 may still signal its barriers.
  INLINE void drain() {
    if (kClusterSize > 1 && counter_ && get_cluster_rank() == 0) broadcast_.pipeline.drain(state_);
  }

 private:
  INLINE int broadcast_index(int work_index) {
    if constexpr (kClusterSize > 1) {
      Barrier& arrived = broadcast_.pipeline.full_barriers[state_.stage()];
      int& slot = broadcast_.work_indices[state_.stage()];
      if (get_cluster_rank() == 0) {
        broadcast_.pipeline.wait_empty(state_);
        store_to_peer_cta(1, slot, work_index, arrived);
      } else {
        arrived.arrive_expect_tx(sizeof slot);
        arrived.wait(state_.parity());
        work_index = slot;
        broadcast_.pipeline.empty_barriers[state_.stage()].arrive_in_peer_cta(0);
      }
      state_.advance();
    }
    return work_index;
  }

  int* const counter_;
  BroadcastBuffer& broadcast_;
  PipelineState<kSlotCount> state_;
};

struct Queue : TileQueue<WorkTile, 4> {
  ClusterTileScheduler::BroadcastBuffer broadcast;

  INLINE void init(int consumer_warp_count) {
    pipeline.init(consumer_warp_count);
    broadcast.pipeline.init(1);
  }
};

// All lanes of one warp call this. One lane publishes each of this CTA's tiles, and calls `load` on it.
template <int kMAlignment, class Load>
INLINE void run_tile_scheduler(const Params& params, Queue& queue, Load load) {
  Queue::State queue_state;
  ClusterTileScheduler scheduler(params.tile_counter, queue.broadcast);
  TileFinder<kMAlignment> finder;
  for (int work_index = blockIdx.x / kClusterSize; finder.seek(params, work_index);) {
    work_index = scheduler.fetch_next_index(work_index, [&]() INLINE_LAMBDA {
      mark_phase(Phase::producer_load_operands);
      load(queue.push(queue_state, [&](WorkTile& tile) INLINE_LAMBDA { tile = finder.get_tile(params); }));
    });
  }
  if (elect_one()) queue.close(queue_state), scheduler.drain();
}

}  // namespace jax_flash
