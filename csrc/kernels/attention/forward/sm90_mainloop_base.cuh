// What the 16-bit and FP8 forward mainloops on sm90 share: S = Q @ K.T, score mods and the output store.
#pragma once

#include "attention/forward/sm90_smem.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

class ForwardMainloopBase : protected QuerySubtile {
 protected:
  INLINE ForwardMainloopBase(const Params& params, SharedStorage& smem, int warpgroup)
      : QuerySubtile(params, warpgroup), smem_(smem) {}

  INLINE void start_tile(const WorkTile& tile) {
    softmax_ = {};
    remaining_block_count_ = make_warp_uniform(tile.kv_block_count);
    key_ = make_warp_uniform(tile.last_key) + kBlockKeys;
    QuerySubtile::start_tile(tile);
    smem_.q_pipelines[subtile_index_].wait_full(q_state_);
  }

  // Unlike TMA, `cp.async` writes through the generic proxy, so wgmma needs a fence to see its data.
  INLINE void wait_kv_stage(Pipeline<kStageCount>& pipeline, PipelineState<kStageCount> state) {
    pipeline.wait_full(state);
    if constexpr (kUsesCpAsync) fence_async_proxy();
  }

  // S = Q @ K.T
  INLINE void issue_qk_wgmma(Scores& scores) {
    issue_wgmma<kHeadDim>(scores, smem_.q[subtile_index_][q_state_.stage()].get_k_major_operand(),
                          smem_.k[k_state_.stage()].get_k_major_operand(), false);
  }

  // Waits for S, releases the K stage, and applies the score mod. kPendingCount later wgmmas may still be
  // running.
  template <int kPendingCount>
  INLINE void finish_qk_wgmma(Scores& scores) {
    RelativeTable& table = smem_.tables[threadIdx.x / 32];
    if constexpr (kHasBlockMask) {
      const KvBlockInfo block_info = smem_.block_infos[k_state_.stage()];
      set_kv_block(make_warp_uniform(block_info.key), make_warp_uniform(block_info.is_partial), table);
    } else {
      const int key = kAnalyzesMask ? make_warp_uniform(tile_->get_next_key(key_)) : key_ - kBlockKeys;
      set_kv_block(key, kAnalyzesMask && make_warp_uniform(tile_->is_partial(key)), table);
    }
    wait_wgmma<kPendingCount>(scores);
    mark_phase(Phase::consumer_softmax);
    smem_.k_pipeline.release_stage(k_state_);
    if (--remaining_block_count_ == 0) smem_.q_pipelines[subtile_index_].release_stage(q_state_);
    if (!can_fold_scale()) apply_score_mods(scores, smem_, table);
  }

  INLINE void store_output(const WorkTile& tile, RowNormalization normalization) {
    if constexpr (kHasOnesColumn) {
      for (int thread_row = 0; thread_row < 2; ++thread_row)
        normalization.set_denominator(thread_row, out_.at(thread_row, kValueDim / 4));
    }
    QuerySubtile::store_output(smem_.writers[threadIdx.x / 32], tile, out_.get_first_columns<kValueDim>(),
                               normalization);
  }

  SharedStorage& smem_;
  PipelineState<kStageCount> k_state_, v_state_;
  int remaining_block_count_;
  Softmax softmax_;
  Accumulator<kOutputColumns> out_;

 private:
  template <class Storage>
  INLINE void apply_score_mods(Scores& scores, Storage& smem, const RelativeTable& table) {
    if constexpr (kBiasStageCount > 0) smem.bias_pipelines[subtile_index_].wait_full(bias_state_);
    UNROLL
    for (int k = 0; k < kBlockKeys / 16; ++k) {
      Accumulator<16> staged;
      if constexpr (kBiasStageCount > 0)
        smem.bias[subtile_index_][bias_state_.stage()].load_columns(k, staged);
      UNROLL
      for (int i = 8 * k; i < 8 * k + 8; ++i)
        apply_score_mod(scores, i, table, kBiasStageCount > 0 ? staged.values[i % 8] : load_bias(i));
    }
    if constexpr (kBiasStageCount > 0) {
      fence_operand(scores);
      smem.bias_pipelines[subtile_index_].release_stage(bias_state_);
    }
  }

  PipelineState<kQueryStageCount> q_state_;
  BiasPipeline::State bias_state_;
};

}  // namespace jax_flash
