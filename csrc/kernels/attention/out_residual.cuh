// Eight more mantissa bits for each element of `out`, which the forward pass saves for the backward pass's
// `delta`.
//
// The residual is the difference between the float32 bit patterns of the exact and the rounded value, in
// units of 1/256 ULP of T, saturated to int8. out_residual.py implements the same format for the XLA
// fallback.
#pragma once

#include "common/convert.cuh"
#include "common/warp.cuh"

namespace jax_flash {

template <class T>
constexpr int kResidualShift = is_same_v<T, bfloat16> ? 8 : 5;

// Shifts `word` up by 16 bits, and inserts the residuals of `low` and `high`.
template <class T>
INLINE uint32_t pack_residuals(float low, float high, uint32_t word = 0) {
  const float2 rounded = unpack_pair<T>(pack_pair<T>(low, high));
  const auto get_distance = [](float from, float to) INLINE_LAMBDA {
    return __float_as_int(to) - __float_as_int(from) + (1 << kResidualShift<T> - 1) >> kResidualShift<T>;
  };
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
      : "+r"(word)
      : "r"(get_distance(rounded.y, high)), "r"(get_distance(rounded.x, low)));
  return word;
}

// Unpacks two elements of `out`, and adds the residuals in the two low bytes of `residuals`.
template <class T>
INLINE float2 add_residuals(uint32_t pair, uint32_t residuals) {
  const float2 rounded = unpack_pair<T>(pair);
  const auto correct = [](float x, int8_t residual) INLINE_LAMBDA {
    return __int_as_float(__float_as_int(x) + residual * (1 << kResidualShift<T>));
  };
  return {correct(rounded.x, residuals), correct(rounded.y, residuals >> 8)};
}

}  // namespace jax_flash
