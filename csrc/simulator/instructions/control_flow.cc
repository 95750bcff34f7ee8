// Branches, exits, register reallocation and programmatic dependent launch.
#include "grid.h"

namespace jax_flash::simulator {
namespace {

void wait_for_predecessor(Warp& warp, LaneMask) {
  const Grid* const predecessor = warp.cta.grid.predecessor;
  if (predecessor)
    warp.wait_until({[=] { return predecessor->is_complete(); }, "the end of " + predecessor->launch.name});
}

}  // namespace

Execute decode_control_flow(Decoder& decoder) {
  const std::string& name = decoder.get_name();
  if (name == "bra") {
    decoder.ignore({"uni"});
    return [target = decoder.get_label(0)](Warp& warp, LaneMask mask) { warp.branch(mask, target); };
  }
  if (name == "ret" || name == "exit") return [](Warp& warp, LaneMask mask) { warp.exit(mask); };
  if (name == "trap") return [](Warp&, LaneMask) { fail("trap"); };
  if (name == "setmaxnreg") {  // registers are unlimited here
    decoder.ignore({"inc", "dec", "sync", "aligned", "u32"});
    return [](Warp& warp, LaneMask mask) { warp.converge_warpgroup(mask); };
  }
  if (name == "griddepcontrol") {
    if (decoder.accept("wait")) return wait_for_predecessor;
    decoder.require("launch_dependents");
    return [](Warp& warp, LaneMask) { warp.cta.signal_dependents(); };
  }
  return {};
}

}  // namespace jax_flash::simulator
