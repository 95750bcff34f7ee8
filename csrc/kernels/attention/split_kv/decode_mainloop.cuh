// The decode mainloop, for at most 16 query rows (tokens times packed heads) over many keys. It is bound by
// memory bandwidth, and runs on `mma.sync` on every GPU.
//
// One warp processes one range of keys, through its own two shared-memory stages:
//
//   page table:  look up block n + 2
//   cp.async:    copy block n + 1
//   MMA:         S = Q @ K(n).T, softmax, O += P @ V(n)
#pragma once

#include "arch/sm80/cp_async.cuh"
#include "arch/sm80/mma.cuh"
#include "attention/mods.cuh"
#include "attention/split_kv/decode_interface.cuh"
#include "attention/split_kv/mask_analysis.cuh"
#include "attention/split_kv/paged_kv.cuh"

namespace jax_flash {

constexpr int kThreadCount = 32 * kWarpCount, kPaddedHeadDim = round_up(kHeadDim, 16);
// Masking every block frees the registers that would hold the range of unmasked keys.
constexpr bool kAlwaysMasks = kPromotionLength > 0 && kValueDim > 192 && kHasScoreMod;

// FP8 pages are upcast to the queries' type. float16 would take fewer instructions, but it lacks the range of
// bfloat16 queries and of their probabilities.
using KeyTile = SharedTile<Operand, kBlockKeys, kHeadDim>;
using ValueTile = SharedTile<Operand, kBlockKeys, kValueDim>;
using Scores = Accumulator<kBlockKeys>;
using PromotedOutput = PromotedAccumulator<kValueDim>;

struct Stage {
  KeyTile k;
  ValueTile v;

  INLINE auto get_key_rows() { return WarpKvRows<Stored, kBlockKeys, kHeadDim, KeyTile>{k, 0}; }
  INLINE auto get_value_rows() { return WarpKvRows<Stored, kBlockKeys, kValueDim, ValueTile>{v, 0}; }
};

class DecodeMainloop {
 public:
  INLINE DecodeMainloop(const Params& params, const SplitCoord& coord, const SequenceInfo& sequence,
                        Interval keys)
      : params_(params),
        coord_(coord),
        sequence_(sequence),
        mask_bounds_(sequence.mask_bounds),
        keys_(keys),
        rows_{coord.get_row(params, get_lane_index() / 4), coord.get_row(params, get_lane_index() / 4 + 8)},
        kv_(params, sequence, coord.head) {}

  // Calls `epilogue(out, softmax)` after the last block.
  template <class Epilogue>
  INLINE void run(Stage (&stages)[2], Epilogue epilogue) {
    mark_phase(Phase::consumer_prologue);
    int key = find_unmasked_block(keys_.begin), next_key = find_unmasked_block(key + kBlockKeys);
    const PageLookup first_lookup = start_page_lookup(key);
    PageLookup lookup = start_page_lookup(next_key);
    __syncwarp();
    start_copy(stages[0], key, first_lookup);
    load_queries();
    out_[0].clear();
    prefetch_into_l1(params_.value_scale);
    const Interval unmasked = mask_bounds_.get_unmasked_key_range({0, mask_bounds_.q_length});
    PromotedOutput promoted;

    NO_UNROLL
    for (int stage_index = 0; key < keys_.end; stage_index ^= 1) {
      const int key_after_next = find_unmasked_block(next_key + kBlockKeys);
      const PageLookup next_lookup = lookup;
      lookup = start_page_lookup(key_after_next);
      __syncwarp();
      start_copy(stages[stage_index ^ 1], next_key, next_lookup);
      wait_cp_async<1>();
      stages[stage_index].get_key_rows().upcast_in_place(),
          stages[stage_index].get_value_rows().upcast_in_place();
      stages[stage_index].get_key_rows().apply_rope(params_, key);
      __syncwarp();
      process_kv_block(stages[stage_index], key,
                       kAlwaysMasks || !unmasked.contains(make_interval(key, kBlockKeys)), promoted);
      if (promoted.is_due_between(key, next_key)) promoted.promote(out_[0]);
      key = next_key, next_key = key_after_next;
    }
    promoted.restore(out_[0]);
    epilogue(out_[0], softmax_);
  }

