// Computes P and dS from S and dP, in place:
//
//   P = exp(score_mod(scale * S) - LSE)
//   dS = P * (dP - delta) * score_mod'
//
// Both fragments are transposed: their rows are keys, and their columns are queries.
#pragma once

#include "attention/backward/array_gradient.cuh"
#include "attention/backward/interface.cuh"
#include "attention/backward/work_tile.cuh"
#include "attention/relative_position_table.cuh"
#include "common/promotion.cuh"
#include "common/semaphore.cuh"
#include "common/smem_tile.cuh"

namespace jax_flash {

using Scores = Accumulator<kWarpQueries>;
using RelativeTable = RelativePositionTable<kWarpQueries, true>;
using BiasTile = SharedTile<BiasElement, kBlockQueries, kBlockKeys>;

// The RowStatistics of a warp's queries.
struct WarpRowStatistics {
  const float *lse, *lse_residual, *delta;

  INLINE explicit WarpRowStatistics(const Statistics& statistics, int first = 0)
      : lse(statistics.lse[0] + first),
        lse_residual(statistics.lse[kHasScoreMod] + first),
        delta(statistics.delta + first) {}

  // Returns the base-2 logarithm of the probability of `score`. With a bias of -1e9, a score that rounds
  // differently than in the forward pass can be 64 too large, so the result is clamped to at most 0.
  INLINE float get_exponent(float score, int column) const {
    if constexpr (!kHasScoreMod) return fmaf(score, kLog2E, -lse[column]);
    return min_or_nan(fmaf(__fsub_rn(score, lse[column]), kLog2E, -lse_residual[column]), 0);
  }
};

// The position of a warp's fragments in the score matrix, and the masks that apply there.
struct WarpScoreBlock {
  const Params& params;
  const WorkTile& tile;
  RelativeTable& table;
  const BiasTile* bias;  // It is null unless kStagesBias is set.
  int head, first_query, first_key;
  bool is_partial, is_inside_bounds;

  INLINE int get_key(int thread_row) const { return first_key + get_lane_index() / 4 + 8 * thread_row; }

  INLINE ScoreCoord coord(int element) const {
    const int query = first_query + get_fragment_column(element / 4) + element % 2;
    return {tile.vmap_index, tile.sequence, head, query, get_key(element / 2 % 2)};
  }

  INLINE void fill_table() const {
    table.fill(params, {tile.vmap_index, tile.sequence, head, first_query, first_key});
  }

  INLINE void apply_mask(Scores& scores, float fill) const {
    const bool needs_mask_mod = kHasMask && is_partial;
    if (!is_inside_bounds || needs_mask_mod) {
      UNROLL
      for (int thread_row = 0; thread_row < 2; ++thread_row) {
        const Interval queries = kHasMask ? tile.query_ranges[uint32_t(get_key(thread_row)) % kBlockKeys]
                                          : tile.mask_bounds.get_column_query_range(get_key(thread_row));
        scores.mask_row(thread_row, queries.rebase(first_query), fill);
      }
    }
    if (needs_mask_mod && make_warp_uniform(tile.is_noncontiguous)) {
      UNROLL
      for (int i = 0; i < Scores::kSize; ++i)
        scores.values[i] = evaluate_mask_mod(params, coord(i)) ? scores.values[i] : fill;
    }
  }
};

// Without a score mod or dropout, the exponentials overlap the wgmma that computes dP.
struct UnmodifiedScoreGradient {
  // The statistics of this many queries fit in the free registers.
  static constexpr int kChunkQueries = kWarpQueries < 64 ? kWarpQueries : 64;
  ColumnValues<kChunkQueries> lse, delta;

  INLINE void prefetch(WarpRowStatistics statistics) { lse.load(statistics.lse); }

  template <class WaitForDp>
  INLINE void compute_p_and_ds(const WarpScoreBlock& block, WarpRowStatistics statistics, float scale,
                               Scores& p, Scores& d_p, WaitForDp wait_for_dp) {
    UNROLL
    for (int i = 0; i < Scores::kSize; ++i) {
      if (i == kChunkQueries / 2) lse.load(statistics.lse + kChunkQueries);
      p.values[i] = fmaf(p.values[i], scale * kLog2E, -lse.get_for_element(i % (kChunkQueries / 2)));
    }
    fence_operand(p);
    if constexpr (kComputesDqDk && !kHasMask) delta.load(statistics.delta);
    UNROLL
    for (int i = 0; i < Scores::kSize; ++i) p.values[i] = fast_exp2(p.values[i]);
    block.apply_mask(p, 0);
    if constexpr (kComputesDqDk) {
      if constexpr (kHasMask) delta.load(statistics.delta);  // The mask needed these registers until now.
      wait_for_dp();
      UNROLL
      for (int i = 0; i < Scores::kSize; ++i) {
        if (i == kChunkQueries / 2) delta.load(statistics.delta + kChunkQueries);
        d_p.values[i] = p.values[i] * (d_p.values[i] - delta.get_for_element(i % (kChunkQueries / 2)));
      }
    }
  }

