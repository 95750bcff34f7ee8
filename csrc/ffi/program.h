// What one custom call does: a list of commands, decoded from the bytes that _cuda/launch.py writes.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace jax_flash {

// Version 2 adds the command `Alias`. Every earlier version still decodes.
inline constexpr uint64_t kProgramVersion = 2;
inline constexpr size_t kMaxParameterBytes = 4096;

// The call's buffers are numbered operands first and then results.
using BufferNumber = uint64_t;

// Parameters that depend on where the buffers lie, and so are filled in at every launch.
struct PointerParameter {
  uint64_t position;
  BufferNumber buffer;
};

struct TensorMapParameter {
  uint64_t position;
  BufferNumber buffer;
  CUtensorMapDataType element;
  CUtensorMapSwizzle swizzle;
  std::vector<cuuint64_t> extents, strides;
  std::vector<cuuint32_t> box;
};

struct Launch {
  std::string name, cubin;
  unsigned cta_count, cluster_size, thread_count, smem_bytes;
  bool use_pdl;  // It may start before the previous launch ends.
  std::string parameters;
  std::vector<PointerParameter> pointers;
  std::vector<TensorMapParameter> tensor_maps;
};

struct Fill {
  BufferNumber buffer;
  unsigned char value;
};

// `result` must hold `operand`. XLA normally passes one address for both. But its dynamic-slice fusion may
// redirect the result into a slice of another array, and the operand then has to be copied.
struct Alias {
  BufferNumber operand, result;
};

using Command = std::variant<Fill, Launch, Alias>;

struct Program {
  std::vector<uint64_t> buffer_bytes;
  std::vector<Command> commands;
};

// Throws if the description is of a later version, is damaged, or names a buffer that the call lacks.
Program decode(std::string_view description);

}  // namespace jax_flash
