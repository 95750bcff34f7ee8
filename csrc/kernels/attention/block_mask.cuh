// The block mask of one tile, for masks that MaskBounds cannot express. compute_block_mask.cuh writes it.
#pragma once

#include "common/types.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// A tile's rows are queries in the forward pass and keys in the backward pass; its columns are the other
// axis. The first two entries of `words` are a header. Each following entry has two bits for each of 32
// column blocks: `x` is set if the block is not empty, and `y` if the mask removes any score in it that
// MaskBounds allows.
//
// Each row also has a column range, from its first unmasked column to its last. If every row is unmasked
// throughout its range, as with documents, prefixes and padding, the tile is contiguous: the ranges describe
// the mask, and no kernel evaluates it again.
struct BlockMask {
  uint2* words;

  static INLINE BlockMask from_tile(const Params& params, int batch, int head, int tile) {
    return {reinterpret_cast<uint2*>(params.block_masks) +
            get_tile_index(params, batch, head, tile) * params.mask_word_count};
  }

  static INLINE Interval* get_column_ranges(const Params& params, int batch, int head, int tile) {
    return reinterpret_cast<Interval*>(params.column_ranges) +
           get_tile_index(params, batch, head, tile) * params.tile_row_count;
  }

  INLINE void write_header(uint32_t count, bool is_noncontiguous, Interval bounding_range) const {
    words[0] = {count, is_noncontiguous};
    words[1] = {uint32_t(bounding_range.begin), uint32_t(bounding_range.end)};
  }

  INLINE int get_block_count() const { return words[0].x; }
  INLINE bool is_noncontiguous() const { return words[0].y; }
  // Returns the union of the rows' column ranges.
  INLINE Interval get_bounding_range() const { return {int(words[1].x), int(words[1].y)}; }
  INLINE int get_last_block(int block_size) const { return (get_bounding_range().end - 1) / block_size; }

  INLINE uint2& get_word(int block) const { return words[2 + block / 32]; }
  INLINE bool is_visited(int block) const { return get_word(block).x >> block % 32 & 1; }
  INLINE bool is_partial(int block) const { return get_word(block).y >> block % 32 & 1; }

  // Returns the nearest non-empty block before `block`. One must exist.
  INLINE int find_previous_block(int block) const {
    for (--block;; block = block / 32 * 32 - 1) {
      if (const uint32_t bits = get_word(block).x << (31 - block % 32)) return block - __clz(bits);
    }
  }

 private:
  // One block mask serves `heads_per_mask` adjacent heads.
  static INLINE int64_t get_tile_index(const Params& params, int batch, int head, int tile) {
    return (int64_t(batch) * params.mask_count + uint32_t(head) / params.heads_per_mask) *
               params.mask_tile_count +
           tile;
  }
};

}  // namespace jax_flash
