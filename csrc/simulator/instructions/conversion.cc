// `cvt`, between integers and floats of every width.
#include <algorithm>

#include "elementwise.h"

namespace jax_flash::simulator {
namespace {

// Converts to an integer type, saturating. NaN becomes 0.
uint64_t saturate_integer(long double x, const Type& type) {
  const long double range = std::ldexp(1.L, type.bits - type.is_signed());
  x = x != x ? 0 : std::clamp(x, type.is_signed() ? -range : 0, range - 1);
  return type.is_signed() ? uint64_t(int64_t(x)) : uint64_t(x);
}

// `cvt.pack.sat.s8.s32.b32 d, a, b, c` shifts the saturated `a` and `b` into `c`.
Execute decode_packing(Decoder& decoder) {
  const Type type = decoder.parse_type();
  for (const char* modifier : {"sat", "s32", "b32"}) decoder.require(modifier);
  return map_lanes<uint32_t, int32_t, int32_t, uint32_t>(decoder, [=](int32_t a, int32_t b, uint32_t packed) {
    for (const int32_t x : {a, b})
      packed = packed << type.bits | truncate_bits(saturate_integer(x, type), type.bits);
    return packed;
  });
}

struct Conversion {
  Type to, from;
  std::optional<Rounding> integer_rounding;
  Rounding rounding;
  bool flushes, saturates, saturates_to_finite;

  // Of one element.
  uint64_t operator()(uint64_t bits) const {
    if (from.is_float()) {
      double x = decode_float(bits, from);
      if (flushes && from.bits == 32) x = flush_subnormal(x);
      if (integer_rounding) x = round_to_integer(x, *integer_rounding);
      if (!to.is_float()) return saturate_integer(x, to);
      return encode_float(saturates ? std::fmin(std::fmax(x, 0), 1) : x, to, rounding, saturates_to_finite);
    }
    bits = extend_integer(bits, from);
    if (!to.is_float() && !saturates) return extend_integer(bits, to);
    const long double x = from.is_signed() ? static_cast<long double>(int64_t(bits)) : bits;
    return to.is_float() ? encode_float(x, to, rounding) : saturate_integer(x, to);
  }
};

}  // namespace

Execute decode_conversion(Decoder& decoder) {
  if (decoder.get_name() != "cvt") return {};
  if (decoder.accept("pack")) return decode_packing(decoder);
  const auto integer_rounding = decoder.parse_choice({"rni", "rzi", "rmi", "rpi"});
  const Conversion convert{decoder.parse_type(),
                           decoder.parse_type(),
                           integer_rounding ? std::optional(Rounding(*integer_rounding)) : std::nullopt,
                           parse_rounding(decoder).value_or(Rounding::kNearestEven),
                           decoder.accept("ftz"),
                           decoder.accept("sat"),
                           decoder.accept("satfinite")};
  // A packed result comes from one packed operand, or from two operands of which the first is the upper
  // element.
  const Register destination = decoder.get_destination(0),
                 high = decoder.get_source(1, convert.from.bits == 64);
  const Register low = decoder.get_source(decoder.get_operand_count() - 1, convert.from.bits == 64);
  const int high_shift = convert.from.element_count == 2 ? convert.from.bits : 0;
  return [=](Warp& warp, LaneMask mask) {
    for_each_lane(mask, [&](int lane) {
      uint64_t bits = convert(warp.get(low, lane));
      if (convert.to.element_count == 2)
        bits |= convert(warp.get(high, lane) >> high_shift) << convert.to.bits;
      warp.set(destination, lane, bits);
    });
  };
}

}  // namespace jax_flash::simulator
