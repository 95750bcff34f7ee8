// Kernel: overwrites the flagged rows of a matrix with NaN, in place. Each thread reads the flag of one row,
// and its warp then fills the flagged rows together.
#pragma once

#include "common/launch_interface.cuh"
#include "common/warp.cuh"

namespace jax_flash {

struct Params : LaunchParams {
  uint8_t* rows;      // [row_count, row_shape[0], row_shape[1]] bytes
  const bool* flags;  // [row_count]
  int row_count;
  int row_shape[2];  // Their product is the size of a row in bytes, which may exceed an int.
};

constexpr int kThreadCount = 256, kSmemBytes = 0;

INLINE void run(const Params& params) {
  const int64_t row = int64_t(blockIdx.x) * kThreadCount + threadIdx.x;
  const int64_t row_bytes = int64_t(params.row_shape[0]) * params.row_shape[1];
  const bool is_flagged = row < params.row_count && params.flags[row];
  for (uint32_t lanes = __ballot_sync(kAllLanes, is_flagged); lanes; lanes &= lanes - 1) {
    uint8_t* const bytes = params.rows + (row - get_lane_index() + __ffs(lanes) - 1) * row_bytes;
    for (int64_t i = get_lane_index(); i < row_bytes; i += 32)
      bytes[i] = 0xff;  // All bits set is NaN in every float format.
  }
}

}  // namespace jax_flash
