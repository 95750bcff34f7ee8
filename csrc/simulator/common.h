// Types that every part of the simulator uses.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace jax_flash::simulator {

inline constexpr int kWarpSize = 32;

using LaneMask = uint32_t;
inline constexpr LaneMask kAllLanes = 0xffffffff;

// One value for each lane of a warp.
template <class T>
using Lanes = std::array<T, kWarpSize>;

template <class Visit>
void for_each_lane(LaneMask mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(std::countr_zero(mask));
}

template <class... Parts>
std::string concatenate(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

// A fault of the simulated program, or PTX that the simulator does not implement.
struct SimulationError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn, gnu::noinline, gnu::cold]] void fail(const Parts&... parts) {
  throw SimulationError(concatenate(parts...));
}

// A line of CUDA source, and the call site into which it was inlined.
struct SourceLocation {
  const std::string* file;
  int line;
  const SourceLocation* caller;
};

inline std::string format_location(const SourceLocation* location) {
  if (!location) return "an unknown line";
  const std::string text = concatenate(*location->file, ':', location->line);
  return location->caller ? text + " < " + format_location(location->caller) : text;
}

}  // namespace jax_flash::simulator
