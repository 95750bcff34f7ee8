// Maps a work index of a grouped GEMM to its work tile, and zeroes the rows that belong to no group.
//
// The GEMM is `[M, K] @ [K, N]`. The groups partition M, or with kIsKGrouped (the weight gradient) they
// partition K, and each group has its own result.
#pragma once

#include "common/warp.cuh"
#include "gemm/group_tiles.cuh"
#include "gemm/interface.cuh"

namespace jax_flash {

struct WorkTile {
  int batch, group, n_tile;
  Interval rows, k_range;

  // An empty group runs one k-block of zeros, so that its result is written.
  template <int kBlockK>
  INLINE int get_k_block_count() const {
    return max(ceil_div(k_range.size(), kBlockK), 1);
  }

  // Returns the index of this tile's matrix in `out`.
  INLINE int get_output_index(const Params& params) const {
    return kIsKGrouped ? batch * params.group_count + group : batch;
  }
  INLINE int get_weight_index(const Params& params) const {
    return params.rhs_batch(batch) * params.group_count + group;
  }
};

INLINE int get_cluster_rank() { return blockIdx.x % kClusterSize; }

// Returns an empty range if `index` is past the last group.
INLINE GroupRange load_group_range(const Params& params, uint32_t index) {
  if (index >= params.batch_size * params.group_count) return {};
  const int batch_row = params.group_ranges_batch(index / params.group_count);
  return reinterpret_cast<const GroupRange*>(
      params.group_ranges)[batch_row * params.group_count + index % params.group_count];
}

// Finds the tiles of increasing work indices. All lanes of a warp run it, and count the tiles of 32 groups at
// a time. The CTAs of a cluster have the same work index, and get the same rows and adjacent N tiles.
template <int kMAlignment>
class TileFinder {
 public:
  // Returns false if `work_index` is past the last tile.
  INLINE bool seek(const Params& params, int work_index) {
    while (work_index >= tile_count_) {
      if ((first_group_ += 32) >= params.batch_size * params.group_count) return false;
      lane_rows_ = load_group_range(params, first_group_ + get_lane_index()).rows;
      lane_tile_end_ = first_group_ + get_lane_index() < params.batch_size * params.group_count
                           ? make_group_tiles(params, lane_rows_).get_tile_count()
                           : 0;
      if (get_lane_index() == 0) lane_tile_end_ += tile_count_;
      UNROLL
      for (int distance = 1; distance < 32; distance *= 2) {
        const int prefix = __shfl_up_sync(kAllLanes, lane_tile_end_, distance);
        if (get_lane_index() >= distance) lane_tile_end_ += prefix;
      }
      tile_count_ = shuffle_from_lane(lane_tile_end_, 31);
    }
    group_lane_ = __popc(__ballot_sync(kAllLanes, lane_tile_end_ <= work_index));
    group_rows_ = {shuffle_from_lane(lane_rows_.begin, group_lane_),
                   shuffle_from_lane(lane_rows_.end, group_lane_)};
    index_in_group_ = work_index - shuffle_from_lane(lane_tile_end_, group_lane_) +
                      make_group_tiles(params, group_rows_).get_tile_count();
    return true;
  }

  // Returns the tile that `seek` found. A single lane may call this.
  INLINE WorkTile get_tile(const Params& params) const {
    const auto [rows, n_tile] = make_group_tiles(params, group_rows_)[index_in_group_];
    const uint32_t group_index = first_group_ + group_lane_;
    return {int(group_index / params.group_count), int(group_index % params.group_count),
            n_tile * kClusterSize + get_cluster_rank(), rows,
            kIsKGrouped ? group_rows_ : Interval{0, params.shape_k}};
  }

 private:
  static INLINE GroupTiles<kMAlignment, kBlockM> make_group_tiles(const Params& params, Interval group) {
    if constexpr (kIsKGrouped) group = {0, params.shape_m};
    return {group, ceil_div(params.n_tile_count, kClusterSize)};
  }

  // The first of the 32 loaded groups, and the number of tiles up to and including the last of them.
  int first_group_ = -32, tile_count_ = 0;
  Interval lane_rows_, group_rows_;
  int lane_tile_end_, group_lane_, index_in_group_;
};

// Calls `body` with `rows` rounded up to a multiple of kMAlignment, as a compile-time constant.
template <int kMAlignment, int kRowCount = kMAlignment, class Body>
INLINE void dispatch_block_m(int rows, Body body) {
  if constexpr (kRowCount < kBlockM) {
    if (rows > kRowCount) return dispatch_block_m<kMAlignment, kRowCount + kMAlignment>(rows, body);
  }
  body(IntConstant<kRowCount>{});
}

// One warp of every CTA calls this. Each range of rows is distributed over all CTAs, starting at a different
// one.
template <class Output>
INLINE void zero_ungrouped_rows(const Params& params, Output* out) {
  const int chunks_per_row = params.shape_n * sizeof(Output) / sizeof(uint4);
  uint32_t first_chunk_group = blockIdx.x;
  const auto zero_rows = [&](int batch, Interval rows) INLINE_LAMBDA {
    uint4* const start =
        reinterpret_cast<uint4*>(out) + int64_t(batch * params.shape_m + rows.begin) * chunks_per_row;
    const int64_t chunk_count = int64_t(rows.size()) * chunks_per_row;
    for (int64_t chunk = first_chunk_group * 32 + get_lane_index(); chunk < chunk_count;
         chunk += gridDim.x * 32)
      start[chunk] = {};
    first_chunk_group = (first_chunk_group + 37) % gridDim.x;
  };
  for (int first = 0; first < params.batch_size * params.group_count; first += 32) {
    const GroupRange range = load_group_range(params, first + get_lane_index());
    const bool has_zeros = range.zeros_begin < range.rows.begin || range.rows.end < range.zeros_end;
    for (uint32_t lanes = __ballot_sync(kAllLanes, has_zeros); lanes; lanes &= lanes - 1) {
      const int source_lane = __ffs(lanes) - 1, batch = uint32_t(first + source_lane) / params.group_count;
      zero_rows(batch, {shuffle_from_lane(range.zeros_begin, source_lane),
                        shuffle_from_lane(range.rows.begin, source_lane)});
      zero_rows(batch, {shuffle_from_lane(range.rows.end, source_lane),
                        shuffle_from_lane(range.zeros_end, source_lane)});
    }
  }
}

}  // namespace jax_flash
