// Kernel: multi-head latent attention (MLA) on sm90. All heads share one key, whose latent part C is also the
// value.
//
// A tile has 64 rows, and its O takes the registers of two warpgroups, one for each half of the columns. Warp
// roles:
//   Warps 0-3   SoftmaxWarpgroup: S = Q @ K.T, publishes P = softmax(S), and O[:, :256] += P @ C[:, :256].
//   Warps 4-7   PvWarpgroup: reads P, then O[:, 256:] += P @ C[:, 256:].
//   Warps 8-11  Producers: schedule tiles, and load Q and the pages with TMA or `cp.async`.
//
// Each half of the two KV stages has its own pipeline, so it is refilled as soon as its warpgroup releases
// it. The signal to PvWarpgroup is deferred until the next S has been issued, so that its wgmma overlaps the
// next softmax.
#pragma once

#include "arch/sm80/cp_async.cuh"
#include "arch/sm90/wgmma.cuh"
#include "attention/split_kv/mla_interface.cuh"
#include "attention/split_kv/mla_tile.cuh"
#include "attention/split_kv/sm90_producer.cuh"
#include "common/global_store.cuh"
#include "common/pdl.cuh"

namespace jax_flash {

constexpr int kThreadCount = 3 * kThreadsPerWarpgroup, kStageCount = 2, kHalfColumns = kValueDim / 2;

using HalfTile = SharedTile<Operand, 64, kHalfColumns>;
using RopeTile = SharedTile<Operand, 64, kMlaRopeDim>;
using Scores = Accumulator<kBlockKeys>;
using Probabilities = PackedFragment<Operand, kBlockKeys>;
using PromotedOutput = PromotedAccumulator<kHalfColumns>;

// 64 queries or keys. The rope part shares the pipeline of the first half.
struct MlaRows {
  HalfTile halves[2];
  RopeTile rope;
};

// Passes data from each thread of SoftmaxWarpgroup to the thread with the same index in PvWarpgroup.
struct ProbabilityExchange {
  uint4 probabilities[kBlockKeys / 16][kThreadsPerWarpgroup];
  // The two rows' rescale factors, and after a tile's last block their inverse row sums.
  float4 scales[kThreadsPerWarpgroup / 4];
  Pipeline<1> pipeline;
};

struct SharedStorage {
  MlaRows q, k[kStageCount];
  ProbabilityExchange exchange;
  RowWriter<2> writers[8];
  TileQueue<WorkTile, 2> queue;
  Pipeline<1> q_pipeline;
  Pipeline<kStageCount> k_pipelines[2];
};

constexpr int kSmemBytes = sizeof(SharedStorage);
static_assert(kSmemBytes <= kSmemCapacity);

INLINE void load_queries(const Params& params, SharedStorage& smem, const WorkTile& tile,
                         PipelineState<1> state) {
  const int first_row = get_sequence_info(params, tile.batch).first_query * params.head_count,
            row_count = tile.mask_bounds.q_length * params.head_count;
  Barrier& full_barrier = smem.q_pipeline.acquire_stage(state, sizeof(MlaRows));
  for (int column_half = 0; column_half < 2; ++column_half)
    TmaSequenceView{params.q, first_row, row_count}.load(smem.q.halves[column_half], 64 * tile.tile, 0,
                                                         full_barrier, column_half * kHalfColumns);
  TmaSequenceView{params.q_rope, first_row, row_count}.load(smem.q.rope, 64 * tile.tile, 0, full_barrier);
}

// Two threads load the swizzle atoms of each half. Q is loaded after the first KV block, whose stage is free
// earlier.
INLINE void load_tile(const Params& params, SharedStorage& smem, const WorkTile& tile, int warp,
                      PipelineState<kStageCount>& state, PipelineState<1> q_state) {
  constexpr int kAtomsPerThread = ceil_div(HalfTile::kSwizzleAtomCount, 2);
  const SequenceInfo sequence = get_sequence_info(params, tile.batch);
  const int column_half = warp / 2;
  const Interval atoms =
      make_interval(warp % 2 * kAtomsPerThread, kAtomsPerThread).intersect({0, HalfTile::kSwizzleAtomCount});
  NO_UNROLL
  for (int block = 0, block_count = tile.get_block_count(); block < block_count; ++block, state.advance()) {
    const TmaBoxes<kBlockKeys> boxes(params, tile.batch, tile.keys.begin + block * kBlockKeys, tile.keys.end);
    MlaRows& keys = smem.k[state.stage()];
    Barrier& full_barrier = smem.k_pipelines[column_half].acquire_stage(
        state, (atoms.size() + (warp == 1)) * HalfTile::kSwizzleAtomBytes);
    if (warp == 1) boxes.load(keys.rope, 0, {0, 1}, 0, params.k_map, sequence.first_key, 0, full_barrier);
    boxes.load(keys.halves[column_half], 0, atoms, column_half * kHalfColumns, params.v_map,
               sequence.first_value, 0, full_barrier);
    if (block == 0 && warp == 0) load_queries(params, smem, tile, q_state);
  }
}

INLINE void gather_tile(const Params& params, SharedStorage& smem, const WorkTile& tile, int warp,
                        PipelineState<kStageCount>& state, PipelineState<1> q_state) {
  using Half = WarpKvRows<Stored, 16, kHalfColumns, HalfTile>;
  const PagedKv kv(params, get_sequence_info(params, tile.batch), 0);
  const auto start_page_lookup = [&](int block) INLINE_LAMBDA {
    return PagedKv::start_lookup<16>(params, tile.batch, tile.keys.begin + block * kBlockKeys + 16 * warp,
                                     tile.keys.end);
  };
  PageLookup next = start_page_lookup(0);
  NO_UNROLL
  for (int block = 0, block_count = make_warp_uniform(tile.get_block_count()); block < block_count;
       ++block, state.advance()) {
    MlaRows& keys = smem.k[state.stage()];
    const Half first{keys.halves[0], 16 * warp}, second{keys.halves[1], 16 * warp};
    const WarpKvRows<Stored, 16, kMlaRopeDim, RopeTile> rope{keys.rope, 16 * warp};
    const int index = next.get_token_index(params, tile.batch);
    next = start_page_lookup(block + 1);
    start_gather(smem.k_pipelines[0], state, [&]() INLINE_LAMBDA {
      kv.copy_values(params, first, index), kv.copy_keys(params, rope, index);
    });
    start_gather(smem.k_pipelines[1], state,
                 [&]() INLINE_LAMBDA { kv.copy_values(params, second, index, kHalfColumns); });
    commit_cp_async();
    finish_gather<0>(smem.k_pipelines[0], state,
                     [&]() INLINE_LAMBDA { first.upcast_in_place(), rope.upcast_in_place(); });
    finish_gather<0>(smem.k_pipelines[1], state, [&]() INLINE_LAMBDA { second.upcast_in_place(); });
    if (block == 0 && warp == 0 && elect_one()) load_queries(params, smem, tile, q_state);
    __syncwarp();
  }
}

// The tile loop and P @ V, which both consumer warpgroups run.
template <int kColumnHalf>
class MlaConsumerBase {
 protected:
  INLINE MlaConsumerBase(const Params& params, SharedStorage& smem) : params_(params), smem_(smem) {}

