// Scalar types, type traits and index arithmetic. This header also compiles for the host, where it is tested.
#pragma once

#ifdef __CUDACC__
#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#else
#include <algorithm>
#define INLINE inline
#define UNROLL
using std::max, std::min;
#endif

// Forces a lambda inline. A function call between a wgmma and its wait makes ptxas serialize the wgmmas.
#define INLINE_LAMBDA __attribute__((always_inline))

namespace jax_flash {

using uint8_t = unsigned char;
using int8_t = signed char;
using int16_t = short;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

// Storage types. All arithmetic on them is done in float.
struct bfloat16 {
  uint16_t bits;
};
struct float16 {
  uint16_t bits;
};

struct float8 {  // e4m3
  uint8_t bits;
};

struct float8_e5m2 {
  uint8_t bits;
};

// A TMA descriptor (`CUtensorMap`), which the FFI handler encodes at each launch.
struct alignas(128) TensorMap {
  uint8_t opaque[128];
};

template <int kValue>
struct IntConstant {
  constexpr operator int() const { return kValue; }
};

struct NoOp {
  INLINE void operator()() const {}
};

template <class A, class B>
constexpr bool is_same_v = false;
template <class A>
constexpr bool is_same_v<A, A> = true;

// Replaces `cuda::std::conditional_t`, whose header takes longer to compile than some kernels do.
template <bool kCondition, class A, class B>
struct Conditional {
  using Type = A;
};
template <class A, class B>
struct Conditional<false, A, B> {
  using Type = B;
};
template <bool kCondition, class A, class B>
using conditional_t = Conditional<kCondition, A, B>::Type;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
constexpr int clamp(int x, int low, int high) { return x < low ? low : x > high ? high : x; }

// The half-open range [begin, end).
struct Interval {
  int begin, end;

  INLINE bool empty() const { return begin >= end; }
  INLINE int size() const { return max(end - begin, 0); }
  INLINE bool contains(Interval other) const { return begin <= other.begin && other.end <= end; }
  INLINE Interval intersect(Interval other) const { return {max(begin, other.begin), min(end, other.end)}; }
  INLINE Interval rebase(int origin) const { return {begin - origin, end - origin}; }

  // Returns the indices of the aligned blocks of `block_size` elements that overlap this range.
  INLINE Interval get_block_range(int block_size) const {
    return empty() ? Interval{0, 0} : Interval{begin / block_size, ceil_div(end, block_size)};
  }
};

INLINE Interval make_interval(int begin, int size) { return {begin, begin + size}; }

// Maps an index into the flattened batch (all vmap axes, and the batch axis) to an index into one operand.
// The stride is 0 along an axis over which the operand is broadcast. Axes are listed innermost first.
template <int kRank>
struct BatchStrides {
  int sizes[kRank], strides[kRank];

  INLINE int operator()(uint32_t batch) const {
    int index = 0;
    UNROLL
    for (int axis = 0; axis < kRank - 1; ++axis) {
      index += batch % sizes[axis] * strides[axis];
      batch /= sizes[axis];
    }
    return index + batch * strides[kRank - 1];
  }
};

}  // namespace jax_flash
