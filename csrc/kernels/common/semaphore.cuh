// Semaphores and reductions in global memory, through which CTAs cooperate.
#pragma once

#include "common/profile.cuh"

namespace jax_flash {

// Spins until `is_done()`. With kTrapOnStall, a wait of more than 2^31 cycles ends the launch with an error.
template <class Condition>
INLINE void spin_until(Condition is_done) {
  if (kProfiled && is_done()) return;
  const WaitScope wait_scope(Phase::waiting_for_barrier);
  if constexpr (kTrapOnStall) {
    const uint32_t start = clock();
    while (!is_done()) {
      if (uint32_t(clock()) - start > 1u << 31) __trap();
    }
  } else {
    while (!is_done()) {
    }
  }
}

INLINE void reduce_add_global(float* global, float term) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(global), "f"(term));
}

INLINE void reduce_add_global_x4(float* global, const float* terms) {
  if constexpr (kHasVectorReduction) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(global), "f"(terms[0]), "f"(terms[1]),
                 "f"(terms[2]), "f"(terms[3]));
  } else {
    for (int i = 0; i < 4; ++i) reduce_add_global(global + i, terms[i]);
  }
}

// Release: the calling thread's earlier writes become visible to a CTA that then loads the new value.
INLINE void signal_semaphore(int* semaphore, int increment = 1) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(semaphore), "r"(increment) : "memory");
}

INLINE int load_semaphore(const int* semaphore) {
  int count;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(semaphore) : "memory");
  return count;
}

}  // namespace jax_flash
