// The in-kernel profiler behind `jf.profile`. It generates no code unless kProfiled is set.
//
// The trace is `[cta, warp, mark, 2]`, for the first CTAs of the grid. A warp's first entry is its mark
// count, and each following entry is a cycle and a Phase. One extra row per CTA holds the cycle and the
// nanosecond at which the CTA started and ended.
#pragma once

#include "common/launch_interface.cuh"

namespace jax_flash {

// profile.py parses these names. The first word is the warp's role. A phase lasts until the next phase, and a
// `waiting_` mark interrupts it until `resumed`.
enum class Phase {
  resumed,
  waiting_for_barrier,
  waiting_for_wgmma,
  waiting_for_cp_async,
  waiting_for_pingpong,
  consumer_prologue,
  consumer_qk_gemm,
  consumer_softmax,
  consumer_pv_gemm,
  consumer_dkv_gemm,
  consumer_dq_gemm,
  consumer_gemm,
  consumer_epilogue,
  producer_schedule,
  producer_load_q,
  producer_load_k,
  producer_load_v,
  producer_load_operands,
  reducer_store_dq,
};

struct Trace {
  uint2* rows;
  int cta_count, warp_count, mark_capacity;

  INLINE uint2* get_warp_row(int warp) const {
    return rows + (blockIdx.x * warp_count + warp) * mark_capacity;
  }
};

// Every thread of a launch writes the same value. It is a template so that only profiled kernels define it.
template <bool>
__device__ Trace trace;

template <bool kEnabled = kProfiled>
INLINE void mark_phase(Phase phase) {
  if constexpr (kEnabled) {
    const uint32_t now = clock();
    if (blockIdx.x >= trace<kEnabled>.cta_count || threadIdx.x % 32 != __ffs(__activemask()) - 1) return;
    uint2* const warp_row = trace<kEnabled>.get_warp_row(threadIdx.x / 32);
    const uint32_t count = warp_row[0].x + 1;
    if (count < trace<kEnabled>.mark_capacity)
      warp_row[count] = {now, uint32_t(phase)}, warp_row[0].x = count;
  }
}

// Marks a wait that lasts for the lifetime of this object.
struct WaitScope {
  INLINE explicit WaitScope(Phase phase) { mark_phase(phase); }
  INLINE ~WaitScope() { mark_phase(Phase::resumed); }
};

template <bool kEnabled = kProfiled, class Body>
INLINE void run_profiled(const LaunchParams& params, Body body) {
  if constexpr (kEnabled) {
    const Trace layout{reinterpret_cast<uint2*>(params.trace), params.trace_shape[0], params.trace_shape[1],
                       params.trace_shape[2]};
    trace<kEnabled> = layout;
    const auto write_timestamp = [&](int index) INLINE_LAMBDA {
      uint32_t nanoseconds;
      asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(nanoseconds));
      if (threadIdx.x == 0 && blockIdx.x < layout.cta_count)
        layout.get_warp_row(layout.warp_count - 1)[index] = {uint32_t(clock()), nanoseconds};
    };
    write_timestamp(0), body(), write_timestamp(1);
  } else {
    body();
  }
}

}  // namespace jax_flash
