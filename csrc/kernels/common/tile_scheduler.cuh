// The tile scheduler of all persistent kernels, which hands out linear work indices.
//
// A worker is a CTA, a cluster or a warp. The indices below `static_count` are assigned statically: worker
// `w` starts with index `w`. The later ones come from an atomic counter, so a worker that finishes early
// takes more. Each kernel maps an index to its work tile, and stops at the first index past its last tile.
//
// A kernel whose tiles wait for tiles with lower indices must use a `static_count` of 0. Every lower index
// then belongs to a CTA that is already running, so the wait cannot deadlock.
#pragma once

#include "common/warp.cuh"

namespace jax_flash {

struct TileScheduler {
  int* counter;
  int static_count;

  // One thread calls this.
  INLINE int claim() const { return static_count + atomicAdd(counter, 1); }

  // All lanes of a warp call this, and receive the same index.
  INLINE int claim_as_warp() const { return make_warp_uniform(get_lane_index() == 0 ? claim() : 0); }
};

}  // namespace jax_flash
