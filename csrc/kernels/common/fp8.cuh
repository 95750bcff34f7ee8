// Conversions to and from FP8. GPUs before sm_89 have no FP8 instructions, and emulate them bit for bit.
#pragma once

#include "common/convert.cuh"
#include "common/warp.cuh"

namespace jax_flash {

constexpr bool kHasFp8Conversion = __CUDA_ARCH__ >= 890;
constexpr float kFloat8Max = 448;

// Returns the e4m3 encoding of `x`. Adding a large power of two rounds `magnitude` to e4m3's precision, and
// leaves its mantissa in the lowest bits.
INLINE uint32_t encode_e4m3(float x) {
  constexpr uint32_t kMinNormalExponent = 127 - 6;
  const float magnitude = fminf(fabsf(x), kFloat8Max);
  const uint32_t exponent = max(__float_as_uint(magnitude) >> 23, kMinNormalExponent);
  const uint32_t mantissa = __float_as_uint(__fadd_rn(magnitude, __uint_as_float(exponent + 20 << 23))) % 32;
  return x != x ? 0x7f : __float_as_uint(x) >> 31 << 7 | 8 * (exponent - kMinNormalExponent) + mantissa;
}

// Packs four values as e4m3 with saturation. `a` goes to the lowest byte.
INLINE uint32_t pack_fp8(float a, float b, float c, float d) {
  if constexpr (kHasFp8Conversion) {
    uint32_t word;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
  } else {
    return encode_e4m3(a) | encode_e4m3(b) << 8 | encode_e4m3(c) << 16 | encode_e4m3(d) << 24;
  }
}

// Converts the lower (kHalf = 0) or upper (kHalf = 1) two e4m3 values of `word` to float16.
template <int kHalf>
INLINE uint32_t upcast_e4m3x2(uint32_t word) {
  uint32_t pair;
  if constexpr (kHasFp8Conversion) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(word >> 16 * kHalf)));
  } else {
    // A sign-extended byte, shifted into position, is a float16 that is 256 times too small, and NaN reads as
    // 1.875. Only that value overflows when `probe` multiplies it by 36,864, and infinity times zero restores
    // the NaN.
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(kHalf ? 0xb3a2 : 0x9180));
    asm("{ .reg .b32 probe, value; mul.rn.f16x2 probe, %1, %2; mul.rn.f16x2 value, %1, %3; "
        "fma.rn.f16x2 %0, probe, %4, value; }"
        : "=r"(pair)
        : "r"(pair << 7 & 0xbf80bf80), "r"(0x78807880), "r"(0x5c005c00), "r"(0));
  }
  return pair;
}

// Converts four FP8 values exactly to the 16-bit ComputeType.
template <class Stored, class ComputeType>
INLINE uint2 upcast_fp8x4(uint32_t word) {
  // An e5m2 value is the upper byte of a float16.
  uint2 halves{__byte_perm(word, 0, 0x1404), __byte_perm(word, 0, 0x3424)};
  if constexpr (is_same_v<Stored, float8>) halves = {upcast_e4m3x2<0>(word), upcast_e4m3x2<1>(word)};
  if constexpr (is_same_v<ComputeType, float16>) return halves;
  const auto truncate_to_bfloat16 = [](uint32_t pair) INLINE_LAMBDA {
    const float2 values = unpack_pair<float16>(pair);
    return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
  };
  return {truncate_to_bfloat16(halves.x), truncate_to_bfloat16(halves.y)};
}

}  // namespace jax_flash
