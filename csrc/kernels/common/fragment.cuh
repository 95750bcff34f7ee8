// Register fragments in the tensor cores' layout, in which a warp holds 16 rows.
//
// Each thread holds two rows: `lane / 4` (`thread_row` 0) and `lane / 4 + 8` (`thread_row` 1). In each group
// of 8 columns it holds two adjacent columns, starting at `2 * (lane % 4)`.
#pragma once

#include "common/convert.cuh"
#include "common/fp8.cuh"

namespace jax_flash {

// Returns the index of one of the thread's two rows, among the 64 rows of its warpgroup.
INLINE int get_fragment_row(int thread_row) {
  return get_warpgroup_thread_index() / 32 * 16 + get_lane_index() / 4 + 8 * thread_row;
}
INLINE int get_fragment_column(int column_group) { return 8 * column_group + 2 * (get_lane_index() % 4); }

// A thread's part of a float32 MMA accumulator. Element `i` is in row `i / 2 % 2` and column group `i / 4`.
template <int kColumns>
struct Accumulator {
  static constexpr int kSize = kColumns / 2, kColumnGroupCount = kColumns / 8, kRowSize = kSize / 2;
  float values[kSize];

  // Returns element `i` of the thread's part of `thread_row`.
  INLINE float& at(int thread_row, int i) { return values[i / 2 * 4 + 2 * thread_row + i % 2]; }

  template <int kCount>
  INLINE Accumulator<kCount>& get_first_columns() {
    static_assert(kCount <= kColumns);
    return *reinterpret_cast<Accumulator<kCount>*>(this);
  }

  INLINE void clear() {
    UNROLL
    for (int i = 0; i < kSize; ++i) values[i] = 0;
  }

  INLINE void scale_rows(const float (&scales)[2]) {
    UNROLL
    for (int i = 0; i < kSize; ++i) values[i] *= scales[i / 2 % 2];
  }

  // Sets the columns of `thread_row` outside `unmasked` to `fill`. Testing constant bits takes half the
  // instructions of comparing each column index.
  INLINE void mask_row(int thread_row, Interval unmasked, float fill) {
    const auto count_thread_columns_below = [](int column) INLINE_LAMBDA {
      const int shifted = clamp(column - get_fragment_column(0), 0, kColumns);
      return shifted / 8 * 2 + min(shifted % 8, 2);
    };
    const int begin = count_thread_columns_below(unmasked.begin),
              end = count_thread_columns_below(unmasked.end);
    UNROLL
    for (int base = 0; base < kRowSize; base += 32) {
      const uint32_t unmasked_bits = make_low_bit_mask(end - base) & ~make_low_bit_mask(begin - base);
      UNROLL
      for (int bit = 0; bit < 32; ++bit) {
        if (base + bit < kRowSize && !(unmasked_bits & 1u << bit)) at(thread_row, base + bit) = fill;
      }
    }
  }
};

// One value for each accumulator column that the thread holds.
template <int kColumns>
struct ColumnValues {
  float values[kColumns / 4];

  // The loads are volatile so that they issue here. At the point of use, wgmma saturates shared memory.
  INLINE void load(const float* smem) {
    UNROLL
    for (int column_group = 0; column_group < kColumns / 8; ++column_group) {
      asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                   : "=f"(values[2 * column_group]), "=f"(values[2 * column_group + 1])
                   : "r"(get_smem_address(smem + get_fragment_column(0)) + 32 * column_group));
    }
  }

  // Returns the value for the column of accumulator element `i`.
  INLINE float get_for_element(int i) const { return values[i / 4 * 2 + i % 2]; }
};

// A fragment rounded to 16 bits, in the layout of an MMA's A operand.
template <class T, int kColumns>
struct PackedFragment {
  uint32_t registers[kColumns / 4];

  INLINE void assign(const Accumulator<kColumns>& source) {
    UNROLL
    for (int i = 0; i < kColumns / 4; ++i)
      registers[i] = pack_pair<T>(source.values[2 * i], source.values[2 * i + 1]);
  }

  // Loads the thread's part of one row from global memory. Columns from `columns` on are zero.
  INLINE void load_row(int thread_row, const void* row, int columns) {
    const uint32_t* const lane_source = static_cast<const uint32_t*>(row) + get_lane_index() % 4;
    UNROLL
    for (int column_group = 0; column_group < kColumns / 8; ++column_group)
      registers[2 * column_group + thread_row] =
          8 * column_group < columns ? __ldg(lane_source + 4 * column_group) : 0;
  }

  INLINE const uint32_t* get_k_slice(int k) const { return registers + 4 * k; }
};

// In FP8, the MMA treats the four values of a register as adjacent along K, although they come from two
// column groups. The B operand must have K permuted in the same way: see transpose_values.cuh.
template <int kColumns>
struct PackedFragment<float8, kColumns> {
  uint32_t registers[kColumns / 8];  // Each holds four values.

  INLINE void assign(const Accumulator<kColumns>& source) {
    UNROLL
    for (int i = 0; i < kColumns / 8; ++i) {
      const float* v = source.values + i / 2 * 8 + i % 2 * 2;
      registers[i] = pack_fp8(v[0], v[1], v[4], v[5]);
    }
  }

  INLINE const uint32_t* get_k_slice(int k) const { return registers + 4 * k; }
};

// Keeps the compiler from moving accesses to `fragment` across an asynchronous wgmma, as CUTLASS's
// `warpgroup_fence_operand` does.
template <int kColumns>
INLINE void fence_operand(Accumulator<kColumns>& fragment) {
  UNROLL
  for (int i = 0; i < kColumns / 2; ++i) asm volatile("" : "+f"(fragment.values[i])::"memory");
}

template <class T, int kColumns>
INLINE void fence_operand(PackedFragment<T, kColumns>& fragment) {
  UNROLL
  for (int i = 0; i < sizeof(fragment) / 4; ++i) asm volatile("" : "+r"(fragment.registers[i])::"memory");
}

// `ldmatrix.x4`: loads four 8 x 8 matrices of 16-bit values. Each lane supplies the `address` of one row.
template <bool kTranspose = false>
INLINE void load_matrices(uint32_t* registers, uint32_t address) {
  static constexpr char kNoSuffix[] = "", kTransposed[] = ".trans";
  asm volatile("ldmatrix.sync.aligned.m8n8.x4%5.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
               : "r"(address), "C"(kTranspose ? kTransposed : kNoSuffix)
               : "memory");
}

}  // namespace jax_flash
