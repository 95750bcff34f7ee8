// One warp: its registers, the paths into which its lanes have diverged, and its pending asynchronous work.
//
// Of the paths that can run, the one with the lowest program counter does, and paths merge where they meet.
#pragma once

#include <cstring>
#include <utility>

#include "async_groups.h"
#include "decoder.h"

namespace jax_flash::simulator {

struct Cta;
struct Mbarrier;

// How a register stores one lane's T.
template <class T>
using Storage = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <class T>
T from_storage(Storage<T> bits) {
  if constexpr (std::is_floating_point_v<T>)
    return std::bit_cast<T>(bits);
  else
    return T(bits);
}

template <class T>
Storage<T> to_storage(T value) {
  if constexpr (std::is_floating_point_v<T>)
    return std::bit_cast<Storage<T>>(value);
  else
    return Storage<T>(value);
}

// What a blocked path waits for.
struct Wait {
  std::function<bool()> is_over;
  std::string description;
  const Mbarrier* mbarrier = nullptr;
};

class Warp {
 public:
  Warp(Cta& cta, int index);

  Cta& cta;
  const int index;  // within the CTA

  // Scheduling

  bool has_exited() const { return paths_.empty(); }
  bool is_runnable() const;
  bool is_waiting_for(const Mbarrier* mbarrier) const;
  // Runs until it blocks or exits, or for `max_instruction_count` instructions.
  void run(int max_instruction_count);
  // One entry for each blocked path: what it waits for, and where.
  std::vector<std::string> describe_waits() const;

  // Registers

  template <class T>
  const Storage<T>* get_lanes(Register source) const {
    return reinterpret_cast<const Storage<T>*>(&rows_[source.row]);
  }

  template <class Bits>
  void set_lanes(Register destination, const Lanes<Bits>& values, LaneMask mask) {
    Bits* const lanes = reinterpret_cast<Bits*>(&rows_[destination.row]);
    if (mask == kAllLanes) return void(std::memcpy(lanes, &values, sizeof values));
    for_each_lane(mask, [&](int lane) { lanes[lane] = values[lane]; });
  }

  // These two take a register of either width.
  uint64_t get(Register source, int lane) const {
    return source.is_wide ? get_lanes<uint64_t>(source)[lane] : get_lanes<uint32_t>(source)[lane];
  }
  void set(Register destination, int lane, uint64_t value) {
    if (destination.is_wide)
      reinterpret_cast<uint64_t*>(&rows_[destination.row])[lane] = value;
    else
      rows_[destination.row][lane] = value;
  }

  uint64_t get(AddressOperand address, int lane) const {
    const uint64_t sum = get(address.base, lane) + address.offset;
    return address.base.is_wide ? sum : uint32_t(sum);
  }

  LaneMask get_true_lanes(Register predicate) const;

  // Control flow, for the instruction that is executing

  uint32_t get_pc() const { return path_->pc; }
  const SourceLocation* get_location() const { return kernel_.instructions[get_pc()].statement->location; }
  uint64_t get_clock() const { return clock_; }

  void branch(LaneMask mask, uint32_t target);
  void exit(LaneMask mask);

  // Whether all `members` that have not exited are here. If not, the instruction runs again once they are.
  bool converge(LaneMask members);
  // The same for an `.aligned` instruction, which must run in all lanes of the warp.
  bool converge_aligned(LaneMask mask);
  // For an instruction that all four warps of a warpgroup must reach at the same address.
  bool converge_warpgroup(LaneMask mask);

  // Blocks the path after this instruction.
  void wait_until(Wait wait);
  // Blocks the path, which then runs this instruction again.
  void retry_after(Wait wait);
  // Whether this instruction keeps reading `value` from `source` in a short loop, and so is a spin wait.
  bool is_spinning(const void* source, uint64_t value);

  // Memory

  // Checks an ordinary access by one lane, and returns its host address. `size` is also the alignment.
  char* access_memory(Space space, uint64_t address, int lane, uint32_t size, Access access);

  // Asynchronous work

  Lanes<AsyncGroups> async_copies, bulk_reads, bulk_writes;
  AsyncGroups wgmma_operations;

  // Until the open group completes, nothing may access an accumulator, or write an operand.
  void hold_for_wgmma(Register held, bool is_accumulator);
  // A `mov` only renames a register that is held: ptxas gives both names the same physical register.
  void rename_register(Register destination, Register source);

 private:
  struct Path {
    uint32_t pc;
    LaneMask lanes;
    LaneMask awaited_lanes = 0;  // by `converge`
    std::optional<Wait> wait;
    uint32_t wait_pc = 0;
  };

  // The wgmma groups that last held a register.
  struct WgmmaHold {
    uint32_t accumulator_group = 0, operand_group = 0;
  };

  bool is_runnable(const Path& path) const;
  bool select_path();
  void step();
  void check_register_hazards(const Instruction& instruction) const;
  uint32_t get_special_register(const std::string& name, int lane) const;

  const Kernel& kernel_;
  std::unique_ptr<Lanes<uint32_t>[]> rows_;
  std::vector<WgmmaHold> wgmma_holds_;  // by row
  std::vector<char> local_memory_;

  std::vector<Path> paths_;
  Path* path_ = nullptr;  // the one that is running
  LaneMask live_lanes_;
  uint32_t next_pc_ = 0;
  std::optional<Path> split_path_;  // the lanes that took a divergent branch
  uint64_t clock_ = 0, warpgroup_instruction_count_ = 0;

  struct Poll {
    const void* source = nullptr;
    uint64_t value = 0, clock = 0;
    int repeat_count = 0;
  } last_poll_;
};

}  // namespace jax_flash::simulator
