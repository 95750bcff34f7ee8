// `cp.async`, by which each thread copies up to 16 bytes from global to shared memory.
#include "grid.h"

namespace jax_flash::simulator {
namespace {

// `cp.async [target], [source], size{, source_size | ignore_source}{, cache_policy}`
Execute decode_copy(Decoder& decoder) {
  const bool has_policy = decoder.accept("L2::cache_hint");
  decoder.ignore({"ca", "cg", "L2::"});
  if (decoder.parse_space() != Space::kShared || decoder.parse_space() != Space::kGlobal) return {};
  const AddressOperand target = decoder.get_address(0), source = decoder.get_address(1);
  const uint32_t size = decoder.get_immediate(2);
  const size_t limit_index = decoder.get_operand_count() - has_policy > 3 ? 3 : 2;
  const Register limit = decoder.get_source(limit_index);
  const bool is_ignore_predicate = decoder.is_predicate(limit_index);

  return [=](Warp& warp, LaneMask mask) {
    SharedMemory& memory = warp.cta.shared_memory;
    for_each_lane(mask, [&](int lane) {
      const uint32_t offset = warp.get(target, lane);
      const uint32_t source_size = !is_ignore_predicate    ? warp.get(limit, lane)
                                   : warp.get(limit, lane) ? 0
                                                           : size;
      check_alignment(offset, size);
      char* const data = memory.hold(offset, size, Access::kWrite, warp.get_location());
      std::memset(data, 0, size);
      if (source_size) {
        check_alignment(warp.get(source, lane), size);
        std::memcpy(data, warp.cta.grid.access_global(warp.get(source, lane), source_size, Access::kRead),
                    std::min(source_size, size));
      }
      warp.async_copies[lane].add([&memory, offset, size] { memory.release(offset, size, Access::kWrite); });
    });
  };
}

// Each thread arrives once the copies that it has issued so far are complete.
Execute decode_arrival(Decoder& decoder) {
  decoder.require("arrive"), decoder.require("b64");
  const bool counts_itself = !decoder.accept("noinc");
  const Space space = decoder.parse_space();
  return [=, address = decoder.get_address(0)](Warp& warp, LaneMask mask) {
    for_each_lane(mask, [&](int lane) {
      Mbarrier& mbarrier = warp.cta.find_mbarrier(space, warp.get(address, lane));
      AsyncGroups& copies = warp.async_copies[lane];
      mbarrier.pending_count += counts_itself;
      warp.cta.grid.signalling_operations.push_back(
          {&warp.cta, &mbarrier, [&, issued_count = copies.get_issued_count()] {
             copies.complete_first(issued_count);
             mbarrier.arrive(1);
           }});
    });
  };
}

}  // namespace

Execute decode_async_copy(Decoder& decoder) {
  if (decoder.get_name() != "cp" || !decoder.accept("async")) return {};
  if (decoder.accept("mbarrier")) return decode_arrival(decoder);
  if (decoder.accept("commit_group"))
    return [](Warp& warp, LaneMask mask) {
      for_each_lane(mask, [&](int lane) { warp.async_copies[lane].commit(); });
    };
  if (decoder.accept("wait_group")) {
    return [pending_count = decoder.get_immediate(0)](Warp& warp, LaneMask mask) {
      for_each_lane(mask, [&](int lane) { warp.async_copies[lane].wait(pending_count); });
    };
  }
  return decode_copy(decoder);
}

}  // namespace jax_flash::simulator
