// The kernels' index arithmetic, compiled for the host so that test_host_arithmetic.py can call it.
#include "attention/mask_bounds.cuh"
#include "attention/split_kv/scheduler_metadata.cuh"
#include "common/tile_order.cuh"
#include "gemm/group_tiles.cuh"

using namespace jax_flash;

extern "C" {

void get_key_ranges(const MaskBounds* mask_bounds, int transpose, int begin, int end, Interval* ranges) {
  const MaskBounds bounds = transpose ? mask_bounds->transpose() : *mask_bounds;
  ranges[0] = bounds.get_key_range({begin, end});
  ranges[1] = bounds.get_unmasked_key_range({begin, end});
}

void list_tile_order(int batch_head_count, int tile_count, int section_size, TileOrder::Coord* coords) {
  const TileOrder order{batch_head_count, tile_count, section_size};
  for (int index = 0; index < order.get_tile_count(); ++index) coords[index] = order[index];
}

int list_group_tiles(int begin, int end, int n_tile_count, GroupTiles<16, 192>::Coord* coords) {
  const GroupTiles<16, 192> tiles{{begin, end}, n_tile_count};
  for (int index = 0; index < tiles.get_tile_count(); ++index) coords[index] = tiles[index];
  return tiles.get_tile_count();
}

void list_split_ranges(Interval keys, int split_count, int block_keys, Interval* ranges) {
  for (int split = 0; split < split_count; ++split)
    ranges[split] = get_split_key_range(keys, split, split_count, block_keys);
}

void list_partition_ranges(Interval keys, const int* costs, int count, int block_keys, Interval* ranges) {
  for (int index = 0; index < count; ++index)
    ranges[index] = get_partition_key_range(keys, {costs[index], costs[index + 1]}, costs[count], block_keys);
}

int is_allowed(const PrefillCostModel* cost_model, const PrefillLoad* load, int split_count) {
  return cost_model->estimate_runtime(*load, split_count) < 1e30f;
}

int get_broadcast_index(const BatchStrides<4>* strides, int batch) { return (*strides)(batch); }
}
