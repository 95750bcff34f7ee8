// The forward mainloop on `mma.sync`, for dense attention and split-KV prefill.
//
// K and V have one shared-memory buffer each, and each is copied while the other is multiplied:
//
//   cp.async:  V(n)           | K(n + 1)
//   MMA:       S = Q @ K(n).T | softmax, then O += P @ V(n)
//
// A warp holds 16 rows of each of kSubtilesPerWarpgroup subtiles, which reuse every K and V fragment that it
// loads. Two resident CTAs overlap each other's softmax.
#pragma once

#include "arch/sm80/cp_async.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/tile_copy.cuh"
#include "attention/forward/subtile.cuh"
#include "common/convert.cuh"
#include "common/global_store.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

constexpr int kWarpCount = 4 * kWarpgroupCount, kThreadCount = 32 * kWarpCount;

using PromotedOutput = PromotedAccumulator<kValueDim>;
using Copy = TileCopy<kThreadCount>;
using QueryTile = SharedTile<Operand, 64 * kSubtileCount, kHeadDim>;

struct SharedStorage {
  QueryTile q;
  KeyTile k;
  ValueTile v;
  RelativeTable tables[kWarpCount][kSubtilesPerWarpgroup];
  WorkTile tile;
};

constexpr int kSmemBytes = sizeof(SharedStorage);
static_assert(kSmemBytes <= kSmemCapacity);

class ForwardMainloopSm80 {
 public:
  INLINE ForwardMainloopSm80(const Params& params, SharedStorage& smem)
      : params_(params),
        smem_(smem),
        warp_(get_warp_index()),
        subtiles_{{params, get_subtile_index(0)}, {params, get_subtile_index(1)}} {}

  // `blocks` iterates over the KV blocks. `loader` starts each copy, and converts the data once it has
  // arrived.
  template <class BlockIterator, class KvLoader>
  INLINE void run(BlockIterator blocks, KvLoader loader) {
    const WorkTile& tile = smem_.tile;
    start_query_copy(tile);
    loader.start_key_copy(blocks);
    commit_cp_async();
    UNROLL
    for (int m = 0; m < kSubtilesPerWarpgroup; ++m)
      subtiles_[m].start_tile(tile), softmax_[m] = {}, out_[m].clear();

    PromotedOutput promoted[kSubtilesPerWarpgroup];
    NO_UNROLL
    for (bool is_first = true, has_more = true; has_more; is_first = false) {
      wait_cp_async<0>();
      loader.finish_key_copy(blocks);
      __syncthreads();
      mark_phase(Phase::consumer_qk_gemm);
      loader.start_value_copy(blocks);
      commit_cp_async();
      Scores scores[kSubtilesPerWarpgroup] = {};
      const SmemFragmentLoader<QueryTile, false, MmaTileSpacing<4>> queries(
          smem_.q, 4 * get_subtile_index(0) + warp_ % 4);
      // S = Q @ K.T
      accumulate_mma<kHeadDim>(scores, queries, SmemFragmentLoader<KeyTile, false>(smem_.k));

      UNROLL
      for (int m = 0; m < kSubtilesPerWarpgroup; ++m)
        subtiles_[m].set_kv_block(blocks.key, blocks.is_partial(), smem_.tables[warp_][m]);
      const int key = blocks.key;
      has_more = blocks.advance();
      wait_cp_async<0>();
      loader.finish_value_copy();
      __syncthreads();
      if (has_more) loader.start_key_copy(blocks);
      commit_cp_async();
      mark_phase(Phase::consumer_softmax);
      run_softmax_and_pv(scores, is_first, promoted);
      if (PromotedOutput::is_due_between(key, blocks.key)) {
        UNROLL
        for (int m = 0; m < kSubtilesPerWarpgroup; ++m) promoted[m].promote(out_[m]);
      }
    }
    UNROLL
    for (int m = 0; m < kSubtilesPerWarpgroup; ++m) {
      promoted[m].restore(out_[m]);
      subtiles_[m].store_output(RowWriter<4>{}, tile, out_[m], softmax_[m].finalize_rows());
    }
  }

 private:
  using Probabilities = PackedFragment<ValueTile::Element, kBlockKeys>;

  INLINE int get_subtile_index(int m) const { return warp_ / 4 * kSubtilesPerWarpgroup + m; }

  INLINE void start_query_copy(const WorkTile& tile) {
    const auto get_source_row = [&](int pass) INLINE_LAMBDA {
      const uint32_t row = Copy::get_row(pass) % 64, token = row / params_.packed_head_count;
      const int first_token = tile.get_first_token(params_, Copy::get_row(pass) / 64);
      const bool is_valid =
          token < params_.tokens_per_subtile && first_token + token < tile.mask_bounds.q_length;
      return is_valid ? int((first_token + token - max(tile.token, 0)) * params_.head_count +
                            row % params_.packed_head_count)
                      : -1;
    };
    const int64_t first_row = int64_t(tile.first_query + max(tile.token, 0)) * params_.head_count + tile.head;
    Copy::copy_async(smem_.q, params_.q + first_row * kHeadDim, kHeadDim, get_source_row);
  }

