// Merges the normalized partial results of a row's KV splits, and stores the row.
#pragma once

#include "attention/out_residual.cuh"
#include "attention/row_normalization.cuh"
#include "common/convert.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// Four columns of one row of one split.
struct PartialResult {
  float4 out;
  LogSumExp lse;
};

// The attention state of four columns of one row, merged over some splits.
struct MergeState {
  float max_lse = -infinity(), weight = 0;
  float4 sum = {};

  // Rescales the state for terms whose LSE is at most `new_max`. Returns the shift to subtract from those
  // LSEs.
  INLINE float rescale_to_max(float new_max) {
    new_max = fmaxf(max_lse, new_max);
    const float shift = new_max == -infinity() ? 0 : new_max, scale = __expf(max_lse - shift);
    max_lse = new_max, weight *= scale;
    sum = {scale * sum.x, scale * sum.y, scale * sum.z, scale * sum.w};
    return shift;
  }

  INLINE void add(float scale, float4 x) {
    weight += scale;
    sum = {fmaf(scale, x.x, sum.x), fmaf(scale, x.y, sum.y), fmaf(scale, x.z, sum.z),
           fmaf(scale, x.w, sum.w)};
  }

  INLINE void merge_with_lane(int distance) {
    const auto get_from_lane = [&](float x) INLINE_LAMBDA { return __shfl_xor_sync(kAllLanes, x, distance); };
    rescale_to_max(get_from_lane(max_lse));
    weight += get_from_lane(weight);
    sum = {sum.x + get_from_lane(sum.x), sum.y + get_from_lane(sum.y), sum.z + get_from_lane(sum.z),
           sum.w + get_from_lane(sum.w)};
  }
};

// A warp merges one slice of 4 * `lanes_per_row` columns, and reads 32 / `lanes_per_row` splits at once.
// `load_partial(split, column)` returns a PartialResult. `row` indexes the outputs, and is negative to skip
// the store.
template <int kLoadsInFlight, class LoadPartial>
INLINE void merge_splits(const Params& params, int batch, int head, int64_t row, int slice,
                         uint32_t lanes_per_row, int split_count, LoadPartial load_partial) {
  const int column = 4 * (lanes_per_row * slice + get_lane_index() % lanes_per_row),
            parallel_split_count = 32 / lanes_per_row;
  MergeState state;
  NO_UNROLL
  for (int first_split = 0; first_split < split_count; first_split += parallel_split_count * kLoadsInFlight) {
    PartialResult partials[kLoadsInFlight];
    float new_max = -infinity();
    UNROLL
    for (int n = 0; n < kLoadsInFlight; ++n) {
      const int split = first_split + parallel_split_count * n + get_lane_index() / lanes_per_row;
      partials[n] = load_partial(min(split, split_count - 1), min(column, kValueDim - 4));
      partials[n].lse.value -= split < split_count ? 0 : infinity();
      new_max = fmaxf(new_max, partials[n].lse.value);
    }
    const float shift = state.rescale_to_max(new_max);
    UNROLL
    for (int n = 0; n < kLoadsInFlight; ++n) state.add(partials[n].lse.get_weight({shift}), partials[n].out);
  }
  NO_UNROLL
  for (int distance = lanes_per_row; distance < 32; distance *= 2) state.merge_with_lane(distance);
  if (get_lane_index() >= lanes_per_row || column >= kValueDim || row < 0) return;

  RowNormalization normalization{{state.weight == 0 ? 0 : __fdividef(1, state.weight)},
                                 {LogSumExp::from_terms(state.max_lse, __logf(state.weight))}};
  if (kHasSinks)
    normalization.add_to_denominator(0, {params.sinks[params.sinks_batch(batch) * params.head_count + head]});
  const float scale = normalization.inverse_row_sum[0];
  const float4 out{state.sum.x * scale, state.sum.y * scale, state.sum.z * scale, state.sum.w * scale};
  *reinterpret_cast<uint2*>(params.out + row * kValueDim + column) = {pack_pair<Operand>(out.x, out.y),
                                                                      pack_pair<Operand>(out.z, out.w)};
  if constexpr (kTraining) {
    *reinterpret_cast<uint32_t*>(params.out_residual + row * kValueDim + column) =
        pack_residuals<Operand>(out.x, out.y, pack_residuals<Operand>(out.z, out.w));
  }
  if (column == 0) normalization.lse[0].store(params.lse, params.lse_residual, row);
}

}  // namespace jax_flash
