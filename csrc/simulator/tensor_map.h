// TMA descriptors in tiled mode. The simulator stores its own encoding in their 128 opaque bytes.
#pragma once

#include <functional>

#include "common.h"
#include "program.h"

namespace jax_flash::simulator {

struct TensorMap {
  static constexpr int kMaxRank = 5;
  static constexpr uint32_t kMagic = 0x544d4150;

  // One row of a box along the innermost dimension. Its bytes from `begin` to `end` lie inside the tensor.
  struct Row {
    uint32_t box_offset;
    uint64_t address;  // of the row's first byte, which may lie outside
    uint32_t begin, end;
  };

  uint32_t magic;
  CUtensorMapDataType element_type;
  uint64_t address, extents[kMaxRank], strides[kMaxRank];  // strides in bytes; the first is the element size
  uint16_t rank, swizzle_bytes, box[kMaxRank];

  uint32_t get_row_bytes() const { return box[0] * strides[0]; }
  uint32_t get_box_bytes() const;
  void for_each_row(const std::vector<int32_t>& coordinates, const std::function<void(Row)>& visit) const;
};

static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

// Fails wherever cuTensorMapEncodeTiled would.
TensorMap encode_tensor_map(const TensorMapParameter& parameter, uint64_t address);

}  // namespace jax_flash::simulator
