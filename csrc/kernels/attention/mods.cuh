// The mod functions, which codegen.py generates for each call, and the types and helpers that they use.
#pragma once

#include "common/range_math.cuh"
#include "common/scalar_math.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// The coordinates of one score: sequence `b`, head `h`, query `i` and key `j`, within this device's shard.
// `vmap_index` runs over the flattened vmap axes.
struct ScoreCoord {
  int vmap_index, b, h, i, j;
};

// A score mod's value and derivatives. A site is one read of a captured array that requires a gradient, and
// `offsets` locates the element that it reads.
template <int kSiteCount, class Offset>
struct LinearizedScore {
  float value, d_score;
  float d_site[kSiteCount + 1];
  Offset offsets[kSiteCount + 1];
};

struct GradientBuffers {
  float* accumulator;
  const float* max_terms;
};

// Loads through the non-coherent path, which also tells the compiler that no store changes the value.
template <class T>
INLINE T load_read_only(const T* address) {
  using Bits = conditional_t<
      sizeof(T) == 1, uint8_t,
      conditional_t<sizeof(T) == 2, uint16_t, conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>>;
  Bits bits;
  if constexpr (sizeof(T) == 8) {
    asm("ld.global.nc.b64 %0, [%1];" : "=l"(bits) : "l"(address));
  } else {
    uint32_t word;
    asm("ld.global.nc.u%2 %0, [%1];" : "=r"(word) : "l"(address), "n"(8 * sizeof(T)));
    bits = word;
  }
  if constexpr (is_same_v<T, bool>)
    return bits != 0;
  else
    return scalar::from_bits<T>(bits);
}

// Returns the offset of an element of a captured array. `indices` are clamped, so an axis of size 1
// broadcasts.
template <class Offset, int kRank, class... Indices>
INLINE Offset compute_element_offset(int vmap_index, const int (&shape)[kRank], Indices... indices) {
  Offset offset = vmap_index;
  int axis = 0;
  ((offset = offset * shape[axis] + max(min(indices, shape[axis] - 1), 0), ++axis), ...);
  return offset;
}

}  // namespace jax_flash

#include "generated/functions.cuh"

namespace jax_flash {

// The generated functions. Each returns a neutral value if the call has no such mod.

// Returns the terms of the score mod that depend only on `j - i`.
INLINE RelativePositionTerms evaluate_relative_terms(const Params& params, const ScoreCoord& coord);
// Returns the element of the dense bias, for kernels that do not stage it in shared memory.
INLINE float load_dense_bias(const Params& params, const ScoreCoord& coord);
// Returns the modified score for the scaled score `s`. Only forward kernels define it.
INLINE float evaluate_score_mod(const Params& params, const ScoreCoord& coord, float s,
                                const RelativePositionTerms& relative, float bias);
// Returns false if the score is masked.
INLINE bool evaluate_mask_mod(const Params& params, const ScoreCoord& coord);
// Bounds `evaluate_mask_mod` over ranges of heads, queries and keys, which contain `coord`.
INLINE ValueRange bound_mask_mod(const Params& params, const ScoreCoord& coord, ValueRange h_range,
                                 ValueRange i_range, ValueRange j_range);
// Returns false if dropout zeroes the probability.
INLINE bool evaluate_dropout_mask(const Params& params, const ScoreCoord& coord);
INLINE uint32_t load_query_segment_id(const Params& params, const ScoreCoord& coord);
INLINE uint32_t load_key_segment_id(const Params& params, const ScoreCoord& coord);

}  // namespace jax_flash
