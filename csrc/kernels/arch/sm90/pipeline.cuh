// Building blocks of warp specialization: mbarriers, multi-stage pipelines, the work-tile queue and
// ping-pong.
#pragma once

#include "common/cluster.cuh"
#include "common/semaphore.cuh"
#include "common/warp.cuh"

namespace jax_flash {

// Returns true in exactly one lane of a converged warp.
INLINE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// `setmaxnreg`: the producer warpgroup releases registers, which the consumer warpgroups then allocate.
template <int kRegisterCount>
INLINE void deallocate_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisterCount));
}

template <int kRegisterCount>
INLINE void allocate_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisterCount));
}

// Makes this thread's shared-memory writes visible to the async proxy (wgmma and TMA).
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An mbarrier in shared memory.
struct Barrier {
  uint64_t state;

  INLINE void init(uint32_t arrival_count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(get_smem_address(this)), "r"(arrival_count)
                 : "memory");
  }
  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(get_smem_address(this)) : "memory");
  }
  // Counts as one arrival, and orders the earlier accesses of all lanes of the warp.
  INLINE void arrive_as_warp() {
    __syncwarp();
    if (elect_one()) arrive();
  }
  // Arrives once this thread's earlier `cp.async` copies have completed.
  INLINE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(get_smem_address(this)) : "memory");
  }
  INLINE void arrive_in_peer_cta(int cta_rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map_to_peer_cta(this, cta_rank))
                 : "memory");
  }
  INLINE void arrive_expect_tx(uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.release.cta.shared::cta.b64 _, [%0], %1;" ::"r"(get_smem_address(this)),
        "r"(bytes)
        : "memory");
  }
  INLINE bool is_complete(uint32_t parity) {
    uint32_t result;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(result)
                 : "r"(get_smem_address(this)), "r"(parity)
                 : "memory");
    return result;
  }
  // Like `is_complete`, but the hardware may suspend the thread for a limited time.
  INLINE bool try_wait(uint32_t parity) {
    uint32_t result;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
        : "=r"(result)
        : "r"(get_smem_address(this)), "r"(parity)
        : "memory");
    return result;
  }
  INLINE void wait(uint32_t parity) {
    spin_until([&]() INLINE_LAMBDA { return try_wait(parity); });
  }
};

// Stores `value` to `target` in CTA `cta_rank`, and completes 4 transaction bytes on that CTA's `barrier`.
INLINE void store_to_peer_cta(int cta_rank, int& target, int value, Barrier& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   map_to_peer_cta(&target, cta_rank)),
               "r"(value), "r"(map_to_peer_cta(&barrier, cta_rank))
               : "memory");
}

// All threads of the CTA call this after one thread has initialized the barriers.
template <int kClusterSize = 1>
INLINE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if constexpr (kClusterSize == 1) {
    __syncthreads();
  } else {
    sync_cluster();
  }
}

// The stage index and phase parity of a producer or a consumer, as in CUTLASS.
template <int kStageCount>
struct PipelineState {
  static constexpr bool kPowerOfTwo = (kStageCount & (kStageCount - 1)) == 0;
  uint32_t count = 0;

  INLINE int stage() const { return kPowerOfTwo ? count % kStageCount : count - parity() * kStageCount; }
  INLINE uint32_t parity() const { return kPowerOfTwo ? count / kStageCount % 2 : count >= kStageCount; }
  INLINE void advance() { count = kPowerOfTwo || count + 1 < 2 * kStageCount ? count + 1 : 0; }
  INLINE void skip(uint32_t stage_count) { count = (count + stage_count) % (2 * kStageCount); }
};

// The full and empty barriers of a circular buffer of kStageCount stages. With multicast, the CTAs of a
// cluster write into each other's stages, so a stage is empty only when the consumers of all kClusterSize
// CTAs have released it.
template <int kStageCount, int kClusterSize = 1>
struct Pipeline {
  using State = PipelineState<kStageCount>;
  Barrier full_barriers[kStageCount], empty_barriers[kStageCount];

  INLINE void init(int consumer_warp_count, int producer_thread_count = 1) {
    for (int stage = 0; stage < kStageCount; ++stage) {
      full_barriers[stage].init(producer_thread_count);
      empty_barriers[stage].init(consumer_warp_count * kClusterSize);
    }
  }

