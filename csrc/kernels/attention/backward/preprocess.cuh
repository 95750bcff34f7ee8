// Kernel: prepares the backward pass. It computes delta = rowsum(O * dO) - dLSE and the base-2 LSE of each
// query, the sinks' gradient, and the KV blocks that add to each dQ tile. It also zeroes the semaphores and
// tile counters.
//
// A CTA processes one head of one block of queries, with four lanes per row.
#pragma once

#include "attention/backward/preprocess_interface.cuh"
#include "attention/backward/row_statistics.cuh"
#include "attention/block_mask.cuh"
#include "attention/out_residual.cuh"
#include "attention/row_normalization.cuh"
#include "attention/tile_descriptor.cuh"
#include "common/convert.cuh"
#include "common/warp.cuh"

namespace jax_flash {

constexpr int kThreadCount = 4 * kBlockQueries;

struct SharedStorage {
  DqWriters dq_writers;
  float sink_terms[kThreadCount / 32];  // One per warp.
};

constexpr int kSmemBytes = sizeof(SharedStorage);
constexpr int kChunkElements = sizeof(uint4) / sizeof(Element);

// A row's four lanes read 64 bytes at a time, so the loads tell L2 to prefetch the following bytes.
INLINE uint4 load_chunk(const Element* global) {
  uint4 chunk;
  asm("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
      : "l"(global));
  return chunk;
}

INLINE uint2 load_chunk(const int8_t* global) {
  uint2 chunk;
  asm("ld.global.nc.L2::256B.v2.u32 {%0, %1}, [%2];" : "=r"(chunk.x), "=r"(chunk.y) : "l"(global));
  return chunk;
}

// Returns this lane's part of the dot product of a row of `out`, with its residuals added, and a row of
// `d_out`.
INLINE float compute_partial_dot(const Element* out, const int8_t* out_residual, const Element* d_out) {
  constexpr int kChunkCount = ceil_div(kValueDim, 4 * kChunkElements);
  uint4 outs[kChunkCount] = {}, d_outs[kChunkCount] = {};
  uint2 residuals[kChunkCount] = {};
  UNROLL
  for (int i = 0; i < kChunkCount; ++i) {
    const int column = (4 * i + get_lane_index() % 4) * kChunkElements;
    if (column >= kValueDim) continue;
    outs[i] = load_chunk(out + column), d_outs[i] = load_chunk(d_out + column);
    residuals[i] = load_chunk(out_residual + column);
  }
  float sum = 0;
  const auto add = [&](uint32_t out_pair, uint32_t residual_pair, uint32_t d_out_pair) {
    const float2 x = add_residuals<Element>(out_pair, residual_pair), y = unpack_pair<Element>(d_out_pair);
    sum = fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
  };
  UNROLL
  for (int i = 0; i < kChunkCount; ++i) {
    const uint4 x = outs[i], y = d_outs[i];
    add(x.x, residuals[i].x, y.x), add(x.y, residuals[i].x >> 16, y.y);
    add(x.z, residuals[i].y, y.z), add(x.w, residuals[i].y >> 16, y.w);
  }
  return sum;
}

// Returns the number of KV blocks that will add to this dQ tile. With kHasMask, it also stores their
// DqWriters.
INLINE int count_dq_writers(const Params& params, const TileDescriptor& descriptor, int batch, int head,
                            int tile_index) {
  const Interval key_blocks =
      descriptor.mask_bounds.get_key_range(make_interval(descriptor.first_row, kBlockQueries))
          .get_block_range(kBlockKeys);
  if constexpr (!kHasMask) return key_blocks.size();
  DqWriters& writers = get_shared_storage<SharedStorage>().dq_writers;
  if (threadIdx.x == 0) writers = {key_blocks.end, 0, 0};
  __syncthreads();
  for (int key_block = key_blocks.begin + threadIdx.x; key_block < key_blocks.end;
       key_block += kThreadCount) {
    if (!BlockMask::from_tile(params, batch, head, descriptor.get_first_opposite_tile() + key_block)
             .is_visited(descriptor.first_row / kBlockQueries))
      continue;
    atomicMin(&writers.first, key_block), atomicMax(&writers.last, key_block), atomicAdd(&writers.count, 1);
  }
  __syncthreads();
  if (threadIdx.x == 0) reinterpret_cast<DqWriters*>(params.dq_writers)[tile_index] = writers;
  return writers.count;
}

// Stores the sum of `term` over the CTA's rows, in a fixed order. The four lanes of a row pass the same term.
INLINE void store_sink_gradient(const Params& params, int tile_index, float term) {
  float* const terms = get_shared_storage<SharedStorage>().sink_terms;
  for (int distance = 4; distance < 32; distance *= 2) term += __shfl_xor_sync(kAllLanes, term, distance);
  if (get_lane_index() == 0) terms[threadIdx.x / 32] = term;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kThreadCount / 32; ++warp) term += terms[warp];
  params.d_sinks[tile_index] = term;
}

