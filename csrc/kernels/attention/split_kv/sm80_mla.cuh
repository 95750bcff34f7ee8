// Kernel: multi-head latent attention (MLA) on `mma.sync`. All heads share one key, whose latent part is also
// the value.
//
// The four warps of a warpgroup hold the same 16 rows, and each holds a quarter of the columns of Q (in
// registers) and of O. Warpgroup 0 also loads the pages with `cp.async`, kStageCount - 1 blocks ahead. For
// each KV block:
//
//   S = sum over the four warps of (Q_latent @ C.T + Q_rope @ K_rope.T), reduced through shared memory
//   O += softmax(S) @ C, where C is the block of latents
#pragma once

#include "arch/sm80/cp_async.cuh"
#include "arch/sm80/mma.cuh"
#include "attention/split_kv/mla_interface.cuh"
#include "attention/split_kv/mla_tile.cuh"
#include "attention/split_kv/paged_kv.cuh"
#include "common/global_store.cuh"
#include "common/partial_accumulator.cuh"

namespace jax_flash {

constexpr int kWarpgroupCount = kTileRows / 16, kThreadCount = kWarpgroupCount * kThreadsPerWarpgroup,
              kKeysPerWarp = kBlockKeys / 4;
constexpr int kLatentColumnsPerWarp = kValueDim / 4, kRopeColumnsPerWarp = kMlaRopeDim / 4;

using LatentTile = SharedTile<Operand, kBlockKeys, kValueDim>;
using RopeTile = SharedTile<Operand, kBlockKeys, kMlaRopeDim>;
using Scores = Accumulator<kBlockKeys>;

struct Stage {
  LatentTile latent;
  RopeTile rope;
};

using ScoreParts = float4[kWarpgroupCount][Scores::kColumnGroupCount][kThreadsPerWarpgroup];
constexpr int kStageCount = (kSmemCapacity - sizeof(ScoreParts) - 1024) / sizeof(Stage);
static_assert(kStageCount >= 2);

struct SharedStorage {
  Stage stages[kStageCount];
  ScoreParts parts;
  WorkTile tile;
};

constexpr int kSmemBytes = sizeof(SharedStorage);

class MlaMainloopSm80 {
 public:
  INLINE MlaMainloopSm80(const Params& params, SharedStorage& smem)
      : params_(params),
        smem_(smem),
        tile_(smem.tile),
        sequence_(get_sequence_info(params, tile_.batch)),
        warpgroup_(get_warp_index() / 4),
        quarter_(get_warp_index() % 4),
        rows_{tile_.get_row(params, 16 * warpgroup_ + get_lane_index() / 4),
              tile_.get_row(params, 16 * warpgroup_ + get_lane_index() / 4 + 8)} {}

  INLINE void run() {
    const int block_count = tile_.get_block_count();
    PageLookup first_lookups[kStageCount - 1];
    UNROLL
    for (int block = 0; block < kStageCount - 1; ++block) first_lookups[block] = start_page_lookup(block);
    PageLookup next = start_page_lookup(kStageCount - 1);
    UNROLL
    for (int block = 0; block < kStageCount - 1; ++block)
      start_copy(block, block < block_count, first_lookups[block]);
    load_queries(latent_q_[0], params_.q, kValueDim);
    load_queries(rope_q_[0], params_.q_rope, kMlaRopeDim);
    out_[0].clear();
    const Interval unmasked = tile_.get_unmasked_keys(params_);
    const float2 scales = tile_.get_scales(params_);
    PromotedAccumulator<kLatentColumnsPerWarp> promoted;

    NO_UNROLL
    for (int block = 0, stage_index = 0; block < block_count;
         ++block, stage_index = stage_index + 1 < kStageCount ? stage_index + 1 : 0) {
      wait_cp_async<kStageCount - 2>();
      if (loads_kv())
        get_latent_rows(stage_index).upcast_in_place(), get_rope_rows(stage_index).upcast_in_place();
      __syncthreads();
      const PageLookup lookup = next;
      next = start_page_lookup(block + kStageCount);
      start_copy(stage_index > 0 ? stage_index - 1 : kStageCount - 1, block + kStageCount - 1 < block_count,
                 lookup);

      const Stage& stage = smem_.stages[stage_index];
      const int key = tile_.keys.begin + block * kBlockKeys;
      mark_phase(Phase::consumer_qk_gemm);
      Scores scores = compute_scores(stage, scales);
      if (!unmasked.contains(make_interval(key, kBlockKeys))) tile_.apply_mask(scores, rows_, key);
      mark_phase(Phase::consumer_softmax);
      const Softmax::Rescale rescale = softmax_.update_with_rescale(scores, kLog2E);
      if (rescale.is_needed()) promoted.scale_rows(out_[0], rescale.scales);
      PackedFragment<Operand, kBlockKeys> probabilities[1];
      mark_phase(Phase::consumer_pv_gemm);
      probabilities[0].assign(scores);
      // O += P @ C
      accumulate_mma<kBlockKeys>(
          out_, probabilities,
          SmemFragmentLoader<LatentTile, true>(stage.latent, quarter_ * kLatentColumnsPerWarp / 16));
      if (promoted.is_due<kBlockKeys>(block)) promoted.promote(out_[0]);
    }
    promoted.restore(out_[0]);
    RowWriter<4> writer;
    store_rows(params_, writer, tile_.destination, tile_.batch, tile_.mask_bounds.q_length, rows_, out_[0],
               softmax_.finalize_rows(), quarter_ * kLatentColumnsPerWarp);
  }

