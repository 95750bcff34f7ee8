// Stores accumulator fragments to global memory so that every store instruction fills complete sectors.
#pragma once

#include "common/convert.cuh"
#include "common/fragment.cuh"

namespace jax_flash {

template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t words[kCount];
};

// Transposes words among the four lanes of a quad. A lane passes its two columns from each of
// kColumnGroupCount column groups, and receives the same number of adjacent words of that row.
template <int kColumnGroupCount>
struct ShuffleTransposer {
  INLINE Words<kColumnGroupCount> transpose_quad(Words<kColumnGroupCount> vector) const {
    uint32_t (&words)[kColumnGroupCount] = vector.words;
    const auto exchange = [](uint32_t& low, uint32_t& high, int distance) INLINE_LAMBDA {
      const bool is_upper = get_lane_index() & distance;
      const uint32_t received = __shfl_xor_sync(kAllLanes, is_upper ? low : high, distance);
      low = is_upper ? received : low, high = is_upper ? high : received;
    };
    if constexpr (kColumnGroupCount == 4) {
      exchange(words[0], words[1], 1), exchange(words[2], words[3], 1);
      exchange(words[0], words[2], 2), exchange(words[1], words[3], 2);
    } else {
      exchange(words[0], words[1], 1);
      for (uint32_t& word : words)
        word = __shfl_sync(kAllLanes, word, get_lane_index() % 2 * 2 + get_lane_index() / 2 % 2, 4);
    }
    return vector;
  }
};

// The same transpose in fewer instructions, through `stmatrix` and a per-warp shared-memory buffer.
template <int kColumnGroupCount>
struct alignas(16) StmatrixTransposer {
  uint8_t scratch[8][16 * kColumnGroupCount];

  INLINE uint8_t* get_swizzled_address(int row, int byte) {
    return &scratch[row][byte ^ row * kColumnGroupCount / 8 * 16];
  }

  INLINE Words<kColumnGroupCount> transpose_quad(const Words<kColumnGroupCount>& vector) {
    const uint32_t address = get_smem_address(
        get_swizzled_address(get_lane_index() % 8, get_lane_index() / 8 % kColumnGroupCount * 16));
    __syncwarp();
    if constexpr (kColumnGroupCount == 4) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                   "r"(vector.words[0]), "r"(vector.words[1]), "r"(vector.words[2]), "r"(vector.words[3])
                   : "memory");
    } else {
      asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(address),
                   "r"(vector.words[0]), "r"(vector.words[1])
                   : "memory");
    }
    __syncwarp();
    return *reinterpret_cast<const Words<kColumnGroupCount>*>(
        get_swizzled_address(get_lane_index() / 4, get_lane_index() % 4 * sizeof vector));
  }
};

