// Every warp has a random priority, and the runnable warp with the highest one runs. Priorities change
// rarely, so a warp or a whole CTA gets as far ahead of the others as the program allows.
#include "scheduler.h"

#include <algorithm>
#include <random>

#include "grid.h"
#include "tensor_map.h"

namespace jax_flash::simulator {
namespace {

// The parameter block with its addresses and tensor maps filled in.
std::string make_parameters(const Launch& launch) {
  std::string parameters = launch.parameters;
  for (const PointerParameter& pointer : launch.pointers) {
    const uint64_t address = make_generic_address(kFirstBufferRegion + pointer.buffer);
    std::memcpy(&parameters[pointer.position], &address, sizeof address);
  }
  for (const TensorMapParameter& parameter : launch.tensor_maps) {
    const TensorMap map =
        encode_tensor_map(parameter, make_generic_address(kFirstBufferRegion + parameter.buffer));
    std::memcpy(&parameters[parameter.position], &map, sizeof map);
  }
  return parameters;
}

class Scheduler {
 public:
  explicit Scheduler(Settings settings) : settings_(settings), random_(settings.seed) {}

  // With `launch.use_pdl`, the grid may start once every CTA of the one before has signalled or exited.
  void add_launch(const Launch& launch, const Kernel& kernel, const std::vector<Buffer>& buffers) {
    grids_.emplace_back(launch, kernel, make_parameters(launch), buffers,
                        grids_.empty() ? nullptr : &grids_.back());
  }

  void run_until_idle() {
    start_clusters();
    while (!warps_.empty()) {
      if (settings_.seed % 2 && draw(4) == 0) complete_operation([](const auto&) { return true; });
      if (run_warp()) continue;
      const auto is_awaited = [&](const SignallingOperation& operation) {
        return std::ranges::any_of(
            warps_, [&](const Entry& entry) { return entry.warp->is_waiting_for(operation.mbarrier); });
      };
      if (!complete_operation(is_awaited) && !complete_operation([](const auto&) { return true; }))
        report_deadlock();
    }
    grids_.clear();
  }

 private:
  struct Entry {
    Warp* warp;
    uint64_t priority;
  };

  static constexpr uint64_t kPriorityRange = 1024;

  uint64_t draw(uint64_t bound) { return random_() % bound; }

  static bool can_start(const Grid& grid) {
    const Grid* const predecessor = grid.predecessor;
    if (!predecessor) return true;
    return grid.launch.use_pdl ? predecessor->signalled_cta_count == predecessor->launch.cta_count
                               : predecessor->is_complete();
  }

  void start_clusters() {
    uint64_t grid_priority = 0;  // a dependent launch goes first, which exposes a missing wait
    for (Grid& grid : grids_) {
      grid_priority += 2 * kPriorityRange;
      const uint32_t max_cluster_count =
          std::max(settings_.max_resident_cta_count / grid.launch.cluster_size, 1u);
      while (grid.started_cta_count < grid.launch.cta_count &&
             grid.resident_clusters.size() < max_cluster_count && can_start(grid)) {
        for (const auto& cta : grid.resident_clusters.emplace_back(grid, grid.started_cta_count).ctas) {
          const uint64_t cta_priority = grid_priority + draw(kPriorityRange);
          for (Warp& warp : cta->warps) insert_warp({&warp, cta_priority + draw(kPriorityRange)});
        }
        grid.started_cta_count += grid.launch.cluster_size;
      }
    }
  }

  void insert_warp(Entry entry) {
    warps_.insert(std::ranges::upper_bound(warps_, entry.priority, std::greater(), &Entry::priority), entry);
  }

  // Returns false if no warp can run.
  bool run_warp() {
    const auto found =
        std::ranges::find_if(warps_, [](const Entry& entry) { return entry.warp->is_runnable(); });
    if (found == warps_.end()) return false;
    Entry entry = *found;
    entry.warp->run(8 << draw(8));
    if (entry.warp->has_exited()) {
      warps_.erase(found);
      entry.warp->cta.grid.resident_clusters.remove_if(
          [](const Cluster& cluster) { return cluster.count_live_warps() == 0; });
    } else if (draw(8) == 0) {
      warps_.erase(found);
      entry.priority =
          entry.priority / (2 * kPriorityRange) * (2 * kPriorityRange) + draw(2 * kPriorityRange);
      insert_warp(entry);
    }
    start_clusters();
    return true;
  }

  // Completes a random one of the pending operations that satisfy `condition`, or returns false.
  template <class Condition>
  bool complete_operation(Condition condition) {
    for (Grid& grid : grids_) {
      auto& operations = grid.signalling_operations;
      for (size_t i = 0, first = random_(); i < operations.size(); ++i) {
        const auto operation = operations.begin() + (first % operations.size() + i) % operations.size();
        if (!condition(*operation)) continue;
        const std::function<void()> complete = std::move(operation->complete);
        operations.erase(operation);
        complete();
        return true;
      }
    }
    return false;
  }

  [[noreturn]] void report_deadlock() const {
    std::map<std::string, std::string> warp_lists;
    for (const Grid& grid : grids_) {
      for (const Cluster& cluster : grid.resident_clusters) {
        for (const auto& cta : cluster.ctas) {
          for (const Warp& warp : cta->warps) {
            for (const std::string& wait : warp.describe_waits())
              warp_lists[concatenate(" of ", grid.launch.name, " wait for ", wait)] +=
                  concatenate(' ', cta->index, '.', warp.index);
          }
        }
      }
    }
    std::string report = "deadlock, with warps listed as CTA.warp:";
    for (const auto& [wait, warp_list] : warp_lists) report += "\n  warps" + warp_list + wait;
    fail(report);
  }

  const Settings settings_;
  std::mt19937_64 random_;
  std::list<Grid> grids_;
  std::vector<Entry> warps_;  // those that have not exited, by descending priority
};

}  // namespace

void run_program(const Program& program, const std::vector<std::shared_ptr<const Kernel>>& kernels,
                 const std::vector<Buffer>& buffers, Settings settings) {
  Scheduler scheduler(settings);
  for (size_t i = 0; i < program.commands.size(); ++i) {
    if (const Fill* const fill = std::get_if<Fill>(&program.commands[i])) {
      scheduler.run_until_idle();
      std::memset(buffers[fill->buffer].data, fill->value, buffers[fill->buffer].size);
    } else if (const Alias* const alias = std::get_if<Alias>(&program.commands[i])) {
      std::memmove(buffers[alias->result].data, buffers[alias->operand].data, buffers[alias->result].size);
    } else {
      scheduler.add_launch(std::get<Launch>(program.commands[i]), *kernels[i], buffers);
    }
  }
  scheduler.run_until_idle();
}

}  // namespace jax_flash::simulator
