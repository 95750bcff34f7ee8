// Kernel: evaluates a mask to build each tile's BlockMask: its empty, partial and full blocks, and the column
// range of each row.
//
// A CTA processes one tile, whose rows are queries, or with kTilesAreKeys keys. Each warp evaluates 32
// columns at a time, and merges its results into shared memory with atomics.
#pragma once

#include "attention/block_mask.cuh"
#include "attention/compute_block_mask_interface.cuh"
#include "attention/mods.cuh"
#include "attention/tile_descriptor.cuh"

namespace jax_flash {

constexpr int kThreadCount = 512, kFilterBits = 1 << 15, kMaxRowCount = 192, kLookaheadCount = 8;

struct SharedStorage {
  uint32_t segment_filter[kFilterBits / 32];  // A Bloom filter of the tile's segment ids.
  int begins[kMaxRowCount], ends[kMaxRowCount], unmasked_counts[kMaxRowCount];
  Interval bounding_range;
  int count;
};

constexpr int kSmemBytes = sizeof(SharedStorage);

INLINE uint32_t hash_segment_id(const Params& params, ScoreCoord coord, bool is_key, int index) {
  coord.i = coord.j = index;
  const uint32_t id = is_key ? load_key_segment_id(params, coord) : load_query_segment_id(params, coord);
  return id * 0x9e3779b1 >> 17;
}

// Returns one bit for each of the warp's next kLookaheadCount rounds, set if any of its 32 columns may share
// a segment with the tile. This costs one id per column instead of one test per score, and the loads overlap.
INLINE uint32_t test_segment_filter(const Params& params, const SharedStorage& smem, ScoreCoord coord,
                                    int first_column) {
  uint32_t rounds = 0;
  UNROLL
  for (int round = 0; round < kLookaheadCount; ++round) {
    const uint32_t bit = hash_segment_id(params, coord, !kTilesAreKeys,
                                         first_column + round * kThreadCount + get_lane_index());
    rounds |= (smem.segment_filter[bit / 32] >> bit % 32 & 1) << round;
  }
  return __reduce_or_sync(kAllLanes, rounds);
}

// Transposes the 32 x 32 bit matrix whose rows are the lanes' `bits`.
INLINE uint32_t transpose_bits(uint32_t bits) {
  UNROLL
  for (uint32_t distance = 16, low = 0xffff; distance > 0; distance /= 2, low ^= low << distance) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, bits, distance);
    bits = get_lane_index() & distance ? (bits & ~low) | (other >> distance & low)
                                       : (bits & low) | (other << distance & ~low);
  }
  return bits;
}

// The mask of up to 32 queries by 32 keys. A lane is a key, which coalesces reads of a dense mask, and a bit
// is a query.
struct MaskBitTile {
  uint32_t in_bounds, unmasked = 0;

  INLINE MaskBitTile(const Params& params, const MaskBounds& mask_bounds, ScoreCoord coord, Interval queries,
                     Interval keys) {
    coord.j = keys.begin + get_lane_index();
    const Interval query_range =
        mask_bounds.get_column_query_range(coord.j).intersect(queries).rebase(queries.begin);
    in_bounds =
        coord.j < keys.end ? make_low_bit_mask(query_range.end) & ~make_low_bit_mask(query_range.begin) : 0;
    if (!__any_sync(kAllLanes, in_bounds)) return;
    if constexpr (kOnlySegments) {
      coord.i = queries.begin + get_lane_index();
      unmasked = match_segment_ids(load_query_segment_id(params, coord), load_key_segment_id(params, coord));
    } else {
      NO_UNROLL
      for (int first = 0; first < queries.size(); first += kUnrollCount) {
        uint32_t bits = 0;
        UNROLL
        for (int bit = 0; bit < kUnrollCount; ++bit) {
          coord.i = queries.begin + first + bit;
          if (evaluate_mask_mod(params, coord)) bits += 1u << bit;
        }
        unmasked |= bits << first;
      }
    }
    unmasked &= in_bounds;
  }

  // Returns the bits of the queries whose id equals the lane's `key_id`. It loops once per distinct query id.
  static INLINE uint32_t match_segment_ids(uint32_t query_id, uint32_t key_id) {
    uint32_t equal = 0;
    for (uint32_t remaining_lanes = kAllLanes; remaining_lanes;) {
      const uint32_t id = shuffle_from_lane(query_id, __ffs(remaining_lanes) - 1),
                     queries = __ballot_sync(kAllLanes, query_id == id);
      if (key_id == id) equal = queries;
      remaining_lanes &= ~queries;
    }
    return equal;
  }
};

