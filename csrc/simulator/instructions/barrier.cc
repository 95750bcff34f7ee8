// A CTA's named barriers, and a cluster's barrier.
#include "grid.h"

namespace jax_flash::simulator {
namespace {

Execute decode_cluster_barrier(Decoder& decoder) {
  decoder.ignore_memory_order();
  const bool is_wait = decoder.parse_choice({"arrive", "wait"}).value();
  return [=](Warp& warp, LaneMask mask) {
    if (!warp.converge_aligned(mask)) return;
    Cluster& cluster = warp.cta.cluster;
    uint64_t& generation = cluster.arrival_generations[&warp];
    if (is_wait)
      return warp.wait_until(
          {[&, generation] { return cluster.barrier.generation > generation; }, "the cluster's barrier"});
    generation = cluster.barrier.generation;
    ++cluster.barrier.arrived_count;
    cluster.barrier.complete_if_full(cluster.count_live_warps());
  };
}

// `bar.sync id{, count}`, `bar.arrive id, count` or `bar.red.or.pred result, id{, count}, predicate`.
Execute decode_named_barrier(Decoder& decoder) {
  enum Mode { kSync, kArrive, kReduce };
  const Mode mode = Mode(decoder.parse_choice({"sync", "arrive", "red"}).value());
  decoder.ignore({"cta"});
  Register result, predicate;
  if (mode == kReduce) {
    decoder.require("or"), decoder.require("pred");
    result = decoder.get_destination(0), predicate = decoder.get_source(decoder.get_operand_count() - 1);
  }
  const size_t id_index = mode == kReduce ? 1 : 0;
  const Register id = decoder.get_source(id_index);
  const bool has_count = decoder.get_operand_count() == 2 + 2 * id_index;
  const Register thread_count = has_count ? decoder.get_source(id_index + 1) : id;

  return [=](Warp& warp, LaneMask mask) {
    if (!warp.converge_aligned(mask)) return;
    const int lane = std::countr_zero(mask);
    const uint32_t barrier_index = warp.get(id, lane);
    if (barrier_index >= warp.cta.named_barriers.size()) fail("there is no named barrier ", barrier_index);
    WarpBarrier& barrier = warp.cta.named_barriers[barrier_index];
    const auto expected_count =
        has_count ? std::optional<int>(warp.get(thread_count, lane) / kWarpSize) : std::nullopt;
    if (barrier.arrived_count == 0) {
      barrier.expected_count = expected_count, barrier.reduced_predicate = std::make_shared<bool>();
    } else if (barrier.expected_count != expected_count) {
      fail("warps arrive at named barrier ", barrier_index, " with different thread counts");
    }
    if (mode == kReduce) *barrier.reduced_predicate |= (warp.get_true_lanes(predicate) & mask) != 0;
    if (mode != kArrive) {
      warp.wait_until(
          {[=, &warp, &barrier, generation = barrier.generation, reduced = barrier.reduced_predicate] {
             if (barrier.generation == generation) return false;
             if (mode == kReduce) for_each_lane(mask, [&](int lane) { warp.set(result, lane, *reduced); });
             return true;
           },
           concatenate("named barrier ", barrier_index)});
    }
    ++barrier.arrived_count;
    barrier.complete_if_full(warp.cta.live_warp_count);
  };
}

}  // namespace

Execute decode_barrier(Decoder& decoder) {
  if (decoder.get_name() != "bar" && decoder.get_name() != "barrier") return {};
  decoder.ignore({"aligned"});
  return decoder.accept("cluster") ? decode_cluster_barrier(decoder) : decode_named_barrier(decoder);
}

}  // namespace jax_flash::simulator
