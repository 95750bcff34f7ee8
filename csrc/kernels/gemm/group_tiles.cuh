// Partitions the rows of one group into tiles. This header also compiles for the host, where it is tested.
#pragma once

#include "common/tile_order.cuh"

namespace jax_flash {

// A group's `rows`, and the surrounding rows that belong to no group and are zeroed. group_ranges.py writes
// these.
struct alignas(16) GroupRange {
  int zeros_begin;
  Interval rows;
  int zeros_end;
};

// Rows are divided evenly, in multiples of kMAlignment, among the fewest tiles that hold them. 530 rows
// become three tiles of about 177, whereas full tiles would leave a last one with too little work for the
// weights that it reads.
template <int kMAlignment, int kBlockM>
struct GroupTiles {
  // Concurrent tiles cover a raster group of this many M tiles, whose lhs stays in L2 while N is traversed.
  static constexpr int kRasterGroupTileCount = ceil_div(2304, kBlockM);
  Interval rows;
  int n_tile_count;

  struct Coord {
    Interval rows;
    int n_tile;
  };

  INLINE int get_m_tile_count() const { return ceil_div(rows.size(), kBlockM); }
  INLINE int get_tile_count() const { return get_m_tile_count() * n_tile_count; }

  INLINE Coord operator[](int index) const {
    const uint32_t m_tile_count = get_m_tile_count(), aligned_row_count = ceil_div(rows.size(), kMAlignment);
    const uint32_t raster_group_count = ceil_div(m_tile_count, kRasterGroupTileCount);
    const auto [m_tile, n_tile] =
        TileOrder{int(m_tile_count), n_tile_count,
                  int((m_tile_count + raster_group_count - 1) / raster_group_count)}[index];
    const auto get_first_row = [&](int tile) {
      return rows.begin + kMAlignment * (tile * int(aligned_row_count / m_tile_count) +
                                         min(tile, int(aligned_row_count % m_tile_count)));
    };
    return {{get_first_row(m_tile), min(get_first_row(m_tile + 1), rows.end)}, n_tile};
  }
};

}  // namespace jax_flash
