// The shared memory and the warp-role dispatch of the sm90 forward pass. Each consumer warpgroup has one
// subtile.
#pragma once

#include "arch/sm90/tma.cuh"
#include "arch/sm90/wgmma.cuh"
#include "attention/forward/sm90_ones_column.cuh"
#include "attention/forward/subtile.cuh"
#include "common/global_store.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

constexpr int kConsumerWarpCount = 4 * kWarpgroupCount,
              kThreadCount = 32 * kConsumerWarpCount + kThreadsPerWarpgroup;

// With kHasBlockMask, the K producer writes this for the consumers along with each K stage.
struct alignas(8) KvBlockInfo {
  int key, is_partial;
};

constexpr bool kHasOnesColumn = kHasRoundedSum && !kHasDropout;
constexpr int kOutputColumns = kValueDim + 8 * kHasOnesColumn;

using QueryTile = SharedTile<Operand, 64, kHeadDim>;
using BiasTile = SharedTile<BiasElement, 64, kBlockKeys>;
using BiasPipeline = Pipeline<kBiasStageCount + !kBiasStageCount>;
using Queue = TileQueue<WorkTile, 4>;

template <int kCount>
struct BiasBuffers {
  BiasTile bias[kWarpgroupCount][kCount];
  BiasPipeline bias_pipelines[kWarpgroupCount];

  INLINE void init_bias_pipelines() {
    for (auto& pipeline : bias_pipelines) pipeline.init(4);
  }
};
template <>
struct BiasBuffers<0> {
  INLINE void init_bias_pipelines() {}
};

struct SharedStorage : BiasBuffers<kBiasStageCount> {
  QueryTile q[kWarpgroupCount][kQueryStageCount];
  KeyTile k[kStageCount];
  ValueTile v[kStageCount];
  conditional_t<kHasOnesColumn, OnesTile<Operand>, NoOp> ones;
  RowWriter<4> writers[kConsumerWarpCount];
  RelativeTable tables[kConsumerWarpCount];
  KvBlockInfo block_infos[kStageCount];
  Queue queue;
  Pipeline<kQueryStageCount> q_pipelines[kWarpgroupCount];
  Pipeline<kStageCount> k_pipeline, v_pipeline;

  // All threads of the CTA call this. `producer_reader_count` producer warps read the tile queue, and
  // `kv_writer_count` threads arrive on the full barrier of each K or V stage.
  INLINE void init(const Params& params, int producer_reader_count, int kv_writer_count) {
    if (threadIdx.x == 0) {
      queue.pipeline.init(kConsumerWarpCount + producer_reader_count);
      for (auto& pipeline : q_pipelines) pipeline.init(4);
      k_pipeline.init(kConsumerWarpCount, kv_writer_count);
      v_pipeline.init(kConsumerWarpCount, kv_writer_count);
      init_bias_pipelines();
    }
    // Zero the Q rows that TMA never writes (when 64 % packed_head_count != 0). They take part in the
    // __all_sync that decides whether to rescale, so stale shared memory would make the valid rows
    // nondeterministic.
    const int used_chunk_count = 8 * params.tokens_per_subtile * params.packed_head_count;
    if (used_chunk_count < 8 * 64) {
      NO_UNROLL
      for (uint32_t chunk = threadIdx.x; chunk < sizeof(q) / 16; chunk += kThreadCount) {
        if (chunk % (8 * 64) >= used_chunk_count) reinterpret_cast<uint4*>(q)[chunk] = {};
      }
      fence_async_proxy();
    }
    [](auto& tile) INLINE_LAMBDA {
      if constexpr (kHasOnesColumn) tile.fill();
    }(ones);
    fence_barrier_init();
  }
};

constexpr int kSmemBytes = sizeof(SharedStorage);
static_assert(kSmemBytes <= kSmemCapacity);

INLINE void load_queries(const Params& params, SharedStorage& smem, const WorkTile& tile,
                         PipelineState<kQueryStageCount> state) {
  mark_phase(Phase::producer_load_q);
  const uint32_t bytes = params.tokens_per_subtile * params.packed_head_count * (sizeof(QueryTile) / 64);
  const TmaSequenceView sequence{params.q, tile.first_query, tile.mask_bounds.q_length};
  if constexpr (kQueryStageCount == 1) {
    NO_UNROLL
    for (int warpgroup = 0; warpgroup < kWarpgroupCount; ++warpgroup)
      sequence.prefetch<QueryTile>(tile.get_first_token(params, warpgroup), tile.head);
  }
  NO_UNROLL
  for (int warpgroup = 0; warpgroup < kWarpgroupCount; ++warpgroup) {
    sequence.load(smem.q[warpgroup][state.stage()], tile.get_first_token(params, warpgroup), tile.head,
                  smem.q_pipelines[warpgroup].acquire_stage(state, bytes));
  }
}

// Moves registers from the producer warpgroup to the consumers, and runs each warp's role. `produce` receives
// the warp's index within the producer warpgroup.
template <class Mainloop, int kProducerRegisterCount, class Produce>
INLINE void dispatch_warp_roles(const Params& params, SharedStorage& smem, Produce produce) {
  constexpr int kConsumerRegisterCount =
      ((kWarpgroupCount == 3 ? 512 : 504) - kProducerRegisterCount) / kWarpgroupCount / 8 * 8;
  const int warp = get_warp_index();
  if (warp < kConsumerWarpCount) {
    if constexpr (kWarpgroupCount > 1) allocate_registers<kConsumerRegisterCount>();
    Mainloop(params, smem, warp / 4).run();
  } else {
    if constexpr (kWarpgroupCount > 1) deallocate_registers<kProducerRegisterCount>();
    produce(warp - kConsumerWarpCount);
  }
}

}  // namespace jax_flash
