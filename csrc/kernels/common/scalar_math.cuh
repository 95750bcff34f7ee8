// JAX's elementwise primitives, with JAX's rules for overflow, division by zero and oversized shifts.
// Generated code calls them by name. They also compile for the host, where they are tested against JAX.
//
// On the GPU, division and the transcendental functions use the hardware approximations. The exact versions
// are function calls, which would make ptxas serialize the surrounding wgmmas.
#pragma once

#include "common/types.cuh"

#ifdef __CUDACC__
#include "common/convert.cuh"
#include "common/warp.cuh"
#define FAST(on_device, on_host) on_device
#else
#include <math.h>
#define FAST(on_device, on_host) on_host
#endif

namespace jax_flash::scalar {

template <class T>
concept Real = is_same_v<T, float> || is_same_v<T, double>;
template <class T>
constexpr int kBits = 8 * sizeof(T);
template <class T>
constexpr bool kSigned = T(-1) < T(0);
template <class T>
constexpr T kMax = T(~uint64_t{} >> (64 - kBits<T> + kSigned<T>));

// Returns an integer's bits in an unsigned type, whose arithmetic wraps. Floats are returned unchanged.
template <class T>
INLINE auto to_unsigned(T x) {
  if constexpr (Real<T>)
    return x;
  else if constexpr (sizeof(T) == 8)
    return uint64_t(x);
  else
    return uint32_t(x) & ~uint32_t{} >> (32 - kBits<T>);
}

template <class To, class From>
INLINE To from_bits(From x) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both{x};
  return both.to;
}

template <class T>
INLINE T upcast(T x) {
  return x;
}
INLINE float upcast(bfloat16 x) { return from_bits<float>(uint32_t(x.bits) << 16); }
INLINE float upcast(float16 x) { return FAST(unpack_pair<float16>(x.bits).x, from_bits<_Float16>(x)); }

template <class To, class From>
INLINE To downcast(From x) {
  if constexpr (is_same_v<To, bfloat16>) {
    [[maybe_unused]] const uint32_t bits = from_bits<uint32_t>(x);
    return {uint16_t(FAST(pack_pair<To>(x, 0), x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16))};
  } else if constexpr (is_same_v<To, float16>) {
    return FAST(To{uint16_t(pack_pair<To>(x, 0))}, from_bits<To>(_Float16(x)));
  } else {
    return x;
  }
}

// A conversion from a float to an integer saturates, and maps NaN to 0.
template <class To, class From>
INLINE To convert(From x) {
  if constexpr (Real<From> && !Real<To> && !is_same_v<To, bool>) {
    constexpr To kMin = kSigned<To> ? -kMax<To> - 1 : 0;
    return x != x ? 0 : x >= From(kMax<To>) ? kMax<To> : x <= From(kMin) ? kMin : To(x);
  } else {
    return To(x);
  }
}

template <class T>
INLINE T add(T a, T b) {
  return to_unsigned(a) + to_unsigned(b);
}
template <class T>
INLINE T sub(T a, T b) {
  return to_unsigned(a) - to_unsigned(b);
}
template <class T>
INLINE T mul(T a, T b) {
  return to_unsigned(a) * to_unsigned(b);
}
template <class T>
INLINE T neg(T x) {
  return -to_unsigned(x);
}
template <class T>
INLINE T square(T x) {
  return mul(x, x);
}
template <class T>
INLINE T one_minus_square(T x) {
  return (1 - x) * (1 + x);
}
template <class T>
INLINE T sign(T x) {
  return x > 0 ? 1 : x < 0 ? -1 : x;
}
template <class T>
INLINE T abs(T x) {
  if constexpr (Real<T>)
    return ::fabs(x);
  else
    return x < 0 ? neg(x) : x;
}
template <class T>
INLINE T max(T a, T b) {
  return a > b || a != a ? a : b;
}
template <class T>
INLINE T min(T a, T b) {
  return a < b || a != a ? a : b;
}
template <class T>
INLINE T clamp(T low, T x, T high) {
  return min(max(x, low), high);
}

template <class T>
INLINE T div(T a, T b) {
  if constexpr (is_same_v<T, float>)
    return FAST(__fdividef(a, b), a / b);
  else if constexpr (Real<T>)
    return a / b;
  else
    return b == 0 ? T(-1) : kSigned<T> && b == T(-1) ? neg(a) : a / b;
}

template <class T>
INLINE T rem(T a, T b) {
  if constexpr (Real<T>)
    return ::fmod(a, b);
  else
    return b == 0 ? a : kSigned<T> && b == T(-1) ? 0 : a % b;
}

template <int kPower, class T>
INLINE T integer_pow(T x) {
  if constexpr (kPower < 0)
    return div(T(1), integer_pow<-kPower>(x));
  else if constexpr (kPower <= 1)
    return kPower ? x : 1;
  else
    return mul(square(integer_pow<kPower / 2>(x)), integer_pow<kPower % 2>(x));
}

