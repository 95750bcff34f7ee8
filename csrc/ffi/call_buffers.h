// The buffers that XLA passes to a custom call.
#pragma once

#include <stdexcept>
#include <vector>

#include "program.h"
#include "xla/ffi/api/ffi.h"

namespace jax_flash {

// Returns the addresses of the operands and then the results. Throws unless their sizes are those of
// `program`.
inline std::vector<char*> get_buffer_addresses(const Program& program, xla::ffi::RemainingArgs operands,
                                               xla::ffi::RemainingRets results) {
  std::vector<char*> addresses;
  std::vector<uint64_t> sizes;
  const auto add = [&](const xla::ffi::AnyBuffer& buffer) {
    addresses.push_back(static_cast<char*>(buffer.untyped_data()));
    sizes.push_back(buffer.size_bytes());
  };
  for (size_t i = 0; i < operands.size(); ++i) add(operands.get<xla::ffi::AnyBuffer>(i).value());
  for (size_t i = 0; i < results.size(); ++i) add(*results.get<xla::ffi::AnyBuffer>(i).value());
  if (sizes != program.buffer_bytes)
    throw std::invalid_argument("the launch description is for other buffers");
  return addresses;
}

}  // namespace jax_flash
