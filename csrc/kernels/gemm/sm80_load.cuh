// Loads the operands of the sm80 GEMM into shared memory with `cp.async`, in k-blocks of 128 bytes.
#pragma once

#include "arch/sm80/cp_async.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/tile_copy.cuh"
#include "gemm/epilogue_op.cuh"
#include "gemm/interface.cuh"

namespace jax_flash {

constexpr int kThreadCount = 256, kBlockK = 128 / sizeof(Element);
constexpr bool kFp8 = sizeof(Element) == 1;  // Both FP8 operands are K-major.
constexpr bool kIsMnMajor = kIsKGrouped && !kFp8;

using Copy = TileCopy<kThreadCount>;
using LhsTile = SharedTile<Element, kIsMnMajor ? kBlockK : kBlockM, kIsMnMajor ? kBlockM : kBlockK>;
using RhsTile = SharedTile<Element, 64, kBlockK>;

struct Stage {
  RhsTile rhs[2];  // The tile's two N subtiles.
  LhsTile lhs;
};

// With kGather, row `r` of lhs is stored row `gather_indices[r]`. With kGathersRhs, that applies to rhs
// instead.
class OperandLoader {
 public:
  INLINE void start_tile(const Params& params, const WorkTile& tile) {
    k_range_ = tile.k_range;
    const int64_t lhs_matrix = kGather && !kGathersRhs ? 0 : params.lhs_batch(tile.batch);
    const int64_t rhs_matrix = kGather && kGathersRhs ? 0
                               : kIsKGrouped          ? params.rhs_batch(tile.batch)
                                                      : tile.get_weight_index(params);
    lhs_ = params.lhs + lhs_matrix * params.shape_m * params.shape_k + (kIsMnMajor ? tile.rows.begin : 0);
    rhs_ = params.rhs + rhs_matrix * params.shape_k * get_rhs_width(params);
    gather_indices_ = params.gather_indices + tile.batch * (kIsMnMajor ? params.shape_k : params.shape_m);
    column_ = get_rhs_column(params, tile, 0), row_count_ = tile.rows.size();
    load_row_indices(kIsMnMajor ? k_range_ : tile.rows);
  }

  // Call `start_rhs_copy` and then `start_lhs_copy` for each k-block. Calls past the last k-block read
  // nothing.
  INLINE void start_rhs_copy(const Params& params, Stage& stage) const {
    const int width = get_rhs_width(params);
    UNROLL
    for (int subtile = 0; subtile < 2; ++subtile) {
      const int column = column_ + subtile * (kGated ? params.shape_n : 64);
      if constexpr (kTransposedRhs) {
        Copy::copy_rows_async(stage.rhs[subtile], rhs_ + k_range_.begin, params.shape_k, column, width,
                              k_range_.end - k_range_.begin);
      } else {
        Copy::copy_async(
            stage.rhs[subtile], rhs_ + column, width,
            [&](int pass) INLINE_LAMBDA { return get_k_row(pass, kGathersRhs); }, width - column);
      }
    }
  }

  INLINE void start_lhs_copy(const Params& params, Stage& stage, int rows = kBlockM) {
    if constexpr (kIsMnMajor) {
      Copy::copy_async(
          stage.lhs, lhs_, params.shape_m,
          [&](int pass) INLINE_LAMBDA { return get_k_row(pass, !kGathersRhs); }, row_count_);
    } else {
      Copy::copy_async(
          stage.lhs, lhs_ + k_range_.begin, params.shape_k,
          [&](int pass) INLINE_LAMBDA {
            __builtin_assume(rows_[pass] >= 0);
            return rows_[pass];
          },
          k_range_.end - k_range_.begin, rows);
    }
    commit_cp_async();
    k_range_.begin += kBlockK;
    if constexpr (kIsMnMajor && kGather) load_row_indices(k_range_);
  }

 private:
  static constexpr int kPassCount = (kIsMnMajor ? kBlockK : kBlockM) / Copy::kRowsPerPass;

  INLINE void load_row_indices(Interval rows) {
    UNROLL
    for (int pass = 0; pass < kPassCount; ++pass) {
      // Along M, rows past the tile repeat its last row, which needs no predicate. Along K, they must be
      // zeros.
      const int row = min(rows.begin + Copy::get_row(pass), rows.end - !kIsMnMajor);
      rows_[pass] = kIsMnMajor && row >= rows.end ? -1 : kGather ? __ldg(gather_indices_ + row) : row;
    }
  }

  INLINE int get_k_row(int pass, bool may_gather) const {
    if (kIsMnMajor && kGather && may_gather) return rows_[pass];
    return k_range_.begin + Copy::get_row(pass) < k_range_.end ? k_range_.begin + Copy::get_row(pass) : -1;
  }

  const Element *lhs_, *rhs_;
  const int* gather_indices_;
  Interval k_range_;  // The part of K that is still to be loaded.
  int column_, row_count_, rows_[kPassCount];
};

}  // namespace jax_flash
