// Kernel: the attention backward pass on sm90. It is persistent and warp-specialized.
//
// Warp roles:
//   Consumers       Two warpgroups. Each keeps dK and dV for 64 keys in registers.
//   Producer 0      Claims work tiles, publishes them, and loads Q, dO, the row statistics and a bias.
//   Producer 1      Loads K and V, once per tile.
//   Producers 2, 3  Store or reduce dQ partial sums, on alternate iterations: sm90_producer.cuh.
//
// Each iteration processes one block of queries of one head. Scores are transposed, keys by queries, so that
// P and dS are the register operands of the dV and dK wgmmas:
//
//   S.T = K @ Q.T     dP.T = V @ dO.T     (P.T, dS.T): score_gradients.cuh
//   dV += P.T @ dO    dK += dS.T @ Q      dQ = dS @ K, with dS passed through shared memory
//
// Above head dimension 128, dK and dV do not fit in registers together. One launch then computes dV
// (kComputesDv), and another dQ and dK (kComputesDqDk).
#pragma once

#include "attention/backward/interface.cuh"
#include "attention/backward/sm90_producer.cuh"
#include "attention/backward/store_gradient.cuh"

namespace jax_flash {

template <class Storage>
class BackwardMainloopSm90 {
 public:
  INLINE BackwardMainloopSm90(const Params& params, Storage& smem, int warpgroup)
      : params_(params), smem_(smem), warpgroup_(warpgroup), pingpong_(warpgroup) {}

  INLINE void run() {
    PromotedAccumulator<kHeadDim> promoted_dk;
    PromotedAccumulator<kValueDim> promoted_dv;
    for (Queue::State queue_state;; smem_.queue.release_tile(queue_state)) {
      const WorkTile& tile = smem_.queue.wait_tile(queue_state);
      if (make_warp_uniform(tile.batch) < 0) return;
      mark_phase(Phase::consumer_prologue);
      dk_.clear();
      dv_.clear();
      if (const int iteration_count = make_warp_uniform(tile.query_block_count) * params_.heads_per_split) {
        const Interval query_range =
            tile.mask_bounds.get_unmasked_query_range(make_interval(get_first_key(tile), 64));
        const Interval unmasked{make_warp_uniform(query_range.begin), make_warp_uniform(query_range.end)};
        const float scale = tile.scale;
        if constexpr (kHasMask) prefetch_into_l1(tile.query_ranges + 64 * warpgroup_ + get_fragment_row(0));
        smem_.kv_pipeline.wait_full(kv_state_);
        if constexpr (kKeysInRegisters) smem_.k.load(64 * warpgroup_, keys_);
        if constexpr (kValuesInRegisters) smem_.v.load(64 * warpgroup_, values_);
        NO_UNROLL
        for (int remaining_count = iteration_count; remaining_count > 0; --remaining_count) {
          run_iteration(tile, scale, unmasked);
          if (!promoted_dk.is_due<kBlockQueries>(remaining_count - 1)) continue;
          if constexpr (kComputesDqDk) promoted_dk.promote(dk_);
          if constexpr (kComputesDv) promoted_dv.promote(dv_);
        }
        smem_.kv_pipeline.release_stage(kv_state_);
        score_gradient_.finish_tile(params_);
        if constexpr (kComputesDqDk) promoted_dk.restore(dk_);
        if constexpr (kComputesDv) promoted_dv.restore(dv_);
      }
      store_dk_dv(tile);
    }
  }

 private:
  using PackedScores = PackedFragment<Element, kBlockQueries>;

  INLINE int get_first_key(const WorkTile& tile) const { return tile.first_row + 64 * warpgroup_; }