  // Producer: waits until the stage is empty, and returns its full barrier, which now expects `bytes`.
  INLINE Barrier& acquire_stage(State state, uint32_t bytes) {
    wait_empty(state);
    full_barriers[state.stage()].arrive_expect_tx(bytes);
    return full_barriers[state.stage()];
  }

  INLINE void wait_empty(State state) { empty_barriers[state.stage()].wait(state.parity() ^ 1); }
  INLINE void wait_full(State state) { full_barriers[state.stage()].wait(state.parity()); }

  // Consumer warp: marks the stage as empty, and advances `state`.
  INLINE void release_stage(State& state) {
    if constexpr (kClusterSize == 1) {
      empty_barriers[state.stage()].arrive_as_warp();
    } else {
      __syncwarp();
      if (get_lane_index() < kClusterSize) empty_barriers[state.stage()].arrive_in_peer_cta(get_lane_index());
    }
    state.advance();
  }

  // Producer tail: waits for all stages, because a CTA must not exit while a peer may still signal its
  // barriers.
  INLINE void drain(State state) {
    for (int stage = 0; stage < kStageCount; ++stage, state.advance()) wait_empty(state);
  }
};

// Passes work tiles from the scheduler thread to the other warps of the CTA. A negative `batch` ends the
// work.
template <class WorkTile, int kSlotCount>
struct TileQueue {
  using State = PipelineState<kSlotCount>;
  WorkTile tiles[kSlotCount];
  Pipeline<kSlotCount> pipeline;

  // `make_tile` writes the tile directly in shared memory, because the scheduler thread has few registers.
  template <class MakeTile>
  INLINE const WorkTile& push(State& state, MakeTile make_tile) {
    pipeline.wait_empty(state);
    WorkTile& tile = tiles[state.stage()];
    make_tile(tile);
    pipeline.full_barriers[state.stage()].arrive();
    state.advance();
    return tile;
  }

  INLINE void close(State state) {
    push(state, [](WorkTile& tile) INLINE_LAMBDA { tile.batch = -1; });
  }

  INLINE const WorkTile& wait_tile(State state) {
    pipeline.wait_full(state);
    return tiles[state.stage()];
  }

  INLINE void release_tile(State& state) { pipeline.release_stage(state); }

  // Calls `process` on every tile. The caller is one thread, or with kIsFullWarp all lanes of a warp.
  // `before_wait` runs before each wait for a tile.
  template <bool kIsFullWarp = false, class Process, class BeforeWait = NoOp>
  INLINE void for_each_work_tile(Process process, BeforeWait before_wait = {}) {
    for (State state;;) {
      before_wait();
      const WorkTile& tile = wait_tile(state);
      if ((kIsFullWarp ? make_warp_uniform(tile.batch) : tile.batch) < 0) return;
      process(tile);
      if constexpr (kIsFullWarp) {
        release_tile(state);
      } else {
        pipeline.empty_barriers[state.stage()].arrive();
        state.advance();
      }
    }
  }
};

// Ping-pong scheduling: named barriers order the wgmma issue of the consumer warpgroups, so that the GEMMs of
// one warpgroup overlap the softmax or epilogue of the others.
template <int kWarpgroupCount>
struct PingPongBarrier {
  int warpgroup;

  INLINE explicit PingPongBarrier(int warpgroup) : warpgroup(warpgroup) {
    if (warpgroup == kWarpgroupCount - 1) arrive();
  }

  INLINE void wait() const {
    const WaitScope wait_scope(Phase::waiting_for_pingpong);
    if constexpr (kWarpgroupCount > 1)
      asm volatile("bar.sync %0, 256;" ::"r"(kPingPongBarrierBase + warpgroup) : "memory");
  }

  INLINE void arrive() const {
    const int next = kWarpgroupCount == 2              ? warpgroup ^ 1
                     : warpgroup + 1 < kWarpgroupCount ? warpgroup + 1
                                                       : 0;
    if constexpr (kWarpgroupCount > 1)
      asm volatile("bar.arrive %0, 256;" ::"r"(kPingPongBarrierBase + next) : "memory");
  }
};

}  // namespace jax_flash
