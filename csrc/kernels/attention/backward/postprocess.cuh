// Kernel: scales and rounds the float32 dq_accum of sm80.cuh to dQ. A CTA processes one head of one query
// block.
#pragma once

#include "attention/backward/postprocess_interface.cuh"
#include "attention/backward/row_statistics.cuh"
#include "attention/backward/sm80_warp_layout.cuh"

namespace jax_flash {

constexpr int kThreadCount = 256, kSmemBytes = 0;

INLINE void run(const Params& params) {
  const int index = blockIdx.x % params.tile_count, head = blockIdx.x / params.tile_count % params.head_count;
  const int batch = blockIdx.x / params.tile_count / params.head_count;
  TileDescriptor descriptor;
  descriptor.load_descriptor(params, batch, index);
  if (!DqLayout::needs_dq_accum(params, descriptor)) return;

  const int block = descriptor.first_row / kBlockQueries;
  const DqLayout layout{get_warp_index()};
  DqLayout::Part dq[DqLayout::kMmaTilesPerWarp] = {};
  layout.for_each_accum_element(
      dq, get_dq_accum(params, batch, head, descriptor.get_first_dq_accum_tile() + block),
      [](float& value, float* sum) INLINE_LAMBDA { value = __ldcs(sum); });
  layout.store_dq(params, dq, descriptor, batch, head, block);
}

}  // namespace jax_flash
