// Kernel: split-KV and paged prefill on sm90. It is persistent and warp-specialized.
//
// The consumers run forward/sm90_mainloop.cuh on the work tiles of prepare_scheduler.cuh. Producer warp 0
// also schedules the tiles, and warp 3 also loads Q. With kTmaBoxKeys, warps 0 and 1 load K and warps 2 and 3
// load V. Otherwise all four gather both: see sm90_producer.cuh.
#pragma once

#include "arch/sm80/cp_async.cuh"
#include "attention/forward/sm90_mainloop.cuh"
#include "attention/split_kv/prefill_interface.cuh"
#include "attention/split_kv/prefill_tile.cuh"
#include "attention/split_kv/sm90_producer.cuh"
#include "common/pdl.cuh"

namespace jax_flash {

constexpr int kKeysPerWarp = kBlockKeys / 4;

// Loads one half of the rows of every K or V block of `tile` with TMA.
template <class Buffer>
INLINE void load_kv_blocks(const Params& params, const WorkTile& tile, int row_half,
                           const TensorMap& tensor_map, int first_token, Buffer (&buffers)[kStageCount],
                           Pipeline<kStageCount>& pipeline, PipelineState<kStageCount>& state) {
  const int kv_head = uint32_t(tile.head) / params.gqa_group_size, first_row = row_half * kBlockKeys / 2;
  NO_UNROLL
  for (int key = tile.last_key + first_row, remaining_count = tile.kv_block_count; remaining_count > 0;
       --remaining_count, key = tile.get_next_key(key - first_row) + first_row, state.advance()) {
    const TmaBoxes<kBlockKeys / 2> boxes(params, tile.batch, key, tile.key_end);
    boxes.load(buffers[state.stage()], first_row, {0, Buffer::kSwizzleAtomCount}, 0, tensor_map, first_token,
               kv_head, pipeline.acquire_stage(state, sizeof(Buffer) / 2));
  }
}

INLINE void load_tile(const Params& params, SharedStorage& smem, const WorkTile& tile, int warp,
                      PipelineState<kStageCount>& state, PipelineState<kQueryStageCount>& q_state) {
  const SequenceInfo& sequence = get_sequence_info(params, tile.batch);
  if (warp == 3) load_queries(params, smem, tile, q_state), q_state.advance();
  if (warp < 2) {
    load_kv_blocks(params, tile, warp, params.k_map, sequence.first_key, smem.k, smem.k_pipeline, state);
  } else {
    load_kv_blocks(params, tile, warp - 2, params.v_map, sequence.first_value, smem.v, smem.v_pipeline,
                   state);
  }
}

// Each warp gathers a quarter of the rows. V trails K by one block, which is the order in which the consumers
// need them. Each is converted while the other's copy is in flight.
INLINE void gather_tile(const Params& params, SharedStorage& smem, const WorkTile& tile, int warp,
                        PipelineState<kStageCount>& k_state, PipelineState<kStageCount>& v_state,
                        PipelineState<kQueryStageCount>& q_state) {
  const int batch = make_warp_uniform(tile.batch), first_row = warp * kKeysPerWarp;
  const PagedKv kv(params, get_sequence_info(params, tile.batch), tile.head);
  const auto start_page_lookup = [&](int key) INLINE_LAMBDA {
    return PagedKv::start_lookup<kKeysPerWarp>(params, batch, key, tile.key_end);
  };
  const int block_count = make_warp_uniform(tile.kv_block_count);
  int key = make_warp_uniform(tile.last_key) + first_row, previous_index;
  PageLookup next = start_page_lookup(key);
  const auto get_key_rows = [&]() INLINE_LAMBDA {
    return WarpKvRows<Stored, kKeysPerWarp, kHeadDim, KeyTile>{smem.k[k_state.stage()], first_row};
  };
  const auto get_value_rows = [&]() INLINE_LAMBDA {
    return WarpKvRows<Stored, kKeysPerWarp, kValueDim, ValueTile>{smem.v[v_state.stage()], first_row};
  };
  NO_UNROLL
  for (int block = 0; block <= block_count + 1; ++block) {
    const int next_key = tile.get_next_key(key - first_row) + first_row;
    const int index = next.get_token_index(params, batch);
    if (block + 1 < block_count) next = start_page_lookup(next_key);
    if (block < block_count)
      start_gather(smem.k_pipeline, k_state,
                   [&]() INLINE_LAMBDA { kv.copy_keys(params, get_key_rows(), index); });
    commit_cp_async();
    if (block > 1) {
      finish_gather<1>(smem.v_pipeline, v_state, [&]() INLINE_LAMBDA { get_value_rows().upcast_in_place(); });
      v_state.advance();
    }
    if (block == 0) {
      if (warp == 3 && elect_one()) load_queries(params, smem, tile, q_state);
      __syncwarp();
      q_state.advance();
    } else if (block <= block_count) {
      start_gather(smem.v_pipeline, v_state,
                   [&]() INLINE_LAMBDA { kv.copy_values(params, get_value_rows(), previous_index); });
    }
    commit_cp_async();
    if (block < block_count) {
      finish_gather<1>(smem.k_pipeline, k_state, [&]() INLINE_LAMBDA {
        get_key_rows().upcast_in_place(), get_key_rows().apply_rope(params, key);
      });
      k_state.advance();
    }
    previous_index = index, key = next_key;
  }
}

// CTAs from `prefill_cta_count` on exit at once, which leaves their SMs to the decode kernel.
INLINE void run(const Params& params) {
  SharedStorage& smem = get_shared_storage<SharedStorage>();
  smem.init(params, 4, kTmaBoxKeys ? 2 : kThreadsPerWarpgroup);
  wait_grid_dependency();
  launch_dependents(params);
  if (blockIdx.x >= get_scheduler_state(params).prefill_cta_count) return;

  dispatch_warp_roles<ForwardMainloopSm90, kProducerRegisterCount>(params, smem, [&](int warp) INLINE_LAMBDA {
    PipelineState<kStageCount> k_state, v_state;
    PipelineState<kQueryStageCount> q_state;
    run_producer(params, smem.queue, warp, SplitTileScheduler{}, make_work_tile,
                 [&](const WorkTile& tile) INLINE_LAMBDA {
                   if constexpr (kTmaBoxKeys) {
                     load_tile(params, smem, tile, warp, k_state, q_state);
                   } else {
                     gather_tile(params, smem, tile, warp, k_state, v_state, q_state);
                   }
                 });
  });
}

}  // namespace jax_flash
