#include "warp.h"

#include <algorithm>

#include "grid.h"

namespace jax_flash::simulator {

Warp::Warp(Cta& cta, int index)
    : cta(cta),
      index(index),
      kernel_(cta.grid.kernel),
      rows_(new Lanes<uint32_t>[kernel_.row_count]),
      local_memory_(kWarpSize * kernel_.local_bytes, kPoison),
      live_lanes_(truncate_bits(kAllLanes, cta.grid.launch.thread_count - kWarpSize * index)) {
  std::memset(rows_.get(), kPoison, kernel_.row_count * sizeof(rows_[0]));
  paths_.push_back({0, live_lanes_});
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (const auto& [immediate, location] : kernel_.immediates) set(location, lane, immediate.first);
  }
  for (const auto& [name, location] : kernel_.special_registers) {
    for (int lane = 0; lane < kWarpSize; ++lane) set(location, lane, get_special_register(name, lane));
  }
}

uint32_t Warp::get_special_register(const std::string& name, int lane) const {
  const Launch& launch = cta.grid.launch;
  if (name == "%tid.x") return kWarpSize * index + lane;
  if (name == "%ntid.x") return launch.thread_count;
  if (name == "%ctaid.x") return cta.index;
  if (name == "%nctaid.x") return launch.cta_count;
  if (name == "%laneid") return lane;
  if (name == "%cluster_ctarank") return cta.get_rank();
  if (name.ends_with(".y") || name.ends_with(".z"))
    return name.starts_with("%n");  // launches have one dimension
  fail("unsupported special register ", name);
}

bool Warp::is_runnable(const Path& path) const {
  return !(path.awaited_lanes & live_lanes_ & ~path.lanes) && (!path.wait || path.wait->is_over());
}

bool Warp::is_runnable() const {
  return std::ranges::any_of(paths_, [&](const Path& path) { return is_runnable(path); });
}

bool Warp::is_waiting_for(const Mbarrier* mbarrier) const {
  return std::ranges::any_of(paths_,
                             [&](const Path& path) { return path.wait && path.wait->mbarrier == mbarrier; });
}

std::vector<std::string> Warp::describe_waits() const {
  std::vector<std::string> descriptions;
  for (const Path& path : paths_) {
    const Statement& statement = *kernel_.instructions[path.wait ? path.wait_pc : path.pc].statement;
    descriptions.push_back(concatenate(path.wait ? path.wait->description : "the warp's other lanes", " at ",
                                       format_location(statement.location)));
  }
  return descriptions;
}

bool Warp::select_path() {
  path_ = nullptr;
  for (Path& path : paths_) {
    if ((!path_ || path.pc < path_->pc) && is_runnable(path)) path_ = &path;
  }
  if (path_) path_->wait.reset(), path_->awaited_lanes = 0;
  return path_;
}

void Warp::run(int max_instruction_count) {
  for (int count = 0; count < max_instruction_count && select_path(); ++count) {
    try {
      step();
    } catch (const SimulationError& error) {
      fail(error.what(), "\n  in ", kernel_.instructions[get_pc()].statement->opcode, " at ",
           format_location(get_location()), "\n  in warp ", index, " of ", cta.describe());
    }
    path_->pc = next_pc_;
    if (split_path_) paths_.push_back(*split_path_), split_path_.reset();
    if (paths_.size() == 1 && live_lanes_) continue;
    // A path that waits after an instruction has to finish that wait before it merges.
    const auto can_merge = [](const Path& path) { return !path.wait || path.wait_pc == path.pc; };
    for (Path& path : paths_) {
      for (Path* other = paths_.data(); other != &path; ++other) {
        if (other->pc != path.pc || !can_merge(*other) || !can_merge(path)) continue;
        *other = {path.pc, other->lanes | std::exchange(path.lanes, 0)};
      }
    }
    std::erase_if(paths_, [](const Path& path) { return !path.lanes; });
  }
}

void Warp::step() {
  const Instruction& instruction = kernel_.instructions.at(get_pc());
  kernel_.was_executed[get_pc()].store(true, std::memory_order_relaxed);
  next_pc_ = get_pc() + 1;
  ++clock_;
  LaneMask mask = path_->lanes;
  if (instruction.guard) {
    const LaneMask true_lanes = get_true_lanes(*instruction.guard);
    mask &= instruction.statement->guard->is_negated ? ~true_lanes : true_lanes;
    if (!mask) return;
  }
  if (!wgmma_operations.is_empty()) check_register_hazards(instruction);
  instruction.execute(*this, mask);
}

