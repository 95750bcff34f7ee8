// PTX's fundamental types, and conversions between its floating-point formats.
#pragma once

#include <cmath>
#include <optional>
#include <string_view>

#include "common.h"

namespace jax_flash::simulator {

struct FloatFormat {
  int exponent_bits, mantissa_bits;
  bool has_infinity;
};

struct Type {
  enum class Kind { kPredicate, kBits, kUnsigned, kSigned, kFloat };

  std::string_view name;
  Kind kind;
  int bits;               // of one element
  int element_count = 1;  // 2 for packed types such as f16x2
  FloatFormat format = {};

  bool is_float() const { return kind == Kind::kFloat; }
  bool is_signed() const { return kind == Kind::kSigned; }
  int get_bytes() const { return bits * element_count / 8; }
};

std::optional<Type> find_type(std::string_view name);

enum class Rounding { kNearestEven, kTowardZero, kDown, kUp };

double round_to_integer(double x, Rounding rounding);

// Both are exact but for the one rounding. With `saturate`, values out of range become the largest finite
// one.
double decode_float(uint64_t bits, const Type& type);
uint64_t encode_float(double x, const Type& type, Rounding rounding = Rounding::kNearestEven,
                      bool saturate = false);

// The value of every bit pattern of a floating-point type of 8 or 16 bits.
const float* get_decoding_table(const Type& type);

inline uint64_t truncate_bits(uint64_t value, int bits) {
  return bits < 64 ? value & ((1ull << bits) - 1) : value;
}

// Extends an integer of `type` to 64 bits, by its sign if it has one.
inline uint64_t extend_integer(uint64_t value, const Type& type) {
  const int shift = 64 - type.bits * type.element_count;
  return type.is_signed() ? int64_t(value << shift) >> shift : value << shift >> shift;
}

// The NaN that the hardware's float32 arithmetic returns.
inline constexpr uint32_t kCanonicalNan = 0x7fffffff;

inline float flush_subnormal(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }

}  // namespace jax_flash::simulator
