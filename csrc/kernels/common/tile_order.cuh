// Maps a linear work index to a tile, in an order that favors L2 reuse and load balance.
#pragma once

#include "common/types.cuh"

namespace jax_flash {

// A batch-head is the set of tiles that read the same data, such as the K and V of one head. Batch-heads are
// grouped into sections whose data fits in L2 together. Within a section, tile 0 of every batch-head comes
// first, because the caller numbers its tiles from the longest to the shortest.
struct TileOrder {
  int batch_head_count, tiles_per_batch_head, batch_heads_per_section;

  struct Coord {
    int batch_head, tile;
  };

  INLINE int get_tile_count() const { return batch_head_count * tiles_per_batch_head; }

  // The incomplete section comes first, so that a full section balances the last wave.
  INLINE Coord operator[](uint32_t work_index) const {
    const uint32_t first_section_size = uint32_t(batch_head_count) % batch_heads_per_section,
                   first_section_tile_count = first_section_size * tiles_per_batch_head;
    if (work_index < first_section_tile_count)
      return {int(work_index % first_section_size), int(work_index / first_section_size)};
    const uint32_t tiles_per_section = batch_heads_per_section * tiles_per_batch_head;
    const uint32_t section = (work_index - first_section_tile_count) / tiles_per_section,
                   index_in_section = (work_index - first_section_tile_count) % tiles_per_section;
    return {int(first_section_size + section * batch_heads_per_section +
                index_in_section % batch_heads_per_section),
            int(index_in_section / batch_heads_per_section)};
  }
};

}  // namespace jax_flash
