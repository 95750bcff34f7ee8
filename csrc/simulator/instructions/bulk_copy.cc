// TMA: bulk copies and reductions of byte ranges or tensor boxes, and `st.async`.
//
// A copy is a list of segments. One into shared memory completes on an mbarrier, and one out of it in a bulk
// group.
#include <algorithm>

#include "grid.h"
#include "reduction.h"
#include "tensor_map.h"

namespace jax_flash::simulator {
namespace {

struct Segment {
  uint32_t shared_offset, size;
  char* global;
};

struct Transfer {
  // A contiguous range. What no segment covers is outside the tensor: a load zeroes it, and a store drops it.
  uint32_t shared_offset, size;
  std::vector<Segment> segments;
  std::string_view element_type;  // of a tensor
};

// The global side of a copy: `[address], size`, or `[tensor_map, {coordinates}]`.
class GlobalOperand {
 public:
  GlobalOperand(Decoder& decoder, size_t index, bool is_tensor) : address_(decoder.get_address(index)) {
    if (is_tensor)
      coordinates_ = decoder.get_sources(index);
    else
      size_ = decoder.get_source(2);
  }

  Transfer make_transfer(Warp& warp, int lane, uint32_t shared_offset, Access access) const {
    const Grid& grid = warp.cta.grid;
    const uint64_t address = warp.get(address_, lane);
    if (coordinates_.empty()) {
      const uint32_t size = warp.get(size_, lane);
      check_alignment(address | shared_offset | size, 16);
      return {shared_offset, size, {{shared_offset, size, grid.access_global(address, size, access)}}};
    }
    check_alignment(address, 64), check_alignment(shared_offset, 128);
    TensorMap map;
    std::memcpy(&map, grid.access_global(address, sizeof map, Access::kRead), sizeof map);
    std::vector<int32_t> coordinates;
    for (const Register coordinate : coordinates_) coordinates.push_back(warp.get(coordinate, lane));
    Transfer transfer{shared_offset};
    map.for_each_row(coordinates, [&](TensorMap::Row row) {
      for (uint32_t first = 0; first < map.get_row_bytes(); first += 16) {
        const uint32_t begin = std::clamp(row.begin, first, first + 16),
                       end = std::clamp(row.end, begin, first + 16);
        if (begin == end) continue;
        transfer.segments.push_back({apply_swizzle(shared_offset + row.box_offset + begin, map.swizzle_bytes),
                                     end - begin,
                                     grid.access_global(row.address + begin, end - begin, access)});
      }
    });
    transfer.size = map.get_box_bytes();
    transfer.element_type = map.element_type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? "f32" : "";
    return transfer;
  }

