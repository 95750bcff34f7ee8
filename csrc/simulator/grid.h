// The state of one launch: its CTAs, their barriers, and the asynchronous operations that signal mbarriers.
#pragma once

#include <list>

#include "program.h"
#include "warp.h"

namespace jax_flash::simulator {

// A barrier of `bar.sync`, `bar.arrive` and `barrier.cluster`, which counts warps.
struct WarpBarrier {
  int arrived_count = 0;
  std::optional<int> expected_count;  // by default, all the warps that have not exited
  uint64_t generation = 0;
  std::shared_ptr<bool> reduced_predicate;  // of the current generation, for `bar.red`

  void complete_if_full(int live_warp_count) {
    if (arrived_count > 0 && arrived_count >= expected_count.value_or(live_warp_count))
      arrived_count = 0, ++generation;
  }
};

struct Mbarrier {
  int64_t expected_count, pending_count, pending_bytes = 0;
  uint64_t phase = 0;

  void arrive(int64_t count);
  void complete_bytes(int64_t byte_count);
  bool has_completed(uint32_t parity) const { return phase % 2 != parity; }
};

struct Cluster;
struct Grid;

struct Cta {
  Cta(Cluster& cluster, uint32_t index);

  Cluster& cluster;
  Grid& grid;
  const uint32_t index;
  SharedMemory shared_memory;
  std::list<Warp> warps;
  int live_warp_count;
  bool has_signalled_dependents = false;

  std::array<WarpBarrier, 16> named_barriers;
  std::map<uint32_t, Mbarrier> mbarriers;  // by offset
  std::map<int, std::vector<uint32_t>>
      warpgroup_traces;  // the addresses of the warpgroup instructions so far

  uint32_t get_rank() const;
  std::string describe() const;
  // The CTA whose shared memory an address names. An address with no rank bits names this one's.
  Cta& find_owner(Space space, uint64_t address);
  Mbarrier& find_mbarrier(Space space, uint64_t address);
  void remove_warp();
  void signal_dependents();
};

struct Cluster {
  Cluster(Grid& grid, uint32_t first_cta_index);

  Grid& grid;
  std::vector<std::unique_ptr<Cta>> ctas;
  WarpBarrier barrier;
  std::map<const Warp*, uint64_t> arrival_generations;

  int count_live_warps() const;
};

// A copy that is in flight until the scheduler completes it.
struct SignallingOperation {
  const Cta* target;
  const Mbarrier* mbarrier;  // null for the copies of a bulk group
  std::function<void()> complete;
};

struct Grid {
  // `buffers` are the regions from kFirstBufferRegion on. `predecessor` is the launch before this one, if
  // any.
  Grid(const Launch& launch, const Kernel& kernel, std::string parameters, const std::vector<Buffer>& buffers,
       const Grid* predecessor);

  const Launch& launch;
  const Kernel& kernel;
  const Grid* const predecessor;
  std::list<Cluster> resident_clusters;
  uint32_t started_cta_count = 0, signalled_cta_count = 0;
  std::vector<SignallingOperation> signalling_operations;

  bool is_complete() const { return started_cta_count == launch.cta_count && resident_clusters.empty(); }
  char* access_global(uint64_t address, uint64_t size, Access access) const;

 private:
  std::string parameters_;
  std::vector<char> module_memory_;
  std::vector<Buffer> regions_;
};

}  // namespace jax_flash::simulator
