// Copies from global memory into a SharedTile with `cp.async`, using all threads of the CTA.
#pragma once

#include "arch/sm80/cp_async.cuh"
#include "common/smem_tile.cuh"

namespace jax_flash {

// Eight threads copy 128 bytes of one row, so one pass covers kRowsPerPass rows.
template <int kThreadCount>
struct TileCopy {
  static constexpr int kRowsPerPass = kThreadCount / 8;

  static INLINE int get_row(int pass) { return pass * kRowsPerPass + get_thread_index() / 8; }

  // `get_source_row(pass)` returns the row of `source` that goes to tile row `get_row(pass)`, or a negative
  // value for zeros. Columns from `columns` up to the MMA's K alignment are zeroed. Passes past `rows` are
  // skipped.
  template <class T, int kRows, int kColumns, class Index>
  static INLINE void copy_async(SharedTile<T, kRows, kColumns>& tile, const T* source, int stride,
                                Index get_source_row, int columns = kColumns, int rows = kRows) {
    constexpr int kSwizzleAtomColumns = 128 / sizeof(T), kPaddedColumns = round_up(kColumns, 32 / sizeof(T));
    const int thread_column = get_thread_index() % 8 * (kSwizzleAtomColumns / 8);
    if (kPaddedColumns < kSwizzleAtomColumns && thread_column >= kPaddedColumns) return;
    const uint32_t stride_bytes = stride * sizeof(T);
    const uint8_t* thread_source = reinterpret_cast<const uint8_t*>(source + thread_column);
    asm volatile("" : "+l"(thread_source));  // Makes each row's address one multiply-add.
    const uint32_t target = get_smem_address(tile.at(get_row(0), get_thread_index() % 8 * 16));
    UNROLL
    for (int pass = 0; pass < ceil_div(rows, kRowsPerPass); ++pass) {
      if ((pass + 1) * kRowsPerPass > kRows && get_row(pass) >= kRows) break;
      const int source_row = get_source_row(pass);
      const T* const row_start =
          reinterpret_cast<const T*>(thread_source + uint64_t(uint32_t(source_row)) * stride_bytes);
      UNROLL
      for (int column = 0; column < kPaddedColumns; column += kSwizzleAtomColumns) {
        if (column + kSwizzleAtomColumns > kPaddedColumns && column + thread_column >= kPaddedColumns) break;
        cp_async_zfill(
            target + pass * kRowsPerPass * 128 + column / kSwizzleAtomColumns * tile.kSwizzleAtomBytes,
            row_start + column, source_row >= 0 && column + thread_column < columns);
      }
    }
  }

  // Copies consecutive rows of `source`, starting at `first`. Rows from `end` on are zeroed.
  template <class T, int kRows, int kColumns>
  static INLINE void copy_rows_async(SharedTile<T, kRows, kColumns>& tile, const T* source, int stride,
                                     int first, int end, int columns = kColumns) {
    const auto get_source_row = [&](int pass) INLINE_LAMBDA {
      return first + get_row(pass) < end ? first + get_row(pass) : -1;
    };
    copy_async(tile, source, stride, get_source_row, columns);
  }

 private:
  static INLINE uint32_t get_thread_index() {
    const uint32_t index = prevent_hoisting(threadIdx.x);
    __builtin_assume(index < kThreadCount);
    return index;
  }
};

}  // namespace jax_flash
