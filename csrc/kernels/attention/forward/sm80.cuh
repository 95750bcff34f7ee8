// Kernel: the dense attention forward pass on `mma.sync`.
//
// Each CTA processes one work tile, without warp specialization: all warps copy and compute.
// sm80_mainloop.cuh describes the pipeline.
#pragma once

#include "attention/forward/interface.cuh"
#include "attention/forward/sm80_mainloop.cuh"
#include "attention/forward/tile_scheduler.cuh"

namespace jax_flash {

class DenseKvLoader {
 public:
  // In FP8, each head's V is a separate `[dim, keys]` matrix, which transpose_values.cuh has written.
  INLINE DenseKvLoader(const Params& params, SharedStorage& smem) : params_(params), smem_(smem) {
    const WorkTile& tile = smem.tile;
    const int head = make_warp_uniform(uint32_t(tile.head) / params.gqa_group_size);
    k_ = params.k + (int64_t(make_warp_uniform(tile.first_key)) * params.kv_head_count + head) * kHeadDim;
    if constexpr (kFp8) {
      const int64_t matrix = int64_t(params.v_batch(tile.batch)) * params.kv_head_count + head;
      v_ = params.v + matrix * kValueDim * params.transposed_v_stride + tile.first_value;
    } else {
      v_ =
          params.v + (int64_t(make_warp_uniform(tile.first_value)) * params.kv_head_count + head) * kValueDim;
    }
  }

  INLINE void start_key_copy(const KvBlockIterator& blocks) const {
    Copy::copy_rows_async(smem_.k, k_, params_.kv_head_count * kHeadDim, blocks.key,
                          smem_.tile.mask_bounds.kv_length);
  }

  INLINE void start_value_copy(const KvBlockIterator& blocks) const {
    if constexpr (kFp8) {
      Copy::copy_rows_async(smem_.v, v_ + blocks.key, params_.transposed_v_stride, 0, kValueDim,
                            round_up(smem_.tile.mask_bounds.kv_length, 128) - blocks.key);
    } else {
      Copy::copy_rows_async(smem_.v, v_, params_.kv_head_count * kValueDim, blocks.key,
                            smem_.tile.mask_bounds.kv_length);
    }
  }

  INLINE void finish_key_copy(const KvBlockIterator&) const {}
  INLINE void finish_value_copy() const {}

 private:
  const Params& params_;
  SharedStorage& smem_;
  const Operand *k_, *v_;
};

INLINE void run(const Params& params) {
  SharedStorage& smem = get_shared_storage<SharedStorage>();
  const TileOrder order = make_tile_order(params);
  if (kIsVarlen && blockIdx.x >= order.get_tile_count()) return;
  if (kMergesState && is_fully_masked(params, order[blockIdx.x].batch_head)) return;
  if (threadIdx.x == 0) make_work_tile(params, order, blockIdx.x, smem.tile);
  __syncthreads();
  ForwardMainloopSm80(params, smem).run(KvBlockIterator(params, smem.tile), DenseKvLoader(params, smem));
}

}  // namespace jax_flash
