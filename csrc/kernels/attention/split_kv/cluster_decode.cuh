// Kernel: decode attention in a single launch, without scheduler metadata or workspace.
//
// A cluster processes one head group of one sequence:
//
//   1. Each warp derives its KV split from the sequence's length, and runs decode_mainloop.cuh on it.
//   2. It writes the normalized result over its stages.
//   3. After a cluster barrier, each warp merges some slices of the rows through distributed shared memory.
#pragma once

#include "attention/split_kv/decode_interface.cuh"
#include "attention/split_kv/decode_mainloop.cuh"
#include "attention/split_kv/merge_splits.cuh"
#include "attention/split_kv/sequence_info.cuh"
#include "common/cluster.cuh"
#include "common/pdl.cuh"

namespace jax_flash {

union WarpStorage {
  Stage stages[2];
  // Each row ends with its LSE and that one's residual. The padding also avoids bank conflicts.
  float partial_rows[16][kValueDim + 8];
};

struct SharedStorage {
  SequenceInfo sequences[kWarpCount];  // `get_sequence_info` expects them first.
  WarpStorage warps[kWarpCount];
};

constexpr int kSmemBytes = sizeof(SharedStorage);
static_assert(kSmemBytes <= kSmemCapacity);

INLINE SplitCoord get_cluster_coord(const Params& params) {
  const uint32_t cluster = blockIdx.x / params.cluster_size;
  return {int(cluster / params.head_group_count),
          int(cluster % params.head_group_count * params.packed_head_count), 0, 0};
}

// Without these, the loads of the length, the page ids and the scales would wait for each other.
INLINE void prefetch_sequence(const Params& params, int batch) {
  prefetch_into_l1(params.scale);
  if (kPaged && 32 * threadIdx.x < params.max_page_count)
    prefetch_into_l1(params.page_table + int64_t(params.page_table_batch(batch)) * params.max_page_count +
                     32 * threadIdx.x);
}

INLINE void store_partial_rows(const Params& params, WarpStorage& storage, Accumulator<kValueDim>& out,
                               RowNormalization normalization) {
  mark_phase(Phase::consumer_epilogue);
  __syncwarp();
  const SplitCoord coord = get_cluster_coord(params);
  const SequenceInfo& sequence = get_sequence_info(params, coord.batch);
  const float value_scale = coord.get_destination(params, sequence).value_scale;
  UNROLL
  for (int thread_row = 0; thread_row < 2; ++thread_row) {
    const int row = get_lane_index() / 4 + 8 * thread_row, token = coord.get_row(params, row).token;
    if (token >= params.q_length) continue;
    // A score mod may have produced NaN in the rows of padding.
    const bool is_padding = token >= sequence.mask_bounds.q_length;
    const float scale = normalization.inverse_row_sum[thread_row] * value_scale;
    UNROLL
    for (int column_group = 0; column_group < out.kColumnGroupCount; ++column_group) {
      *reinterpret_cast<float2*>(storage.partial_rows[row] + get_fragment_column(column_group)) =
          is_padding ? float2{}
                     : float2{out.at(thread_row, 2 * column_group) * scale,
                              out.at(thread_row, 2 * column_group + 1) * scale};
    }
    LogSumExp lse = is_padding ? LogSumExp{} : normalization.lse[thread_row];
    if (sequence.has_invalid_page) lse.value = __int_as_float(0x7fffffff);  // NaN spreads to the whole row.
    if (get_lane_index() % 4 == 0)
      *reinterpret_cast<float4*>(storage.partial_rows[row] + kValueDim) = {lse.value, lse.residual};
  }
}

// The lanes of a warp read from all CTAs of the cluster at once.
INLINE void merge_rows(const Params& params, const SharedStorage& smem, int split) {
  const SplitCoord coord = get_cluster_coord(params);
  const int split_count = params.cluster_size * kWarpCount;
  const uint32_t lanes_per_row = 32 / params.cluster_size,
                 slice_count = ceil_div(kValueDim, 4 * lanes_per_row);
  NO_UNROLL
  for (uint32_t index = split; index < params.q_length * params.packed_head_count * slice_count;
       index += split_count) {
    const int row = index / slice_count;
    const auto [token, head] = coord.get_row(params, row);
    const int64_t output_row =
        int64_t(get_sequence_info(params, coord.batch).first_output + token) * params.head_count + head;
    merge_splits<kWarpCount>(params, coord.batch, head, output_row, index % slice_count, lanes_per_row,
                             split_count, [&](uint32_t source, int column) INLINE_LAMBDA -> PartialResult {
                               const float* const values = smem.warps[source % kWarpCount].partial_rows[row];
                               const float4 lse = load_from_peer_cta(values + kValueDim, source / kWarpCount);
                               return {load_from_peer_cta(values + column, source / kWarpCount),
                                       {lse.x, lse.y}};
                             });
  }
}

INLINE void run(const Params& params) {
  SharedStorage& smem = get_shared_storage<SharedStorage>();
  const SplitCoord coord = get_cluster_coord(params);
  const auto get_split = [&]() INLINE_LAMBDA {
    return blockIdx.x % params.cluster_size * kWarpCount + get_warp_index();
  };
  wait_grid_dependency();
  prefetch_sequence(params, coord.batch);
  const MaskBounds mask_bounds = load_mask_bounds(params, coord.batch);
  SequenceInfo& sequence = get_sequence_info(params, coord.batch);
  if (get_lane_index() == 0)
    sequence = make_sequence_info(params, coord.batch, mask_bounds, params.q_length, 1, 0);
  __syncwarp();
  const Interval keys = get_split_key_range(get_decode_key_range(params, sequence, coord.head), get_split(),
                                            params.cluster_size * kWarpCount, kBlockKeys);
  DecodeMainloop(params, coord, sequence, keys)
      .run(smem.warps[get_warp_index()].stages,
           [&](Accumulator<kValueDim>& out, const Softmax& softmax) INLINE_LAMBDA {
             store_partial_rows(params, smem.warps[threadIdx.x / 32], out, softmax.finalize_rows());
           });
  sync_cluster();
  merge_rows(params, smem, get_split());
  if constexpr (kHasClusters) sync_cluster();  // A CTA must not exit while its peers read its shared memory.
}

}  // namespace jax_flash
