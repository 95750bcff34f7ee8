// Kernel: one CTA that writes the scheduler metadata of scheduler_metadata.cuh. It assigns each sequence to
// decode or prefill, selects the KV splits, and divides the SMs between the two kernels.
#pragma once

#include "attention/split_kv/prepare_scheduler_interface.cuh"
#include "attention/split_kv/sequence_info.cuh"
#include "common/pdl.cuh"
#include "common/scan.cuh"

namespace jax_flash {

constexpr int kThreadCount = 512, kWarpCount = kThreadCount / 32;

// With kFixedSplitCapacity (batch-invariant mode), splits depend only on their own sequence, and have at
// least this many keys.
constexpr int kFixedSplitKeys = 512;

// The work of a set of sequences.
struct Workload {
  int decode_cost, max_decode_cost;
  PrefillLoad load;
  float prefill_key_count;  // The keys that the prefill tiles process, in total.

  INLINE void add(const Workload& other) {
    decode_cost += other.decode_cost, max_decode_cost = max(max_decode_cost, other.max_decode_cost),
                                      prefill_key_count += other.prefill_key_count;
    load = {load.tile_count + other.load.tile_count, load.total_keys + other.load.total_keys,
            max(load.max_keys, other.load.max_keys)};
  }

  INLINE Workload reduce_across_warp() const {
    const auto sum = [](float x) INLINE_LAMBDA {
      for (int distance = 16; distance > 0 && kHasPrefill; distance /= 2)
        x += __shfl_xor_sync(kAllLanes, x, distance);
      return x;
    };
    return {__reduce_add_sync(kAllLanes, decode_cost),
            __reduce_max_sync(kAllLanes, max_decode_cost),
            {sum(load.tile_count), sum(load.total_keys), __reduce_max_sync(kAllLanes, load.max_keys)},
            sum(prefill_key_count)};
  }
};

struct SharedStorage {
  Workload workloads[kWarpCount];
  uint32_t best;
  int warp_totals[kPrefixSumCount + 1][kWarpCount];
};

constexpr int kSmemBytes = sizeof(SharedStorage);

struct SequenceWork {
  MaskBounds mask_bounds{};
  int token_count = 0, tile_count = 0;
  Workload workload{};

  INLINE SequenceWork(const Params& params, int batch) {
    if (batch >= params.batch_size) return;
    mask_bounds = load_mask_bounds(params, batch);
    token_count = kIsVarlen ? mask_bounds.q_length : params.q_length;
    if (kHasDecode && (!kHasPrefill || token_count <= params.max_decode_q_length)) {
      const uint32_t keys = mask_bounds.get_key_range({0, token_count}).size();
      if (token_count == 0) return;
      workload.decode_cost = workload.max_decode_cost =
          kFixedSplitCapacity ? clamp(keys / kFixedSplitKeys, 1, kFixedSplitCapacity / token_count)
                              : (keys >> params.log2_keys_per_cost_unit) + params.overhead_cost;
    } else {
      const auto count_tile_keys = [&](int tile) INLINE_LAMBDA {
        return mask_bounds
            .get_key_range(get_tile_token_range(tile, params.packed_head_count, params.tile_row_count))
            .size();
      };
      const int keys = count_tile_keys(
          max(count_tiles(mask_bounds.q_length, params.packed_head_count, params.tile_row_count) - 1, 0));
      tile_count = count_tiles(token_count, params.packed_head_count, params.tile_row_count);
      workload = {0,
                  0,
                  {float(tile_count), float(tile_count) * keys, keys},
                  0.5f * tile_count * (count_tile_keys(0) + keys)};
    }
  }
};

// Each thread evaluates one split count. Returns the keys per split of the fastest.
INLINE int choose_split_keys(const Params& params, SharedStorage& smem, PrefillLoad load) {
  const PrefillCostModel model{params.worker_count, params.head_group_count, params.overhead_key_count,
                               params.partial_tile_capacity};
  const float time = load.max_keys ? model.estimate_runtime(load, threadIdx.x + 1) : 0;
  const uint32_t best =
      __reduce_min_sync(kAllLanes, __float_as_uint(time) / kThreadCount * kThreadCount + threadIdx.x);
  if (get_lane_index() == 0) atomicMin(&smem.best, best);
  __syncthreads();
  return max(ceil_div(load.max_keys, smem.best % kThreadCount + 1), 1);
}

// Prefill is compute-bound and decode is memory-bound. They overlap, and should end together. Prefill gets at
// least half of the SMs, since the other half can saturate memory bandwidth.
INLINE int count_prefill_ctas(const Params& params, const Workload& total) {
  const float prefill_time = total.prefill_key_count * params.prefill_nanoseconds_per_key,
              decode_time = total.decode_cost * params.decode_nanoseconds_per_cost_unit;
  return decode_time > 0 ? clamp(params.worker_count * prefill_time / (prefill_time + decode_time) + 1,
                                 ceil_div(params.worker_count, 2), params.worker_count)
                         : params.worker_count;
}

// The cost of one partition. If all sequences have similar costs, each is given `uniform_cost`, so that no
// partition boundary falls inside a sequence unevenly.
struct PartitionSize {
  uint32_t cost, uniform_cost = 0;

