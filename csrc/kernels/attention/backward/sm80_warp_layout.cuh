// How the sm80 backward pass distributes a gradient tile over warps, and the layout of its dq_accum.
#pragma once

#include "arch/sm80/mma.cuh"
#include "attention/backward/store_gradient.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// A warp holds kMmaTilesPerWarp adjacent MMA tiles along the rows, and every kWarpCountN-th along the
// columns. Two row tiles halve its loads of the B operand, so it uses two unless that adds column padding.
template <int kRows, int kColumns, int kWarpCount>
struct WarpLayout {
  static constexpr int kMaxWarpCountN = kWarpCount / clamp(kRows / 32, 1, kWarpCount);
  static constexpr bool kFewerWarpsPadLess =
      round_up(kColumns, 8 * kMaxWarpCountN) < round_up(kColumns, 16 * kMaxWarpCountN);
  static constexpr int kWarpCountN =
      kMaxWarpCountN > 1 && kFewerWarpsPadLess ? kMaxWarpCountN / 2 : kMaxWarpCountN;
  static constexpr int kMmaTilesPerWarp = kRows / 16 / (kWarpCount / kWarpCountN);
  static constexpr int get_columns_per_warp(int columns) { return 16 * ceil_div(columns, 16 * kWarpCountN); }

  using Part = Accumulator<16 * ceil_div(kColumns, 16 * kWarpCountN)>;
  using Columns = MmaTileSpacing<kWarpCountN>;
  int warp;

  INLINE int get_row_tile() const { return warp / kWarpCountN * kMmaTilesPerWarp; }
  INLINE int get_column_tile() const { return warp % kWarpCountN; }

  // Stores `parts * scale` to the first `columns` columns at `base_pointer`, in a `[tokens, stride]` array.
  INLINE void store(const Part (&parts)[kMmaTilesPerWarp], float scale, Element* base_pointer,
                    TokenExtent sequence, int first_token, int stride, int columns) const {
    UNROLL
    for (int m = 0; m < kMmaTilesPerWarp; ++m) {
      store_gradient(conditional_t<kWarpCountN == 1, RowWriter<4>, RowWriter<2, kWarpCountN>>{}, parts[m],
                     scale, base_pointer + 16 * get_column_tile(), sequence,
                     first_token + 16 * (get_row_tile() + m), stride, columns - 16 * get_column_tile());
    }
  }
};

struct DqLayout : WarpLayout<kBlockQueries, kHeadDim, 8> {
  // A sequence with a single KV block needs no accumulator, because that block stores dQ directly.
  static INLINE bool needs_dq_accum(const Params& params, const TileDescriptor& descriptor) {
    return kIsVarlen ? descriptor.get_key_extent(params).size > kBlockKeys : kHasDqAccum;
  }

  INLINE void store_dq(const Params& params, const Part (&parts)[kMmaTilesPerWarp],
                       const TileDescriptor& descriptor, int batch, int head, int block) const {
    store(parts, params.scale[params.scale_batch(batch)], params.dq + head * kHeadDim,
          descriptor.get_query_extent(params, batch), block * kBlockQueries, params.head_count * kHeadDim,
          kHeadDim);
  }

  // Calls `visit(value, address in dq_accum)` for each valid element of the thread. A warp's accesses are
  // coalesced.
  template <class Visit>
  INLINE void for_each_accum_element(Part (&parts)[kMmaTilesPerWarp], float* tile_accum, Visit visit) const {
    float* const thread_accum =
        tile_accum + 16 * get_row_tile() * kDqColumns + 256 * get_column_tile() + get_lane_index();
    UNROLL
    for (int n = 0; n < Part::kSize / 8; ++n) {
      if (16 * kWarpCountN * (n + 1) > kDqColumns && 16 * (kWarpCountN * n + get_column_tile()) >= kDqColumns)
        break;
      UNROLL
      for (int i = 0; i < 8 * kMmaTilesPerWarp; ++i)
        visit(parts[i / 8].values[8 * n + i % 8],
              thread_accum + i / 8 * 16 * kDqColumns + 256 * kWarpCountN * n + i % 8 * 32);
    }
  }
};

}  // namespace jax_flash