  // `run_mainloop` accumulates `out_` for one tile, and returns its RowNormalization.
  template <class RunMainloop>
  INLINE void for_each_tile(RunMainloop run_mainloop) {
    PromotedOutput promoted;
    for (PipelineState<2> queue_state;; smem_.queue.release_tile(queue_state)) {
      const WorkTile& tile = smem_.queue.wait_tile(queue_state);
      if (make_warp_uniform(tile.batch) < 0) return;
      out_.clear();
      const RowNormalization normalization = run_mainloop(tile, promoted);
      promoted.restore(out_);
      const QueryRow rows[] = {tile.get_row(params_, get_fragment_row(0)),
                               tile.get_row(params_, get_fragment_row(1))};
      store_rows(params_, smem_.writers[threadIdx.x / 32], tile.destination, tile.batch,
                 tile.mask_bounds.q_length, rows, out_, normalization, kColumnHalf * kHalfColumns);
    }
  }

  INLINE void wait_kv_stage(int column_half) {
    smem_.k_pipelines[column_half].wait_full(k_state_);
    if constexpr (!kTmaBoxKeys) fence_async_proxy();
  }

  // O[:, half] += P @ C[:, half]
  INLINE void issue_pv_wgmma() {
    mark_phase(Phase::consumer_pv_gemm);
    issue_wgmma<kBlockKeys>(out_, probabilities_,
                            smem_.k[k_state_.stage()].halves[kColumnHalf].get_mn_major_operand(), true);
  }