 private:
  INLINE bool loads_kv() const { return kWarpgroupCount == 1 || warpgroup_ == 0; }

  INLINE WarpKvRows<Stored, kKeysPerWarp, kValueDim, LatentTile> get_latent_rows(int stage_index) const {
    return {smem_.stages[stage_index].latent, quarter_ * kKeysPerWarp};
  }
  INLINE WarpKvRows<Stored, kKeysPerWarp, kMlaRopeDim, RopeTile> get_rope_rows(int stage_index) const {
    return {smem_.stages[stage_index].rope, quarter_ * kKeysPerWarp};
  }

  INLINE PageLookup start_page_lookup(int block) const {
    const int key = tile_.keys.begin + block * kBlockKeys + quarter_ * kKeysPerWarp;
    return PagedKv::start_lookup<kKeysPerWarp>(params_, tile_.batch, key, loads_kv() ? tile_.keys.end : 0);
  }

  INLINE void start_copy(int stage_index, bool is_valid, PageLookup lookup) const {
    if (is_valid && loads_kv()) {
      const int index = lookup.get_token_index(params_, tile_.batch);
      const PagedKv kv(params_, sequence_, 0);
      kv.copy_values(params_, get_latent_rows(stage_index), index);
      kv.copy_keys(params_, get_rope_rows(stage_index), index);
    }
    commit_cp_async();
  }

  template <int kColumns>
  INLINE void load_queries(PackedFragment<Operand, kColumns>& target, const Operand* queries,
                           int width) const {
    UNROLL
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      const auto [token, head] = rows_[thread_row];
      const int64_t row = int64_t(sequence_.first_query + token) * params_.head_count + head;
      target.load_row(thread_row, queries + row * width + quarter_ * kColumns,
                      token < tile_.mask_bounds.q_length ? kColumns : 0);
    }
  }

  // S = Q @ K.T. Every warp adds the four parts in the same order, so that all compute the same
  // probabilities.
  INLINE Scores compute_scores(const Stage& stage, float2 scales) const {
    Scores latent_scores[1] = {}, rope_scores[1] = {}, scores = {};
    accumulate_mma<kLatentColumnsPerWarp>(
        latent_scores, latent_q_,
        SmemFragmentLoader<LatentTile, false>(stage.latent, 0, quarter_ * kLatentColumnsPerWarp / 16));
    accumulate_mma<kRopeColumnsPerWarp>(
        rope_scores, rope_q_,
        SmemFragmentLoader<RopeTile, false>(stage.rope, 0, quarter_ * kRopeColumnsPerWarp / 16));
    UNROLL
    for (int i = 0; i < Scores::kSize; ++i)
      latent_scores[0].values[i] =
          fmaf(latent_scores[0].values[i], scales.x, rope_scores[0].values[i] * scales.y);
    float* const parts = reinterpret_cast<float*>(smem_.parts[warpgroup_]);
    PartialAccumulator{parts}.store(latent_scores[0]);
    sync_warpgroup(warpgroup_);
    UNROLL
    for (int quarter = 0; quarter < 4; ++quarter)
      PartialAccumulator{parts + 4 * 32 * (quarter - quarter_)}.add_into<false>(scores);
    return scores;
  }

  const Params& params_;
  SharedStorage& smem_;
  const WorkTile& tile_;
  const SequenceInfo& sequence_;
  const int warpgroup_, quarter_;
  const QueryRow rows_[2];
  PackedFragment<Operand, kLatentColumnsPerWarp> latent_q_[1];
  PackedFragment<Operand, kRopeColumnsPerWarp> rope_q_[1];
  Softmax softmax_;
  Accumulator<kLatentColumnsPerWarp> out_[1];
};

INLINE void run(const Params& params) {
  SharedStorage& smem = get_shared_storage<SharedStorage>();
  const auto process = [&](const WorkTile&) INLINE_LAMBDA { MlaMainloopSm80(params, smem).run(); };
  if constexpr (kUsesStreamK) {
    for_each_work_tile(params, smem.tile, KvPartition(params, blockIdx.x / params.head_group_count),
                       make_partition_tile, process);
  } else {
    for_each_work_tile(params, smem.tile, SplitTileScheduler{}, make_split_tile, process);
  }
}

}  // namespace jax_flash