  INLINE void run_iteration(const WorkTile& tile, float scale, Interval unmasked) {
    mark_phase(Phase::consumer_qk_gemm);
    const QueryTile& q = smem_.q[q_state_.stage()];
    const DOutTile& d_out = smem_.d_out[d_out_state_.stage()];
    const WarpRowStatistics statistics(smem_.statistics[q_state_.stage()]);
    Scores p, d_p;
    PackedScores packed_p, d_scores;
    // S.T = K @ Q.T
    const auto issue_s = [&]() INLINE_LAMBDA {
      if constexpr (kKeysInRegisters) {
        issue_wgmma<kHeadDim>(p, keys_, q.get_k_major_operand(), false);
      } else {
        issue_wgmma<kHeadDim>(p, smem_.k.get_k_major_operand(64 * warpgroup_), q.get_k_major_operand(),
                              false);
      }
    };
    // dP.T = V @ dO.T
    const auto issue_dp = [&]() INLINE_LAMBDA {
      smem_.d_out_pipeline.wait_full(d_out_state_);
      if constexpr (kValuesInRegisters) {
        issue_wgmma<kValueDim>(d_p, values_, d_out.get_k_major_operand(), false);
      } else if constexpr (kComputesDqDk) {
        issue_wgmma<kValueDim>(d_p, smem_.v.get_k_major_operand(64 * warpgroup_), d_out.get_k_major_operand(),
                               false);
      }
    };
    // dV += P.T @ dO
    const auto issue_dv = [&]() INLINE_LAMBDA {
      packed_p.assign(p);
      issue_wgmma<kBlockQueries>(dv_, packed_p, d_out.get_mn_major_operand(), true);
    };
    // dK += dS.T @ Q
    const auto issue_dk = [&]() INLINE_LAMBDA {
      issue_wgmma<kBlockQueries>(dk_, d_scores, q.get_mn_major_operand(), true);
    };

    pingpong_.wait();
    // With a single Q stage, dP goes first, because it does not read Q and so overlaps Q's reload.
    if constexpr (kQueryStageCount == 1) {
      issue_dp();
      smem_.q_pipeline.wait_full(q_state_);
      score_gradient_.prefetch(statistics);
      issue_s();
    } else {
      smem_.q_pipeline.wait_full(q_state_);
      score_gradient_.prefetch(statistics);
      issue_s();
      issue_dp();
    }
    pingpong_.arrive();
    const IterationInfo iteration = smem_.iterations[q_state_.stage()].make_uniform();
    const int first_query = iteration.block * kBlockQueries;
    const WarpScoreBlock block{params_,
                               tile,
                               smem_.tables[threadIdx.x / 32],
                               smem_.get_bias(q_state_.stage()),
                               iteration.head,
                               first_query,
                               get_first_key(tile) + get_warpgroup_thread_index() / 32 * 16,
                               bool(iteration.is_partial),
                               unmasked.contains(make_interval(first_query, kBlockQueries))};
    block.fill_table();
    wait_wgmma<kComputesDqDk && (kQueryStageCount > 1)>(p);
    mark_phase(Phase::consumer_softmax);
    score_gradient_.compute_p_and_ds(block, statistics, scale, p, d_p, [&]() INLINE_LAMBDA {
      wait_wgmma<0>(d_p);
      if constexpr (!kComputesDv) smem_.d_out_pipeline.release_stage(d_out_state_);
    });

    mark_phase(Phase::consumer_dkv_gemm);
    if constexpr (!kComputesDqDk) {
      issue_dv();
      smem_.q_pipeline.release_stage(q_state_);
      wait_wgmma<0>(dv_, packed_p);
      smem_.d_out_pipeline.release_stage(d_out_state_);
    } else {
      d_scores.assign(d_p);
      if constexpr (kComputesDv) issue_dv();

      // dQ needs the dS of both warpgroups. Two buffers suffice, because passing this iteration's barrier
      // shows that the other warpgroup has finished reading the previous iteration's buffer.
      ScoreTile& all_d_scores = smem_.d_scores[d_scores_state_.stage()];
      all_d_scores.store(64 * warpgroup_, d_scores);
      smem_.d_scores_written[d_scores_state_.stage()].arrive_as_warp();
      if constexpr (!kIssuesDqFirst) issue_dk();
      smem_.d_scores_written[d_scores_state_.stage()].wait(d_scores_state_.parity());
      fence_async_proxy();  // By now the fence has no stores left to wait for.

      mark_phase(Phase::consumer_dq_gemm);
      const auto compute_dq = [&](auto columns) INLINE_LAMBDA {
        if constexpr (kHasMask && columns > 64 && !kIssuesDqFirst)
          wait_wgmma<0>(dk_, d_scores);  // This frees the registers of dS.
        Accumulator<columns> dq;
        // dQ = dS @ K
        issue_wgmma<kBlockKeys>(dq, all_d_scores.get_mn_major_operand(get_first_dq_row()),
                                smem_.k.get_mn_major_operand(get_first_dq_column()), false);
        if constexpr (kIssuesDqFirst) {
          issue_dk();
          wait_wgmma<1>(dq);
        } else {
          wait_wgmma<1>(dk_, d_scores);
          smem_.q_pipeline.release_stage(q_state_);
        }
        if constexpr (kComputesDv) {
          fence_operand(dv_), fence_operand(packed_p);
          smem_.d_out_pipeline.release_stage(d_out_state_);
        }
        if constexpr (!kIssuesDqFirst) wait_wgmma<0>(dq);
        publish_dq(tile, iteration, dq);
        if constexpr (kIssuesDqFirst) {
          wait_wgmma<0>(dk_, d_scores);
          smem_.q_pipeline.release_stage(q_state_);
        }
      };
      if (kFirstPartColumns == kSecondPartColumns || warpgroup_ == 0) {
        compute_dq(IntConstant<kFirstPartColumns>{});
      } else {
        compute_dq(IntConstant<kSecondPartColumns>{});
      }
      d_scores_state_.advance();
    }
  }

  INLINE int get_first_dq_row() const { return kSplitsDqByRows ? 64 * warpgroup_ : 0; }
  INLINE int get_first_dq_column() const { return kSplitsDqByRows ? 0 : kFirstPartColumns * warpgroup_; }

