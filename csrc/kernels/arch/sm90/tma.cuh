// TMA and bulk copies. One thread issues each copy, and an mbarrier or a bulk group tracks its completion.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "common/smem_tile.cuh"

namespace jax_flash {

// One sequence of a `[tokens, heads, dim]` array, through a descriptor from `make_sequence_tensor_map`. TMA
// fills tokens from `length` on with zeros, without reading them.
struct TmaSequenceView {
  static constexpr int kExtent = 1 << 30;
  const TensorMap& tensor_map;
  int start, length;

  // Loads one box. If kMulticastCount > 1, it is multicast to the same offset in every CTA of the cluster.
  template <int kMulticastCount = 1>
  INLINE void load_box(void* target, int token, int head, int column, Barrier& barrier) const {
    const int from_end = kExtent - length + token, end = start + length;
    if constexpr (kMulticastCount == 1) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cta.global.tile.mbarrier::complete_tx::bytes "
          "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(get_smem_address(target)),
          "l"(&tensor_map), "r"(column), "r"(head), "r"(from_end), "r"(end), "r"(kExtent),
          "r"(get_smem_address(&barrier))
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.tile.mbarrier::complete_tx::bytes.multicast::"
          "cluster "
          "[%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(get_smem_address(target)),
          "l"(&tensor_map), "r"(column), "r"(head), "r"(from_end), "r"(end), "r"(kExtent),
          "r"(get_smem_address(&barrier)), "h"(uint16_t((1 << kMulticastCount) - 1))
          : "memory");
    }
  }

  template <class Tile>
  INLINE void load(Tile& tile, int token, int head, Barrier& barrier, int column = 0) const {
    UNROLL
    for (int atom = 0; atom < Tile::kSwizzleAtomCount; ++atom)
      load_box(tile.atoms[atom], token, head, column + atom * Tile::kSwizzleAtomColumns, barrier);
  }

  // Prefetches into L2 the boxes of a later `load`.
  template <class Tile>
  INLINE void prefetch(int token, int head) const {
    UNROLL
    for (int atom = 0; atom < Tile::kSwizzleAtomCount; ++atom) {
      asm volatile(
          "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&tensor_map),
          "r"(atom * Tile::kSwizzleAtomColumns), "r"(head), "r"(kExtent - length + token),
          "r"(start + length), "r"(kExtent));
    }
  }
};

INLINE void bulk_load(void* smem, const void* global, uint32_t bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   get_smem_address(smem)),
               "l"(__cvta_generic_to_global(global)), "r"(bytes), "r"(get_smem_address(&barrier))
               : "memory");
}

// Copies `bytes` to the same offset in CTA `cta_rank`, and completes them on that CTA's `barrier`.
INLINE void copy_to_peer_cta(const void* smem, uint32_t bytes, int cta_rank, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          map_to_peer_cta(smem, cta_rank)),
      "r"(get_smem_address(smem)), "r"(bytes), "r"(map_to_peer_cta(&barrier, cta_rank))
      : "memory");
}

INLINE void commit_bulk_group() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

INLINE void bulk_store(void* global, const void* smem, uint32_t bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(__cvta_generic_to_global(global)),
      "r"(get_smem_address(smem)), "r"(bytes)
      : "memory");
  commit_bulk_group();
}

INLINE void bulk_reduce_add(float* global, const float* smem, uint32_t bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
               "r"(get_smem_address(smem)), "r"(bytes)
               : "memory");
  commit_bulk_group();
}

// These wait for this thread's bulk stores and reductions: until the source is reusable, or the writes are
// complete.
INLINE void wait_bulk_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
INLINE void wait_bulk_writes() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders this thread's bulk copies (async proxy) with its ordinary accesses to global memory.
INLINE void fence_bulk_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace jax_flash