 private:
  AddressOperand address_;
  std::vector<Register> coordinates_;
  Register size_;
};

// Holds `size` bytes of `target`'s shared memory until the scheduler completes the copy, and returns them.
char* start_signalling_copy(
    Warp& warp, Cta& target, uint32_t offset, uint32_t size, uint32_t mbarrier_address,
    std::function<void()> release_source = [] {}) {
  Mbarrier& mbarrier = target.find_mbarrier(Space::kSharedCluster, mbarrier_address);
  char* const data = target.shared_memory.hold(offset, size, Access::kWrite, warp.get_location());
  target.grid.signalling_operations.push_back({&target, &mbarrier, [=, &target, &mbarrier] {
                                                 release_source();
                                                 target.shared_memory.release(offset, size, Access::kWrite);
                                                 mbarrier.complete_bytes(size);
                                               }});
  return data;
}

Execute decode_load(Decoder& decoder, Space target_space, bool is_tensor) {
  const bool is_multicast = decoder.accept("multicast::cluster");
  const size_t mbarrier_index = is_tensor ? 2 : 3;
  const AddressOperand target = decoder.get_address(0), mbarrier = decoder.get_address(mbarrier_index);
  const GlobalOperand source(decoder, 1, is_tensor);
  const Register rank_mask = is_multicast ? decoder.get_source(mbarrier_index + 1) : Register();

  return [=](Warp& warp, LaneMask mask) {
    for_each_lane(mask, [&](int lane) {
      const Transfer transfer =
          source.make_transfer(warp, lane, warp.get(target, lane) & kSharedOffsetMask, Access::kRead);
      const auto load_into = [&](Cta& cta) {
        char* const data = start_signalling_copy(warp, cta, transfer.shared_offset, transfer.size,
                                                 warp.get(mbarrier, lane) & kSharedOffsetMask);
        std::memset(data, 0, transfer.size);
        for (const Segment& segment : transfer.segments)
          std::memcpy(data + (segment.shared_offset - transfer.shared_offset), segment.global, segment.size);
      };
      if (!is_multicast) return load_into(warp.cta.find_owner(target_space, warp.get(target, lane)));
      for_each_lane(uint16_t(warp.get(rank_mask, lane)), [&](uint64_t rank) {
        load_into(warp.cta.find_owner(target_space, (rank + 1) << kRankShift));
      });
    });
  };
}

// From this CTA's shared memory to that of another CTA of the cluster.
Execute decode_peer_copy(Decoder& decoder) {
  const AddressOperand target = decoder.get_address(0), source = decoder.get_address(1),
                       mbarrier = decoder.get_address(3);
  return [=, size_register = decoder.get_source(2)](Warp& warp, LaneMask mask) {
    for_each_lane(mask, [&](int lane) {
      const uint32_t target_address = warp.get(target, lane), offset = warp.get(source, lane),
                     size = warp.get(size_register, lane);
      check_alignment(target_address | offset | size, 16);
      SharedMemory& memory = warp.cta.shared_memory;
      const char* const data = memory.hold(offset, size, Access::kRead, warp.get_location());
      std::memcpy(start_signalling_copy(warp, warp.cta.find_owner(Space::kSharedCluster, target_address),
                                        target_address & kSharedOffsetMask, size, warp.get(mbarrier, lane),
                                        [=, &memory] { memory.release(offset, size, Access::kRead); }),
                  data, size);
    });
  };
}

// Global memory changes only when a wait needs the write, or when the CTA exits.
Execute decode_store(Decoder& decoder, bool is_reduction, bool is_tensor) {
  const auto op = is_reduction ? std::optional(Reduction::parse_operator(decoder)) : std::nullopt;
  const std::string_view named_type = is_reduction && !is_tensor ? decoder.parse_type().name : "";
  const GlobalOperand target(decoder, 0, is_tensor);
  return [=, source = decoder.get_address(1)](Warp& warp, LaneMask mask) {
    for_each_lane(mask, [&](int lane) {
      SharedMemory& memory = warp.cta.shared_memory;
      Transfer transfer = target.make_transfer(warp, lane, warp.get(source, lane), Access::kWrite);
      const uint32_t offset = transfer.shared_offset, size = transfer.size;
      const auto type = find_type(is_tensor ? transfer.element_type : named_type);
      if (op && !type) fail("only tensors of float32 can be reduced");
      const auto reduction = op ? std::optional(Reduction(*op, *type)) : std::nullopt;
      std::string bytes(memory.hold(offset, size, Access::kRead, warp.get_location()), size);
      warp.bulk_reads[lane].add([=, &memory] { memory.release(offset, size, Access::kRead); });
      warp.bulk_writes[lane].add([=, bytes = std::move(bytes), segments = std::move(transfer.segments)] {
        for (const Segment& segment : segments) {
          const char* const data = bytes.data() + (segment.shared_offset - offset);
          if (reduction)
            reduction->update_range(segment.global, data, segment.size);
          else
            std::memcpy(segment.global, data, segment.size);
        }
      });
    });
  };
}

// The scheduler ends the wait, so that other warps run while the copies are still pending.
Execute decode_wait(Decoder& decoder) {
  const bool only_reads = decoder.accept("read");
  const uint64_t pending_count = decoder.get_immediate(0);
  return [=](Warp& warp, LaneMask mask) {
    const auto is_complete = std::make_shared<bool>(false);
    const auto complete = [=, &warp] {
      for_each_lane(mask, [&](int lane) {
        warp.bulk_reads[lane].wait(pending_count);
        if (!only_reads) warp.bulk_writes[lane].wait(pending_count);
      });
      *is_complete = true;
    };
    warp.cta.grid.signalling_operations.push_back({&warp.cta, nullptr, complete});
    warp.wait_until({[=] { return *is_complete; }, "a bulk group"});
  };
}

}  // namespace

Execute decode_async_store(Decoder& decoder) {
  decoder.require("shared::cluster"), decoder.require("mbarrier::complete_tx::bytes");
  const uint32_t size = decoder.parse_type().get_bytes();
  const AddressOperand target = decoder.get_address(0), mbarrier = decoder.get_address(2);
  return [=, source = decoder.get_source(1, size == 8)](Warp& warp, LaneMask mask) {
    for_each_lane(mask, [&](int lane) {
      const uint64_t address = warp.get(target, lane), bits = warp.get(source, lane);
      check_alignment(address, size);
      Cta& owner = warp.cta.find_owner(Space::kSharedCluster, address);
      std::memcpy(
          start_signalling_copy(warp, owner, address & kSharedOffsetMask, size, warp.get(mbarrier, lane)),
          &bits, size);
    });
  };
}

Execute decode_bulk_copy(Decoder& decoder) {
  if (decoder.get_name() != "cp" || !decoder.accept("bulk")) return {};
  decoder.require("async");
  if (decoder.accept("wait_group")) return decode_wait(decoder);
  if (decoder.accept("commit_group")) {
    return [](Warp& warp, LaneMask mask) {
      for_each_lane(mask, [&](int lane) { warp.bulk_reads[lane].commit(), warp.bulk_writes[lane].commit(); });
    };
  }
  const bool is_tensor = decoder.accept("tensor"), is_reduction = decoder.accept("reduce");
  decoder.ignore({"1d", "2d", "3d", "4d", "5d", "tile", "L2::cache_hint"});
  const Space target_space = decoder.parse_space(), source_space = decoder.parse_space();
  if (decoder.accept("prefetch") && decoder.accept("L2")) return [](Warp&, LaneMask) {};
  if (target_space == Space::kGlobal)
    return decoder.require("bulk_group"), decode_store(decoder, is_reduction, is_tensor);
  if (is_reduction) fail("reductions into shared memory are not implemented");
  decoder.require("mbarrier::complete_tx::bytes");
  return source_space == Space::kGlobal ? decode_load(decoder, target_space, is_tensor)
                                        : decode_peer_copy(decoder);
}

}  // namespace jax_flash::simulator
