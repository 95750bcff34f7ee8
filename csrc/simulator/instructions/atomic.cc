// `atom`, `red` and fences. One warp runs at a time, so every access is atomic and sequentially consistent.
#include "grid.h"
#include "reduction.h"

namespace jax_flash::simulator {
namespace {

Execute decode_fence(Decoder& decoder) {
  decoder.ignore_memory_order();
  decoder.ignore({"mbarrier_init", "gl"});
  const bool is_proxy_fence = decoder.accept("proxy") && (decoder.require("async"), true);
  const bool covers_shared = decoder.parse_space() != Space::kGlobal;
  return [=](Warp& warp, LaneMask) {
    if (is_proxy_fence && covers_shared) warp.cta.shared_memory.fence_async_proxy();
  };
}

}  // namespace

Execute decode_atomic(Decoder& decoder) {
  const std::string& name = decoder.get_name();
  if (name == "fence" || name == "membar") return decode_fence(decoder);
  if (name != "atom" && name != "red") return {};
  decoder.ignore_memory_order();
  const Space space = decoder.parse_space();
  const Reduction reduction(Reduction::parse_operator(decoder), decoder.parse_type());
  const int element_bytes = reduction.get_bytes(), size = decoder.parse_vector_size() * element_bytes;
  const std::vector<Register> destinations =
      name == "atom" ? decoder.get_destinations(0) : std::vector<Register>();
  const size_t address_index = name == "atom" ? 1 : 0;
  const AddressOperand address = decoder.get_address(address_index);
  const std::vector<Register> sources = decoder.get_sources(address_index + 1, element_bytes == 8);
  return [=](Warp& warp, LaneMask mask) {
    for_each_lane(mask, [&](int lane) {
      char* const data = warp.access_memory(space, warp.get(address, lane), lane, size, Access::kWrite);
      for (size_t i = 0; i < sources.size(); ++i) {
        const uint64_t previous = reduction.update(data + i * element_bytes, warp.get(sources[i], lane));
        if (!destinations.empty()) warp.set(destinations[i], lane, previous);
      }
    });
  };
}

}  // namespace jax_flash::simulator