INLINE void run(const Params& params) {
  SharedStorage& smem = get_shared_storage<SharedStorage>();
  const int tile = blockIdx.x % params.mask_tile_count,
            head = blockIdx.x / params.mask_tile_count % params.mask_count * params.heads_per_mask;
  const int batch = blockIdx.x / params.mask_tile_count / params.mask_count;
  const int head_count = params.evaluated_head_count;  // It is 1 if all heads have the same mask.
  const BlockMask block_mask = BlockMask::from_tile(params, batch, head, tile);
  TileDescriptor descriptor;
  descriptor.load_descriptor(params, batch, tile);
  const MaskBounds mask_bounds = descriptor.mask_bounds;
  const MaskBounds tile_bounds = kTilesAreKeys ? mask_bounds.transpose() : mask_bounds;
  const int first_row = descriptor.first_row, thread = threadIdx.x;
  const Interval rows = make_interval(first_row, params.tile_row_count).intersect({0, tile_bounds.q_length});
  const Interval blocks = tile_bounds.get_key_range(rows).get_block_range(params.block_size),
                 words = blocks.get_block_range(32);
  ScoreCoord coord{batch / params.sequence_count, descriptor.sequence, head};

  for (int word = words.begin + thread; word < words.end; word += kThreadCount)
    block_mask.get_word(32 * word) = {};
  for (int i = thread; i < kFilterBits / 32; i += kThreadCount) smem.segment_filter[i] = 0;
  if (thread < kMaxRowCount)
    smem.begins[thread] = tile_bounds.kv_length, smem.ends[thread] = smem.unmasked_counts[thread] = 0;
  if (thread == 0) smem.bounding_range = {tile_bounds.kv_length, 0}, smem.count = 0;
  __syncthreads();
  if constexpr (kHasSegments) {
    if (thread < rows.size()) {
      const uint32_t bit = hash_segment_id(params, coord, kTilesAreKeys, rows.begin + thread);
      atomicOr(&smem.segment_filter[bit / 32], 1u << bit % 32);
    }
    __syncthreads();
  }

  const int end = min(blocks.end * params.block_size, tile_bounds.kv_length);
  uint32_t candidates = 0;
  for (int column = blocks.begin * params.block_size + 32 * get_warp_index(), round = 0; column < end;
       column += kThreadCount, ++round) {
    if (kHasSegments && round % kLookaheadCount == 0)
      candidates = test_segment_filter(params, smem, coord, column);
    const bool is_filtered_out = kHasSegments && !(candidates >> round % kLookaheadCount & 1);
    bool has_unmasked = false, has_masked = is_filtered_out;
    for (coord.h = head; coord.h < head + head_count && !is_filtered_out; ++coord.h) {
      for (int row = rows.begin; row < rows.end; row += 32) {
        const Interval row_range = make_interval(row, 32).intersect(rows),
                       columns = make_interval(column, 32);
        const MaskBitTile bit_tile(params, mask_bounds, coord, kTilesAreKeys ? columns : row_range,
                                   kTilesAreKeys ? row_range : columns);
        has_masked |= __any_sync(kAllLanes, bit_tile.unmasked != bit_tile.in_bounds);
        if (!__any_sync(kAllLanes, bit_tile.unmasked)) continue;
        has_unmasked = true;
        const bool is_full = __all_sync(kAllLanes, bit_tile.unmasked == kAllLanes);
        if (const uint32_t bits =
                kTilesAreKeys || is_full ? bit_tile.unmasked : transpose_bits(bit_tile.unmasked)) {
          const int index = row - first_row + get_lane_index();
          atomicMin(&smem.begins[index], column + __ffs(bits) - 1);
          atomicMax(&smem.ends[index], column + 32 - __clz(bits));
          atomicAdd(&smem.unmasked_counts[index], __popc(bits));
        }
      }
    }
    const int block = column / params.block_size;
    if (get_lane_index() == 0 && has_unmasked) atomicOr(&block_mask.get_word(block).x, 1u << block % 32);
    if (get_lane_index() == 0 && has_masked) atomicOr(&block_mask.get_word(block).y, 1u << block % 32);
  }
  __syncthreads();

  bool is_row_noncontiguous = false;
  if (thread < params.tile_row_count) {
    const Interval column_range{smem.begins[thread], smem.ends[thread]};
    BlockMask::get_column_ranges(params, batch, head, tile)[thread] = column_range;
    is_row_noncontiguous = smem.unmasked_counts[thread] != int64_t(head_count) * column_range.size();
    atomicMin(&smem.bounding_range.begin, column_range.begin),
        atomicMax(&smem.bounding_range.end, column_range.end);
  }
  for (int word = words.begin + thread; word < words.end; word += kThreadCount)
    atomicAdd(&smem.count, __popc(__ldcg(&block_mask.get_word(32 * word).x)));
  const bool is_noncontiguous = __syncthreads_or(is_row_noncontiguous);
  if (thread == 0) block_mask.write_header(smem.count, is_noncontiguous, smem.bounding_range);
}

}  // namespace jax_flash
