// The two ways in which an sm90 producer warpgroup loads pages.
//
// With kTmaBoxKeys, one thread per warp issues TMA loads of boxes of that many keys, each within one page.
// Otherwise all threads gather rows with `cp.async` (paged_kv.cuh). That takes many more instructions, which
// compete with the consumers for issue slots, but it supports every page size, FP8 caches and RoPE.
#pragma once

#include "arch/sm80/cp_async.cuh"
#include "arch/sm90/tma.cuh"
#include "attention/split_kv/paged_kv.cuh"
#include "attention/split_kv/tile_scheduler.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

constexpr bool kConverts = sizeof(Stored) == 1 || kRopeDim > 0;
static_assert(!(kTmaBoxKeys && kConverts));

// The cache positions of kKeyCount adjacent keys, looked up before their stage is free.
template <int kKeyCount>
struct TmaBoxes {
  static constexpr int kKeysPerBox = kTmaBoxKeys ? kTmaBoxKeys : kKeyCount, kCount = kKeyCount / kKeysPerBox;
  int starts[kCount], remaining_key_count;

  INLINE TmaBoxes(const Params& params, int batch, int key, int end) : remaining_key_count(end - key) {
    mark_phase(Phase::producer_load_operands);
    PageLookup lookups[kCount];
    UNROLL
    for (int n = 0; n < kCount; ++n)
      lookups[n] = PageLookup::start(params, batch, key + n * kKeysPerBox, end);
    UNROLL
    for (int n = 0; n < kCount; ++n) starts[n] = max(lookups[n].get_token_index(params, batch), 0);
  }

  // Loads the swizzle atoms `atoms` of `tile`, from `first_row` on. Rows past the last key are zero.
  template <class Tile>
  INLINE void load(Tile& tile, int first_row, Interval atoms, int first_column, const TensorMap& tensor_map,
                   int first_token, int head, Barrier& full_barrier) const {
    UNROLL
    for (int n = 0; n < kCount; ++n) {
      const TmaSequenceView box{tensor_map, first_token + starts[n],
                                clamp(remaining_key_count - n * kKeysPerBox, 0, kKeysPerBox)};
      UNROLL
      for (int atom = atoms.begin; atom < atoms.end; ++atom)
        box.load_box(tile.atoms[atom][first_row + n * kKeysPerBox], 0, head,
                     first_column + atom * Tile::kSwizzleAtomColumns, full_barrier);
    }
  }
};

template <int kCount, class Copy>
INLINE void start_gather(Pipeline<kCount>& pipeline, PipelineState<kCount> state, Copy copy) {
  mark_phase(Phase::producer_load_operands);
  pipeline.wait_empty(state);
  copy();
  if constexpr (!kConverts) pipeline.full_barriers[state.stage()].arrive_after_cp_async();
}

// Converts and publishes a stage, once at most kPendingCount later `cp.async` groups are incomplete.
template <int kPendingCount, int kCount, class Convert>
INLINE void finish_gather(Pipeline<kCount>& pipeline, PipelineState<kCount> state, Convert convert) {
  if constexpr (kConverts) {
    wait_cp_async<kPendingCount>();
    convert();
    pipeline.full_barriers[state.stage()].arrive();
  }
}

// The producer loop: warp 0 publishes each tile of `scheduler`, and then all four warps call `load` on it.
template <class WorkTile, int kSlotCount, class Scheduler, class MakeTile, class Load>
INLINE void run_producer(const Params& params, TileQueue<WorkTile, kSlotCount>& queue, int warp,
                         Scheduler scheduler, MakeTile make_tile, Load load) {
  if (kTmaBoxKeys && !elect_one()) return;
  PipelineState<kSlotCount> queue_state;
  const auto schedule = [&]() INLINE_LAMBDA {
    if (warp == 0 && (kTmaBoxKeys || get_lane_index() == 0)) {
      mark_phase(Phase::producer_schedule);
      if (scheduler.advance(params)) {
        queue.push(queue_state, [&](WorkTile& tile) INLINE_LAMBDA { make_tile(params, scheduler, tile); });
      } else {
        queue.close(queue_state);
      }
    }
    if constexpr (!kTmaBoxKeys) __syncwarp();
  };
  queue.template for_each_work_tile<!kTmaBoxKeys>(load, schedule);
  commit_cp_async();
  wait_cp_async<0>();
}

}  // namespace jax_flash