// Each warp needs its own RowWriter. In global memory, consecutive sets of kColumnGroupCount column groups
// start kSpacing times their width apart.
template <int kColumnGroupCount, int kSpacing = 1, bool kUsesStmatrix = kHasStmatrix>
struct RowWriter : conditional_t<kUsesStmatrix, StmatrixTransposer<kColumnGroupCount>,
                                 ShuffleTransposer<kColumnGroupCount>> {
  static_assert(kColumnGroupCount == 2 || kColumnGroupCount == 4);

  // Writes the first `columns` columns of `source * scales` to `rows`. A null row is skipped.
  template <class T, int kColumns>
  INLINE void write(const Accumulator<kColumns>& source, const float (&scales)[2], T* const (&rows)[2],
                    int columns = kColumns) {
    constexpr int kVectorCount = ceil_div(kColumns, 8 * kColumnGroupCount);
    const int column = get_lane_index() % 4 * 2 * kColumnGroupCount;
    UNROLL
    for (int thread_row = 0; thread_row < 2; ++thread_row) {
      Words<kColumnGroupCount> vectors[kVectorCount] = {};
      UNROLL
      for (int column_group = 0; column_group < kColumns / 8; ++column_group) {
        const float* pair = source.values + 4 * column_group + 2 * thread_row;
        vectors[column_group / kColumnGroupCount].words[column_group % kColumnGroupCount] =
            pack_pair<T>(pair[0] * scales[thread_row], pair[1] * scales[thread_row]);
      }
      UNROLL
      for (int i = 0; i < kVectorCount; ++i) vectors[i] = this->transpose_quad(vectors[i]);
      UNROLL
      for (int i = 0; i < kVectorCount; ++i) {
        const int first_column = 8 * kColumnGroupCount * kSpacing * i;
        if (rows[thread_row] &&
            (first_column + 8 * kColumnGroupCount <= columns || first_column + column < columns))
          *reinterpret_cast<Words<kColumnGroupCount>*>(rows[thread_row] + first_column + column) = vectors[i];
      }
    }
  }

  // Like `write`, but also writes one byte per element to `bytes`. `pack_bytes(low, high, word)` shifts the
  // bytes of two elements into `word`. Both rows are written 32 columns at a time, which frees their
  // registers earliest.
  template <class T, int kColumns, class PackBytes>
  INLINE void write_with_bytes(const Accumulator<kColumns>& source, const float (&scales)[2], T* values,
                               int8_t* bytes, const int64_t (&offsets)[2], const bool (&is_valid)[2],
                               PackBytes pack_bytes) {
    static_assert(kColumnGroupCount == 4 && kSpacing == 1);
    const int column = get_lane_index() % 4 * 8;
    UNROLL
    for (int first_column = 0; first_column < kColumns; first_column += 32) {
      // Each word of `row_bytes` holds two bytes of row 0 below two bytes of row 1.
      Words<4> rows[2] = {}, row_bytes = {};
      UNROLL
      for (int column_group = 0; column_group < 4 && first_column + 8 * column_group < kColumns;
           ++column_group) {
        UNROLL
        for (int thread_row = 1; thread_row >= 0; --thread_row) {
          const float* const pair = source.values + first_column / 2 + 4 * column_group + 2 * thread_row;
          const float low = pair[0] * scales[thread_row], high = pair[1] * scales[thread_row];
          rows[thread_row].words[column_group] = pack_pair<T>(low, high);
          row_bytes.words[column_group] = pack_bytes(low, high, row_bytes.words[column_group]);
        }
      }
      rows[0] = this->transpose_quad(rows[0]), rows[1] = this->transpose_quad(rows[1]);
      const auto [a, b, c, d] = this->transpose_quad(row_bytes).words;
      UNROLL
      for (int thread_row = 0; thread_row < 2; ++thread_row) {
        if (!is_valid[thread_row] || (first_column + 32 > kColumns && first_column + column >= kColumns))
          continue;
        const uint32_t selector = thread_row ? 0x7632 : 0x5410;
        *reinterpret_cast<Words<4>*>(values + offsets[thread_row] + column + first_column) = rows[thread_row];
        *reinterpret_cast<uint2*>(bytes + offsets[thread_row] + column + first_column) = {
            __byte_perm(a, b, selector), __byte_perm(c, d, selector)};
      }
    }
  }

  // float32 needs no transpose, since a quad's eight columns already fill a sector.
  template <int kColumns>
  INLINE void write(const Accumulator<kColumns>& source, const float (&scales)[2], float* const (&rows)[2],
                    int columns = kColumns) {
    static_assert(kSpacing == 1);
    UNROLL
    for (int i = 0; i < source.kSize; i += 2) {
      const int thread_row = i / 2 % 2, column = get_fragment_column(i / 4);
      if (!rows[thread_row] || column >= columns) continue;
      *reinterpret_cast<float2*>(rows[thread_row] + column) = {source.values[i] * scales[thread_row],
                                                               source.values[i + 1] * scales[thread_row]};
    }
  }
};

}  // namespace jax_flash
