// Asynchronous warpgroup MMAs (`wgmma`).
#pragma once

#include "common/smem_tile.cuh"
#include "generated/wgmma_widths.cuh"

namespace jax_flash {

INLINE void fence_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Issues result (+)= a @ b over kShapeK elements, as one commit group. `a` is 64 rows of a SharedTile, or a
// PackedFragment. Until `wait_wgmma` returns, nothing may access `result` or write `a`. A non-zero kWidth
// limits the MMA to that many columns of `result`.
template <int kShapeK, int kWidth = 0, int kColumns, class A, class B>
INLINE void issue_wgmma(Accumulator<kColumns>& result, A&& a, B b, bool accumulate) {
  constexpr bool kInRegisters = requires { a.registers; };
  if constexpr (kInRegisters) fence_operand(a);
  fence_operand(result);
  fence_wgmma();
  UNROLL
  for (int k = 0; k < ceil_div(kShapeK * sizeof(typename B::Element), 32); ++k) {
    constexpr int kTransposeA = requires { requires A::kTranspose == 1; };
    Wgmma<kWidth ? kWidth : kColumns>::template issue<kTransposeA, B::kTranspose>(
        typename B::Element{}, result.values, a.get_k_slice(k), b.get_k_slice(k), accumulate || k > 0);
  }
  commit_wgmma();
}

// Waits until at most kPendingCount commit groups are incomplete, after which `fragments` may be accessed.
template <int kPendingCount, class... Fragments>
INLINE void wait_wgmma(Fragments&... fragments) {
  const WaitScope wait_scope(Phase::waiting_for_wgmma);
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingCount) : "memory");
  (fence_operand(fragments), ...);
}

}  // namespace jax_flash
