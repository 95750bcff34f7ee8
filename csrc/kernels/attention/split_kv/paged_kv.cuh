// Loads rows of a paged KV cache into shared memory as 16-bit values. A warp copies its rows with `cp.async`,
// which supports every page size. It then upcasts FP8 rows in place, and applies RoPE to unrotated keys.
#pragma once

#include "arch/sm80/cp_async.cuh"
#include "attention/split_kv/work_tile.cuh"
#include "common/convert.cuh"
#include "common/smem_tile.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// Returns `key / page_size`, by multiplying with the reciprocal from `compute_fast_divisor` in call.py.
INLINE uint32_t get_page_index(const Params& params, uint32_t key) {
  return __umulhi(4 * key, params.page_reciprocal) >> params.page_shift;
}

// The page-table lookup of one lane's key. It starts one block early, because a global load returns only
// after the `cp.async` copies that precede it.
struct PageLookup {
  int key;  // It is negative if the key must not be read.
  uint32_t page;

  // Without kPaged, the keys are contiguous and there is no page table.
  static INLINE PageLookup start(const Params& params, int batch, int key, int end) {
    if (key >= end) return {-1, 0};
    if (!kPaged) return {key, 0};
    const int* const pages =
        params.page_table + int64_t(params.page_table_batch(batch)) * params.max_page_count;
    return {key, uint32_t(__ldg(pages + get_page_index(params, key)))};
  }

  // Returns the key's token index in the cache layer, or -1 for a row of zeros. It flags an invalid page id.
  INLINE int get_token_index(const Params& params, int batch) const {
    if (!kPaged || key < 0) return key;
    if (page < params.page_count) return (page - get_page_index(params, key)) * params.page_size + key;
    get_sequence_info(params, batch).has_invalid_page = true;
    return -1;
  }
};

// A warp's kRows rows of a K or V tile, starting at a multiple of 8. Eight lanes copy 128 stored bytes of a
// row.
template <class Stored, int kRows, int kColumns, class Tile>
struct WarpKvRows {
  using ComputeType = Tile::Element;
  static constexpr int kUpcastRatio = 2 / sizeof(Stored), kBytes = kColumns * sizeof(Stored);
  static constexpr int kPaddedBytes = round_up(kColumns, 16) * sizeof(Stored);
  Tile& tile;
  int first_row;

  // Lane `r` supplies `index`, the source row of tile row `r`. Source rows are `stride` elements apart.
  INLINE void copy_async(const Stored* rows, int stride, int index) const {
    const uint8_t* const lane_source = reinterpret_cast<const uint8_t*>(rows) + get_lane_byte_offset();
    const uint32_t copy_target = get_smem_offset(get_lane_byte_offset());
    UNROLL
    for (int pass = 0; pass < kRows / 4; ++pass) {
      const int row = shuffle_from_lane(index, 4 * pass + get_lane_index() / 8);
      const uint8_t* const source = lane_source + uint64_t(uint32_t(row)) * uint32_t(stride * sizeof(Stored));
      UNROLL
      for (int byte = 0; byte < kPaddedBytes; byte += 128) {
        if (is_in_row(byte, kPaddedBytes))
          cp_async_zfill<kReadOnce>(advance_smem_offset(copy_target, pass, byte), source + byte,
                                    row >= 0 && is_in_row(byte, kBytes));
      }
    }
  }

  // Call this after the thread's own copies have completed. 128 FP8 bytes arrive in the first of the two
  // swizzle atoms that they fill after the upcast.
  INLINE void upcast_in_place() const {
    if constexpr (kUpcastRatio == 1) return;
    // Half of a row's lanes store their odd chunk first, so that all eight access different banks.
    const bool stores_odd_chunk_first = get_lane_index() / 4 % 2;
    const uint32_t copy_target = get_smem_offset(get_lane_byte_offset()),
                   upcast_target = get_smem_offset(2 * get_lane_byte_offset() + 16 * stores_odd_chunk_first);
    // With 256 columns, unrolling this loop would make the decode kernel spill.
    _Pragma("unroll (kValueDim == 256 ? 1 : 4)") for (int byte = 0; byte < kPaddedBytes; byte += 128) {
      NO_UNROLL
      for (int rows = 0; rows < kRows; rows += 8) {
        uint4 chunks[2];
        UNROLL
        for (int pass = 0; pass < 2; ++pass)
          chunks[pass] = get_chunk(advance_smem_offset(copy_target, pass, byte) + 128 * rows);
        __syncwarp();
        if (!is_in_row(byte, kPaddedBytes)) continue;
        UNROLL
        for (int pass = 0; pass < 2; ++pass) {
          const auto [a, b, c, d] = chunks[pass];
          get_chunk(advance_smem_offset(upcast_target, pass, byte) + 128 * rows) =
              upcast_fp8x8(stores_odd_chunk_first ? c : a, stores_odd_chunk_first ? d : b);
          get_chunk(advance_smem_offset(upcast_target ^ 16, pass, byte) + 128 * rows) =
              upcast_fp8x8(stores_odd_chunk_first ? a : c, stores_odd_chunk_first ? b : d);
        }
      }
    }
  }

