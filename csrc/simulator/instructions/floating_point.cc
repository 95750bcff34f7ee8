// Floating-point arithmetic. An `.approx` instruction gives the host library's result, which is more
// accurate.
#include <algorithm>

#include "elementwise.h"

namespace jax_flash::simulator {
namespace {

// Applies a function of floats or doubles under an instruction's type and modifiers.
class FloatMapper {
 public:
  explicit FloatMapper(Decoder& decoder)
      : decoder_(decoder),
        type_(decoder.parse_type()),
        rounding_(parse_rounding(decoder).value_or(Rounding::kNearestEven)),
        flushes_(decoder.accept("ftz")),
        saturates_(decoder.accept("sat")) {
    decoder.ignore({"approx", "full"});
  }

  template <int kArgumentCount, class Function>
  Execute map(Function function) {
    return [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
      const bool is_plain = rounding_ == Rounding::kNearestEven && !saturates_;
      if (type_.bits == 64)
        return is_plain ? map_lanes<double, Repeat<double, kIndices>...>(decoder_, function) : Execute();
      if (type_.bits == 32 && is_plain) {
        return map_lanes<float, Repeat<float, kIndices>...>(
            decoder_, [=, flushes = flushes_](auto... arguments) {
              const auto flush = [=](float x) { return flushes ? flush_subnormal(x) : x; };
              const float result = flush(function(flush(arguments)...));
              return result == result ? result : std::bit_cast<float>(kCanonicalNan);
            });
      }
      // The general case computes each element in double, and rounds it to the instruction's format.
      return map_lanes<uint32_t, Repeat<uint32_t, kIndices>...>(
          decoder_, [function, *this](auto... arguments) {
            const auto flush = [&](double x) { return flushes_ && std::fabs(x) < 0x1p-126 ? 0 * x : x; };
            uint32_t bits = 0;
            for (int shift = 0; shift < type_.bits * type_.element_count; shift += type_.bits) {
              const double result = flush(function(flush(decode_float(arguments >> shift, type_))...));
              bits |= encode_float(saturates_ ? std::fmin(std::fmax(result, 0), 1) : result, type_, rounding_)
                      << shift;
            }
            return bits;
          });
    }(std::make_index_sequence<kArgumentCount>{});
  }

 private:
  template <class T, size_t>
  using Repeat = T;

  Decoder& decoder_;
  Type type_;
  Rounding rounding_;
  bool flushes_, saturates_;
};

}  // namespace

Execute decode_floating_point(Decoder& decoder) {
  constexpr std::string_view kNames[] = {"add",   "sub",      "mul", "div", "fma", "min",
                                         "max",   "copysign", "neg", "abs", "rcp", "sqrt",
                                         "rsqrt", "ex2",      "lg2", "sin", "cos", "tanh"};
  const std::string& name = decoder.get_name();
  if (!std::ranges::count(kNames, name) || !decoder.peek_type().value().is_float()) return {};
  FloatMapper mapper(decoder);
  if (name == "add") return mapper.map<2>(std::plus());
  if (name == "sub") return mapper.map<2>(std::minus());
  if (name == "mul") return mapper.map<2>(std::multiplies());
  if (name == "div") return mapper.map<2>(std::divides());
  if (name == "fma") return mapper.map<3>([](auto a, auto b, auto c) { return std::fma(a, b, c); });
  if (name == "min" || name == "max") {
    return mapper.map<2>([is_min = name == "min", keeps_nan = decoder.accept("NaN")](auto a, auto b) {
      if (a != a || b != b) return (a != a) == keeps_nan ? a : b;
      return (a < b) == is_min ? a : b;
    });
  }
  if (name == "copysign") return mapper.map<2>([](auto sign, auto x) { return std::copysign(x, sign); });
  if (name == "neg") return mapper.map<1>(std::negate());
  if (name == "abs") return mapper.map<1>([](auto x) { return std::fabs(x); });
  if (name == "rcp") return mapper.map<1>([](auto x) { return 1 / x; });
  if (name == "sqrt") return mapper.map<1>([](auto x) { return std::sqrt(x); });
  if (name == "rsqrt") return mapper.map<1>([](auto x) { return 1 / std::sqrt(x); });
  if (name == "ex2") return mapper.map<1>([](auto x) { return std::exp2(x); });
  if (name == "lg2") return mapper.map<1>([](auto x) { return std::log2(x); });
  if (name == "sin") return mapper.map<1>([](auto x) { return std::sin(x); });
  if (name == "cos") return mapper.map<1>([](auto x) { return std::cos(x); });
  return mapper.map<1>([](auto x) { return std::tanh(x); });
}

}  // namespace jax_flash::simulator
