// What an instruction family uses to turn a statement into an `Execute` closure.
#pragma once

#include "kernel.h"
#include "memory.h"
#include "types.h"

namespace jax_flash::simulator {

// `[base + offset]`
struct AddressOperand {
  Register base;
  uint64_t offset;
};

// Each modifier has to be consumed, by `accept` or a `parse_` method. One that is left makes the instruction
// unsupported, so the simulator never ignores a modifier by accident.
class Decoder {
 public:
  explicit Decoder(Kernel& kernel) : kernel_(kernel) {}

  Instruction decode(const Statement& statement);

  // The first word of the opcode.
  const std::string& get_name() const { return name_; }

  // Consumes the first modifier that is one of `choices`, and returns its index in them.
  std::optional<int> parse_choice(std::initializer_list<std::string_view> choices);
  bool accept(std::string_view modifier) { return parse_choice({modifier}).has_value(); }
  void require(std::string_view modifier);
  // Consumes modifiers that have no functional effect. One that ends in "::" matches as a prefix.
  void ignore(std::initializer_list<std::string_view> modifiers);
  // Consumes the memory order and scope. Memory is sequentially consistent here.
  void ignore_memory_order();

  Type parse_type();
  std::optional<Type> peek_type() const;
  Space parse_space();
  int parse_vector_size();
  // The M, N and K of a modifier such as "m64n128k16".
  std::array<int, 3> parse_shape();

  size_t get_operand_count() const { return statement_->operands.size(); }
  const Operand& get_operand(size_t index) const;
  uint64_t get_immediate(size_t index) const;
  bool is_predicate(size_t index) const { return find_declaration(get_operand(index).name).bits == 1; }
  uint32_t get_label(size_t index) const;

  // `is_wide` is the width of an immediate.
  Register get_source(const Operand& operand, bool is_wide = false);
  Register get_source(size_t index, bool is_wide = false) { return get_source(get_operand(index), is_wide); }
  Register get_destination(const Operand& operand);
  Register get_destination(size_t index) { return get_destination(get_operand(index)); }
  // The elements of a list, or else the one operand.
  std::vector<Register> get_sources(size_t index, bool is_wide = false);
  std::vector<Register> get_destinations(size_t index);
  AddressOperand get_address(size_t index);

  // Exempts the operands obtained so far from the check against pending wgmma operations.
  void exempt_from_register_hazards() { instruction_.read_rows.clear(), instruction_.written_rows.clear(); }

 private:
  struct Declaration {
    int scope_index, bits;  // 0 bits if there is none
  };

  Declaration find_declaration(const std::string& name) const;
  Register allocate_register(bool is_wide);
  Register get_constant(uint64_t value, bool is_wide);
  std::optional<Register> find_register(const std::string& name);

  Kernel& kernel_;
  std::map<std::pair<int, std::string>, Register> registers_;  // by scope and name
  const Statement* statement_ = nullptr;
  Instruction instruction_;
  std::string name_;
  std::vector<std::string> modifiers_;
};

// One for each file in instructions/. Each returns an empty closure for an instruction of another family.
Execute decode_async_copy(Decoder& decoder);
Execute decode_atomic(Decoder& decoder);
Execute decode_barrier(Decoder& decoder);
Execute decode_bulk_copy(Decoder& decoder);
Execute decode_control_flow(Decoder& decoder);
Execute decode_conversion(Decoder& decoder);
Execute decode_data_movement(Decoder& decoder);
Execute decode_floating_point(Decoder& decoder);
Execute decode_integer(Decoder& decoder);
Execute decode_logic(Decoder& decoder);
Execute decode_mbarrier(Decoder& decoder);
Execute decode_mma(Decoder& decoder);
Execute decode_warp_collective(Decoder& decoder);
Execute decode_wgmma(Decoder& decoder);

// `st.async`, which belongs to the bulk copies.
Execute decode_async_store(Decoder& decoder);

}  // namespace jax_flash::simulator
