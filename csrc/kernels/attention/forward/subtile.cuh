// The per-thread logic of the forward pass for one subtile of 64 rows: score mods, masks, dropout and the
// output store. The mainloops add the MMAs and the softmax.
#pragma once

#include "attention/forward/work_tile.cuh"
#include "attention/relative_position_table.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

using RelativeTable = RelativePositionTable<kBlockKeys, false>;

class QuerySubtile {
 public:
  INLINE QuerySubtile(const Params& params, int subtile_index)
      : params_(params), subtile_index_(subtile_index) {
    UNROLL
    for (int thread_row = 0; thread_row < 2; ++thread_row)
      row_tokens_[thread_row] = uint32_t(get_fragment_row(thread_row)) / params.packed_head_count;
  }

  INLINE void start_tile(const WorkTile& tile) {
    mark_phase(Phase::consumer_prologue);
    tile_ = &tile;
    scale_ = tile.scale;
    if constexpr (kHasBlockMask) {
      const Interval* const column_ranges = tile.key_ranges + subtile_index_ * params_.tokens_per_subtile;
      UNROLL
      for (int thread_row = 0; thread_row < 2; ++thread_row)
        key_ranges_[thread_row] = column_ranges[min(row_tokens_[thread_row], params_.tokens_per_subtile - 1)];
      // All four warps of a wgmma must agree on `needs_mask`, so with kHasWgmma the range covers the entire
      // subtile.
      Interval unmasked = key_ranges_[0].intersect(key_ranges_[1]);
      if constexpr (kHasWgmma) {
        const int last = params_.tokens_per_subtile - 1;
        unmasked = column_ranges[min(get_lane_index(), last)].intersect(
            column_ranges[min(get_lane_index() + 32, last)]);
      }
      unmasked_ = {__reduce_max_sync(kAllLanes, unmasked.begin), __reduce_min_sync(kAllLanes, unmasked.end)};
    } else {
      const Interval tokens =
          make_interval(tile.get_first_token(params_, subtile_index_), params_.tokens_per_subtile);
      const Interval unmasked =
          tile.mask_bounds.get_unmasked_key_range(tokens.intersect({0, tile.mask_bounds.q_length}));
      unmasked_ = {make_warp_uniform(unmasked.begin), make_warp_uniform(unmasked.end)};
    }
    if constexpr (kMergesState) {
      for (int thread_row = 0; thread_row < 2; ++thread_row)
        prefetch_attention_state(params_, tile.destination, get_query_row(tile, thread_row));
    }
  }

  // Selects the KV block that starts at `key`. `is_partial` means that the mask mod must be evaluated per
  // score.
  INLINE void set_kv_block(int key, bool is_partial, RelativeTable& table) {
    key_ = key, is_partial_ = is_partial;
    const int warp_token =
        tile_->get_first_token(params_, subtile_index_) + get_warpgroup_thread_index() / 32 * 16;
    table.fill(params_, {tile_->vmap_index, tile_->sequence, tile_->head, warp_token, key_});
  }

  // A positive scale preserves the row maximum, so it can be folded into the softmax's FMA. With
  // kUsesCpAsync, the consumers have no free register for testing the sign at run time.
  INLINE bool can_fold_scale() const {
    return !kHasScoreMod && (kPositiveScale || (!kUsesCpAsync && make_warp_uniform(scale_ > 0)));
  }
  INLINE float get_softmax_scale() const { return (can_fold_scale() ? scale_ : 1) * kLog2E; }

  // Call this for every element `i`, unless `can_fold_scale()`.
  INLINE void apply_score_mod(Scores& scores, int i, const RelativeTable& table, float bias) const {
    scores.values[i] = evaluate_score_mod(params_, get_score_coord(i), scores.values[i] * scale_,
                                          table.get_terms(params_, i, get_score_coord(i)), bias);
  }
  INLINE float load_bias(int i) const { return load_dense_bias(params_, get_score_coord(i)); }

  INLINE bool needs_mask() const {
    return is_partial_ || !unmasked_.contains(make_interval(key_, kBlockKeys));
  }

  // Sets masked scores to minus infinity. With kSkipsMaskedWarps, it returns false and leaves `scores`
  // unchanged if this KV block is fully masked for the warp.
  INLINE bool apply_mask(Scores& scores) const {
    if (!needs_mask()) return true;
    Interval key_ranges[2];
    UNROLL
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      const Interval keys =
          kHasBlockMask ? key_ranges_[thread_row]
                        : tile_->mask_bounds.get_row_key_range(get_query_row(*tile_, thread_row).token);
      key_ranges[thread_row] = keys.rebase(key_).intersect({0, kBlockKeys});
    }
    if (kSkipsMaskedWarps && __all_sync(kAllLanes, key_ranges[0].empty() && key_ranges[1].empty()))
      return false;
    UNROLL
    for (int thread_row = 0; thread_row < 2; ++thread_row)
      scores.mask_row(thread_row, key_ranges[thread_row], -infinity());
    if (is_partial_) {
      UNROLL
      for (int i = 0; i < scores.kSize; ++i)
        scores.values[i] = evaluate_mask_mod(params_, get_score_coord(i)) ? scores.values[i] : -infinity();
    }
    return true;
  }

  INLINE void apply_dropout(Scores& probabilities) const {
    if constexpr (!kHasDropout) return;
    UNROLL
    for (int i = 0; i < Scores::kSize; ++i)
      probabilities.values[i] =
          evaluate_dropout_mask(params_, get_score_coord(i)) ? probabilities.values[i] : 0;
  }

  template <class Writer>
  INLINE void store_output(Writer&& writer, const WorkTile& tile, Accumulator<kValueDim>& out,
                           RowNormalization normalization) const {
    QueryRow rows[2];
    UNROLL
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      rows[thread_row] = get_query_row(tile, thread_row);
      if (row_tokens_[thread_row] >= params_.tokens_per_subtile)
        rows[thread_row].token = tile.destination.token_count;
    }
    store_rows(params_, writer, tile.destination, tile.batch, tile.mask_bounds.q_length, rows, out,
               normalization);
  }

 protected:
  const Params& params_;
  const int subtile_index_;
  const WorkTile* tile_;
  int key_;

 private:
  INLINE QueryRow get_query_row(const WorkTile& tile, int thread_row) const {
    return {tile.get_first_token(params_, subtile_index_) + row_tokens_[thread_row],
            tile.head + get_fragment_row(thread_row) - row_tokens_[thread_row] * params_.packed_head_count};
  }

  INLINE ScoreCoord get_score_coord(int element) const {
    const auto [token, head] = get_query_row(*tile_, element / 2 % 2);
    return {tile_->vmap_index, tile_->sequence, head, token,
            key_ + get_fragment_column(element / 4) + element % 2};
  }

  int row_tokens_[2];  // These are relative to the subtile's first token.
  float scale_;
  bool is_partial_;
  Interval unmasked_, key_ranges_[2];
};

}  // namespace jax_flash
