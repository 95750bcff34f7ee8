// The producer warpgroup of the sm90 backward pass. Each role is one elected thread; sm90.cuh lists them.
#pragma once

#include "attention/backward/interface.cuh"
#include "attention/backward/sm90_smem.cuh"
#include "attention/sm90_bias.cuh"
#include "common/semaphore.cuh"

namespace jax_flash {

// Calls `visit(query_block, head)` for each mainloop iteration of `tile`.
template <class Visit>
INLINE void for_each_iteration(const Params& params, const WorkTile& tile, Visit visit) {
  const int outer = params.heads_outermost ? params.heads_per_split : tile.query_block_count,
            inner = params.heads_outermost ? tile.query_block_count : params.heads_per_split;
  int block = tile.last_query_block, head = tile.get_first_head(params);
  NO_UNROLL
  for (int remaining_count = outer * inner, inner_remaining_count = inner; remaining_count > 0;) {
    visit(block, head);
    if (--remaining_count == 0) break;
    const bool wraps = --inner_remaining_count == 0;
    if (wraps) inner_remaining_count = inner;
    if (wraps == bool(params.heads_outermost)) {
      ++head;
      if (wraps) block = tile.last_query_block;
    } else {
      block = tile.find_previous_query_block(params, block);
      if (wraps) head -= inner - 1;
    }
  }
}

// The next tile is claimed after the loads of the current one have been issued.
template <class Parameters>
INLINE void schedule_and_load_queries(const Parameters& params, SharedStorage& smem) {
  const TileOrder order = make_tile_order(params);
  Queue::State queue_state;
  PipelineState<kQueryStageCount> q_state;
  PipelineState<kDOutStageCount> d_out_state;
  for (int work_index; (work_index = make_tile_scheduler(params).claim()) < order.get_tile_count();) {
    const WorkTile& tile = smem.queue.push(
        queue_state, [&](WorkTile& next) INLINE_LAMBDA { make_work_tile(params, order, work_index, next); });
    const int q_start = tile.get_query_extent(params, params.q_batch(tile.batch)).start;
    const int d_out_start = tile.get_query_extent(params, params.d_out_batch(tile.batch)).start;
    for_each_iteration(params, tile, [&](int block, int head) INLINE_LAMBDA {
      mark_phase(Phase::producer_load_q);
      const auto load_d_out = [&]() INLINE_LAMBDA {
        Barrier& full_barrier = smem.d_out_pipeline.acquire_stage(d_out_state, sizeof(DOutTile));
        TmaSequenceView{params.d_out, d_out_start, tile.mask_bounds.q_length}.load(
            smem.d_out[d_out_state.stage()], block * kBlockQueries, head, full_barrier);
        d_out_state.advance();
      };
      if constexpr (kQueryStageCount == 1) load_d_out();
      const auto* statistics = reinterpret_cast<const Statistics*>(params.statistics);
      const IterationInfo iteration{block, head, tile.is_partial(params, block),
                                    tile.get_reduction_position(params, block, head)};
      smem.q_pipeline.wait_empty(q_state);
      smem.iterations[q_state.stage()] = iteration;
      Barrier& full_barrier = smem.q_pipeline.acquire_stage(
          q_state, sizeof(QueryTile) + sizeof(Statistics) + kStagesBias * sizeof(BiasTile));
      TmaSequenceView{params.q, q_start, tile.mask_bounds.q_length}.load(
          smem.q[q_state.stage()], block * kBlockQueries, head, full_barrier);
      bulk_load(&smem.statistics[q_state.stage()], statistics + tile.get_query_tile(params, block, head),
                sizeof(Statistics), full_barrier);
      if constexpr (kStagesBias) {
        make_bias_view(params, tile.batch, head, tile.mask_bounds.q_length)
            .load(*smem.get_bias(q_state.stage()), block * kBlockQueries, 0, full_barrier, tile.first_row);
      }
      q_state.advance();
      if constexpr (kQueryStageCount > 1) load_d_out();
    });
  }
  smem.queue.close(queue_state);
}

// K and V have one stage each, so the next tile's are prefetched into L2 while the current tile runs.
template <class Storage>
INLINE void load_keys_and_values(const Params& params, Storage& smem) {
  PipelineState<1> state;
  smem.queue.for_each_work_tile([&](const WorkTile& tile) INLINE_LAMBDA {
    mark_phase(Phase::producer_load_k);
    if (tile.query_block_count == 0) return;
    const TmaSequenceView k{params.k, tile.get_key_extent(params, params.k_batch(tile.batch)).start,
                            tile.mask_bounds.kv_length};
    const TmaSequenceView v{params.v, tile.get_key_extent(params, params.v_batch(tile.batch)).start,
                            tile.mask_bounds.kv_length};
    const int key = tile.first_row;
    k.prefetch<KeyTile>(key, tile.kv_head);
    if constexpr (kComputesDqDk) v.prefetch<ValueTile>(key, tile.kv_head);
    Barrier& full_barrier =
        smem.kv_pipeline.acquire_stage(state, sizeof(KeyTile) + kComputesDqDk * sizeof(ValueTile));
    k.load(smem.k, key, tile.kv_head, full_barrier);
    if constexpr (kComputesDqDk) v.load(smem.v, key, tile.kv_head, full_barrier);
    state.advance();
  });
}

// dQ store warp: waits on and signals the dq_accum semaphore. With kStagesDq it also stores or reduce-adds
// the staged dQ tile with a bulk copy. That takes several L2 round trips, longer than one mainloop iteration,
// so two warps alternate: `store_warp_index` (0 or 1) handles the even or the odd iterations.
INLINE void store_dq_accum(const Params& params, SharedStorage& smem, int store_warp_index) {
  constexpr uint32_t kBytes = kDqTileElements * sizeof(float);
  uint32_t iteration = 0;
  smem.queue.for_each_work_tile([&](const WorkTile& tile) INLINE_LAMBDA {
    for_each_iteration(params, tile, [&](int block, int head) INLINE_LAMBDA {
      if (iteration++ % 2 != store_warp_index) return;
      mark_phase(Phase::reducer_store_dq);
      const ReductionPosition position = tile.get_reduction_position(params, block, head);
      // Without `is_deterministic`, the semaphore counts the KV blocks that have added.
      const auto get_semaphore_target = [&]() INLINE_LAMBDA {
        return tile.get_semaphore_target(params, block, position);
      };
      const int index = tile.get_query_tile(params, block, head);
      const auto wait_semaphore = [&]() INLINE_LAMBDA {
        if (position.is_first) return;
        const int target = params.is_deterministic ? get_semaphore_target()
                           : position.is_last      ? tile.get_dq_writers(params, block, head).count - 1
                                                   : 1;
        spin_until([&]() INLINE_LAMBDA { return load_semaphore(params.counters + index) >= target; });
        if constexpr (kStagesDq) fence_bulk_copies();
      };

      // The consumers may fill the staging buffer before the semaphore is reached, unless they need the
      // total.
      const bool waits_first = !kStagesDq || position.is_last;
      const bool loads_accum = kStagesDq && position.is_last && !position.is_first;
      if (waits_first) wait_semaphore();
      smem.dq_drained_barrier.wait(store_warp_index ^ 1);
      smem.dq_empty_barrier.arrive_expect_tx(loads_accum ? kBytes : 0);
      if (loads_accum)
        bulk_load(smem.dq_staging, tile.get_dq_accum_tile(params, block, head), kBytes,
                  smem.dq_empty_barrier);
      if (!waits_first) wait_semaphore();
      smem.dq_full_barrier.wait(store_warp_index);

      const bool stores_accum = kStagesDq && !position.is_last;
      if (stores_accum) {
        fence_async_proxy();
        if (position.is_first) {
          bulk_store(tile.get_dq_accum_tile(params, block, head), smem.dq_staging, kBytes);
        } else {
          bulk_reduce_add(tile.get_dq_accum_tile(params, block, head), smem.dq_staging, kBytes);
        }
        wait_bulk_reads();
      }
      smem.dq_drained_barrier.arrive();
      if (stores_accum) wait_bulk_writes(), fence_bulk_copies();
      if (!position.is_last)
        signal_semaphore(params.counters + index,
                         params.is_deterministic ? tile.key_block + 1 - get_semaphore_target() : 1);
    });
  });
}

}  // namespace jax_flash
