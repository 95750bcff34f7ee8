#include "decoder.h"

#include <algorithm>
#include <cstdio>

namespace jax_flash::simulator {
namespace {

constexpr Execute (*kFamilies[])(Decoder&) = {
    decode_data_movement, decode_floating_point,  decode_integer, decode_logic,   decode_conversion,
    decode_control_flow,  decode_warp_collective, decode_atomic,  decode_barrier, decode_mbarrier,
    decode_bulk_copy,     decode_async_copy,      decode_mma,     decode_wgmma};

// Returns the offset of a variable that is appended to a state space of `size` bytes.
uint64_t append_variable(uint64_t& size, const Variable& variable) {
  const uint64_t offset = (size + variable.alignment - 1) / variable.alignment * variable.alignment;
  size = offset + variable.contents.size();
  return offset;
}

void assign_addresses(Kernel& kernel) {
  for (const Variable& variable : kernel.module->variables) {
    uint64_t& address = kernel.variable_addresses[variable.name];
    if (variable.space == "param") {
      address = append_variable(kernel.parameter_bytes, variable);
    } else if (variable.space == "local") {
      address = append_variable(kernel.local_bytes, variable);
    } else if (variable.space == "shared") {
      if (!variable.contents.empty()) fail("static shared memory is unsupported: ", variable.name);
      address = kDynamicSharedOffset;
    } else {
      uint64_t size = kernel.module_memory.size();
      const uint64_t offset = append_variable(size, variable);
      kernel.module_memory.resize(size);
      std::ranges::copy(variable.contents, kernel.module_memory.begin() + offset);
      address = make_generic_address(kModuleRegion, offset);
    }
  }
}

}  // namespace

Kernel::Kernel(std::string_view ptx) : module(parse_ptx(ptx)), was_executed(module->statements.size()) {
  assign_addresses(*this);
  Decoder decoder(*this);
  for (const Statement& statement : module->statements) {
    try {
      instructions.push_back(decoder.decode(statement));
    } catch (const SimulationError& error) {
      fail("unsupported instruction ", statement.opcode, " at ", format_location(statement.location), ": ",
           error.what());
    }
  }
}

Instruction Decoder::decode(const Statement& statement) {
  statement_ = &statement;
  instruction_ = {&statement};
  std::istringstream words(statement.opcode);
  std::getline(words, name_, '.');
  modifiers_.clear();
  for (std::string word; std::getline(words, word, '.');) modifiers_.push_back(word);

  for (const auto decode_family : kFamilies) {
    if ((instruction_.execute = decode_family(*this))) break;
  }
  if (!instruction_.execute) fail("no instruction family implements it");
  if (!modifiers_.empty()) fail("the modifier .", modifiers_[0], " is not implemented");
  if (statement.guard) instruction_.guard = find_register(statement.guard->name).value();
  return std::move(instruction_);
}

std::optional<int> Decoder::parse_choice(std::initializer_list<std::string_view> choices) {
  const auto found = std::find_first_of(modifiers_.begin(), modifiers_.end(), choices.begin(), choices.end());
  if (found == modifiers_.end()) return std::nullopt;
  const int index = std::ranges::find(choices, *found) - choices.begin();
  modifiers_.erase(found);
  return index;
}

void Decoder::require(std::string_view modifier) {
  if (!accept(modifier)) fail("only the form with .", modifier, " is implemented");
}

void Decoder::ignore(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view ignored : modifiers) {
    std::erase_if(modifiers_, [&](const std::string& modifier) {
      return ignored.ends_with("::") ? modifier.starts_with(ignored) : modifier == ignored;
    });
  }
}

void Decoder::ignore_memory_order() {
  ignore({"weak", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "cluster", "gpu", "sys"});
}

std::optional<Type> Decoder::peek_type() const {
  for (const std::string& modifier : modifiers_) {
    if (const auto type = find_type(modifier)) return type;
  }
  return std::nullopt;
}

Type Decoder::parse_type() {
  const auto type = peek_type();
  if (!type) fail("its type is not implemented");
  accept(type->name);
  return *type;
}

Space Decoder::parse_space() {
  using enum Space;
  constexpr Space kSpaces[] = {kGlobal,        kGlobal, kShared,    kShared,
                               kSharedCluster, kLocal,  kParameter, kParameter};
  const auto index = parse_choice(
      {"global", "const", "shared", "shared::cta", "shared::cluster", "local", "param", "param::entry"});
  return index ? kSpaces[*index] : kGeneric;
}

