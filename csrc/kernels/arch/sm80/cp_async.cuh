// `cp.async`: asynchronous 16-byte copies from global to shared memory.
#pragma once

#include "common/profile.cuh"

namespace jax_flash {

// Returns the L2 policy for data that is read once, which then evicts nothing that will be reused.
INLINE uint64_t make_evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Starts a copy of 16 bytes to the shared-memory address `target`. If `copy` is false, it writes zeros.
template <bool kReadOnce = false>
INLINE void cp_async_zfill(uint32_t target, const void* source, bool copy) {
  if constexpr (kReadOnce) {
    asm volatile(
        "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, "
        "%3; }" ::"r"(target),
        "l"(source), "r"(int(copy)), "l"(make_evict_first_policy())
        : "memory");
    return;
  }
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(target),
      "l"(source), "r"(int(copy))
      : "memory");
}

INLINE void commit_cp_async() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPendingCount of this thread's committed groups are incomplete.
template <int kPendingCount>
INLINE void wait_cp_async() {
  const WaitScope wait_scope(Phase::waiting_for_cp_async);
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingCount) : "memory");
}

}  // namespace jax_flash