INLINE void run(const Params& params) {
  const int64_t grid_thread_count = int64_t(gridDim.x) * kThreadCount;
  for (int64_t i = int64_t(blockIdx.x) * kThreadCount + threadIdx.x; i < params.counter_count;
       i += grid_thread_count) {
    params.counters[i] = 0;
  }

  const int head = blockIdx.x % params.head_count, index = blockIdx.x / params.head_count % params.tile_count;
  const int batch = blockIdx.x / params.head_count / params.tile_count,
            tile_index = get_query_tile_index(params, batch, head, index);
  TileDescriptor descriptor;
  descriptor.load_descriptor(params, batch, index);
  const int row = threadIdx.x / 4, token = descriptor.first_row + row;
  const auto get_row_index = [&](int batch) {
    return int64_t(descriptor.get_query_extent(params, batch).start + token) * params.head_count + head;
  };

  LogSumExp lse;
  float delta = 0;
  if (token < descriptor.mask_bounds.q_length) {
    lse.value = params.lse[get_row_index(params.lse_batch(batch))];
    if constexpr (kHasScoreMod)
      lse.residual = params.lse_residual[get_row_index(params.lse_residual_batch(batch))];
    delta =
        compute_partial_dot(params.out + get_row_index(params.out_batch(batch)) * kValueDim,
                            params.out_residual + get_row_index(params.out_residual_batch(batch)) * kValueDim,
                            params.d_out + get_row_index(params.d_out_batch(batch)) * kValueDim);
    if (kHasLseCotangent && get_lane_index() % 4 == 0)
      delta -= params.d_lse[get_row_index(params.d_lse_batch(batch))];
  }
  delta = quad_sum(delta);
  const bool is_fully_masked = lse.value == -infinity();
  if constexpr (kHasSinkGradient) {
    const LogSumExp sink{params.sinks[params.sinks_batch(batch) * params.head_count + head]};
    store_sink_gradient(params, tile_index, is_fully_masked ? 0 : -sink.get_weight(lse) * delta);
  }
  if (get_lane_index() % 4 == 0) {
    auto& statistics = reinterpret_cast<RowStatistics<kBlockQueries>*>(params.statistics)[tile_index];
    statistics.lse[0][row] = is_fully_masked ? infinity() : lse.value * (kHasScoreMod ? 1 : kLog2E);
    if constexpr (kHasScoreMod)
      statistics.lse[kHasScoreMod][row] = is_fully_masked ? 0 : lse.residual * kLog2E;
    statistics.delta[row] = is_fully_masked ? 0 : delta;
  }

  // If no KV block adds to this dQ tile, the main kernel never writes it.
  if (count_dq_writers(params, descriptor, batch, head, tile_index) == 0 &&
      token < descriptor.get_query_extent(params).size) {
    for (int column = get_lane_index() % 4 * kChunkElements; column < kHeadDim;
         column += 4 * kChunkElements) {
      *reinterpret_cast<uint4*>(params.dq + get_row_index(batch) * kHeadDim + column) = {};
    }
  }
}

}  // namespace jax_flash