  // Passes this warpgroup's part of dQ to the dQ store warps. The last KV block of a dQ tile instead adds the
  // accumulated sum, and stores the result itself.
  template <int kColumns>
  INLINE void publish_dq(const WorkTile& tile, IterationInfo iteration, Accumulator<kColumns>& dq) {
    const ReductionPosition position = iteration.position;
    const bool is_last = position.is_last;
    const int part = warpgroup_ * 64 * kFirstPartColumns;
    smem_.dq_empty_barrier.wait(d_scores_state_.stage());
    if constexpr (kStagesDq) {
      const PartialAccumulator staging{smem_.dq_staging + part};
      if (!is_last) {
        staging.store(dq);
      } else if (!position.is_first) {
        staging.add_into<false>(dq);
      }
    } else {
      PartialAccumulator{tile.get_dq_accum_tile(params_, iteration.block, iteration.head) + part}
          .accumulate_partial(position, dq);
    }
    smem_.dq_full_barrier.arrive_as_warp();
    if (is_last && get_first_dq_column() < kHeadDim) {
      Element* const base_pointer = params_.dq + iteration.head * kHeadDim + get_first_dq_column();
      store_rows(dq, tile.scale, base_pointer, tile.get_query_extent(params_, tile.batch),
                 iteration.block * kBlockQueries + get_first_dq_row(), params_.head_count * kHeadDim);
    }
  }

  INLINE void store_dk_dv(const WorkTile& tile) {
    const bool has_total =
        reduce_over_splits(params_, tile, [&](ReductionPosition position, float* dkv_accum) INLINE_LAMBDA {
          float* const accumulator = dkv_accum + warpgroup_ * 64 * (kHeadDim + kValueDim);
          if constexpr (kComputesDqDk) PartialAccumulator{accumulator}.accumulate_partial(position, dk_);
          if constexpr (kComputesDv)
            PartialAccumulator{accumulator + 64 * kHeadDim}.accumulate_partial(position, dv_);
        });
    if (!has_total) return;
    if constexpr (kComputesDqDk) {
      store_rows(dk_, tile.scale, params_.dk + tile.kv_head * kHeadDim,
                 tile.get_key_extent(params_, tile.batch), get_first_key(tile),
                 params_.kv_head_count * kHeadDim);
    }
    if constexpr (kComputesDv) {
      store_rows(dv_, 1, params_.dv + tile.kv_head * kValueDim, tile.get_key_extent(params_, tile.batch),
                 get_first_key(tile), params_.kv_head_count * kValueDim);
    }
  }

  // Stores a warpgroup's 64 tokens.
  template <int kColumns>
  INLINE void store_rows(const Accumulator<kColumns>& gradient, float scale, Element* base_pointer,
                         TokenExtent sequence, int first_token, int stride) {
    store_gradient(smem_.writers[threadIdx.x / 32], gradient, scale, base_pointer, sequence,
                   first_token + get_warpgroup_thread_index() / 32 * 16, stride);
  }

  const Params& params_;
  Storage& smem_;
  const int warpgroup_;
  const PingPongBarrier<kUsesPingpong ? kWarpgroupCount : 1> pingpong_;
  ScoreGradient score_gradient_;
  PipelineState<1> kv_state_;
  PipelineState<2> d_scores_state_;
  PipelineState<kQueryStageCount> q_state_;
  PipelineState<kDOutStageCount> d_out_state_;
  PackedFragment<Element, round_up(kHeadDim, 16)> keys_;
  PackedFragment<Element, round_up(kValueDim, 16)> values_;
  Accumulator<kHeadDim> dk_;
  Accumulator<kValueDim> dv_;
};

INLINE void run(const Params& params) {
  SharedStorage& smem = get_shared_storage<SharedStorage>();
  if (threadIdx.x == 0) {
    smem.queue.pipeline.init(kConsumerWarpCount + 1 + kDqStoreWarpCount);
    smem.kv_pipeline.init(kConsumerWarpCount);
    smem.q_pipeline.init(kConsumerWarpCount);
    smem.d_out_pipeline.init(kConsumerWarpCount);
    smem.dq_empty_barrier.init(1);
    smem.dq_full_barrier.init(kConsumerWarpCount);
    smem.dq_drained_barrier.init(1);
    for (auto& barrier : smem.d_scores_written) barrier.init(kConsumerWarpCount);
  }
  fence_barrier_init();

  const int warp = get_warp_index();
  if (warp < kConsumerWarpCount) {
    allocate_registers<kConsumerRegisterCount>();
    BackwardMainloopSm90<SharedStorage>(params, smem, warp / 4).run();
  } else {
    deallocate_registers<504 - 2 * kConsumerRegisterCount>();
    if (!elect_one()) return;
    const int producer_warp = warp - kConsumerWarpCount;
    if (producer_warp == 0) {
      schedule_and_load_queries(params, smem);
    } else if (producer_warp == 1) {
      load_keys_and_values(params, smem);
    } else if constexpr (kComputesDqDk) {
      store_dq_accum(params, smem, producer_warp - 2);
    }
  }
}

}  // namespace jax_flash
