// Builds the closures of instructions that compute each lane's result from that lane's operands.
#pragma once

#include <utility>

#include "warp.h"

namespace jax_flash::simulator {

// Operand 0 gets `function` of the next operands, which have the types `Arguments`. All lanes are computed,
// so that the loop vectorizes, and `function` must accept whatever the inactive ones hold.
template <class Result, class... Arguments, class Function>
Execute map_lanes(Decoder& decoder, Function function) {
  return [&]<size_t... kIndices>(std::index_sequence<kIndices...>) -> Execute {
    const Register destination = decoder.get_destination(0);
    const std::array sources{decoder.get_source(1 + kIndices, sizeof(Arguments) == 8)...};
    if (decoder.get_operand_count() != 1 + sizeof...(Arguments) ||
        destination.is_wide != (sizeof(Result) == 8) ||
        ((sources[kIndices].is_wide != (sizeof(Arguments) == 8)) || ...)) {
      fail("its operands do not have the expected count and widths");
    }
    return [=](Warp& warp, LaneMask mask) {
      Lanes<Storage<Result>> results;
      for (int lane = 0; lane < kWarpSize; ++lane) {
        results[lane] = to_storage<Result>(
            function(from_storage<Arguments>(warp.get_lanes<Arguments>(sources[kIndices])[lane])...));
      }
      warp.set_lanes(destination, results, mask);
    };
  }(std::index_sequence_for<Arguments...>{});
}

// Calls `decode.operator()<T>()` with the C++ type of an integer or untyped operand of 16 to 64 bits.
template <class Decode>
Execute dispatch_integer(const Type& type, Decode decode) {
  const auto with_sign = [&]<class Signed>() -> Execute {
    return type.is_signed() ? decode.template operator()<Signed>()
                            : decode.template operator()<std::make_unsigned_t<Signed>>();
  };
  if (type.bits == 16) return with_sign.template operator()<int16_t>();
  if (type.bits == 32) return with_sign.template operator()<int32_t>();
  if (type.bits == 64) return with_sign.template operator()<int64_t>();
  fail("the type ", type.name, " is not implemented");
}

inline std::optional<Rounding> parse_rounding(Decoder& decoder) {
  const auto index = decoder.parse_choice({"rn", "rz", "rm", "rp"});
  return index ? std::optional(Rounding(*index)) : std::nullopt;
}

}  // namespace jax_flash::simulator