template <class T>
INLINE bool eq(T a, T b) {
  return a == b;
}
template <class T>
INLINE bool ne(T a, T b) {
  return a != b;
}
template <class T>
INLINE bool lt(T a, T b) {
  return a < b;
}
template <class T>
INLINE bool le(T a, T b) {
  return a <= b;
}
template <class T>
INLINE bool gt(T a, T b) {
  return a > b;
}
template <class T>
INLINE bool ge(T a, T b) {
  return a >= b;
}
template <class T>
INLINE bool is_finite(T x) {
  return x - x == 0;
}

template <class T, class... Rest>
INLINE T select_n(int index, T first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return first;
  else
    return index <= 0 ? first : select_n(index - 1, rest...);
}

template <class T>
INLINE T bitwise_and(T a, T b) {
  return a & b;
}
template <class T>
INLINE T bitwise_or(T a, T b) {
  return a | b;
}
template <class T>
INLINE T bitwise_xor(T a, T b) {
  return a ^ b;
}
template <class T>
INLINE T bitwise_not(T x) {
  if constexpr (is_same_v<T, bool>)
    return !x;
  else
    return ~x;
}
template <class T>
INLINE T shift_left(T x, T n) {
  return to_unsigned(n) < kBits<T> ? to_unsigned(x) << n : 0;
}
template <class T>
INLINE T shift_right_logical(T x, T n) {
  return to_unsigned(n) < kBits<T> ? to_unsigned(x) >> n : 0;
}

template <class T>
INLINE T shift_right_arithmetic(T x, T n) {
  return to_unsigned(x) >> (kBits<T> - 1) ? ~shift_right_logical(T(~x), n) : shift_right_logical(x, n);
}

template <class T>
INLINE T population_count(T x) {
  return FAST(__popcll, __builtin_popcountll)(to_unsigned(x));
}
template <class T>
INLINE T clz(T x) {
  return x == 0 ? kBits<T> : FAST(__clzll, __builtin_clzll)(to_unsigned(x)) - (64 - kBits<T>);
}

template <class T>
INLINE T floor(T x) {
  return ::floor(x);
}
template <class T>
INLINE T ceil(T x) {
  return ::ceil(x);
}
template <int kTiesToEven, class T>
INLINE T round(T x) {
  return kTiesToEven ? ::rint(x) : ::round(x);
}

// The following functions compute in float32 for every input type.
INLINE float exp(float x) { return FAST(__expf, ::expf)(x); }
INLINE float exp2(float x) { return FAST(fast_exp2, ::exp2f)(x); }
INLINE float log(float x) { return FAST(__logf, ::logf)(x); }
INLINE float log2(float x) { return FAST(__log2f, ::log2f)(x); }
INLINE float expm1(float x) { return ::expm1f(x); }
INLINE float log1p(float x) { return ::log1pf(x); }
INLINE float logistic(float x) { return div(1.f, 1 + exp(-x)); }
INLINE float sinh(float x) { return ::sinhf(x); }
INLINE float cosh(float x) { return ::coshf(x); }
INLINE float asinh(float x) { return ::asinhf(x); }
INLINE float acosh(float x) { return ::acoshf(x); }
INLINE float atanh(float x) { return ::atanhf(x); }
INLINE float asin(float x) { return ::asinf(x); }
INLINE float acos(float x) { return ::acosf(x); }
INLINE float atan(float x) { return ::atanf(x); }
INLINE float atan2(float y, float x) { return ::atan2f(y, x); }
INLINE float erf(float x) { return ::erff(x); }
INLINE float erfc(float x) { return ::erfcf(x); }
INLINE float pow(float x, float y) { return ::powf(x, y); }
INLINE float sqrt(float x) { return ::sqrtf(x); }
INLINE float cbrt(float x) { return ::cbrtf(x); }
INLINE float rsqrt(float x) { return FAST(::rsqrtf(x), 1 / ::sqrtf(x)); }

INLINE float tanh(float x) {
  FAST(asm("tanh.approx.f32 %0, %0;" : "+f"(x)), x = ::tanhf(x));
  return x;
}

// Reduces `x` to [-pi, pi], the range in which the hardware's sine and cosine are accurate.
INLINE float reduce_angle(float x) {
  const float revolutions = ::rintf(x * 0.15915494309f);
  return ::fmaf(revolutions, 1.7484555e-7f, ::fmaf(revolutions, -6.2831854820f, x));
}
INLINE float sin(float x) { return FAST(__sinf, ::sinf)(reduce_angle(x)); }
INLINE float cos(float x) { return FAST(__cosf, ::cosf)(reduce_angle(x)); }
INLINE float tan(float x) { return div(sin(x), cos(x)); }

}  // namespace jax_flash::scalar
