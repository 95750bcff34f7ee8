// Conversions between two floats and a register of two 16-bit values.
#pragma once

#include "common/types.cuh"

namespace jax_flash {

template <class T>
INLINE uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (is_same_v<T, bfloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
INLINE float2 unpack_pair(uint32_t pair) {
  if constexpr (is_same_v<T, bfloat16>)
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  float2 values;
  asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

}  // namespace jax_flash
