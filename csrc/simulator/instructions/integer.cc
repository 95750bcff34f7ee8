// Integer arithmetic. Signed overflow wraps, since the simulator is compiled with -fwrapv.
#include <algorithm>

#include "elementwise.h"

namespace jax_flash::simulator {
namespace {

// The type of twice the width. For 64 bits, only `hi` and `lo` use it.
template <class T>
using Wide = std::conditional_t<
    sizeof(T) == 2, std::conditional_t<std::is_signed_v<T>, int32_t, uint32_t>,
    std::conditional_t<sizeof(T) == 4, std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>,
                       std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>>>;

template <class T>
Execute decode_multiplication(Decoder& decoder) {
  const auto multiply = [&]<class Result, int kShift>() {
    const auto product = [](T a, T b) { return Result(Wide<T>(a) * b >> kShift); };
    if (decoder.get_name() == "mul") return map_lanes<Result, T, T>(decoder, product);
    return map_lanes<Result, T, T, Result>(decoder, [=](T a, T b, Result c) { return product(a, b) + c; });
  };
  if (decoder.accept("lo")) return multiply.template operator()<T, 0>();
  if (decoder.accept("hi")) return multiply.template operator()<T, 8 * sizeof(T)>();
  if constexpr (sizeof(T) < 8) {
    if (decoder.accept("wide")) return multiply.template operator()<Wide<T>, 0>();
  }
  return {};
}

// PTX leaves division by zero unspecified. Here it gives all ones.
template <class T>
T divide(T a, T b) {
  return b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? -a : a / b;
}

template <class T>
Execute decode_arithmetic(Decoder& decoder) {
  const std::string& name = decoder.get_name();
  const auto binary = [&](auto function) { return map_lanes<T, T, T>(decoder, function); };
  if (name == "add") return binary(std::plus());
  if (name == "sub") return binary(std::minus());
  if (name == "min") return binary([](T a, T b) { return std::min(a, b); });
  if (name == "max") return binary([](T a, T b) { return std::max(a, b); });
  if (name == "div") return binary(divide<T>);
  if (name == "rem") return binary([](T a, T b) { return a - divide(a, b) * b; });
  if (name == "neg") return map_lanes<T, T>(decoder, std::negate());
  if (name == "abs") return map_lanes<T, T>(decoder, [](T a) { return a < 0 ? -a : a; });
  return decode_multiplication<T>(decoder);
}

}  // namespace

Execute decode_integer(Decoder& decoder) {
  constexpr std::string_view kNames[] = {"add", "sub", "min", "max", "div",
                                         "rem", "neg", "abs", "mul", "mad"};
  if (!std::ranges::count(kNames, decoder.get_name())) return {};
  return dispatch_integer(decoder.parse_type(), [&]<class T>() { return decode_arithmetic<T>(decoder); });
}

}  // namespace jax_flash::simulator
