// Kernel: stream-K decode attention, between prepare_scheduler.cuh and combine.cuh.
//
// Each warp is an independent worker that never waits for another warp. It runs decode_mainloop.cuh on one
// partition of the batch's keys at a time.
#pragma once

#include "attention/split_kv/decode_interface.cuh"
#include "attention/split_kv/decode_mainloop.cuh"
#include "common/global_store.cuh"
#include "common/pdl.cuh"
#include "common/tile_scheduler.cuh"

namespace jax_flash {

// A warp's scheduler state. It lives in shared memory because Q and O take all registers at head dimension
// 256.
struct WarpState {
  int work_index;
  KvPartition partition;
  SplitCoord coord;
};

struct SharedStorage {
  Stage stages[kWarpCount][2];
  RowWriter<4> writers[kWarpCount];
  WarpState warp_states[kWarpCount];
};

constexpr int kSmemBytes = sizeof(SharedStorage);
static_assert(kSmemBytes <= kSmemCapacity);

INLINE void process_kv_partition(const Params& params, SharedStorage& smem, int warp, uint32_t work_index) {
  WarpState& warp_state = smem.warp_states[warp];
  for (KvPartition partition(params, work_index / params.head_group_count); partition.advance(params);
       partition = warp_state.partition, work_index = warp_state.work_index) {
    const SplitCoord coord =
        partition.get_coord(params, work_index % params.head_group_count * params.packed_head_count, 0);
    const SequenceInfo& sequence = get_sequence_info(params, coord.batch);
    const Interval keys =
        partition.get_key_range(params, get_decode_key_range(params, sequence, coord.head), kBlockKeys);
    __syncwarp();
    if (get_lane_index() == 0) warp_state = {int(work_index), partition, coord};
    __syncwarp();
    DecodeMainloop(params, warp_state.coord, sequence, keys)
        .run(smem.stages[warp], [&](Accumulator<kValueDim>& out, const Softmax& softmax) INLINE_LAMBDA {
          const SplitCoord& coord = warp_state.coord;
          const SequenceInfo& sequence = get_sequence_info(params, coord.batch);
          const QueryRow rows[] = {coord.get_row(params, get_lane_index() / 4),
                                   coord.get_row(params, get_lane_index() / 4 + 8)};
          store_rows(params, smem.writers[warp], coord.get_destination(params, sequence), coord.batch,
                     sequence.mask_bounds.q_length, rows, out, softmax.finalize_rows());
        });
  }
}

// When this kernel overlaps a prefill, only some of its CTAs are resident at first. `static_work_count` is
// then 0, so that all work comes from the counter, and the prefill has already waited for the scheduler
// metadata.
INLINE void run(const Params& params) {
  if (params.static_work_count) wait_grid_dependency();
  launch_dependents(params);
  const int warp = get_warp_index();
  const auto get_work_count = [&]() INLINE_LAMBDA {
    return ceil_div(get_prefix_sums(params, kDecodeCostSum)[params.batch_size],
                    get_scheduler_state(params).cost_per_partition) *
           params.head_group_count;
  };
  const TileScheduler scheduler{&get_scheduler_state(params).partition_counter, params.static_work_count};
  for (int work_index = params.static_work_count ? blockIdx.x * kWarpCount + warp : scheduler.claim_as_warp();
       work_index < get_work_count(); work_index = scheduler.claim_as_warp()) {
    process_kv_partition(params, get_shared_storage<SharedStorage>(), warp, work_index);
    if (params.static_work_count >= get_work_count()) break;
  }
  if (blockIdx.x == gridDim.x - 1) wait_grid_dependency();  // This launch must end after the prefill.
}

}  // namespace jax_flash