  INLINE void finish_tile(const Params&) {}
};

// With a score mod or dropout, each score is processed completely before the next, because the derivatives of
// a fragment would not fit in registers.
class ModifiedScoreGradient {
 public:
  INLINE void prefetch(WarpRowStatistics) {}

  template <class WaitForDp>
  INLINE void compute_p_and_ds(const WarpScoreBlock& block, WarpRowStatistics statistics, float scale,
                               Scores& p, Scores& d_p, WaitForDp wait_for_dp) {
    const Params& params = block.params;
    block.apply_mask(p, -infinity());
    if constexpr (kComputesDqDk) wait_for_dp();

    Accumulator<16> staged;
    SiteTerms terms;
    UNROLL
    for (int i = 0; i < Scores::kSize; ++i) {
      if (kStagesBias && kIsWide && i % 16 == 0) __syncwarp();  // Stops ptxas from hoisting too many loads.
      if (kStagesBias && i % 8 == 0)
        block.bias->load_rows(i / 8, uint32_t(block.first_key) % kBlockKeys, staged);
      const int column = get_fragment_column(i / 4) + i % 2;
      const ScoreCoord coord = block.coord(i);
      const auto mod =
          linearize_score_mod(params, coord, p.values[i] * scale, block.table.get_terms(params, i, coord),
                              kStagesBias ? staged.values[i % 8] : load_dense_bias(params, coord));
      const float power = fast_exp2(statistics.get_exponent(mod.value, column));
      const float probability = p.values[i] == -infinity() ? 0 : power;
      const float weight = !kHasDropout ? 1 : evaluate_dropout_mask(params, coord) ? params.dropout_scale : 0;
      p.values[i] = probability * weight;
      if constexpr (kComputesDqDk) {
        // A mod's result for a masked score has no effect, even if it is NaN.
        const float d_score = probability * (d_p.values[i] * weight - statistics.delta[column]);
        const auto apply_chain_rule = [&](float derivative) INLINE_LAMBDA {
          return probability == 0 ? 0 : d_score * derivative;
        };
        d_p.values[i] = apply_chain_rule(mod.d_score);
        UNROLL
        for (int site = 0; site < kActiveSiteCount; ++site)
          add(block, terms, site, i, mod.offsets[site], apply_chain_rule(mod.d_site[site]));
      }
    }
  }

  INLINE void finish_tile(const Params& params) {
    UNROLL
    for (int site = 0; site < kActiveSiteCount; ++site) {
      if (site != kTiledSite) gradients_[site].flush(params, site);
    }
  }

 private:
  static constexpr int kActiveSiteCount = kComputesDqDk ? kSiteCount : 0;
  static constexpr bool kIsWide = kHeadDim + kValueDim > 192;
  static constexpr int kTermsPerUpdate = kActiveSiteCount > 1 || kIsWide || kTiledSite >= 0 ? 4 : 8;

  struct SiteTerms {
    GradientOffset offsets[kActiveSiteCount + 1][kTermsPerUpdate];
    float values[kActiveSiteCount + 1][kTermsPerUpdate];
  };

  INLINE void add(const WarpScoreBlock& block, SiteTerms& terms, int site, int i, GradientOffset offset,
                  float term) {
    terms.offsets[site][i % kTermsPerUpdate] = offset, terms.values[site][i % kTermsPerUpdate] = term;
    if (i % kTermsPerUpdate < kTermsPerUpdate - 1) return;
    if (site == kTiledSite) {
      reduce_add_global_x4(get_tiled_gradient(block) + 128 * (i / 4), terms.values[site]);
    } else {
      gradients_[site].add(block.params, site, terms.offsets[site], terms.values[site]);
    }
  }

  // The gradient of a staged bias is in register order: `[batch, heads, keys / 16, queries / 8, 32, 4]`.
  static INLINE float* get_tiled_gradient(const WarpScoreBlock& block) {
    const ScoreCoord coord = block.coord(0);
    const int64_t fragment_index =
        compute_element_offset<int64_t>(coord.vmap_index, block.params.bias_gradient_shape, coord.b, coord.h,
                                        block.first_key >> 4, block.first_query >> 3);
    return get_gradient_buffers(block.params, kTiledSite).accumulator + 128 * fragment_index +
           4 * get_lane_index();
  }

  ArrayGradient gradients_[kActiveSiteCount + 1];
};

using ScoreGradient =
    conditional_t<kHasScoreMod || kHasDropout, ModifiedScoreGradient, UnmodifiedScoreGradient>;

}  // namespace jax_flash
