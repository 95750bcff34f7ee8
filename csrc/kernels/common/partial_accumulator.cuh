// A float32 reduction over several CTAs that needs no launch to clear it and none to convert it.
//
// The first CTA stores its fragment, the following ones add theirs atomically, and the last one loads the
// total and writes the result. The caller orders them with a semaphore, by work index, so a CTA waits only
// for CTAs that are already running. The buffer is in register order, since only fragments access it.
#pragma once

#include "common/fragment.cuh"
#include "common/semaphore.cuh"

namespace jax_flash {

// The position of a CTA among those that add to one accumulator.
struct ReductionPosition {
  bool is_first, is_last;
};

// A buffer for one warpgroup's accumulator, in global or shared memory.
struct PartialAccumulator {
  float* start;

  INLINE float4* get_thread_vector(int column_group) const {
    return reinterpret_cast<float4*>(start) + column_group * kThreadsPerWarpgroup +
           get_warpgroup_thread_index();
  }

  template <int kColumns>
  INLINE void store(const Accumulator<kColumns>& source) const {
    UNROLL
    for (int column_group = 0; column_group < source.kColumnGroupCount; ++column_group) {
      const float* v = source.values + 4 * column_group;
      *get_thread_vector(column_group) = {v[0], v[1], v[2], v[3]};
    }
  }

  template <int kColumns>
  INLINE void add_atomically(const Accumulator<kColumns>& source) const {
    UNROLL
    for (int column_group = 0; column_group < source.kColumnGroupCount; ++column_group)
      reduce_add_global_x4(&get_thread_vector(column_group)->x, source.values + 4 * column_group);
  }

  template <bool kIsGlobal, int kColumns>
  INLINE void add_into(Accumulator<kColumns>& total) const {
    UNROLL
    for (int column_group = 0; column_group < total.kColumnGroupCount; ++column_group) {
      const float4 part =
          kIsGlobal ? __ldcg(get_thread_vector(column_group)) : *get_thread_vector(column_group);
      float* v = total.values + 4 * column_group;
      v[0] += part.x, v[1] += part.y, v[2] += part.z, v[3] += part.w;
    }
  }

  // Adds `partial` to a buffer in global memory. In the last CTA, `partial` holds the total afterwards.
  template <int kColumns>
  INLINE void accumulate_partial(ReductionPosition position, Accumulator<kColumns>& partial) const {
    if (position.is_last) {
      if (!position.is_first) add_into<true>(partial);
    } else if (position.is_first) {
      store(partial);
    } else {
      add_atomically(partial);
    }
  }
};

}  // namespace jax_flash