  INLINE void finish_pv_wgmma(PromotedOutput& promoted, int remaining_block_count) {
    wait_wgmma<0>(out_, probabilities_);
    smem_.k_pipelines[kColumnHalf].release_stage(k_state_);
    if (promoted.is_due<kBlockKeys>(remaining_block_count)) promoted.promote(out_);
  }

  INLINE uint4& get_exchanged_probabilities(int k) {
    return smem_.exchange.probabilities[k][get_warpgroup_thread_index()];
  }
  INLINE float4& get_exchanged_scales() { return smem_.exchange.scales[get_warpgroup_thread_index() / 4]; }

  const Params& params_;
  SharedStorage& smem_;
  PipelineState<1> exchange_state_;
  PipelineState<kStageCount> k_state_;
  Probabilities probabilities_;
  Accumulator<kHalfColumns> out_;
};

class SoftmaxWarpgroup : MlaConsumerBase<0> {
 public:
  INLINE SoftmaxWarpgroup(const Params& params, SharedStorage& smem) : MlaConsumerBase(params, smem) {}

  INLINE void run() {
    for_each_tile([&](const WorkTile& tile, PromotedOutput& promoted) INLINE_LAMBDA {
      const QueryRow rows[] = {tile.get_row(params_, get_fragment_row(0)),
                               tile.get_row(params_, get_fragment_row(1))};
      const Interval unmasked = tile.get_unmasked_keys(params_);
      const float2 scales = tile.get_scales(params_);
      Softmax softmax;
      RowNormalization normalization{};
      smem_.q_pipeline.wait_full(q_state_);
      NO_UNROLL
      for (int key = make_warp_uniform(tile.keys.begin),
               remaining_count = make_warp_uniform(tile.get_block_count());
           remaining_count > 0; --remaining_count, key += kBlockKeys) {
        Scores scores;
        compute_scores(scores, scales);
        mark_phase(Phase::consumer_softmax);
        if (remaining_count == 1) smem_.q_pipeline.release_stage(q_state_);
        if (!unmasked.contains(make_interval(key, kBlockKeys))) tile.apply_mask(scores, rows, key);
        Softmax::Rescale rescale{1, 1};
        if (!softmax.try_update_without_rescale<0>(scores, kLog2E, probabilities_, NoOp{})) {
          rescale = softmax.update_with_rescale(scores, kLog2E);
          probabilities_.assign(scores);
          promoted.scale_rows(out_, rescale.scales);
        }
        if (remaining_count == 1) normalization = softmax.finalize_rows();
        publish_probabilities(rescale, normalization);
        issue_pv_wgmma();
        // The signal is not deferred when the kernel is memory-bound: if no other CTA reads these keys, or
        // the next block has not arrived. The stage must then be released as early as possible.
        PipelineState<kStageCount> next = k_state_;
        next.advance();
        defers_pv_signal_ =
            remaining_count > 1 && (!kUsesStreamK || params_.head_group_count > 1) &&
            make_warp_uniform(smem_.k_pipelines[0].full_barriers[next.stage()].is_complete(next.parity()));
        if (!defers_pv_signal_) signal_pv_warpgroup();
        finish_pv_wgmma(promoted, remaining_count - 1);
      }
      return normalization;
    });
  }

 private:
  // S = Q_latent @ C.T + Q_rope @ K_rope.T. In FP8 the two terms have different scales.
  INLINE void compute_scores(Scores& scores, float2 scales) {
    mark_phase(Phase::consumer_qk_gemm);
    constexpr bool kHasSeparateScales = sizeof(Stored) == 1;
    const MlaRows &queries = smem_.q, &keys = smem_.k[k_state_.stage()];
    Scores rope_scores;
    wait_kv_stage(0);
    issue_wgmma<kHalfColumns>(scores, queries.halves[0].get_k_major_operand(),
                              keys.halves[0].get_k_major_operand(), false);
    issue_wgmma<kMlaRopeDim>(kHasSeparateScales ? rope_scores : scores, queries.rope.get_k_major_operand(),
                             keys.rope.get_k_major_operand(), !kHasSeparateScales);
    wait_kv_stage(1);
    issue_wgmma<kHalfColumns>(scores, queries.halves[1].get_k_major_operand(),
                              keys.halves[1].get_k_major_operand(), true);
    if (defers_pv_signal_) signal_pv_warpgroup();
    wait_wgmma<0>(scores);
    if constexpr (kHasSeparateScales) fence_operand(rope_scores);
    UNROLL
    for (int i = 0; i < scores.kSize; ++i) {
      scores.values[i] *= scales.x;
      if constexpr (kHasSeparateScales)
        scores.values[i] = fmaf(rope_scores.values[i], scales.y, scores.values[i]);
    }
  }