  INLINE PartitionSize(const Params& params, const Workload& total, int partition_count)
      : cost(max(ceil_div(total.decode_cost, partition_count), params.overhead_cost)) {
    if constexpr (kFixedSplitCapacity) cost = 1;
    if constexpr (kFixedSplitCapacity || kIsVarlen) return;
    const int partitions_per_sequence =
                  clamp(partition_count / params.batch_size, 1, total.max_decode_cost / params.overhead_cost),
              sequences_per_partition = ceil_div(params.batch_size, partition_count);
    if (float(total.max_decode_cost) * sequences_per_partition <=
        float(cost + 2 * params.overhead_cost) * partitions_per_sequence)
      cost = sequences_per_partition, uniform_cost = partitions_per_sequence;
  }
};

INLINE void run(const Params& params) {
  SharedStorage& smem = get_shared_storage<SharedStorage>();
  wait_grid_dependency();
  launch_dependents(params);

  SequenceWork work(params, threadIdx.x);
  Workload total = work.workload;
  NO_UNROLL
  for (int batch = threadIdx.x + kThreadCount; batch < params.batch_size; batch += kThreadCount)
    total.add(SequenceWork(params, batch).workload);
  smem.workloads[threadIdx.x / 32] = total.reduce_across_warp();
  smem.best = ~0u;
  __syncthreads();
  total =
      (get_lane_index() < kWarpCount ? smem.workloads[get_lane_index()] : Workload{}).reduce_across_warp();

  const int split_keys =
      kHasPrefill && !kFixedSplitCapacity ? choose_split_keys(params, smem, total.load) : 1 << 30;
  const int prefill_cta_count =
      kHasPrefill && kHasDecode ? count_prefill_ctas(params, total) : params.worker_count;
  // When decode overlaps prefill, the partitions are smaller, so that SMs can join as the prefill releases
  // them.
  const PartitionSize partition(params, total,
                                kHasPrefill && total.load.tile_count == 0
                                    ? params.partition_count / params.wave_count
                                    : params.partition_count);
  if (threadIdx.x == 0) {
    *reinterpret_cast<SchedulerState*>(params.scheduler_state) = {.tile_counter = prefill_cta_count,
                                                                  .cost_per_partition = int(partition.cost),
                                                                  .prefill_cta_count = prefill_cta_count};
  }

  // Each prefix sum has `batch_size + 1` entries, the last of which is the total.
  int totals[kPrefixSumCount + 1] = {};
  NO_UNROLL
  for (int batch = threadIdx.x;; work = SequenceWork(params, batch += kThreadCount)) {
    const auto append_prefix_sum = [&](int kind, int value) INLINE_LAMBDA {
      const int sum = compute_exclusive_scan(smem.warp_totals[kind], value, totals[kind]);
      if (kind < kPrefixSumCount && batch <= params.batch_size)
        params.prefix_sums[kind * (params.batch_size + 1) + batch] = sum;
      return sum;
    };
    int split_count = kHasPrefill ? max(ceil_div(work.workload.load.max_keys, split_keys), 1) : 1;
    if constexpr (kHasPrefill) append_prefix_sum(kWorkTileSum, work.tile_count * split_count);
    if constexpr (kHasDecode) {
      const int decode_cost = partition.uniform_cost && batch < params.batch_size ? partition.uniform_cost
                                                                                  : work.workload.decode_cost;
      const uint32_t first = append_prefix_sum(kDecodeCostSum, decode_cost);
      if (decode_cost) split_count = (first % partition.cost + decode_cost - 1) / partition.cost + 1;
    }
    const int combined_token_count = split_count > 1 ? work.token_count : 0;
    append_prefix_sum(kCombinedTokenSum, combined_token_count);
    const int first_partial = append_prefix_sum(kPrefixSumCount, combined_token_count * split_count);
    if (batch < params.batch_size) {
      reinterpret_cast<SequenceInfo*>(params.sequence_infos)[batch] =
          make_sequence_info(params, batch, work.mask_bounds, work.token_count, split_count, first_partial);
    }
    if (batch - threadIdx.x + kThreadCount > params.batch_size) return;
  }
}

}  // namespace jax_flash
