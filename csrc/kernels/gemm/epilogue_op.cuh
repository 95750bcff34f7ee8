// The interface between the GEMM mainloops and an EpilogueOp, which decides what is stored.
//
// A tile has two N subtiles of 64 columns. Each call of `EpilogueOp::apply(params, tile, coord, fetched,
// vectors)` gives a thread eight adjacent columns of one row from each of its subtiles.
// `EpilogueOp::fetch(params, coord)` runs one call earlier and loads the other inputs, and
// `EpilogueOp::prefetch(params, tile, row)` may bring them into L2.
#pragma once

#include "gemm/interface.cuh"
#include "gemm/work_tile.cuh"

namespace jax_flash {

// The N subtiles of one thread. On sm90, two subtiles of more than 192 rows do not fit in a warpgroup's
// registers.
constexpr int kNSubtileCount = kHasWgmma && kBlockM > 192 ? 1 : 2;

// With kGated, subtile 0 holds gate columns and subtile 1 the matching up columns, which are `shape_n`
// further on.
INLINE int get_rhs_column(const Params& params, const WorkTile& tile, int subtile) {
  return kGated ? 64 * tile.n_tile + subtile * params.shape_n : 128 * tile.n_tile + 64 * subtile;
}
INLINE int get_rhs_width(const Params& params) { return kGated ? 2 * params.shape_n : params.shape_n; }

INLINE int get_first_row(const Params& params, const WorkTile& tile) {
  return tile.get_output_index(params) * params.shape_m + tile.rows.begin;
}

INLINE float load_bias(const Params& params, const WorkTile& tile, int column) {
  const int64_t group = tile.batch * params.group_count + tile.group;
  return params.bias[group * get_rhs_width(params) + min(column, get_rhs_width(params) - 1)];
}

template <class T>
struct alignas(16) Vector8 {
  uint32_t words[2 * sizeof(T)];
};

// The position of a thread's vectors in the result.
struct OutputCoord {
  bool is_valid;
  int row;            // The GEMM's row index, over the flattened batch.
  int scattered_row;  // With kScatter it is `scatter_indices[row]`, and otherwise `row`.
  int columns[kNSubtileCount];
};

template <class T>
INLINE Vector8<T>& get_vector(T* matrix, int row, int width, int column) {
  return *reinterpret_cast<Vector8<T>*>(matrix + int64_t(row) * width + column);
}

struct NoEpilogueInputs {
  static INLINE void prefetch(const Params&, const WorkTile&, int) {}
  static INLINE int fetch(const Params&, const OutputCoord&) { return 0; }
};

}  // namespace jax_flash