int Decoder::parse_vector_size() { return 1 << (1 + parse_choice({"v2", "v4", "v8"}).value_or(-1)); }

std::array<int, 3> Decoder::parse_shape() {
  for (const std::string& modifier : modifiers_) {
    int m, n, k;
    if (std::sscanf(modifier.c_str(), "m%dn%dk%d", &m, &n, &k) == 3)
      return accept(std::string(modifier)), std::array{m, n, k};
  }
  fail("it has no shape");
}

const Operand& Decoder::get_operand(size_t index) const {
  if (index >= get_operand_count()) fail("it has too few operands");
  return statement_->operands[index];
}

uint64_t Decoder::get_immediate(size_t index) const {
  if (get_operand(index).kind != Operand::Kind::kNumber) fail("operand ", index, " must be an immediate");
  return get_operand(index).value;
}

uint32_t Decoder::get_label(size_t index) const {
  const std::vector<Scope>& scopes = kernel_.module->scopes;
  for (int scope = statement_->scope_index; scope >= 0; scope = scopes[scope].parent_index) {
    if (const auto found = scopes[scope].labels.find(get_operand(index).name);
        found != scopes[scope].labels.end())
      return found->second;
  }
  fail("unknown label ", get_operand(index).name);
}

Register Decoder::allocate_register(bool is_wide) {
  const Register allocated{kernel_.row_count, is_wide};
  kernel_.row_count += is_wide ? 2 : 1;
  return allocated;
}

Register Decoder::get_constant(uint64_t value, bool is_wide) {
  const auto [entry, is_new] = kernel_.immediates.try_emplace({value, is_wide});
  if (is_new) entry->second = allocate_register(is_wide);
  return entry->second;
}

Decoder::Declaration Decoder::find_declaration(const std::string& name) const {
  const std::vector<Scope>& scopes = kernel_.module->scopes;
  const std::string prefix = name.substr(0, name.find_last_not_of("0123456789") + 1);
  for (int scope = statement_->scope_index; scope >= 0; scope = scopes[scope].parent_index) {
    const auto& declared = scopes[scope].register_bits;
    if (const auto found = declared.find(declared.contains(name) ? name : prefix); found != declared.end())
      return {scope, found->second};
  }
  return {};
}

std::optional<Register> Decoder::find_register(const std::string& name) {
  const Declaration declaration = find_declaration(name);
  if (!declaration.bits) return std::nullopt;
  const auto [entry, is_new] = registers_.try_emplace({declaration.scope_index, name});
  if (is_new) entry->second = allocate_register(declaration.bits == 64);
  return entry->second;
}

Register Decoder::get_source(const Operand& operand, bool is_wide) {
  if (operand.is_negated) fail("negated operands are not implemented");
  if (operand.name.empty()) return get_constant(operand.value, is_wide);
  if (const auto found = find_register(operand.name))
    return instruction_.read_rows.push_back(found->row), *found;
  if (const auto found = kernel_.variable_addresses.find(operand.name);
      found != kernel_.variable_addresses.end())
    return get_constant(found->second + operand.value, is_wide);
  const auto [entry, is_new] = kernel_.special_registers.try_emplace(operand.name);
  if (is_new) entry->second = allocate_register(false);
  return entry->second;
}

Register Decoder::get_destination(const Operand& operand) {
  if (operand.name == "_") return allocate_register(true);
  const auto found = find_register(operand.name);
  if (!found) fail("unknown destination register ", operand.name);
  instruction_.written_rows.push_back(found->row);
  return *found;
}

std::vector<Register> Decoder::get_sources(size_t index, bool is_wide) {
  if (get_operand(index).elements.empty()) return {get_source(index, is_wide)};
  std::vector<Register> sources;
  for (const Operand& element : get_operand(index).elements) sources.push_back(get_source(element, is_wide));
  return sources;
}

std::vector<Register> Decoder::get_destinations(size_t index) {
  if (get_operand(index).elements.empty()) return {get_destination(index)};
  std::vector<Register> destinations;
  for (const Operand& element : get_operand(index).elements) destinations.push_back(get_destination(element));
  return destinations;
}

AddressOperand Decoder::get_address(size_t index) {
  const Operand& operand = get_operand(index);
  if (operand.kind != Operand::Kind::kAddress) fail("operand ", index, " must be an address");
  return {get_source(Operand{.name = operand.name}, true), operand.value};
}

}  // namespace jax_flash::simulator