  // Each lane rotates two column pairs per row. A phase is a 32-bit fraction of a revolution, as in rope.py.
  INLINE void apply_rope(const Params& params, int first_key) const {
    if constexpr (kRopeDim == 0) return;
    __syncwarp();
    NO_UNROLL
    for (int word = get_lane_index(); word < kRopeDim / 4; word += 32) {
      const uint32_t frequencies[] = {
          uint32_t(params.rope_frequencies[kInterleaved ? word : 2 * word]),
          uint32_t(params.rope_frequencies[kInterleaved ? word + kRopeDim / 4 : 2 * word + 1])};
      const auto rotate = [&](float& x, float& y, uint32_t phase) INLINE_LAMBDA {
        float sine, cosine;
        __sincosf(int(phase) * (6.283185307f * 0x1p-32f), &sine, &cosine);
        const float rotated = x * cosine - y * sine;
        y = y * cosine + x * sine, x = rotated;
      };
      _Pragma("unroll 2") for (int row = 0; row < kRows; ++row) {
        uint32_t& first = *reinterpret_cast<uint32_t*>(tile.at(first_row + row, 4 * word));
        uint32_t& second = *reinterpret_cast<uint32_t*>(tile.at(first_row + row, 4 * word + kRopeDim));
        float2 a = unpack_pair<ComputeType>(first), b = unpack_pair<ComputeType>(second);
        rotate(a.x, kInterleaved ? a.y : b.x, frequencies[0] * (first_key + row));
        rotate(kInterleaved ? b.x : a.y, b.y, frequencies[1] * (first_key + row));
        first = pack_pair<ComputeType>(a.x, a.y), second = pack_pair<ComputeType>(b.x, b.y);
      }
    }
  }

 private:
  static INLINE int get_lane_byte_offset() { return 16 * (get_lane_index() % 8); }
  static INLINE bool is_in_row(int byte, int end) {
    return byte + 128 <= end || byte + get_lane_byte_offset() < end;
  }
  static INLINE uint4& get_chunk(uint32_t address) {
    return *static_cast<uint4*>(__cvta_shared_to_generic(address));
  }

  static INLINE uint4 upcast_fp8x8(uint32_t a, uint32_t b) {
    const uint2 low = upcast_fp8x4<Stored, ComputeType>(a), high = upcast_fp8x4<Stored, ComputeType>(b);
    return {low.x, low.y, high.x, high.y};
  }

  // Returns the address of `byte` in the lane's first row. If hoisted, each pass's address would take a
  // register.
  INLINE uint32_t get_smem_offset(int byte) const {
    return prevent_hoisting(get_smem_address(tile.at(get_lane_index() / 8, byte)) + 128 * first_row);
  }

  // Converts an address for pass 0 and the first 128 stored bytes into the one for `pass` and `byte`.
  static INLINE uint32_t advance_smem_offset(uint32_t address, int pass, int byte) {
    return (address ^ pass % 2 * 64) + 512 * pass + byte / 128 * kUpcastRatio * Tile::kSwizzleAtomBytes;
  }
};

// One KV head of one sequence, in a paged cache or in dense arrays. Every kernel that loads K and V with
// `cp.async` does so through this class.
class PagedKv {
 public:
  // `head` is any query head of the KV head's GQA group.
  INLINE PagedKv(const Params& params, const SequenceInfo& sequence, int head)
      : k_(params.k + get_first_row(params, sequence.first_key, head) * kHeadDim),
        v_(params.v + get_first_row(params, sequence.first_value, head) * kValueDim) {}

  // Starts the page lookups of a warp that loads the kKeyCount keys from `first_key` on.
  template <int kKeyCount>
  static INLINE PageLookup start_lookup(const Params& params, int batch, int first_key, int end) {
    return PageLookup::start(params, batch, first_key + get_lane_index() % kKeyCount, end);
  }

  // These start copies into a WarpKvRows. `token_index` is the result of the lane's lookup.
  template <class Rows>
  INLINE void copy_keys(const Params& params, const Rows& rows, int token_index) const {
    rows.copy_async(k_, get_head_count(params) * kHeadDim, token_index);
  }

  template <class Rows>
  INLINE void copy_values(const Params& params, const Rows& rows, int token_index,
                          int first_column = 0) const {
    rows.copy_async(v_ + first_column, get_head_count(params) * kValueDim, token_index);
  }

 private:
  static INLINE int get_head_count(const Params& params) { return kIsMla ? 1 : params.kv_head_count; }

  static INLINE int64_t get_first_row(const Params& params, int first_token, int head) {
    const int kv_head = kIsMla ? 0 : uint32_t(head) / params.gqa_group_size;
    return int64_t(first_token) * get_head_count(params) + kv_head;
  }

  const Stored *k_, *v_;
};

}  // namespace jax_flash
