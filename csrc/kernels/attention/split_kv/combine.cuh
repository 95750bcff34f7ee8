// Kernel: combines the partial results of split sequences. It also writes the rows that no work tile
// produces: NaN for a sequence with an invalid page, and zeros for tokens that belong to no sequence.
#pragma once

#include "attention/split_kv/combine_interface.cuh"
#include "attention/split_kv/merge_splits.cuh"
#include "attention/split_kv/scheduler_metadata.cuh"
#include "common/convert.cuh"
#include "common/pdl.cuh"

namespace jax_flash {

constexpr int kThreadCount = 256, kSmemBytes = 0;
constexpr int kLanesPerRow = 32 / kParallelSplitCount, kSliceCount = ceil_div(kValueDim, 4 * kLanesPerRow);

INLINE const SequenceInfo* get_sequence_infos(const Params& params) {
  return reinterpret_cast<const SequenceInfo*>(params.sequence_infos);
}

INLINE bool has_invalid_page(const Params& params, int batch) {
  return __ldcg(&get_sequence_infos(params)[batch].has_invalid_page);
}

// A warp combines one slice of one row.
INLINE void combine_splits(const Params& params, int batch, const SequenceInfo& sequence, int token, int head,
                           int slice) {
  const int64_t first_row = int64_t(sequence.first_partial + token) * params.head_count + head;
  const int64_t output_row = has_invalid_page(params, batch)
                                 ? -1
                                 : int64_t(sequence.first_output + token) * params.head_count + head;
  const float* const outs = params.partial_out + first_row * kValueDim;
  merge_splits<6>(
      params, batch, head, output_row, slice, kLanesPerRow, sequence.split_count,
      [&](int split, int column) INLINE_LAMBDA -> PartialResult {
        const uint32_t row = split * sequence.token_count * params.head_count;
        return {
            __ldcg(reinterpret_cast<const float4*>(outs + column + uint64_t(row) * kValueDim)),
            LogSumExp::load(params.partial_lse + first_row, params.partial_lse_residual + first_row, row)};
      });
}

// One warp calls this to fill all rows of `tokens` with `out` and `lse`.
INLINE void fill_tokens(const Params& params, Interval tokens, float out, float lse) {
  const int64_t first_row = int64_t(tokens.begin) * params.head_count,
                row_count = int64_t(tokens.size()) * params.head_count;
  const uint32_t pair = pack_pair<Operand>(out, out);
  for (int64_t i = get_lane_index(); i < row_count * (kValueDim / 8); i += 32)
    reinterpret_cast<uint4*>(params.out + first_row * kValueDim)[i] = {pair, pair, pair, pair};
  for (int64_t i = get_lane_index(); i < row_count; i += 32) params.lse[first_row + i] = lse;
}

INLINE void run(const Params& params) {
  const int warp_count = gridDim.x * kThreadCount / 32,
            warp = blockIdx.x * kThreadCount / 32 + get_warp_index();
  // The scheduler metadata was complete before the previous kernel launched this one.
  const int* const prefix_sums = params.prefix_sums + kCombinedTokenSum * (params.batch_size + 1);
  for (uint32_t work_index = warp,
                work_count = prefix_sums[params.batch_size] * params.head_count * kSliceCount;
       work_index < work_count; work_index += warp_count) {
    const uint32_t row = work_index / kSliceCount, index = row / params.head_count;
    const int batch = search_prefix_sums(prefix_sums, params.batch_size, index),
              token = index - prefix_sums[batch];
    const SequenceInfo sequence = get_sequence_infos(params)[batch];
    wait_grid_dependency();
    combine_splits(params, batch, sequence, token, row % params.head_count, work_index % kSliceCount);
  }
  wait_grid_dependency();
  for (int batch = warp_count - 1 - warp; batch < params.batch_size; batch += warp_count) {
    const SequenceInfo& sequence = get_sequence_infos(params)[batch];
    const float nan = __int_as_float(0x7fffffff);
    if (has_invalid_page(params, batch))
      fill_tokens(params, make_interval(sequence.first_output, sequence.token_count), nan, nan);
  }
  for (int token = warp_count - 1 - warp; token < params.varlen_token_count; token += warp_count) {
    const SequenceInfo* const first =
        get_sequence_infos(params) + token / params.q_length * params.sequence_count;
    const SequenceInfo& last = first[params.sequence_count - 1];
    if (token < first->first_output || token >= last.first_output + last.token_count)
      fill_tokens(params, make_interval(token, 1), 0, -infinity());
  }
}

}  // namespace jax_flash