LaneMask Warp::get_true_lanes(Register predicate) const {
  LaneMask mask = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) mask |= LaneMask(rows_[predicate.row][lane] != 0) << lane;
  return mask;
}

void Warp::branch(LaneMask mask, uint32_t target) {
  if (mask == path_->lanes) {
    next_pc_ = target;
  } else {
    path_->lanes &= ~mask;
    split_path_ = {target, mask};
  }
}

void Warp::exit(LaneMask mask) {
  path_->lanes &= ~mask;
  live_lanes_ &= ~mask;
  if (!live_lanes_) cta.remove_warp();
}

bool Warp::converge(LaneMask members) {
  if (!(members & live_lanes_ & ~path_->lanes)) return true;
  path_->awaited_lanes = members;
  next_pc_ = get_pc();
  return false;
}

bool Warp::converge_aligned(LaneMask mask) {
  if (!converge(kAllLanes)) return false;
  if (mask != live_lanes_) fail("divergence: only some lanes of the warp execute an .aligned instruction");
  return true;
}

bool Warp::converge_warpgroup(LaneMask mask) {
  if (!converge_aligned(mask)) return false;
  std::vector<uint32_t>& trace = cta.warpgroup_traces[index / 4];
  if (warpgroup_instruction_count_ == trace.size()) trace.push_back(get_pc());
  if (const uint32_t expected_pc = trace[warpgroup_instruction_count_++]; expected_pc != get_pc()) {
    const Statement& other = *kernel_.instructions[expected_pc].statement;
    fail("divergence: in place of this warpgroup instruction, another warp executed ", other.opcode, " at ",
         format_location(other.location));
  }
  return true;
}

void Warp::wait_until(Wait wait) { path_->wait = std::move(wait), path_->wait_pc = get_pc(); }

void Warp::retry_after(Wait wait) { wait_until(std::move(wait)), next_pc_ = get_pc(); }

bool Warp::is_spinning(const void* source, uint64_t value) {
  constexpr int kMaxLoopLength = 64, kMinRepeatCount = 16;
  const bool repeats =
      source == last_poll_.source && value == last_poll_.value && clock_ - last_poll_.clock <= kMaxLoopLength;
  last_poll_ = {source, value, clock_, repeats ? last_poll_.repeat_count + 1 : 0};
  return last_poll_.repeat_count >= kMinRepeatCount;
}

char* Warp::access_memory(Space space, uint64_t address, int lane, uint32_t size, Access access) {
  check_alignment(address, size);
  if (space == Space::kGeneric) {
    const uint64_t region = address >> kRegionShift;
    space = region == kSharedRegion  ? Space::kSharedCluster
            : region == kLocalRegion ? Space::kLocal
                                     : Space::kGlobal;
    if (space != Space::kGlobal) address -= make_generic_address(region);
  }
  switch (space) {
    case Space::kShared:
    case Space::kSharedCluster:
      return cta.find_owner(space, address).shared_memory.access(address & kSharedOffsetMask, size, access);
    case Space::kLocal:
      return Buffer{local_memory_.data() + lane * kernel_.local_bytes, kernel_.local_bytes, true}.access(
          address, size, access, "local memory");
    case Space::kParameter:
      return cta.grid.access_global(make_generic_address(kParameterRegion, address), size, access);
    default:
      return cta.grid.access_global(address, size, access);
  }
}

void Warp::hold_for_wgmma(Register held, bool is_accumulator) {
  wgmma_holds_.resize(kernel_.row_count);
  WgmmaHold& hold = wgmma_holds_[held.row];
  (is_accumulator ? hold.accumulator_group : hold.operand_group) = wgmma_operations.get_open_group();
}

void Warp::rename_register(Register destination, Register source) {
  if (!wgmma_holds_.empty()) wgmma_holds_[destination.row] = wgmma_holds_[source.row];
}

void Warp::check_register_hazards(const Instruction& instruction) const {
  for (const uint32_t row : instruction.read_rows) {
    if (wgmma_operations.is_pending(wgmma_holds_[row].accumulator_group))
      fail("hazard: read of an accumulator register of a pending wgmma");
  }
  for (const uint32_t row : instruction.written_rows) {
    if (wgmma_operations.is_pending(
            std::max(wgmma_holds_[row].accumulator_group, wgmma_holds_[row].operand_group)))
      fail("hazard: write to a register of a pending wgmma");
  }
}

}  // namespace jax_flash::simulator
