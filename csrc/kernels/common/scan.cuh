// A prefix sum over the threads of a CTA.
#pragma once

#include "common/warp.cuh"

namespace jax_flash {

// Returns `total` plus the sum of `value` over the lower threads, and adds the sum over all threads to
// `total`.
template <int kWarpCount>
INLINE int compute_exclusive_scan(int (&warp_totals)[kWarpCount], int value, int& total) {
  const int warp = threadIdx.x / 32;
  int sum = value;
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2)
    sum += __shfl_up_sync(kAllLanes, sum, distance) * (get_lane_index() >= distance);
  if (get_lane_index() == 31) warp_totals[warp] = sum;
  __syncthreads();
  const int other = get_lane_index() < kWarpCount ? warp_totals[get_lane_index()] : 0, before = total;
  total += __reduce_add_sync(kAllLanes, other);
  return before + __reduce_add_sync(kAllLanes, get_lane_index() < warp ? other : 0) + sum - value;
}

}  // namespace jax_flash