 private:
  INLINE void load_queries() {
    const int first_token = sequence_.first_query;
    UNROLL
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      const auto [token, head] = rows_[thread_row];
      const Operand* const row =
          params_.q + (int64_t(first_token + token) * params_.head_count + head) * kHeadDim;
      q_[0].load_row(thread_row, row, token < mask_bounds_.q_length ? kHeadDim : 0);
    }
    scale_ = coord_.get_scale(params_);
  }

  INLINE ScoreCoord get_score_coord(int key, int element) const {
    const auto [token, head] = rows_[element / 2 % 2];
    return {sequence_.vmap_index, sequence_.sequence, head, token,
            key + get_fragment_column(element / 4) + element % 2};
  }

  // Returns the first block from `key` on that the mask mod does not mask entirely.
  INLINE int find_unmasked_block(int key) const {
    for (; kHasMask && key < keys_.end; key += kBlockKeys) {
      bool has_unmasked = false;
      UNROLL
      for (int i = 0; i < Scores::kSize; ++i)
        has_unmasked |= evaluate_mask_mod(params_, get_score_coord(key, i)) &
                        (rows_[i / 2 % 2].token < mask_bounds_.q_length);
      if (__any_sync(kAllLanes, has_unmasked)) break;
    }
    return key;
  }

  INLINE PageLookup start_page_lookup(int key) const {
    return PagedKv::start_lookup<kBlockKeys>(params_, coord_.batch, key, keys_.end);
  }

  INLINE void start_copy(Stage& stage, int key, PageLookup lookup) const {
    if (key < keys_.end) {
      const int index = lookup.get_token_index(params_, coord_.batch);
      kv_.copy_keys(params_, stage.get_key_rows(), index);
      kv_.copy_values(params_, stage.get_value_rows(), index);
    }
    commit_cp_async();
  }

  INLINE void process_kv_block(const Stage& stage, int key, bool needs_mask, PromotedOutput& promoted) {
    mark_phase(Phase::consumer_qk_gemm);
    Scores all_scores[1] = {};
    // S = Q @ K.T
    accumulate_mma<kPaddedHeadDim>(all_scores, q_, SmemFragmentLoader<KeyTile, false>(stage.k));
    Scores& scores = all_scores[0];

    mark_phase(Phase::consumer_softmax);
    const auto get_coord = [&](int element) INLINE_LAMBDA { return get_score_coord(key, element); };
    UNROLL
    for (int i = 0; i < scores.kSize; ++i) {
      const float score = evaluate_score_mod(params_, get_coord(i), scores.values[i] * scale_,
                                             evaluate_relative_terms(params_, get_coord(i)),
                                             load_dense_bias(params_, get_coord(i)));
      scores.values[i] = evaluate_mask_mod(params_, get_coord(i)) ? score : -infinity();
    }
    if (needs_mask) {
      UNROLL
      for (int thread_row = 0; thread_row < 2; ++thread_row)
        scores.mask_row(thread_row, mask_bounds_.get_row_key_range(rows_[thread_row].token).rebase(key),
                        -infinity());
    }
    const Softmax::Rescale rescale = softmax_.update_with_rescale(scores, kLog2E);
    if (rescale.is_needed()) promoted.scale_rows(out_[0], rescale.scales);
    UNROLL
    for (int i = 0; i < scores.kSize; ++i)
      scores.values[i] = evaluate_dropout_mask(params_, get_coord(i)) ? scores.values[i] : 0;

    mark_phase(Phase::consumer_pv_gemm);
    PackedFragment<Operand, kBlockKeys> probabilities[1];
    probabilities[0].assign(scores);
    softmax_.add_rounded_sums(probabilities[0]);
    // O += P @ V
    accumulate_mma<kBlockKeys>(out_, probabilities, SmemFragmentLoader<ValueTile, true>(stage.v));
  }

  const Params& params_;
  const SplitCoord& coord_;
  const SequenceInfo& sequence_;
  const MaskBounds& mask_bounds_;
  const Interval keys_;
  const QueryRow rows_[2];
  const PagedKv kv_;
  PackedFragment<Operand, kPaddedHeadDim> q_[1];
  float scale_;
  Softmax softmax_;
  Accumulator<kValueDim> out_[1];
};

}  // namespace jax_flash
