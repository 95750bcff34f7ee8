// Tile scheduling for the prefill and MLA kernels, in which an entire CTA processes each work tile.
#pragma once

#include "attention/split_kv/work_tile.cuh"
#include "common/tile_scheduler.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// TMA boxes start at multiples of their size, so that none crosses a page boundary.
INLINE Interval align_to_tma_box(Interval keys) {
  constexpr int kAlignment = kPaged && kTmaBoxKeys ? kTmaBoxKeys : 1;
  return keys.empty() ? keys : Interval{keys.begin / kAlignment * kAlignment, keys.end};
}

// Iterates over a CTA's prefill tiles, with the same methods as KvPartition. The number of CTAs is known only
// on the device, so prepare_scheduler.cuh starts the counter at that number, in place of a `static_count`.
class SplitTileScheduler {
 public:
  INLINE bool advance(const Params& params) {
    const TileScheduler scheduler{&get_scheduler_state(params).tile_counter, 0};
    work_index_ = work_index_ < 0 ? blockIdx.x : scheduler.claim();
    return work_index_ < get_prefix_sums(params, kWorkTileSum)[params.batch_size] * params.head_group_count;
  }

  INLINE SplitCoord get_coord(const Params& params) const {
    return SplitCoord::from_work_index(params, work_index_);
  }

 private:
  int work_index_ = -1;
};

// The tile loop of a CTA without producer warps. Thread 0 writes each tile of `scheduler` to `smem_tile`.
template <class WorkTile, class Scheduler, class MakeTile, class Process>
INLINE void for_each_work_tile(const Params& params, WorkTile& smem_tile, Scheduler scheduler,
                               MakeTile make_tile, Process process) {
  while (true) {
    const bool found = threadIdx.x == 0 && scheduler.advance(params);
    if (found) make_tile(params, scheduler, smem_tile);
    if (!__syncthreads_or(found)) return;
    process(smem_tile);
    __syncthreads();
  }
}

}  // namespace jax_flash
