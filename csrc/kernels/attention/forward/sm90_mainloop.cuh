// The 16-bit forward mainloop on sm90, for dense attention and split-KV prefill.
//
// Each iteration issues two wgmmas, and the softmax of block n overlaps the second:
//
//   tensor cores:  S = Q @ K(n).T | O += P(n - 1) @ V(n - 1)
//   CUDA cores:                   | P(n) = softmax(S)
//
// The overlap continues across work tiles. Ping-pong barriers order the warpgroups, so that the softmax of
// one also overlaps the wgmmas of the others.
#pragma once

#include "attention/forward/sm90_mainloop_base.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

class ForwardMainloopSm90 : ForwardMainloopBase {
 public:
  INLINE ForwardMainloopSm90(const Params& params, SharedStorage& smem, int warpgroup)
      : ForwardMainloopBase(params, smem, warpgroup), pingpong_(warpgroup) {}

  INLINE void run() {
    Queue::State queue_state, next_queue_state;
    const WorkTile& first_tile = smem_.queue.wait_tile(queue_state);
    if ((kIsSplitKv || kMergesState || kIsVarlen) && make_warp_uniform(first_tile.batch) < 0) return;
    start_tile(first_tile);
    start_qk_in_order();
    pingpong_.arrive();
    finish_qk_wgmma<0>(scores_);
    compute_softmax_with_rescale(NoOp{}, [](Softmax::Rescale) INLINE_LAMBDA {});

    PromotedAccumulator<kOutputColumns> promoted;
    const auto wait_for_pv = [&]() INLINE_LAMBDA { wait_pv_wgmma(); };
    const auto rescale_output = [&](Softmax::Rescale rescale)
                                    INLINE_LAMBDA { promoted.scale_rows(out_, rescale.scales); };
    while (true) {
      bool accumulate = false;
      for (; remaining_block_count_ > 0; accumulate = true) {
        start_qk_in_order();
        issue_pv_wgmma(accumulate, softmax_);
        finish_qk_wgmma<1>(scores_);
        // All four warps must execute the same wgmma wait. They agree on `needs_mask`, but not on the result
        // of `try_update_without_rescale`, which has already waited when it returns false.
        if (kHasDropout || needs_mask()) {
          compute_softmax_with_rescale(wait_for_pv, rescale_output);
        } else if (!softmax_.try_update_without_rescale<kEarlyExpCount>(scores_, get_softmax_scale(),
                                                                        probabilities_, wait_for_pv)) {
          rescale_output(softmax_.update_with_rescale(scores_, get_softmax_scale()));
          probabilities_.assign(scores_);
        }
        smem_.v_pipeline.release_stage(v_state_);
        if (promoted.is_due<kBlockKeys>(remaining_block_count_)) promoted.promote(out_);
      }

      const WorkTile& finished = *tile_;
      next_queue_state.advance();
      const WorkTile& next = smem_.queue.wait_tile(next_queue_state);
      if (make_warp_uniform(next.batch) < 0) {
        pingpong_.wait();
        issue_pv_wgmma(accumulate, softmax_);
        const RowNormalization normalization = get_normalization(softmax_);
        wait_pv_wgmma();
        promoted.restore(out_);
        return store_output(finished, normalization);
      }
      // The next tile's first softmax overlaps this tile's last P @ V, and the other warpgroups overlap its
      // stores.
      Softmax previous_softmax = softmax_;
      start_tile(next);
      start_qk_in_order();
      issue_pv_wgmma(accumulate, previous_softmax);
      const RowNormalization normalization = get_normalization(previous_softmax);
      finish_qk_wgmma<1>(scores_);
      compute_softmax_with_rescale(wait_for_pv, [](Softmax::Rescale) INLINE_LAMBDA {});
      smem_.v_pipeline.release_stage(v_state_);
      promoted.restore(out_);
      store_output(finished, normalization);
      smem_.queue.release_tile(queue_state);
    }
  }

 private:
  INLINE void start_qk_in_order() {
    mark_phase(Phase::consumer_qk_gemm);
    wait_kv_stage(smem_.k_pipeline, k_state_);
    pingpong_.wait();
    issue_qk_wgmma(scores_);
  }

  // O (+)= P @ V. `softmax` is the one that produced `probabilities_`.
  template <class Storage = SharedStorage>
  INLINE void issue_pv_wgmma(bool accumulate, Softmax& softmax) {
    mark_phase(Phase::consumer_pv_gemm);
    Storage& smem = smem_;
    if constexpr (!kHasOnesColumn) softmax.add_rounded_sums(probabilities_);
    wait_kv_stage(smem.v_pipeline, v_state_);
    if constexpr (kHasOnesColumn) {
      issue_wgmma_with_ones(out_, probabilities_, smem.v[v_state_.stage()], smem.ones, accumulate);
    } else {
      issue_wgmma<kBlockKeys>(out_, probabilities_, smem.v[v_state_.stage()].get_mn_major_operand(),
                              accumulate);
    }
    pingpong_.arrive();
  }

  // With kHasOnesColumn, `store_output` sets the denominators after the last wgmma has finished.
  static INLINE RowNormalization get_normalization(const Softmax& softmax) {
    return softmax.finalize_rows<kHasRoundedSum && !kHasOnesColumn>();
  }

  // The general path: applies masks and dropout, and updates the row maxima. `wait_for_pv` waits until
  // `probabilities_` and `out_` are writable. It is outside the branches, on which the four warps can
  // diverge.
  template <class WaitForPv, class RescaleOutput>
  INLINE void compute_softmax_with_rescale(WaitForPv wait_for_pv, RescaleOutput rescale_output) {
    Softmax::Rescale rescale;
    const bool has_keys = apply_mask(scores_);
    if (has_keys) {
      rescale = softmax_.update_with_rescale(scores_, get_softmax_scale());
      apply_dropout(scores_);
      fence_operand(scores_);
    }
    wait_for_pv();
    if (has_keys) {
      rescale_output(rescale);
      probabilities_.assign(scores_);
    } else {
      probabilities_ = {};
    }
  }

  INLINE void wait_pv_wgmma() {
    // This barrier is already complete. Its spin loop stops ptxas from hoisting the wgmma wait above the
    // softmax.
    smem_.v_pipeline.wait_full(v_state_);
    wait_wgmma<0>(out_, probabilities_);
  }

  const PingPongBarrier<kWarpgroupCount> pingpong_;
  Scores scores_;
  PackedFragment<Operand, kBlockKeys> probabilities_;
};

}  // namespace jax_flash
