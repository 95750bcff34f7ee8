// Interval arithmetic for the int32 and bool operations of scalar_math.cuh, which bounds a mask over a block
// of scores. `emit_range_statements` calls these by name. They also compile for the host, where they are
// tested.
#pragma once

#include "common/types.cuh"

namespace jax_flash {

// Every value lies in [low, high]. A bool is 0 or 1.
struct ValueRange {
  int low, high;

  INLINE bool is_exact() const { return low == high; }
};

namespace range {

constexpr int kMinInt = -0x7fffffff - 1, kMaxInt = 0x7fffffff;

INLINE ValueRange any_int() { return {kMinInt, kMaxInt}; }
INLINE ValueRange any_bool() { return {0, 1}; }

// An operation that overflows wraps around, and can then give any value.
INLINE ValueRange narrow(int64_t low, int64_t high) {
  return low >= kMinInt && high <= kMaxInt ? ValueRange{int(low), int(high)} : any_int();
}

INLINE ValueRange add(ValueRange a, ValueRange b) {
  return narrow(int64_t(a.low) + b.low, int64_t(a.high) + b.high);
}
INLINE ValueRange sub(ValueRange a, ValueRange b) {
  return narrow(int64_t(a.low) - b.high, int64_t(a.high) - b.low);
}
INLINE ValueRange neg(ValueRange a) { return sub({0, 0}, a); }

INLINE ValueRange mul(ValueRange a, ValueRange b) {
  if (!a.is_exact() && !b.is_exact()) return any_int();
  const int64_t x = int64_t(a.low) * b.low, y = int64_t(a.high) * b.high;
  return x < y ? narrow(x, y) : narrow(y, x);
}

INLINE ValueRange div(ValueRange a, ValueRange b) {
  return b.is_exact() && b.low > 0 ? ValueRange{a.low / b.low, a.high / b.low} : any_int();
}

INLINE ValueRange rem(ValueRange a, ValueRange b) {
  if (!b.is_exact() || b.low <= 0 || a.low < 0) return any_int();
  return div(a, b).is_exact() ? ValueRange{a.low % b.low, a.high % b.low} : ValueRange{0, b.low - 1};
}

INLINE ValueRange shift_right_arithmetic(ValueRange a, ValueRange b) {
  return b.is_exact() && uint32_t(b.low) < 32 ? ValueRange{a.low >> b.low, a.high >> b.low} : any_int();
}

INLINE ValueRange min(ValueRange a, ValueRange b) { return {::min(a.low, b.low), ::min(a.high, b.high)}; }
INLINE ValueRange max(ValueRange a, ValueRange b) { return {::max(a.low, b.low), ::max(a.high, b.high)}; }
INLINE ValueRange clamp(ValueRange low, ValueRange a, ValueRange high) { return min(max(a, low), high); }
INLINE ValueRange sign(ValueRange a) { return clamp({-1, -1}, a, {1, 1}); }
INLINE ValueRange abs(ValueRange a) { return a.low == kMinInt ? any_int() : max(max(a, neg(a)), {0, 0}); }

INLINE ValueRange bitwise_not(ValueRange a) { return {!a.high, !a.low}; }
INLINE ValueRange bitwise_and(ValueRange a, ValueRange b) { return min(a, b); }
INLINE ValueRange bitwise_or(ValueRange a, ValueRange b) { return max(a, b); }

INLINE ValueRange lt(ValueRange a, ValueRange b) { return {a.high < b.low, a.low < b.high}; }
INLINE ValueRange gt(ValueRange a, ValueRange b) { return lt(b, a); }
INLINE ValueRange le(ValueRange a, ValueRange b) { return bitwise_not(gt(a, b)); }
INLINE ValueRange ge(ValueRange a, ValueRange b) { return le(b, a); }
INLINE ValueRange ne(ValueRange a, ValueRange b) { return bitwise_or(lt(a, b), gt(a, b)); }
INLINE ValueRange eq(ValueRange a, ValueRange b) { return bitwise_not(ne(a, b)); }

INLINE ValueRange select_n(ValueRange condition, ValueRange on_false, ValueRange on_true) {
  if (condition.is_exact()) return condition.low ? on_true : on_false;
  return {::min(on_false.low, on_true.low), ::max(on_false.high, on_true.high)};
}

}  // namespace range
}  // namespace jax_flash
