// Kernel: the dense attention forward pass on sm90, in FP8. The warp roles and pipelines are those of
// sm90.cuh.
//
// FP8 wgmma accumulates with about 14 bits, which would lose most of a long row. Each block's P @ V therefore
// starts from zero, in the registers that S has just freed, and is promoted to O in float32:
//
//   S = Q @ K(n).T  ->  softmax  ->  T = P @ V(n)  ->  O += block_scales * T
//
// A warpgroup overlaps none of these steps, and relies on the other warpgroups to keep the tensor cores busy.
#pragma once

#include "attention/forward/interface.cuh"
#include "attention/forward/sm90_mainloop_base.cuh"
#include "attention/forward/sm90_producer.cuh"

namespace jax_flash {

class ForwardMainloopFp8Sm90 : ForwardMainloopBase {
 public:
  INLINE ForwardMainloopFp8Sm90(const Params& params, SharedStorage& smem, int warpgroup)
      : ForwardMainloopBase(params, smem, warpgroup) {}

  INLINE void run() {
    for (Queue::State queue_state;; smem_.queue.release_tile(queue_state)) {
      const WorkTile& tile = smem_.queue.wait_tile(queue_state);
      if (make_warp_uniform(tile.batch) < 0) return;
      start_tile(tile);
      out_.clear();
      NO_UNROLL
      while (remaining_block_count_ > 0) process_kv_block();
      store_output(tile, softmax_.finalize_rows());
    }
  }

 private:
  using Probabilities = PackedFragment<float8, kBlockKeys>;

  INLINE void process_kv_block() {
    Scores scores;
    mark_phase(Phase::consumer_qk_gemm);
    smem_.k_pipeline.wait_full(k_state_);
    issue_qk_wgmma(scores);
    finish_qk_wgmma<0>(scores);
    float block_scales[2] = {};
    Probabilities probabilities;
    if (apply_mask(scores)) {
      softmax_.update_for_fp8(scores, get_softmax_scale(), block_scales,
                              [&](Softmax::Rescale rescale)
                                  INLINE_LAMBDA { out_.scale_rows(rescale.scales); });
      apply_dropout(scores);
      probabilities.assign(scores);
    } else {
      probabilities = {};
    }

    mark_phase(Phase::consumer_pv_gemm);
    smem_.v_pipeline.wait_full(v_state_);
    accumulate_scaled_pv<0>(probabilities, block_scales);
  }

  // O += block_scales * (P @ V), at most kBlockKeys columns at a time, which is what fits in the registers of
  // S.
  template <int kFirstColumn>
  INLINE void accumulate_scaled_pv(Probabilities& probabilities, const float (&block_scales)[2]) {
    constexpr bool kIsLast = kValueDim - kFirstColumn <= kBlockKeys;
    Accumulator<kIsLast ? kValueDim - kFirstColumn : kBlockKeys> part;
    issue_wgmma<kBlockKeys>(part, probabilities, smem_.v[v_state_.stage()].get_k_major_operand(kFirstColumn),
                            false);
    wait_wgmma<0>(part, probabilities);
    if constexpr (kIsLast) smem_.v_pipeline.release_stage(v_state_);
    UNROLL
    for (int i = 0; i < part.kSize; ++i) {
      float& sum = out_.values[kFirstColumn / 2 + i];
      sum = fmaf(part.values[i], block_scales[i / 2 % 2], sum);
      asm volatile("" : "+f"(sum));  // Stops the next columns from needing more registers.
    }
    if constexpr (!kIsLast) accumulate_scaled_pv<kFirstColumn + kBlockKeys>(probabilities, block_scales);
  }
};

INLINE void run(const Params& params) { run_forward<ForwardMainloopFp8Sm90>(params); }

}  // namespace jax_flash
