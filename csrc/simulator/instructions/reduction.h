// The operators of atomics, warp reductions and bulk reductions.
#pragma once

#include <cstring>

#include "decoder.h"

namespace jax_flash::simulator {

class Reduction {
 public:
  enum Operator { kAdd, kMin, kMax, kAnd, kOr, kXor, kExchange };

  static Operator parse_operator(Decoder& decoder) {
    const auto index = decoder.parse_choice({"add", "min", "max", "and", "or", "xor", "exch"});
    if (!index) fail("its operator is not implemented");
    return Operator(*index);
  }

  Reduction(Operator op, Type type) : operator_(op), type_(type) {
    if (type.is_float() && (op != kAdd || type.name != "f32"))
      fail("the only floating-point reduction is add.f32");
  }

  int get_bytes() const { return type_.get_bytes(); }

  uint64_t combine(uint64_t a, uint64_t b) const {
    if (type_.is_float())
      return std::bit_cast<uint32_t>(std::bit_cast<float>(uint32_t(a)) + std::bit_cast<float>(uint32_t(b)));
    a = extend_integer(a, type_), b = extend_integer(b, type_);
    const bool is_less = type_.is_signed() ? int64_t(a) < int64_t(b) : a < b;
    const uint64_t results[] = {a + b, is_less ? a : b, is_less ? b : a, a & b, a | b, a ^ b, b};
    return results[operator_];
  }

  // Combines `operand` into the value at `data`, and returns the previous value.
  uint64_t update(char* data, uint64_t operand) const {
    uint64_t previous = 0;
    std::memcpy(&previous, data, get_bytes());
    const uint64_t result = combine(previous, operand);
    std::memcpy(data, &result, get_bytes());
    return previous;
  }

  void update_range(char* data, const char* operands, uint32_t size) const {
    for (uint32_t offset = 0; offset < size; offset += get_bytes()) {
      uint64_t operand = 0;
      std::memcpy(&operand, operands + offset, get_bytes());
      update(data + offset, operand);
    }
  }

 private:
  Operator operator_;
  Type type_;
};

}  // namespace jax_flash::simulator