  INLINE void run_softmax_and_pv(Scores (&scores)[kSubtilesPerWarpgroup], bool is_first,
                                 PromotedOutput (&promoted)[kSubtilesPerWarpgroup]) {
    Probabilities probabilities[kSubtilesPerWarpgroup];
    float block_scales[kSubtilesPerWarpgroup][2] = {};
    UNROLL
    for (int m = 0; m < kSubtilesPerWarpgroup; ++m) {
      const QuerySubtile& subtile = subtiles_[m];
      if (!subtile.can_fold_scale()) {
        UNROLL
        for (int i = 0; i < Scores::kSize; ++i)
          subtile.apply_score_mod(scores[m], i, smem_.tables[warp_][m], subtile.load_bias(i));
      }
      const bool may_skip_rescale =
          !(kFp8 || kCompensatesPv || kHasDropout || is_first || subtile.needs_mask());
      if (may_skip_rescale && softmax_[m].try_update_without_rescale<0>(
                                  scores[m], subtile.get_softmax_scale(), probabilities[m], NoOp{}))
        continue;
      subtile.apply_mask(scores[m]);
      const auto rescale_output = [&](Softmax::Rescale rescale)
                                      INLINE_LAMBDA { promoted[m].scale_rows(out_[m], rescale.scales); };
      if constexpr (kFp8) {
        softmax_[m].update_for_fp8(scores[m], subtile.get_softmax_scale(), block_scales[m], rescale_output);
      } else {
        rescale_output(softmax_[m].update_with_rescale(scores[m], subtile.get_softmax_scale()));
      }
      subtile.apply_dropout(scores[m]);
      probabilities[m].assign(scores[m]);
    }
    mark_phase(Phase::consumer_pv_gemm);
    UNROLL
    for (int m = 0; m < kSubtilesPerWarpgroup; ++m) softmax_[m].add_rounded_sums(probabilities[m]);
    if constexpr (kFp8) {
      accumulate_scaled_pv<0>(probabilities, block_scales);
    } else {
      // O += P @ V
      accumulate_mma<kBlockKeys>(out_, probabilities, SmemFragmentLoader<ValueTile, true>(smem_.v));
    }
    if constexpr (kCompensatesPv) accumulate_rounding_residual(scores, probabilities);
  }

  // O += (P - round(P)) @ V, which compensates for rounding P to 16 bits.
  template <class T>
  INLINE void accumulate_rounding_residual(Scores (&exact)[kSubtilesPerWarpgroup],
                                           PackedFragment<T, kBlockKeys> (&rounded)[kSubtilesPerWarpgroup]) {
    UNROLL
    for (int m = 0; m < kSubtilesPerWarpgroup; ++m) {
      UNROLL
      for (int i = 0; i < Scores::kSize; i += 2) {
        const float2 pair = unpack_pair<T>(rounded[m].registers[i / 2]);
        exact[m].values[i] -= pair.x, exact[m].values[i + 1] -= pair.y;
      }
      rounded[m].assign(exact[m]);
    }
    __syncwarp();  // Stops ptxas from keeping the first MMA's operands in registers.
    accumulate_mma<kBlockKeys>(out_, rounded, SmemFragmentLoader<ValueTile, true>(smem_.v));
  }

  // O += block_scales * (P @ V), 32 columns at a time. FP8 MMAs may accumulate with less than float32
  // precision, so each block's result is promoted to O with ordinary FMAs.
  template <int kFirstColumn>
  INLINE void accumulate_scaled_pv(const Probabilities (&probabilities)[kSubtilesPerWarpgroup],
                                   const float (&block_scales)[kSubtilesPerWarpgroup][2]) {
    constexpr bool kIsLast = kValueDim - kFirstColumn <= 32;
    Accumulator<kIsLast ? kValueDim - kFirstColumn : 32> parts[kSubtilesPerWarpgroup] = {};
    accumulate_mma<kBlockKeys>(
        parts, probabilities,
        SmemFragmentLoader<ValueTile, false, MmaTileSpacing<1, 1, kFirstColumn / 16>>(smem_.v));
    UNROLL
    for (int m = 0; m < kSubtilesPerWarpgroup; ++m) {
      UNROLL
      for (int i = 0; i < parts[m].kSize; ++i)
        out_[m].values[kFirstColumn / 2 + i] += parts[m].values[i] * block_scales[m][i / 2 % 2];
    }
    __syncwarp();  // Stops ptxas from starting the next columns, which would need more registers.
    if constexpr (!kIsLast) accumulate_scaled_pv<kFirstColumn + 32>(probabilities, block_scales);
  }

  const Params& params_;
  SharedStorage& smem_;
  const int warp_;
  QuerySubtile subtiles_[2];  // Only kSubtilesPerWarpgroup of them are used.
  Softmax softmax_[kSubtilesPerWarpgroup];
  Accumulator<kValueDim> out_[kSubtilesPerWarpgroup];
};

}  // namespace jax_flash
