// The shared memory of the sm90 backward pass.
#pragma once

#include "arch/sm90/tma.cuh"
#include "arch/sm90/wgmma.cuh"
#include "attention/backward/interface.cuh"
#include "attention/backward/score_gradients.cuh"
#include "common/global_store.cuh"

namespace jax_flash {

constexpr int kWarpgroupCount = 2, kThreadCount = 32 * kConsumerWarpCount + kThreadsPerWarpgroup;
constexpr int kDqStoreWarpCount = kComputesDqDk ? 2 : 0;
static_assert(kBlockKeys == 64 * kWarpgroupCount);

// Each consumer warpgroup computes one part of an iteration's dQ: 64 of its 128 rows, or else some of its
// columns.
constexpr bool kSplitsDqByRows = kBlockQueries == 64 * kWarpgroupCount;
constexpr int kFirstPartColumns =
    kSplitsDqByRows ? kHeadDim : round_up(kDqColumns / 2, kDqColumns > 64 ? 64 : 8);
constexpr int kSecondPartColumns = kSplitsDqByRows ? kHeadDim : kDqColumns - kFirstPartColumns;
constexpr int kDqTileElements = kBlockQueries * kDqColumns;
static_assert(kSplitsDqByRows || (kBlockQueries == 64 && kSecondPartColumns > 0));

// Producer 0 writes this for the consumers along with each Q stage.
struct alignas(16) IterationInfo {
  int block, head, is_partial;
  ReductionPosition position;

  INLINE IterationInfo make_uniform() const {
    const int4 fields = *reinterpret_cast<const int4*>(this);
    const int flags = make_warp_uniform(fields.w);
    return {make_warp_uniform(fields.x),
            make_warp_uniform(fields.y),
            kHasMask && make_warp_uniform(fields.z),
            {bool(flags & 0xff), bool(flags & 0xff00)}};
  }
};

using QueryTile = SharedTile<Element, kBlockQueries, kHeadDim>;
using DOutTile = SharedTile<Element, kBlockQueries, kValueDim>;
using KeyTile = SharedTile<Element, kBlockKeys, kHeadDim>;
using ValueTile = SharedTile<Element, kBlockKeys, kValueDim>;
using ScoreTile = SharedTile<Element, kBlockKeys, kBlockQueries>;
using Queue = TileQueue<WorkTile, 2>;

// These buffers exist only with kComputesDqDk.
template <bool kPresent>
struct DqDkBuffers {
  ValueTile v;
  ScoreTile d_scores[2];
};
template <>
struct DqDkBuffers<false> {};

template <bool kPresent>
struct BiasBuffers {
  BiasTile biases[kQueryStageCount];
  INLINE BiasTile* get_bias(int stage) { return &biases[stage]; }
};
template <>
struct BiasBuffers<false> {
  INLINE BiasTile* get_bias(int) { return nullptr; }
};

struct Buffers : DqDkBuffers<kComputesDqDk>, BiasBuffers<kStagesBias> {
  KeyTile k;
  QueryTile q[kQueryStageCount];
  DOutTile d_out[kDOutStageCount];
};

constexpr int kStagingElements = kStagesDq ? kDqTileElements : 1;
constexpr int kBufferBytes =
    sizeof(Buffers) + kStagingElements * sizeof(float) + kQueryStageCount * sizeof(Statistics);
// The row writers get the space that the queue and the barriers leave. If that is too little, they use
// shuffles.
constexpr int kWriterBytes = (kSmemCapacity - kBufferBytes - 496) / kConsumerWarpCount;
using Writer =
    RowWriter<kWriterBytes >= sizeof(RowWriter<4>) ? 4 : 2, 1, kWriterBytes >= sizeof(RowWriter<2>)>;

struct SharedStorage : Buffers {
  alignas(128) float dq_staging[kStagingElements];
  Statistics statistics[kQueryStageCount];
  IterationInfo iterations[kQueryStageCount];
  Writer writers[kConsumerWarpCount];
  RelativeTable tables[kConsumerWarpCount];
  Queue queue;
  Pipeline<1> kv_pipeline;
  Pipeline<kQueryStageCount> q_pipeline;
  Pipeline<kDOutStageCount> d_out_pipeline;
  Barrier d_scores_written[2];
  // Each of these completes once per iteration, in this order.
  Barrier dq_empty_barrier, dq_full_barrier, dq_drained_barrier;
};

constexpr int kSmemBytes = sizeof(SharedStorage);
static_assert(kSmemBytes <= kSmemCapacity);

}  // namespace jax_flash
