// The commit groups of `cp.async`, of bulk copies and of wgmma. An operation completes only when a wait needs
// it.
#pragma once

#include <functional>
#include <vector>

#include "common.h"

namespace jax_flash::simulator {

class AsyncGroups {
 public:
  // Adds an operation to the open group. `complete` releases what it holds.
  void add(std::function<void()> complete) { pending_.push_back({get_open_group(), std::move(complete)}); }

  void commit() { ++committed_count_; }

  // Completes all but the latest `pending_group_count` committed groups.
  void wait(uint64_t pending_group_count) {
    completed_group_ =
        std::max(completed_group_, committed_count_ - std::min(committed_count_, pending_group_count));
    complete_while([&](const Operation& operation) { return operation.group <= completed_group_; });
  }

  // Completes the first `issued_count` operations that were ever added, committed or not.
  void complete_first(uint64_t issued_count) {
    complete_while([&](const Operation&) { return completed_count_ < issued_count; });
  }

  uint64_t get_issued_count() const { return completed_count_ + pending_.size(); }
  bool is_empty() const { return pending_.empty(); }

  // Groups are numbered from 1, so group 0 is never pending.
  uint64_t get_open_group() const { return committed_count_ + 1; }
  bool is_pending(uint64_t group) const { return group > completed_group_; }

 private:
  struct Operation {
    uint64_t group;
    std::function<void()> complete;
  };

  template <class Condition>
  void complete_while(Condition condition) {
    auto end = pending_.begin();
    for (; end != pending_.end() && condition(*end); ++end, ++completed_count_) end->complete();
    pending_.erase(pending_.begin(), end);
  }

  std::vector<Operation> pending_;
  uint64_t committed_count_ = 0, completed_group_ = 0, completed_count_ = 0;
};

}  // namespace jax_flash::simulator
