// mbarrier objects. Their state is kept beside shared memory, so using one that was never initialized is an
// error.
#include "grid.h"

namespace jax_flash::simulator {
namespace {

Execute decode_initialization(Decoder& decoder, Space space) {
  return [=, address = decoder.get_address(0), count = decoder.get_source(1)](Warp& warp, LaneMask mask) {
    for_each_lane(mask, [&](int lane) {
      const int64_t arrival_count = warp.get(count, lane);
      if (arrival_count < 1 || arrival_count >= 1 << 20)
        fail("an mbarrier cannot expect ", arrival_count, " arrivals");
      warp.access_memory(space, warp.get(address, lane), lane, 8, Access::kRead);
      warp.cta.mbarriers[warp.get(address, lane) & kSharedOffsetMask] = {arrival_count, arrival_count};
    });
  };
}

// `mbarrier.arrive _, [address]{, count}` or `mbarrier.arrive.expect_tx _, [address], bytes`.
Execute decode_arrival(Decoder& decoder, Space space) {
  const bool expects_bytes = decoder.accept("expect_tx");
  const AddressOperand address = decoder.get_address(1);
  const Register amount =
      decoder.get_operand_count() > 2 ? decoder.get_source(2) : decoder.get_source(Operand{.value = 1});
  return [=](Warp& warp, LaneMask mask) {
    for_each_lane(mask, [&](int lane) {
      Mbarrier& mbarrier = warp.cta.find_mbarrier(space, warp.get(address, lane));
      if (expects_bytes) mbarrier.pending_bytes += warp.get(amount, lane);
      mbarrier.arrive(expects_bytes ? 1 : warp.get(amount, lane));
    });
  };
}

// `try_wait` may suspend the thread for a time that the system chooses. Here it does so until the phase
// completes.
Execute decode_wait(Decoder& decoder, Space space, bool suspends) {
  decoder.require("parity");
  const Register result = decoder.get_destination(0), parity = decoder.get_source(2);
  return [=, address = decoder.get_address(1)](Warp& warp, LaneMask mask) {
    std::optional<Wait> wait;
    for_each_lane(mask, [&](int lane) {
      const Mbarrier& mbarrier = warp.cta.find_mbarrier(space, warp.get(address, lane));
      const uint32_t phase_parity = warp.get(parity, lane) % 2;
      warp.set(result, lane, mbarrier.has_completed(phase_parity));
      if (wait || mbarrier.has_completed(phase_parity)) return;
      wait = {[=, &mbarrier] { return mbarrier.has_completed(phase_parity); },
              "parity " + std::to_string(phase_parity) + " of the mbarrier at offset " +
                  std::to_string(warp.get(address, lane) - kDynamicSharedOffset),
              &mbarrier};
    });
    if (wait && (suspends || warp.is_spinning(wait->mbarrier, wait->mbarrier->phase)))
      warp.retry_after(std::move(*wait));
  };
}

}  // namespace

Execute decode_mbarrier(Decoder& decoder) {
  if (decoder.get_name() != "mbarrier") return {};
  decoder.ignore_memory_order();
  decoder.require("b64");
  const Space space = decoder.parse_space();
  if (space == Space::kGeneric) fail("generic addresses are not implemented");
  if (decoder.accept("init")) return decode_initialization(decoder, space);
  if (decoder.accept("arrive")) return decode_arrival(decoder, space);
  if (decoder.accept("try_wait")) return decode_wait(decoder, space, true);
  if (decoder.accept("test_wait")) return decode_wait(decoder, space, false);
  decoder.require("inval");
  return [address = decoder.get_address(0)](Warp& warp, LaneMask mask) {
    for_each_lane(mask,
                  [&](int lane) { warp.cta.mbarriers.erase(warp.get(address, lane) & kSharedOffsetMask); });
  };
}

}  // namespace jax_flash::simulator
