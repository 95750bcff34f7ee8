// Instructions that exchange values between the lanes of a warp. Their last operand is the mask of members.
#include "reduction.h"
#include "warp.h"

namespace jax_flash::simulator {
namespace {

// Runs `execute` once all members have arrived. All of the warp's lanes must name the same members.
Execute synchronize_members(Decoder& decoder, Execute execute) {
  decoder.require("sync");
  const Register members = decoder.get_source(decoder.get_operand_count() - 1);
  return [=](Warp& warp, LaneMask mask) {
    const LaneMask member_mask = warp.get(members, std::countr_zero(mask));
    if (mask & ~member_mask) fail("a lane executes a warp collective whose mask lacks it");
    if (warp.converge(member_mask)) execute(warp, mask);
  };
}

void broadcast(Warp& warp, Register destination, LaneMask mask, uint64_t value) {
  for_each_lane(mask, [&](int lane) { warp.set(destination, lane, value); });
}

Execute decode_shuffle(Decoder& decoder) {
  enum Mode { kUp, kDown, kButterfly, kIndex };
  const Mode mode = Mode(decoder.parse_choice({"up", "down", "bfly", "idx"}).value());
  decoder.require("b32");
  const std::vector<Register> destinations =
      decoder.get_destinations(0);  // the value, and whether it is valid
  const Register source = decoder.get_source(1), selector = decoder.get_source(2),
                 bounds = decoder.get_source(3);
  return [=](Warp& warp, LaneMask mask) {
    Lanes<uint32_t> values, is_valid;
    for_each_lane(mask, [&](int lane) {
      const int index = warp.get(selector, lane) % 32, clamp = warp.get(bounds, lane) % 32,
                segment_mask = warp.get(bounds, lane) >> 8 & 31;
      const int first = lane & segment_mask, limit = first | (clamp & ~segment_mask);
      const int source_lanes[] = {lane - index, lane + index, lane ^ index, first | (index & ~segment_mask)};
      is_valid[lane] = mode == kUp ? source_lanes[mode] >= limit : source_lanes[mode] <= limit;
      const int source_lane = is_valid[lane] ? source_lanes[mode] : lane;
      values[lane] = mask >> source_lane & 1 ? warp.get(source, source_lane) : kPoison;
    });
    warp.set_lanes(destinations[0], values, mask);
    if (destinations.size() > 1) warp.set_lanes(destinations[1], is_valid, mask);
  };
}

Execute decode_vote(Decoder& decoder) {
  enum Mode { kAll, kAny, kBallot };
  const Mode mode = Mode(decoder.parse_choice({"all", "any", "ballot"}).value());
  decoder.parse_type();
  const Register destination = decoder.get_destination(0), predicate = decoder.get_source(1);
  return [=](Warp& warp, LaneMask mask) {
    const LaneMask ballot = warp.get_true_lanes(predicate) & mask;
    broadcast(warp, destination, mask, mode == kAll ? ballot == mask : mode == kAny ? ballot != 0 : ballot);
  };
}

Execute decode_reduction(Decoder& decoder) {
  const Reduction reduction(Reduction::parse_operator(decoder), decoder.parse_type());
  const Register destination = decoder.get_destination(0), source = decoder.get_source(1);
  return [=](Warp& warp, LaneMask mask) {
    uint64_t result = warp.get(source, std::countr_zero(mask));
    for_each_lane(mask & (mask - 1),
                  [&](int lane) { result = reduction.combine(result, warp.get(source, lane)); });
    broadcast(warp, destination, mask, result);
  };
}

Execute decode_match(Decoder& decoder) {
  decoder.require("any"), decoder.require("b32");
  const Register destination = decoder.get_destination(0), source = decoder.get_source(1);
  return [=](Warp& warp, LaneMask mask) {
    LaneMask matches[32] = {};
    for_each_lane(mask, [&](int lane) {
      for_each_lane(mask, [&](int other) {
        matches[lane] |= LaneMask(uint32_t(warp.get(source, other)) == uint32_t(warp.get(source, lane)))
                         << other;
      });
    });
    for_each_lane(mask, [&](int lane) { warp.set(destination, lane, matches[lane]); });
  };
}

Execute decode_election(Decoder& decoder) {
  return [destinations = decoder.get_destinations(0)](Warp& warp, LaneMask mask) {
    const int elected = std::countr_zero(mask);
    broadcast(warp, destinations[0], mask, elected);
    for_each_lane(mask, [&](int lane) { warp.set(destinations[1], lane, lane == elected); });
  };
}

}  // namespace

Execute decode_warp_collective(Decoder& decoder) {
  const std::string& name = decoder.get_name();
  if (name == "shfl") return synchronize_members(decoder, decode_shuffle(decoder));
  if (name == "vote") return synchronize_members(decoder, decode_vote(decoder));
  if (name == "redux") return synchronize_members(decoder, decode_reduction(decoder));
  if (name == "match") return synchronize_members(decoder, decode_match(decoder));
  if (name == "elect") return synchronize_members(decoder, decode_election(decoder));
  if (name == "bar" && decoder.accept("warp")) return synchronize_members(decoder, [](Warp&, LaneMask) {});
  if (name == "activemask" && decoder.accept("b32"))
    return [destination = decoder.get_destination(0)](Warp& warp, LaneMask mask) {
      broadcast(warp, destination, mask, mask);
    };
  return {};
}

}  // namespace jax_flash::simulator
