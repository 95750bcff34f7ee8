// The producer warpgroup of the dense forward pass on sm90. sm90.cuh describes the warp roles.
#pragma once

#include "attention/forward/sm90_smem.cuh"
#include "attention/forward/tile_scheduler.cuh"
#include "attention/sm90_bias.cuh"
#include "common/tile_scheduler.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

constexpr int kProducerRegisterCount = kWarpgroupCount == 3                       ? 32
                                       : kHasMask || kBiasStageCount || kIsVarlen ? 40
                                                                                  : 24;

template <class Visit>
INLINE void for_each_kv_block(const Params& params, const WorkTile& tile, Visit visit) {
  KvBlockIterator blocks(params, tile);
  NO_UNROLL
  do {
    visit(blocks.key, blocks.is_partial());
  } while (blocks.advance());
}

// Claims the next tile only after issuing the current tile's K loads, which keeps the CTAs balanced.
INLINE void schedule_and_load_keys(const Params& params, SharedStorage& smem) {
  const TileOrder order = make_tile_order(params);
  Queue::State queue_state;
  PipelineState<kStageCount> state;
  const TileScheduler scheduler{params.tile_counter, int(gridDim.x)};
  for (int work_index = blockIdx.x; work_index < order.get_tile_count();
       work_index = scheduler.counter ? scheduler.claim() : scheduler.static_count) {
    mark_phase(Phase::producer_schedule);
    if (kMergesState && is_fully_masked(params, order[work_index].batch_head)) continue;
    const WorkTile& tile = smem.queue.push(
        queue_state, [&](WorkTile& next) INLINE_LAMBDA { make_work_tile(params, order, work_index, next); });
    const TmaSequenceView keys{params.k, tile.first_key, tile.mask_bounds.kv_length};
    const int head = uint32_t(tile.head) / params.gqa_group_size;
    for_each_kv_block(params, tile, [&](int key, bool is_partial) INLINE_LAMBDA {
      mark_phase(Phase::producer_load_k);
      if constexpr (kHasMask) {
        smem.k_pipeline.wait_empty(state);
        smem.block_infos[state.stage()] = {key, is_partial};
      }
      keys.load(smem.k[state.stage()], key, head, smem.k_pipeline.acquire_stage(state, sizeof(KeyTile)));
      state.advance();
    });
  }
  smem.queue.close(queue_state);
}

// In FP8, each head's V is a separate `[dim, keys]` matrix, which transpose_values.cuh has written.
INLINE void load_values(const Params& params, SharedStorage& smem) {
  PipelineState<kStageCount> state;
  smem.queue.for_each_work_tile([&](const WorkTile& tile) INLINE_LAMBDA {
    const int head = uint32_t(tile.head) / params.gqa_group_size;
    const int start =
        kFp8 ? (params.v_batch(tile.batch) * params.kv_head_count + head) * kValueDim : tile.first_value;
    for_each_kv_block(params, tile, [&](int key, bool) INLINE_LAMBDA {
      mark_phase(Phase::producer_load_v);
      const TmaSequenceView values{
          params.v, start,
          kFp8 ? kValueDim * (key < tile.mask_bounds.kv_length) : tile.mask_bounds.kv_length};
      Barrier& full_barrier = smem.v_pipeline.acquire_stage(state, sizeof(ValueTile));
      values.load(smem.v[state.stage()], kFp8 ? 0 : key, kFp8 ? 0 : head, full_barrier,
                  kFp8 ? tile.first_value + key : 0);
      state.advance();
    });
  });
}

template <class Parameters, class Storage>
INLINE void load_bias(const Parameters& params, Storage& smem) {
  BiasPipeline::State state;
  smem.queue.for_each_work_tile([&](const WorkTile& tile) INLINE_LAMBDA {
    const TmaSequenceView bias = make_bias_view(params, tile.batch, tile.head, tile.mask_bounds.q_length);
    for_each_kv_block(params, tile, [&](int key, bool) INLINE_LAMBDA {
      NO_UNROLL
      for (int warpgroup = 0; warpgroup < kWarpgroupCount; ++warpgroup) {
        Barrier& full_barrier = smem.bias_pipelines[warpgroup].acquire_stage(state, sizeof(BiasTile));
        bias.load(smem.bias[warpgroup][state.stage()], tile.get_first_token(params, warpgroup), 0,
                  full_barrier, key);
      }
      state.advance();
    });
  });
}

template <class Mainloop, class Storage = SharedStorage>
INLINE void run_forward(const Params& params) {
  Storage& smem = get_shared_storage<Storage>();
  smem.init(params, 2 + (kBiasStageCount > 0), 1);
  dispatch_warp_roles<Mainloop, kProducerRegisterCount>(params, smem, [&](int producer_warp) INLINE_LAMBDA {
    if (!elect_one()) return;
    if (producer_warp == 0) {
      schedule_and_load_keys(params, smem);
    } else if (producer_warp == 1) {
      load_values(params, smem);
    } else if (producer_warp == 2) {
      PipelineState<kQueryStageCount> state;
      smem.queue.for_each_work_tile([&](const WorkTile& tile) INLINE_LAMBDA {
        load_queries(params, smem, tile, state), state.advance();
      });
    } else if constexpr (kBiasStageCount > 0) {
      load_bias(params, smem);
    }
  });
}

}  // namespace jax_flash
