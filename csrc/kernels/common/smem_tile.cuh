// Swizzled shared-memory tiles, and their wgmma descriptors.
#pragma once

#include "common/convert.cuh"
#include "common/fragment.cuh"

namespace jax_flash {

// Returns a wgmma matrix descriptor for the 128-byte swizzle. Its low word, `word + increment`, holds the
// start address in bits 0 to 15 and the stride between swizzle atoms in bits 16 to 31, both in units of 16
// bytes.
INLINE uint64_t make_descriptor(uint32_t word, uint32_t increment) {
  constexpr uint32_t kSwizzle128 = 1 << 30, kEightRows = 1024 / 16;
  uint64_t descriptor;
  // Inline PTX keeps the compiler from doing this addition in 64 bits.
  asm volatile("{ .reg .b32 low; add.u32 low, %1, %2; mov.b64 %0, {low, %3}; }"
               : "=l"(descriptor)
               : "r"(word), "r"(increment), "n"(kSwizzle128 | kEightRows));
  return descriptor;
}

// A tile as a wgmma operand. With kIsMnMajor, K runs along the tile's rows; otherwise along its columns.
template <class T, int kSwizzleAtomBytes, bool kIsMnMajor>
struct SmemOperand {
  using Element = T;
  static constexpr int kTranspose = kIsMnMajor;
  uint32_t start;  // in units of 16 bytes

  // Returns the descriptor for the k-th 32 bytes along K.
  INLINE uint64_t get_k_slice(int k) const {
    const uint32_t bytes = kIsMnMajor ? k * 2048 : k / 4 * kSwizzleAtomBytes + k % 4 * 32;
    return make_descriptor(start, (kSwizzleAtomBytes / 16 << 16) + bytes / 16);
  }
};

// A row-major matrix in the layout that TMA writes and the tensor cores read. It is divided into swizzle
// atoms, which are 128 bytes wide. Within an atom, the index of each 16-byte chunk is XORed with `row % 8`,
// which avoids bank conflicts along a column.
template <class T, int kRows, int kColumns>
struct alignas(1024) SharedTile {
  using Element = T;
  static constexpr int kSwizzleAtomColumns = 128 / sizeof(T),
                       kSwizzleAtomCount = ceil_div(kColumns, kSwizzleAtomColumns);
  static constexpr int kSwizzleAtomBytes = kRows * 128;
  uint8_t atoms[kSwizzleAtomCount][kRows][128];

  // Returns the operand that starts at `row` and is contracted along the tile's columns.
  INLINE SmemOperand<T, kSwizzleAtomBytes, false> get_k_major_operand(uint32_t row = 0) const {
    return {get_descriptor_start() + row * 8};
  }

  // Returns the operand that starts at `column` and is contracted along the tile's rows.
  INLINE SmemOperand<T, kSwizzleAtomBytes, true> get_mn_major_operand(uint32_t column = 0) const {
    return {get_descriptor_start() + column / kSwizzleAtomColumns * (kSwizzleAtomBytes / 16) +
            column % kSwizzleAtomColumns / 8};
  }

  // Stores a warpgroup's fragment to the 64 rows that start at `row`.
  template <int kPackedColumns>
  INLINE void store(int row, const PackedFragment<T, kPackedColumns>& source) {
    UNROLL
    for (int k = 0; k < kPackedColumns / 16; ++k) {
      const uint32_t* registers = source.get_k_slice(k);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       get_fragment_address(row, k)),
                   "r"(registers[0]), "r"(registers[1]), "r"(registers[2]), "r"(registers[3])
                   : "memory");
    }
  }

  template <int kPackedColumns>
  INLINE void load(int row, PackedFragment<T, kPackedColumns>& target) const {
    UNROLL
    for (int k = 0; k < kPackedColumns / 16; ++k)
      load_matrices(target.registers + 4 * k, get_fragment_address(row, k));
  }

  // Loads columns [16 * k, 16 * k + 16) of the first 64 rows as a float32 fragment.
  INLINE void load_columns(int k, Accumulator<16>& target) const {
    uint32_t registers[4];
    if constexpr (sizeof(T) == 2) load_matrices(registers, get_fragment_address(0, k));
    UNROLL
    for (int i = 0; i < 4; ++i) {
      float2 pair;
      if constexpr (sizeof(T) == 2) {
        pair = unpack_pair<T>(registers[i]);
      } else {
        pair = *reinterpret_cast<const float2*>(
            at(get_fragment_row(i % 2), 4 * get_fragment_column(2 * k + i / 2)));
      }
      target.values[2 * i] = pair.x, target.values[2 * i + 1] = pair.y;
    }
  }

  // Loads rows [16 * k, 16 * k + 16) of the 16 columns from `column` on, transposed, as a warp's float32
  // fragment.
  INLINE void load_rows(int k, int column, Accumulator<16>& target) const {
    if constexpr (sizeof(T) == 2) {
      uint32_t registers[4];
      const uint32_t first_address = get_smem_address(
          at(get_lane_index() / 16 * 8 + get_lane_index() % 8, 2 * column + get_lane_index() / 8 % 2 * 16));
      load_matrices<true>(registers, first_address + 16 * 128 * k);
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_pair<T>(registers[i]);
        target.values[2 * i] = pair.x, target.values[2 * i + 1] = pair.y;
      }
    } else {
      UNROLL
      for (int i = 0; i < 8; ++i) {
        const uint8_t* const first_address =
            at(get_fragment_column(0) + i % 2, 4 * (column + get_lane_index() / 4 + i / 2 % 2 * 8));
        target.values[i] = *reinterpret_cast<const float*>(first_address + 8 * 128 * (2 * k + i / 4));
      }
    }
  }

  // Returns the swizzled address of `byte` in `row`.
  INLINE uint8_t* at(uint32_t row, uint32_t byte) const {
    return const_cast<uint8_t*>(&atoms[byte / 128][row][byte % 128 ^ row % 8 * 16]);
  }

 private:
  // A descriptor has 18 address bits. The CTA's rank in its cluster is stored above them, and is dropped.
  INLINE uint32_t get_descriptor_start() const { return get_smem_address(this) % (1 << 18) / 16; }

  // Returns the lane's `ldmatrix` or `stmatrix` address for columns [16 * k, 16 * k + 16) of its warp's rows.
  INLINE uint32_t get_fragment_address(int first_row, int k) const {
    const int row = first_row + get_warpgroup_thread_index() / 32 * 16 + get_lane_index() % 16;
    const uint32_t first_slice_address =
        get_smem_address(this) + row * 128 + (get_lane_index() / 16 ^ get_lane_index() % 8) * 16;
    return (first_slice_address ^ k % 4 * 32) + k / 4 * kSwizzleAtomBytes;
  }
};

}  // namespace jax_flash
