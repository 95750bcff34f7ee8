// Accumulates the gradient of one site: one read of an array that a score mod captures.
#pragma once

#include "attention/backward/interface.cuh"
#include "attention/mods.cuh"
#include "common/warp.cuh"

namespace jax_flash {

// codegen.py generates these functions for the backward pass, and also:
//   kSiteCount      The number of sites.
//   kTiledSite      The site of a staged bias, whose gradient is in register order, or -1.
//   GradientOffset  The integer type that can index every accumulator.
INLINE LinearizedScore<kSiteCount, GradientOffset> linearize_score_mod(const Params& params,
                                                                       const ScoreCoord& coord, float s,
                                                                       const RelativePositionTerms& relative,
                                                                       float bias);
INLINE GradientBuffers get_gradient_buffers(const Params& params, int site);

// Adjacent scores usually read either the same element or all different ones. A thread therefore sums the
// terms of its current element in a register, and issues an atomic only when the element changes.
//
// With kUsesFixedPointAccum, the atomics add 64-bit integers, which makes the sum independent of their order.
// A first launch with `is_measuring` finds each element's largest term, which sets that element's own
// fixed-point scale.
class ArrayGradient {
 public:
  // Adds kCount terms at once, since a branch per score would prevent instruction-level parallelism.
  template <int kCount>
  INLINE void add(const Params& params, int site, const GradientOffset (&offsets)[kCount],
                  const float (&terms)[kCount]) {
    bool is_same_element = true;
    UNROLL
    for (int n = 0; n < kCount; ++n) is_same_element &= offsets[n] == offset_;
    if (__all_sync(kAllLanes, is_same_element)) {
      UNROLL
      for (int n = 0; n < kCount; ++n) sum_ += terms[n];
      return;
    }
    UNROLL
    for (int n = 0; n < kCount; ++n) {
      const bool is_new_element = offsets[n] != offset_;
      write_if(is_new_element, params, site);
      sum_ = is_new_element ? terms[n] : sum_ + terms[n];
      offset_ = offsets[n];
    }
  }

  INLINE void flush(const Params& params, int site) {
    write_if(true, params, site);
    sum_ = 0;
  }

 private:
  INLINE void write_if(bool should_write, const Params& params, int site) const {
    const GradientBuffers buffers = get_gradient_buffers(params, site);
    if (!should_write || sum_ == 0) return;
    if constexpr (!kUsesFixedPointAccum) {
      atomicAdd(buffers.accumulator + offset_, sum_);
    } else if (params.is_measuring) {
      atomicMax(reinterpret_cast<int*>(buffers.accumulator) + offset_, __float_as_int(sum_) & 0x7fffffff);
    } else {
      const float fixed_point =
          __fdividef(sum_, fmaxf(load_read_only(buffers.max_terms + offset_), 0x1p-100f)) * 0x1p32f;
      atomicAdd(reinterpret_cast<uint64_t*>(buffers.accumulator) + offset_, __float2ll_rn(fixed_point));
    }
  }

  GradientOffset offset_ = 0;
  float sum_ = 0;
};

}  // namespace jax_flash
