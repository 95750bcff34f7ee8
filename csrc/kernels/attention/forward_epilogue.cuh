// The epilogue of all forward kernels: normalizes O, applies sinks, and stores O and the LSE.
#pragma once

#include "attention/out_residual.cuh"
#include "attention/softmax.cuh"
#include "common/promotion.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// Where one sequence's rows are stored: `out` and `lse`, or with `is_partial` the partial results of one KV
// split, which combine.cuh merges.
struct OutputDestination {
  int first_token, token_count;
  float value_scale;  // It holds V's descale factor and the dropout scale.
  int is_partial;
};

// One of a thread's two rows. `token` is relative to the sequence.
struct QueryRow {
  int token, head;
};

// Loads from a `[batch, scale_count]` array, in which adjacent heads may share a scale.
template <class Batch>
INLINE float load_head_scale(const float* scales, const Batch& batch_strides, int scale_count, int batch,
                             uint32_t head, int head_count) {
  return scales[batch_strides(batch) * scale_count + (scale_count > 1 ? head * scale_count / head_count : 0)];
}

// With kMergesState (ring attention), `out` is float32, and `out` and `lse` hold the attention state over
// other keys.
template <class Parameters>
INLINE void prefetch_attention_state(const Parameters& params, OutputDestination destination, QueryRow row) {
  if (row.token >= destination.token_count) return;
  const int64_t index = int64_t(destination.first_token + row.token) * params.head_count + row.head;
  prefetch_into_l2(params.lse + index);
  if (32 * (get_lane_index() % 4) < kValueDim)
    prefetch_into_l2(params.out + index * kValueDim + 32 * (get_lane_index() % 4));
}

template <class Parameters, int kColumns>
INLINE void merge_attention_state(const Parameters& params, const int64_t (&index)[2],
                                  const bool (&is_valid)[2], Accumulator<kColumns>& out,
                                  RowNormalization& normalization) {
  Accumulator<kColumns> state_out;
  LogSumExp lse[2];
  UNROLL
  for (int thread_row = 0; thread_row < 2; ++thread_row) {
    const int64_t row = is_valid[thread_row] ? index[thread_row] : 0;
    lse[thread_row] = LogSumExp::load(params.lse, params.lse_residual, row);
    UNROLL
    for (int column_group = 0; column_group < out.kColumnGroupCount; ++column_group) {
      const float2 pair = __ldcg(
          reinterpret_cast<const float2*>(params.out + row * kValueDim + get_fragment_column(column_group)));
      state_out.at(thread_row, 2 * column_group) = pair.x,
                                   state_out.at(thread_row, 2 * column_group + 1) = pair.y;
    }
  }
  UNROLL
  for (int thread_row = 0; thread_row < 2; ++thread_row) {
    normalization.add_to_denominator(thread_row, lse[thread_row]);
    const float weight =
        lse[thread_row].value == -infinity() ? 0 : lse[thread_row].get_weight(normalization.lse[thread_row]);
    UNROLL
    for (int i = 0; i < out.kRowSize; ++i)
      out.at(thread_row, i) = fmaf(out.at(thread_row, i), normalization.inverse_row_sum[thread_row],
                                   weight * state_out.at(thread_row, i));
    normalization.inverse_row_sum[thread_row] = 1;
  }
  __syncwarp();  // All lanes read `lse` before any lane overwrites it.
}

// Stores a warp's rows, starting at `first_column`. Rows from `q_length` on get zeros, and rows from
// `destination.token_count` on are not stored.
template <class Parameters, class Writer, int kColumns>
INLINE void store_rows(const Parameters& params, Writer& writer, OutputDestination destination, int batch,
                       int q_length, const QueryRow (&rows)[2], Accumulator<kColumns>& out,
                       RowNormalization normalization, int first_column = 0) {
  mark_phase(Phase::consumer_epilogue);
  const bool is_partial = kIsSplitKv && make_warp_uniform(destination.is_partial);
  int64_t index[2];
  bool is_valid[2];
  UNROLL
  for (int thread_row = 0; thread_row < 2; ++thread_row) {
    const auto [token, head] = rows[thread_row];
    index[thread_row] = int64_t(destination.first_token + token) * params.head_count + head;
    is_valid[thread_row] = token < destination.token_count;
    normalization.inverse_row_sum[thread_row] *= destination.value_scale;
    if (token >= q_length) {
      normalization.inverse_row_sum[thread_row] = 0, normalization.lse[thread_row] = {};
      if constexpr (kHasScoreMod)
        out.mask_row(thread_row, {0, 0}, 0);  // The score mod may have produced NaN.
    }
    if (kHasSinks && !is_partial)
      normalization.add_to_denominator(thread_row,
                                       {params.sinks[params.sinks_batch(batch) * params.head_count + head]});
  }
  if constexpr (kMergesState) merge_attention_state(params, index, is_valid, out, normalization);
  const auto write_lse = [&](float* lse, float* lse_residual) INLINE_LAMBDA {
    UNROLL
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      if (is_valid[thread_row] && get_lane_index() % 4 == 0 && first_column == 0)
        normalization.lse[thread_row].store(lse, lse_residual, index[thread_row]);
    }
  };
  const auto write_out = [&]<class T>(T* values) INLINE_LAMBDA {
    T* row_pointers[2];
    UNROLL
    for (int thread_row = 0; thread_row < 2; ++thread_row)
      row_pointers[thread_row] =
          is_valid[thread_row] ? values + index[thread_row] * kValueDim + first_column : nullptr;
    writer.write(out, normalization.inverse_row_sum, row_pointers);
  };
  if constexpr (kIsSplitKv) {
    if (is_partial)
      return write_lse(params.partial_lse, params.partial_lse_residual), write_out(params.partial_out);
  }
  write_lse(params.lse, params.lse_residual);
  if constexpr (kTraining && !kMergesState) {
    writer.write_with_bytes(out, normalization.inverse_row_sum, params.out, params.out_residual,
                            {index[0] * kValueDim, index[1] * kValueDim}, is_valid,
                            [](auto... arguments)
                                INLINE_LAMBDA { return pack_residuals<Operand>(arguments...); });
  } else {
    write_out(params.out);
  }
}

}  // namespace jax_flash
