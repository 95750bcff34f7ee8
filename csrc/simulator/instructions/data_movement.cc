// Moves between registers, loads and stores, and conversions between address spaces.
#include "elementwise.h"

namespace jax_flash::simulator {
namespace {

// `mov d, {a, b}` or `mov {a, b}, d`, where the first element is the lowest.
Execute decode_packing_move(Decoder& decoder, const Type& type) {
  const std::vector<Register> destinations = decoder.get_destinations(0), sources = decoder.get_sources(1);
  const int source_bits = type.bits / sources.size(), destination_bits = type.bits / destinations.size();
  return [=](Warp& warp, LaneMask mask) {
    for_each_lane(mask, [&](int lane) {
      uint64_t bits = 0;
      for (size_t i = 0; i < sources.size(); ++i)
        bits |= truncate_bits(warp.get(sources[i], lane), source_bits) << i * source_bits;
      for (size_t i = 0; i < destinations.size(); ++i)
        warp.set(destinations[i], lane, truncate_bits(bits >> i * destination_bits, destination_bits));
    });
  };
}

Execute decode_move(Decoder& decoder) {
  const Type type = decoder.parse_type();
  if (decoder.get_operand(0).elements.size() > 1 || decoder.get_operand(1).elements.size() > 1)
    return decode_packing_move(decoder, type);
  const Register destination = decoder.get_destinations(0)[0];
  if (const std::string& name = decoder.get_operand(1).name;
      name.starts_with("%clock") || name.starts_with("%globaltimer")) {
    return [=](Warp& warp, LaneMask mask) {
      for_each_lane(mask, [&](int lane) { warp.set(destination, lane, warp.get_clock()); });
    };
  }
  if (type.kind == Type::Kind::kPredicate)
    return map_lanes<uint32_t, uint32_t>(decoder, [](uint32_t x) { return x != 0; });
  const Register source = decoder.get_sources(1, destination.is_wide)[0];
  decoder.exempt_from_register_hazards();
  return [=](Warp& warp, LaneMask mask) {
    const auto copy = [&]<class Bits>() {
      warp.set_lanes(destination, *reinterpret_cast<const Lanes<Bits>*>(warp.get_lanes<Bits>(source)), mask);
    };
    if (destination.row == source.row) return;
    destination.is_wide ? copy.template operator()<uint64_t>() : copy.template operator()<uint32_t>();
    warp.rename_register(destination, source);
  };
}

// Consumes the modifiers that affect only caching or ordering.
void ignore_access_hints(Decoder& decoder) {
  decoder.ignore_memory_order();
  decoder.ignore({"nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "volatile", "L1::", "L2::"});
}

Execute decode_load(Decoder& decoder) {
  const bool may_poll = decoder.parse_choice({"acquire", "relaxed", "volatile"}).has_value();
  ignore_access_hints(decoder);
  const Space space = decoder.parse_space();
  const Type type = decoder.parse_type();
  const int element_bytes = type.get_bytes(), size = decoder.parse_vector_size() * element_bytes;
  const std::vector<Register> destinations = decoder.get_destinations(0);
  const AddressOperand address = decoder.get_address(1);
  return [=](Warp& warp, LaneMask mask) {
    const char* data = nullptr;
    uint64_t bits = 0;
    for_each_lane(mask, [&](int lane) {
      data = warp.access_memory(space, warp.get(address, lane), lane, size, Access::kRead);
      for (int i = destinations.size() - 1; i >= 0; --i) {
        std::memcpy(&bits, data + i * element_bytes, element_bytes);
        warp.set(destinations[i], lane, extend_integer(bits, type));
      }
    });
    if (may_poll && warp.is_spinning(data, bits)) {
      warp.wait_until({[=] { return std::memcmp(data, &bits, element_bytes) != 0; },
                       concatenate("a value other than ", bits, " in memory")});
    }
  };
}

Execute decode_store(Decoder& decoder) {
  ignore_access_hints(decoder);
  const Space space = decoder.parse_space();
  const int element_bytes = decoder.parse_type().get_bytes(),
            size = decoder.parse_vector_size() * element_bytes;
  const AddressOperand address = decoder.get_address(0);
  const std::vector<Register> sources = decoder.get_sources(1, element_bytes == 8);
  return [=](Warp& warp, LaneMask mask) {
    for_each_lane(mask, [&](int lane) {
      char* const data = warp.access_memory(space, warp.get(address, lane), lane, size, Access::kWrite);
      for (size_t i = 0; i < sources.size(); ++i) {
        const uint64_t bits = warp.get(sources[i], lane);
        std::memcpy(data + i * element_bytes, &bits, element_bytes);
      }
    });
  };
}

Execute decode_address_conversion(Decoder& decoder) {
  const bool is_from_generic = decoder.accept("to");
  const Space space = decoder.parse_space();
  const Region region = space == Space::kGlobal      ? kNullRegion
                        : space == Space::kLocal     ? kLocalRegion
                        : space == Space::kParameter ? kParameterRegion
                                                     : kSharedRegion;
  const uint64_t base = make_generic_address(region);
  decoder.require("u64");
  return map_lanes<uint64_t, uint64_t>(
      decoder, [=](uint64_t address) { return is_from_generic ? address - base : address + base; });
}

}  // namespace

Execute decode_data_movement(Decoder& decoder) {
  const std::string& name = decoder.get_name();
  if (name == "mov") return decode_move(decoder);
  if (name == "ld") return decode_load(decoder);
  if (name == "st") return decoder.accept("async") ? decode_async_store(decoder) : decode_store(decoder);
  if (name == "cvta") return decode_address_conversion(decoder);
  if (name == "mapa" && decoder.accept("shared::cluster") && decoder.accept("u32")) {
    return map_lanes<uint32_t, uint32_t, uint32_t>(decoder, [](uint32_t address, uint32_t rank) {
      return (address & kSharedOffsetMask) | (rank + 1) << kRankShift;
    });
  }
  if (name == "prefetch" || name == "createpolicy") {
    decoder.ignore({"global", "L1", "L2", "L2::", "fractional", "b64", "tensormap", "param"});
    return [](Warp&, LaneMask) {};
  }
  return {};
}

}  // namespace jax_flash::simulator
