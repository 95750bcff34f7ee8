// Kernel: a stable counting sort of the MoE layer's assignments by expert.
//
// A CTA processes one chunk of the assignments of one batch index:
//
//   1. It counts its assignments per expert. With several chunks, an earlier launch with kCountsOnly does
//   this.
//   2. A prefix sum over the experts and the earlier chunks gives its first row for each expert.
//   3. Warp 0 appends its assignments to those rows, in order.
#pragma once

#include "common/launch_interface.cuh"
#include "common/scan.cuh"
#include "gemm/group_tiles.cuh"

namespace jax_flash {

constexpr bool kCountsOnly = config::counts_only;
constexpr int kMaxBinCount = config::max_bin_count;

struct Params : LaunchParams {
  const int* expert_ids;  // [batch, row_count]
  int* chunk_counts;      // [batch, chunk_count, bin_count], or null for one chunk
  int* scatter_indices;   // [batch * row_count]: each row's assignment, over the flattened batch.
  int* gather_indices;    // [batch * row_count]: each row's token.
  int* group_ranges;      // GroupRange[batch][bin_count - 1]
  int row_count, top_k, chunk_count, chunk_size;
  int bin_count;  // One per expert, and a last one for the assignments without an expert.
};

constexpr int kThreadCount = 1024;

struct SharedStorage {
  int totals[kMaxBinCount], next_rows[kMaxBinCount];
  int ids[kThreadCount];
  int warp_totals[kThreadCount / 32];
};

constexpr int kSmemBytes = sizeof(SharedStorage);

INLINE int load_bin(const Params& params, int assignment) {
  return min(uint32_t(params.expert_ids[assignment]), uint32_t(params.bin_count - 1));
}

// Sets `totals` to the counts of all chunks, and `next_rows` to those of the chunks before `chunk`.
INLINE void sum_chunk_counts(const Params& params, SharedStorage& smem, int batch, int chunk) {
  const uint32_t entry_count = params.chunk_count * params.bin_count;
  const int* const counts = params.chunk_counts + int64_t(batch) * entry_count;
  _Pragma("unroll 8") for (uint32_t i = threadIdx.x; i < entry_count; i += kThreadCount) {
    const int count = __ldcg(counts + i), bin = i % params.bin_count;
    atomicAdd(smem.totals + bin, count);
    if (i < chunk * params.bin_count) atomicAdd(smem.next_rows + bin, count);
  }
}

// Adds each expert's first row to `next_rows`. Chunk 0 also writes the group ranges.
INLINE void scan_bins(const Params& params, SharedStorage& smem, int batch, int chunk) {
  const int expert_count = params.bin_count - 1;
  GroupRange* const ranges =
      reinterpret_cast<GroupRange*>(params.group_ranges) + int64_t(batch) * expert_count;
  for (int first_bin = 0, row_count = 0; first_bin < params.bin_count; first_bin += kThreadCount) {
    const int bin = first_bin + threadIdx.x, count = bin < params.bin_count ? smem.totals[bin] : 0;
    const int begin = compute_exclusive_scan(smem.warp_totals, count, row_count), end = begin + count;
    if (bin < params.bin_count) smem.next_rows[bin] += begin;
    if (chunk == 0 && bin < expert_count)
      ranges[bin] = {begin, {begin, end}, bin + 1 == expert_count ? params.row_count : end};
    __syncthreads();
  }
}

// Replaces the first `count` of `smem.ids` with their rows. Warp 0 calls this.
INLINE void assign_rows(SharedStorage& smem, int count) {
  _Pragma("unroll 4") for (int index = get_lane_index(); index < round_up(count, 32); index += 32) {
    const int id = smem.ids[index];
    const uint32_t equal_lanes = __match_any_sync(kAllLanes, id);
    const int rank = __popc(equal_lanes & make_low_bit_mask(get_lane_index()));
    const int first_row = id >= 0 && rank == 0 ? atomicAdd(smem.next_rows + id, __popc(equal_lanes)) : 0;
    smem.ids[index] = shuffle_from_lane(first_row, __ffs(equal_lanes) - 1) + rank;
    __syncwarp();
  }
}

INLINE void run(const Params& params) {
  SharedStorage& smem = get_shared_storage<SharedStorage>();
  const int batch = blockIdx.x / params.chunk_count, chunk = blockIdx.x % params.chunk_count;
  const Interval batch_rows = make_interval(batch * params.row_count, params.row_count);
  const Interval assignments =
      make_interval(batch_rows.begin + chunk * params.chunk_size, params.chunk_size).intersect(batch_rows);
  for (int bin = threadIdx.x; bin < params.bin_count; bin += kThreadCount)
    smem.totals[bin] = smem.next_rows[bin] = 0;
  __syncthreads();
  if (kCountsOnly || params.chunk_count == 1) {
    for (int i = assignments.begin + threadIdx.x; i < assignments.end; i += kThreadCount)
      atomicAdd(smem.totals + load_bin(params, i), 1);
  } else {
    sum_chunk_counts(params, smem, batch, chunk);
  }
  __syncthreads();
  if constexpr (kCountsOnly) {
    for (int bin = threadIdx.x; bin < params.bin_count; bin += kThreadCount)
      params.chunk_counts[int64_t(blockIdx.x) * params.bin_count + bin] = smem.totals[bin];
    return;
  }
  scan_bins(params, smem, batch, chunk);
  for (int first = assignments.begin; first < assignments.end; first += kThreadCount) {
    const int assignment = first + threadIdx.x;
    smem.ids[threadIdx.x] = assignment < assignments.end ? load_bin(params, assignment) : -1;
    __syncthreads();
    if (get_warp_index() == 0) assign_rows(smem, min(assignments.end - first, kThreadCount));
    __syncthreads();
    if (assignment < assignments.end) {
      const int row = batch_rows.begin + smem.ids[threadIdx.x];
      params.scatter_indices[row] = assignment,
      params.gather_indices[row] = uint32_t(assignment) / params.top_k;
    }
  }
}

}  // namespace jax_flash
