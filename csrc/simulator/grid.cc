#include "grid.h"

namespace jax_flash::simulator {

void Mbarrier::arrive(int64_t count) {
  if (count > pending_count)
    fail("an mbarrier gets more arrivals in one phase than the ", expected_count, " that it expects");
  pending_count -= count;
  complete_bytes(0);
}

void Mbarrier::complete_bytes(int64_t byte_count) {
  pending_bytes -= byte_count;
  if (pending_count == 0 && pending_bytes == 0) pending_count = expected_count, ++phase;
}

Cta::Cta(Cluster& cluster, uint32_t index)
    : cluster(cluster),
      grid(cluster.grid),
      index(index),
      // The compiler may widen a load of the last words to an aligned vector of 16 bytes.
      shared_memory((grid.launch.smem_bytes + 15) / 16 * 16),
      live_warp_count((grid.launch.thread_count + kWarpSize - 1) / kWarpSize) {
  for (int warp_index = 0; warp_index < live_warp_count; ++warp_index) warps.emplace_back(*this, warp_index);
}

uint32_t Cta::get_rank() const { return index % grid.launch.cluster_size; }

std::string Cta::describe() const { return concatenate("CTA ", index, " of ", grid.launch.name); }

Cta& Cta::find_owner(Space space, uint64_t address) {
  const uint64_t rank_bits = address >> kRankShift;
  if (rank_bits == 0 || rank_bits == get_rank() + 1) return *this;
  if (space == Space::kShared || rank_bits > cluster.ctas.size())
    fail("out-of-bounds shared address 0x", std::hex, address);
  Cta& owner = *cluster.ctas[rank_bits - 1];
  if (owner.live_warp_count == 0)
    fail("access to the shared memory of ", owner.describe(), ", which has exited");
  return owner;
}

Mbarrier& Cta::find_mbarrier(Space space, uint64_t address) {
  auto& owned = find_owner(space, address).mbarriers;
  const auto found = owned.find(address & kSharedOffsetMask);
  if (found == owned.end()) fail("no mbarrier has been initialized at shared address 0x", std::hex, address);
  return found->second;
}

void Cta::signal_dependents() { grid.signalled_cta_count += !std::exchange(has_signalled_dependents, true); }

void Cta::remove_warp() {
  --live_warp_count;
  for (WarpBarrier& barrier : named_barriers) barrier.complete_if_full(live_warp_count);
  cluster.barrier.complete_if_full(cluster.count_live_warps());
  if (live_warp_count > 0) return;
  for (const SignallingOperation& operation : grid.signalling_operations) {
    if (operation.target == this) fail("hazard: the CTA exits while an asynchronous copy into it is pending");
  }
  for (Warp& warp : warps) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      if (!warp.bulk_reads[lane].is_empty())
        fail("hazard: the CTA exits while a bulk copy still reads its shared memory");
      warp.bulk_writes[lane].commit(), warp.bulk_writes[lane].wait(0);
    }
  }
  signal_dependents();
}

Cluster::Cluster(Grid& grid, uint32_t first_cta_index) : grid(grid) {
  for (uint32_t rank = 0; rank < grid.launch.cluster_size; ++rank)
    ctas.push_back(std::make_unique<Cta>(*this, first_cta_index + rank));
}

int Cluster::count_live_warps() const {
  int count = 0;
  for (const auto& cta : ctas) count += cta->live_warp_count;
  return count;
}

Grid::Grid(const Launch& launch, const Kernel& kernel, std::string parameters,
           const std::vector<Buffer>& buffers, const Grid* predecessor)
    : launch(launch),
      kernel(kernel),
      predecessor(predecessor),
      parameters_(std::move(parameters)),
      module_memory_(kernel.module_memory),
      regions_(kFirstBufferRegion) {
  constexpr uint32_t kMaxThreadCount = 1024, kMaxSharedBytes = 227 * 1024;
  if (launch.cta_count == 0 || launch.thread_count == 0 || launch.thread_count > kMaxThreadCount ||
      launch.cta_count % launch.cluster_size)
    fail("invalid launch of ", launch.name, ": ", launch.cta_count, " CTAs of ", launch.thread_count,
         " threads in clusters of ", launch.cluster_size);
  if (launch.smem_bytes > kMaxSharedBytes)
    fail(launch.name, " needs ", launch.smem_bytes, " bytes of shared memory, more than any GPU has");
  if (parameters_.size() != kernel.parameter_bytes)
    fail(launch.name, " takes ", kernel.parameter_bytes, " bytes of parameters, but gets ",
         parameters_.size());
  regions_[kParameterRegion] = {parameters_.data(), parameters_.size(), false};
  regions_[kModuleRegion] = {module_memory_.data(), module_memory_.size(), true};
  regions_.insert(regions_.end(), buffers.begin(), buffers.end());
}

char* Grid::access_global(uint64_t address, uint64_t size, Access access) const {
  // Rounding to the nearest region reports an underrun as a negative offset.
  const uint64_t region = (address + make_generic_address(1) / 2) >> kRegionShift;
  if (region < kParameterRegion || region >= regions_.size())
    fail("out-of-bounds global address 0x", std::hex, address);
  return regions_[region].access(address - make_generic_address(region), size, access, "a buffer");
}

}  // namespace jax_flash::simulator
