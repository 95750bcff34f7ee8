// Parses the text of a PTX module with one kernel. It assigns no meaning to instructions.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "common.h"

namespace jax_flash::simulator {

struct Operand {
  enum class Kind { kName, kNumber, kList, kAddress };

  Kind kind = Kind::kName;
  std::string name;    // of a register, a variable or a label; the base of an address
  uint64_t value = 0;  // the bits of a number; the offset of an address
  bool is_negated = false;
  std::vector<Operand> elements;  // of `{a, b}` or `a|b`; the coordinates of a tensor address
};

struct Statement {
  std::string opcode;  // with its modifiers, such as "add.s32"
  std::optional<Operand> guard;
  std::vector<Operand> operands;
  int scope_index;
  const SourceLocation* location;
};

// The declarations between one pair of braces.
struct Scope {
  int parent_index;                          // -1 for the kernel's body
  std::map<std::string, int> register_bits;  // by name; for `%r<100>`, by the prefix `%r`
  std::map<std::string, uint32_t> labels;    // the index of the statement that follows each
};

struct Variable {
  std::string name, space;  // the space is "param", "global", "const", "shared" or "local"
  uint64_t alignment;
  std::vector<char> contents;  // its size and initial value; empty for dynamic shared memory
};

struct Module {
  std::vector<Variable> variables;  // parameters in their order
  std::vector<Statement> statements;
  std::vector<Scope> scopes;
  std::map<int, std::string> files;
  std::deque<SourceLocation> locations;
};

std::unique_ptr<Module> parse_ptx(std::string_view text);

}  // namespace jax_flash::simulator
