// Maps a tile of queries or of keys to its sequence.
//
// A batch row holds one sequence, or with kIsVarlen several packed ones. Every sequence starts a new tile, so
// that no MMA mixes the tokens of two sequences.
#pragma once

#include "attention/mask_bounds.cuh"
#include "common/tile_order.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// The tokens of one sequence, as indices into the flattened `[batch * tokens]` axis of an array.
struct TokenExtent {
  int start, size;
};

// With kIsVarlen, `params.mask_bounds` points to a table of these, one per tile, which tile_table.py builds.
struct alignas(16) TileDescriptor {
  MaskBounds mask_bounds;
  struct {
    Interval queries, keys;
    int first_opposite_tile, first_dq_accum_tile;
  } varlen;
  int sequence;   // The index `b` that mods receive.
  int first_row;  // The tile's first token, relative to the sequence.

  INLINE void load_descriptor(const Params& params, int batch, int index) {
    if constexpr (kIsVarlen) {
      *this = reinterpret_cast<const TileDescriptor*>(
          params.mask_bounds)[int64_t(params.mask_bounds_batch(batch)) * params.tile_count + index];
    } else {
      mask_bounds = reinterpret_cast<const MaskBounds*>(params.mask_bounds)[params.mask_bounds_batch(batch)];
      if constexpr (kHasMods) sequence = batch % params.sequence_count;
      first_row = params.first_row + index * params.tile_row_count;
    }
  }

  // `batch_row` is the index of this batch element in the array, after broadcasting.
  INLINE TokenExtent get_query_extent(const Params& params, int batch_row = 0) const {
    return make_extent(varlen.queries, params.q_length, batch_row);
  }
  INLINE TokenExtent get_key_extent(const Params& params, int batch_row = 0) const {
    return make_extent(varlen.keys, params.kv_length, batch_row);
  }

  // Returns the sequence's first key tile if this is a query tile, and its first query tile otherwise.
  INLINE int get_first_opposite_tile() const { return kIsVarlen ? varlen.first_opposite_tile : 0; }
  INLINE int get_first_dq_accum_tile() const { return kIsVarlen ? varlen.first_dq_accum_tile : 0; }

 private:
  static INLINE TokenExtent make_extent(const Interval& tokens, int length, int batch_row) {
    return {batch_row * length + (kIsVarlen ? tokens.begin : 0),
            kIsVarlen ? tokens.end - tokens.begin : length};
  }
};

template <class Parameters>
INLINE TileOrder make_tile_order(const Parameters& params) {
  return {params.batch_head_count, kIsVarlen ? *params.used_tile_count : params.tile_count,
          params.batch_heads_per_section};
}

}  // namespace jax_flash
