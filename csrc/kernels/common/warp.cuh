// Thread indices, warp-level primitives and shared-memory addressing.
#pragma once

#include "common/profile.cuh"

namespace jax_flash {

constexpr uint32_t kAllLanes = 0xffffffff;
constexpr int kThreadsPerWarpgroup = 128;
constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

INLINE float infinity() { return __int_as_float(0x7f800000); }

INLINE int shuffle_from_lane(int value, int source_lane) {
  return __shfl_sync(kAllLanes, value, source_lane);
}

// Broadcasts lane 0's `value`, which lets the compiler use uniform registers and branches for it.
INLINE int make_warp_uniform(int value) { return shuffle_from_lane(value, 0); }

// Hides the origin of `value`, so that the compiler cannot hoist dependent expressions and keep them in
// registers.
INLINE uint32_t prevent_hoisting(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

INLINE int get_lane_index() { return threadIdx.x % 32; }
INLINE int get_warp_index() { return make_warp_uniform(threadIdx.x / 32); }
INLINE int get_warpgroup_thread_index() { return threadIdx.x % kThreadsPerWarpgroup; }

// Named barrier ids. 0 belongs to `__syncthreads`, and each of these bases is followed by one id per
// warpgroup.
constexpr int kPingPongBarrierBase = 1, kWarpgroupBarrierBase = 8;

INLINE void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(kWarpgroupBarrierBase + warpgroup) : "memory");
}

template <class Storage>
INLINE Storage& get_shared_storage() {
  extern __shared__ __align__(1024) uint8_t bytes[];
  return *reinterpret_cast<Storage*>(bytes);
}

INLINE uint32_t get_smem_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

INLINE void prefetch_into_l1(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }

INLINE void prefetch_into_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Returns a word whose lowest `count` bits are set. `count` is clamped to [0, 32].
INLINE uint32_t make_low_bit_mask(int count) { return ~__funnelshift_lc(0, kAllLanes, max(count, 0)); }

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike `fminf`, this returns NaN if either argument is NaN.
INLINE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// These reduce over a quad: the four adjacent lanes that hold one row of a fragment.
INLINE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

INLINE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

}  // namespace jax_flash
