#include "types.h"

#include <algorithm>
#include <limits>
#include <map>
#include <vector>

namespace jax_flash::simulator {
namespace {

using enum Type::Kind;

constexpr FloatFormat kF16{5, 10, true}, kBf16{8, 7, true}, kE4m3{4, 3, false}, kE5m2{5, 2, true};

constexpr Type kTypes[] = {
    {"pred", kPredicate, 1},
    {"b8", kBits, 8},
    {"b16", kBits, 16},
    {"b32", kBits, 32},
    {"b64", kBits, 64},
    {"u8", kUnsigned, 8},
    {"u16", kUnsigned, 16},
    {"u32", kUnsigned, 32},
    {"u64", kUnsigned, 64},
    {"s8", kSigned, 8},
    {"s16", kSigned, 16},
    {"s32", kSigned, 32},
    {"s64", kSigned, 64},
    {"f32", kFloat, 32, 1, {8, 23, true}},
    {"f64", kFloat, 64, 1, {11, 52, true}},
    {"f16", kFloat, 16, 1, kF16},
    {"f16x2", kFloat, 16, 2, kF16},
    {"bf16", kFloat, 16, 1, kBf16},
    {"bf16x2", kFloat, 16, 2, kBf16},
    {"e4m3", kFloat, 8, 1, kE4m3},
    {"e4m3x2", kFloat, 8, 2, kE4m3},
    {"e5m2", kFloat, 8, 1, kE5m2},
    {"e5m2x2", kFloat, 8, 2, kE5m2},
};

int get_bias(FloatFormat format) { return (1 << (format.exponent_bits - 1)) - 1; }

uint64_t get_nan_bits(const Type& type) { return (1ull << (type.bits - 1)) - 1; }

uint64_t get_max_finite_bits(const Type& type) {
  return get_nan_bits(type) - (type.format.has_infinity ? 1ull << type.format.mantissa_bits : 1);
}

// 2^exponent, for the exponent of a normal double.
double make_power_of_two(int exponent) { return std::bit_cast<double>(uint64_t(exponent + 1023) << 52); }

}  // namespace

std::optional<Type> find_type(std::string_view name) {
  const auto found = std::ranges::find(kTypes, name, &Type::name);
  return found == std::end(kTypes) ? std::nullopt : std::optional(*found);
}

double round_to_integer(double x, Rounding rounding) {
  switch (rounding) {
    case Rounding::kTowardZero:
      return std::trunc(x);
    case Rounding::kDown:
      return std::floor(x);
    case Rounding::kUp:
      return std::ceil(x);
    default:
      return std::nearbyint(x);
  }
}

double decode_float(uint64_t bits, const Type& type) {
  if (type.bits == 64) return std::bit_cast<double>(bits);
  if (type.bits == 32) return std::bit_cast<float>(uint32_t(bits));
  const FloatFormat format = type.format;
  const uint64_t magnitude = bits & get_nan_bits(type), max_finite = get_max_finite_bits(type);
  const double sign = bits >> (type.bits - 1) & 1 ? -1 : 1;
  if (magnitude > max_finite + format.has_infinity) return std::numeric_limits<double>::quiet_NaN();
  if (magnitude > max_finite) return sign * std::numeric_limits<double>::infinity();
  // A subnormal has the unit of the lowest normal exponent.
  const int exponent = std::max<int>(magnitude >> format.mantissa_bits, 1);
  const uint64_t significand = magnitude - (uint64_t(exponent - 1) << format.mantissa_bits);
  return sign * significand * make_power_of_two(exponent - get_bias(format) - format.mantissa_bits);
}

uint64_t encode_float(double x, const Type& type, Rounding rounding, bool saturate) {
  if (type.bits == 64) return std::bit_cast<uint64_t>(x);
  if (std::isnan(x)) return get_nan_bits(type);
  const FloatFormat format = type.format;
  const uint64_t sign = uint64_t(std::signbit(x)) << (type.bits - 1), max_finite = get_max_finite_bits(type);
  if (std::isinf(x)) return sign | (max_finite + !saturate);
  const int bias = get_bias(format);
  const int exponent = std::clamp(int(std::bit_cast<uint64_t>(x) >> 52 & 0x7ff) - 1023, 1 - bias, 512);
  const double significand =
      std::fabs(round_to_integer(x * make_power_of_two(format.mantissa_bits - exponent), rounding));
  const double magnitude = (exponent + bias - 1) * make_power_of_two(format.mantissa_bits) + significand;
  if (magnitude <= max_finite) return sign | uint64_t(magnitude);
  const bool overflows =
      rounding == Rounding::kNearestEven || rounding == (x < 0 ? Rounding::kDown : Rounding::kUp);
  return sign | (max_finite + (overflows && !saturate));
}

const float* get_decoding_table(const Type& type) {
  static const auto tables = [] {
    std::map<std::string_view, std::vector<float>> tables;
    for (const Type& type : kTypes) {
      if (!type.is_float() || type.bits > 16 || type.element_count > 1) continue;
      for (int bits = 0; bits < 1 << type.bits; ++bits) tables[type.name].push_back(decode_float(bits, type));
    }
    return tables;
  }();
  const auto found = tables.find(type.name);
  if (found == tables.end()) fail("unsupported matrix element type ", type.name);
  return found->second.data();
}

}  // namespace jax_flash::simulator
