// A kernel whose instructions are decoded into closures, with the layout of its registers and variables.
#pragma once

#include <atomic>
#include <functional>

#include "parser.h"

namespace jax_flash::simulator {

class Warp;

// A location in a warp's register file, whose rows hold 32 bits for each lane. A 64-bit register takes two
// rows, and a predicate holds 0 or 1. Immediates and special registers have rows as well.
struct Register {
  uint32_t row = 0;
  bool is_wide = false;
};

// Executes one instruction in the lanes of `mask`, which is never empty.
using Execute = std::function<void(Warp& warp, LaneMask mask)>;

struct Instruction {
  const Statement* statement;
  Execute execute;
  std::optional<Register> guard;
  std::vector<uint32_t> read_rows, written_rows;  // that pending wgmma operations must not use
};

struct Kernel {
  explicit Kernel(std::string_view ptx);

  std::unique_ptr<Module> module;
  std::vector<Instruction> instructions;
  mutable std::vector<std::atomic<bool>> was_executed;  // by instruction, for line coverage

  uint32_t row_count = 0;
  std::map<std::pair<uint64_t, bool>, Register> immediates;  // by value and `is_wide`
  std::map<std::string, Register> special_registers;

  std::map<std::string, uint64_t> variable_addresses;  // each within its state space
  std::vector<char> module_memory;  // the initial values of the global and constant variables
  uint64_t parameter_bytes = 0, local_bytes = 0;
};

}  // namespace jax_flash::simulator
