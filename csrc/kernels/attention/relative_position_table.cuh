// Caches the terms of a score mod that depend only on `j - i`, such as ALiBi and relative biases. A warp's 16
// x kColumns scores have only kColumns + 15 distinct offsets, so the warp evaluates each once per block.
#pragma once

#include "attention/mods.cuh"
#include "common/fragment.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// Without kUsesRelativeTable the table is empty, and the terms are evaluated for each score.
template <int kColumns, bool kRowsAreKeys>
struct RelativePositionTable {
  static constexpr int kRoundCount = kUsesRelativeTable ? ceil_div(kColumns + 15, 32) : 0;
  RelativePositionTerms entries[32 * kRoundCount + !kRoundCount];

  // `origin` is the score in the warp's first row and first column.
  INLINE void fill(const Params& params, ScoreCoord origin) {
    if constexpr (!kUsesRelativeTable) return;
    (kRowsAreKeys ? origin.j : origin.i) += 15;
    int& column = kRowsAreKeys ? origin.i : origin.j;
    column += get_lane_index();
    __syncwarp();
    UNROLL
    for (int round = 0; round < kRoundCount; ++round, column += 32)
      entries[32 * round + get_lane_index()] = evaluate_relative_terms(params, origin);
    __syncwarp();
  }

  // Returns the terms for accumulator element `element`, whose coordinates are `coord`.
  INLINE RelativePositionTerms get_terms(const Params& params, int element, ScoreCoord coord) const {
    if constexpr (!kUsesRelativeTable) return evaluate_relative_terms(params, coord);
    const RelativePositionTerms* const thread_entries =
        entries + 15 + get_fragment_column(0) - get_lane_index() / 4;
    return thread_entries[8 * (element / 4 - element / 2 % 2) + element % 2];
  }
};

}  // namespace jax_flash