  INLINE void publish_probabilities(Softmax::Rescale rescale, RowNormalization normalization) {
    smem_.exchange.pipeline.wait_empty(exchange_state_);
    exchange_state_.advance();
    get_exchanged_scales() = {rescale.scales[0], rescale.scales[1], normalization.inverse_row_sum[0],
                              normalization.inverse_row_sum[1]};
    UNROLL
    for (int k = 0; k < kBlockKeys / 16; ++k) {
      const uint32_t* const registers = probabilities_.get_k_slice(k);
      get_exchanged_probabilities(k) = {registers[0], registers[1], registers[2], registers[3]};
    }
  }

  INLINE void signal_pv_warpgroup() { smem_.exchange.pipeline.full_barriers[0].arrive_as_warp(); }

  PipelineState<1> q_state_;
  bool defers_pv_signal_ = false;
};

class PvWarpgroup : MlaConsumerBase<1> {
 public:
  INLINE PvWarpgroup(const Params& params, SharedStorage& smem) : MlaConsumerBase(params, smem) {}

  INLINE void run() {
    for_each_tile([&](const WorkTile& tile, PromotedOutput& promoted) INLINE_LAMBDA {
      float4 scales;
      NO_UNROLL
      for (int remaining_count = make_warp_uniform(tile.get_block_count()); remaining_count > 0;
           --remaining_count) {
        wait_kv_stage(1);
        smem_.exchange.pipeline.wait_full(exchange_state_);
        scales = get_exchanged_scales();
        UNROLL
        for (int k = 0; k < kBlockKeys / 16; ++k) {
          const uint4 words = get_exchanged_probabilities(k);
          uint32_t* const registers = probabilities_.registers + 4 * k;
          registers[0] = words.x, registers[1] = words.y, registers[2] = words.z, registers[3] = words.w;
        }
        const Softmax::Rescale rescale{scales.x, scales.y};
        if (rescale.is_needed()) promoted.scale_rows(out_, rescale.scales);
        issue_pv_wgmma();
        smem_.exchange.pipeline.release_stage(exchange_state_);
        finish_pv_wgmma(promoted, remaining_count - 1);
      }
      return RowNormalization{{scales.z, scales.w}};
    });
  }
};

INLINE void run(const Params& params) {
  SharedStorage& smem = get_shared_storage<SharedStorage>();
  if (threadIdx.x == 0) {
    smem.queue.pipeline.init(kThreadCount / 32);
    smem.q_pipeline.init(4);
    for (auto& pipeline : smem.k_pipelines) pipeline.init(4, kTmaBoxKeys ? 2 : kThreadsPerWarpgroup);
    smem.exchange.pipeline.init(4, 4);
  }
  fence_barrier_init();
  wait_grid_dependency();
  launch_dependents(params);

  const int warp = get_warp_index();
  if (warp < 4) {
    allocate_registers<248>();
    SoftmaxWarpgroup(params, smem).run();
  } else if (warp < 8) {
    allocate_registers<184>();
    PvWarpgroup(params, smem).run();
  } else {
    deallocate_registers<72>();
    PipelineState<kStageCount> k_state;
    PipelineState<1> q_state;
    const auto load = [&](const WorkTile& tile) INLINE_LAMBDA {
      if constexpr (kTmaBoxKeys) {
        load_tile(params, smem, tile, warp - 8, k_state, q_state);
      } else {
        gather_tile(params, smem, tile, warp - 8, k_state, q_state);
      }
      q_state.advance();
    };
    if constexpr (kUsesStreamK) {
      run_producer(params, smem.queue, warp - 8, KvPartition(params, blockIdx.x / params.head_group_count),
                   make_partition_tile, load);
    } else {
      run_producer(params, smem.queue, warp - 8, SplitTileScheduler{}, make_split_tile, load);
    }
  }
}

}  // namespace jax_flash
