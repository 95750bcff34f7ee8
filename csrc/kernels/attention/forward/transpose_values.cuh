// Kernel: transposes each head's V to `[dim, keys]`, because FP8 MMAs accept only K-major operands.
//
// Keys past the sequence length become zeros. Each 16 keys are permuted into the order in which
// PackedFragment<float8> holds their probabilities. A CTA processes 128 keys of one head, and a thread 16
// keys by 8 columns.
#pragma once

#include "attention/forward/transpose_values_interface.cuh"
#include "attention/tile_descriptor.cuh"
#include "common/warp.cuh"

namespace jax_flash {

constexpr int kThreadCount = round_up(kValueDim, 32), kSmemBytes = 0;

INLINE void run(const Params& params) {
  const int head = blockIdx.x % params.kv_head_count,
            index = blockIdx.x / params.kv_head_count % params.tile_count;
  const int batch = blockIdx.x / params.kv_head_count / params.tile_count;
  const int first_key = 16 * (get_lane_index() / 4),
            column = threadIdx.x / 32 * 32 + get_lane_index() % 4 * 8;
  if (column >= kValueDim) return;
  TileDescriptor descriptor;
  descriptor.load_descriptor(params, batch, index);
  const int start = descriptor.get_key_extent(params, params.v_batch(batch)).start;

  uint2 rows[16] = {};
  UNROLL
  for (int i = 0; i < 16; ++i) {
    const int key = descriptor.first_row + first_key + i / 4 * 2 + i % 2 + i / 2 % 2 * 8;
    const int64_t row = int64_t(start + key) * params.kv_head_count + head;
    if (key < descriptor.mask_bounds.kv_length)
      rows[i] = __ldcs(reinterpret_cast<const uint2*>(params.v + row * kValueDim + column));
  }
  UNROLL
  for (int c = 0; c < 8; ++c) {
    const auto gather_two_bytes = [&](int i) INLINE_LAMBDA {
      return __byte_perm(c < 4 ? rows[i].x : rows[i].y, c < 4 ? rows[i + 1].x : rows[i + 1].y,
                         c % 4 * 0x11 + 0x40);
    };
    const auto gather_four_bytes = [&](int i) INLINE_LAMBDA {
      return __byte_perm(gather_two_bytes(i), gather_two_bytes(i + 2), 0x5410);
    };
    const int64_t row = int64_t(batch * params.kv_head_count + head) * kValueDim + column + c;
    *reinterpret_cast<uint4*>(params.transposed + (row * params.tile_count + index) * 128 + first_key) = {
        gather_four_bytes(0), gather_four_bytes(4), gather_four_bytes(8), gather_four_bytes(12)};
  }
}

}  // namespace jax_flash
