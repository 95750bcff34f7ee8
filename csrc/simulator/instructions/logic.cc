// Comparison, selection, and operations on bits and predicates.
#include <algorithm>

#include "elementwise.h"

namespace jax_flash::simulator {
namespace {

using Predicate = uint32_t;

// A comparison is the set of outcomes for which it is true.
enum Outcome : uint32_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

template <class T>
Predicate compare(T a, T b, uint32_t outcomes) {
  return (outcomes & (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered)) != 0;
}

Execute decode_setp(Decoder& decoder) {
  // The index of a comparison in this list, plus 1, is its set of outcomes.
  const auto index = decoder.parse_choice(
      {"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  if (!index) return {};
  const uint32_t outcomes = *index + 1;
  const Type type = decoder.parse_type();
  const auto decode = [&]<class T>() {
    return map_lanes<Predicate, T, T>(decoder, [=](T a, T b) { return compare(a, b, outcomes); });
  };
  if (!type.is_float()) return dispatch_integer(type, decode);
  if (type.name == "f64") return decode.operator()<double>();
  if (type.name != "f32") return {};
  if (!decoder.accept("ftz")) return decode.operator()<float>();
  return map_lanes<Predicate, float, float>(
      decoder, [=](float a, float b) { return compare(flush_subnormal(a), flush_subnormal(b), outcomes); });
}

// Each nibble of `selector` picks one of the 8 bytes, or with its highest bit that byte's sign.
uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const int8_t byte = (uint64_t(b) << 32 | a) >> 8 * (selector & 7);
    result |= uint32_t(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

Execute decode_funnel_shift(Decoder& decoder) {
  const bool is_left = decoder.parse_choice({"r", "l"}).value(),
             clamps = decoder.parse_choice({"wrap", "clamp"}).value();
  decoder.require("b32");
  return map_lanes<uint32_t, uint32_t, uint32_t, uint32_t>(
      decoder, [=](uint32_t low, uint32_t high, uint32_t count) {
        const uint64_t both = uint64_t(high) << 32 | low;
        count = clamps ? std::min(count, 32u) : count % 32;
        return is_left ? both << count >> 32 : both >> count;
      });
}

template <class T>
T shift_left(T a, uint32_t count) {
  return count < 8 * sizeof(T) ? std::make_unsigned_t<T>(a) << count : 0;
}

template <class T>
T shift_right(T a, uint32_t count) {
  return count < 8 * sizeof(T) ? a >> count : a < 0 ? -1 : 0;
}

template <class T>
Execute decode_bit_operation(Decoder& decoder) {
  using Unsigned = std::make_unsigned_t<T>;
  static constexpr uint32_t kBits = 8 * sizeof(T);
  const std::string& name = decoder.get_name();
  const auto unary = [&](auto function) { return map_lanes<uint32_t, Unsigned>(decoder, function); };
  if (name == "and") return map_lanes<Unsigned, Unsigned, Unsigned>(decoder, std::bit_and());
  if (name == "or") return map_lanes<Unsigned, Unsigned, Unsigned>(decoder, std::bit_or());
  if (name == "xor") return map_lanes<Unsigned, Unsigned, Unsigned>(decoder, std::bit_xor());
  if (name == "not") return map_lanes<Unsigned, Unsigned>(decoder, std::bit_not());
  if (name == "shl")
    return map_lanes<T, T, uint32_t>(decoder, [](T a, uint32_t count) { return shift_left(a, count); });
  if (name == "shr")
    return map_lanes<T, T, uint32_t>(decoder, [](T a, uint32_t count) { return shift_right(a, count); });
  if (name == "popc") return unary([](Unsigned a) { return std::popcount(a); });
  if (name == "clz") return unary([](Unsigned a) { return std::countl_zero(a); });
  if (name == "bfind" && !std::is_signed_v<T>) {
    const bool is_shift = decoder.accept("shiftamt");
    return unary(
        [=](Unsigned a) { return a && is_shift ? std::countl_zero(a) : int(std::bit_width(a)) - 1; });
  }
  if (name == "brev") {
    return map_lanes<T, T>(decoder, [](T a) {
      Unsigned reversed = 0;
      for (uint32_t bit = 0; bit < kBits; ++bit) reversed = reversed << 1 | (a >> bit & 1);
      return reversed;
    });
  }
  if (name == "bfe") {
    return map_lanes<T, T, uint32_t, uint32_t>(decoder, [](T a, uint32_t position, uint32_t length) {
      const uint32_t unused_count = kBits - std::min(length & 0xff, kBits);
      return shift_right(shift_left(shift_right(a, position & 0xff), unused_count), unused_count);
    });
  }
  if (name == "bfi") {
    return map_lanes<T, T, T, uint32_t, uint32_t>(
        decoder, [](T field, T base, uint32_t position, uint32_t length) {
          const T mask = shift_left<T>(truncate_bits(-1, length & 0xff), position & 0xff);
          return (base & ~mask) | (shift_left(field, position & 0xff) & mask);
        });
  }
  return {};
}

}  // namespace

Execute decode_logic(Decoder& decoder) {
  const std::string& name = decoder.get_name();
  if (name == "setp") return decode_setp(decoder);
  if (name == "shf") return decode_funnel_shift(decoder);
  if (name == "prmt" && decoder.accept("b32"))
    return map_lanes<uint32_t, uint32_t, uint32_t, uint32_t>(decoder, permute_bytes);
  if (name == "selp") {
    const auto select = [](auto a, auto b, Predicate condition) { return condition ? a : b; };
    return decoder.parse_type().bits == 64
               ? map_lanes<uint64_t, uint64_t, uint64_t, Predicate>(decoder, select)
               : map_lanes<uint32_t, uint32_t, uint32_t, Predicate>(decoder, select);
  }
  constexpr std::string_view kNames[] = {"and",  "or",  "xor",   "not",  "shl", "shr",
                                         "popc", "clz", "bfind", "brev", "bfe", "bfi"};
  if (!std::ranges::count(kNames, name)) return {};
  if (decoder.accept("pred"))
    return name == "not" ? map_lanes<Predicate, Predicate>(decoder, std::logical_not())
                         : decode_bit_operation<Predicate>(decoder);
  return dispatch_integer(decoder.parse_type(), [&]<class T>() { return decode_bit_operation<T>(decoder); });
}

}  // namespace jax_flash::simulator
