// Thread block clusters. Without that feature, each CTA is a cluster of one.
#pragma once

#include "common/warp.cuh"

namespace jax_flash {

// All threads of the cluster call this. It orders their earlier memory accesses before their later ones.
INLINE void sync_cluster() {
  if constexpr (kHasClusters) {
    asm volatile("barrier.cluster.arrive;" ::: "memory");
    asm volatile("barrier.cluster.wait;" ::: "memory");
  } else {
    __syncthreads();
  }
}

// Returns the address of `smem` in the shared memory of the cluster's CTA `cta_rank`.
INLINE uint32_t map_to_peer_cta(const void* smem, int cta_rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(get_smem_address(smem)), "r"(cta_rank));
  return address;
}

// Loads 16 aligned bytes from the distributed shared memory of CTA `cta_rank`.
INLINE float4 load_from_peer_cta(const float* smem, int cta_rank) {
  if constexpr (!kHasClusters) return *reinterpret_cast<const float4*>(smem);
  float4 x;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
               : "r"(map_to_peer_cta(smem, cta_rank)));
  return x;
}

}  // namespace jax_flash
