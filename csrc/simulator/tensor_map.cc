#include "tensor_map.h"

#include <algorithm>

#include "memory.h"

namespace jax_flash::simulator {
namespace {

uint64_t get_element_bytes(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
      return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
      return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_INT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32:
      return 4;
    default:
      fail("unsupported tensor map element type ", int(type));
  }
}

void require(bool condition, const char* requirement) {
  if (!condition) fail("invalid tensor map: ", requirement);
}

}  // namespace

TensorMap encode_tensor_map(const TensorMapParameter& parameter, uint64_t address) {
  require(parameter.swizzle <= CU_TENSOR_MAP_SWIZZLE_128B,
          "the swizzle must be none, or 32, 64 or 128 bytes");
  TensorMap map{.magic = TensorMap::kMagic,
                .element_type = parameter.element,
                .address = address,
                .rank = uint16_t(parameter.extents.size()),
                .swizzle_bytes = uint16_t(16 << parameter.swizzle)};
  for (int axis = 0; axis < map.rank; ++axis) {
    map.extents[axis] = parameter.extents[axis];
    map.strides[axis] = axis ? parameter.strides[axis - 1] : get_element_bytes(parameter.element);
    map.box[axis] = parameter.box[axis];
    require(map.extents[axis] >= 1 && map.extents[axis] <= 1ull << 32, "each extent must be from 1 to 2^32");
    require(parameter.box[axis] >= 1 && parameter.box[axis] <= 256, "each box size must be from 1 to 256");
    require(!axis || (map.strides[axis] % 16 == 0 && map.strides[axis] < 1ull << 40),
            "each stride must be a multiple of 16 bytes below 2^40");
  }
  require(map.get_row_bytes() % 16 == 0, "a box's rows must be a multiple of 16 bytes");
  require(parameter.swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || map.get_row_bytes() == map.swizzle_bytes,
          "a swizzled box's rows must be as wide as the swizzle");
  return map;
}

uint32_t TensorMap::get_box_bytes() const {
  uint32_t bytes = get_row_bytes();
  for (int axis = 1; axis < rank; ++axis) bytes *= box[axis];
  return bytes;
}

void TensorMap::for_each_row(const std::vector<int32_t>& coordinates,
                             const std::function<void(Row)>& visit) const {
  require(magic == kMagic, "the address does not hold one");
  require(coordinates.size() == rank, "its rank must be that of the instruction");
  const int64_t row_bytes = get_row_bytes(), first_byte = coordinates[0] * int64_t(strides[0]);
  check_alignment(first_byte, 16);
  const uint32_t begin = std::clamp<int64_t>(-first_byte, 0, row_bytes);
  const uint32_t end = std::clamp<int64_t>(extents[0] * strides[0] - first_byte, begin, row_bytes);
  for (uint32_t box_offset = 0, box_bytes = get_box_bytes(); box_offset < box_bytes;
       box_offset += row_bytes) {
    Row row{box_offset, address + first_byte, begin, end};
    for (uint32_t axis = 1, row_index = box_offset / row_bytes; axis < rank; row_index /= box[axis++]) {
      const uint64_t coordinate = int64_t(coordinates[axis]) + row_index % box[axis];
      if (coordinate >= extents[axis]) row.end = row.begin;
      row.address += coordinate * strides[axis];  // modulo 2^64, as in the hardware
    }
    visit(row);
  }
}

}  // namespace jax_flash::simulator
