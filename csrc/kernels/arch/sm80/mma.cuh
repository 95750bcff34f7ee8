// Warp-level MMAs (`mma.sync`), on operands that the warp loads into registers with `ldmatrix`.
//
// Shared memory is read in MMA tiles of 16 rows by 32 bytes. MN is an operand's non-contracted axis.
#pragma once

#include "common/convert.cuh"
#include "common/smem_tile.cuh"

namespace jax_flash {

// accumulator[16 x 8] += A[16 x K] @ B[K x 8], where K spans 32 bytes.
template <class T>
INLINE void issue_mma(float* accumulator, const uint32_t* a, const uint32_t* b) {
  if constexpr (sizeof(T) == 1 && !kHasFp8Mma) {
    // Emulates FP8 in float16. A and B get the same permutation of K, and the compiler merges repeated
    // conversions.
    UNROLL
    for (int k_half = 0; k_half < 2; ++k_half) {
      const uint2 upper = upcast_fp8x4<T, float16>(a[2 * k_half]),
                  lower = upcast_fp8x4<T, float16>(a[2 * k_half + 1]);
      const uint2 b_registers = upcast_fp8x4<T, float16>(b[k_half]);
      const uint32_t a_float16[] = {upper.x, lower.x, upper.y, lower.y},
                     b_float16[] = {b_registers.x, b_registers.y};
      issue_mma<float16>(accumulator, a_float16, b_float16);
    }
  } else {
    static constexpr char kBfloat16[] = "k16.row.col.f32.bf16.bf16", kFloat16[] = "k16.row.col.f32.f16.f16",
                          kFloat8[] = "k32.row.col.f32.e4m3.e4m3";
    asm("mma.sync.aligned.m16n8%10.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(accumulator[0]), "+f"(accumulator[1]), "+f"(accumulator[2]), "+f"(accumulator[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]),
          "C"(is_same_v<T, bfloat16>  ? kBfloat16
              : is_same_v<T, float16> ? kFloat16
                                      : kFloat8));
  }
}

// Selects a warp's MMA tiles along MN: sets of kAdjacentCount adjacent tiles that start kPitch tiles apart.
template <int kPitch = 1, int kAdjacentCount = 1, int kFirst = 0>
struct MmaTileSpacing {
  static constexpr int get_tile_index(int n) {
    return kFirst + n / kAdjacentCount * kPitch + n % kAdjacentCount;
  }
};

// Loads part of a SharedTile as an MMA operand. With kIsMnMajor, MN runs along the tile's columns.
//
// Column offsets are applied by XOR. The index of the first column tile must therefore share no bit with the
// offset of any other column tile.
template <class Tile, bool kIsMnMajor, class Spacing = MmaTileSpacing<>>
class SmemFragmentLoader {
 public:
  using Element = Tile::Element;

  INLINE explicit SmemFragmentLoader(const Tile& tile, uint32_t first_mn_tile = 0,
                                     uint32_t first_k_slice = 0) {
    const uint32_t row = kIsMnMajor ? first_k_slice : first_mn_tile,
                   column = kIsMnMajor ? first_mn_tile : first_k_slice;
    base_address_ =
        get_smem_address(&tile) + row * 16 * 128 + column / 4 * Tile::kSwizzleAtomBytes + column % 4 * 32;
  }

  // Returns the lane's `ldmatrix` address in the first MMA tile. A and B need different register orders.
  template <bool kIsOperandB>
  INLINE uint32_t get_lane_address() const {
    constexpr bool kRowsVaryFirst = kIsOperandB == kIsMnMajor;
    const uint32_t lane_row = kRowsVaryFirst ? get_lane_index() % 16
                                             : get_lane_index() % 8 + get_lane_index() / 16 * 8,
                   lane_chunk = kRowsVaryFirst ? get_lane_index() / 16 : get_lane_index() / 8 % 2;
    return base_address_ + lane_row * 128 ^ (lane_chunk ^ get_lane_index() % 8) * 16;
  }

  // Loads the n-th 16 indices along MN, for the k-th 32 bytes along K.
  static INLINE void load(uint32_t (&words)[4], uint32_t lane_address, int n, int k) {
    const int row = kIsMnMajor ? k : Spacing::get_tile_index(n),
              column = kIsMnMajor ? Spacing::get_tile_index(n) : k;
    load_matrices<kIsMnMajor>(
        words, (lane_address ^ column % 4 * 32) + column / 4 * Tile::kSwizzleAtomBytes + row * 16 * 128);
  }

 private:
  uint32_t base_address_;
};

// result[m] += a[m] @ b, over kShapeK elements. `a` is a SmemFragmentLoader or an array of PackedFragment. A
// non-zero kWidth limits the MMA to that many columns of `result`.
template <int kShapeK, int kWidth = 0, int kMTileCount, int kColumns, class A, class B>
INLINE void accumulate_mma(Accumulator<kColumns> (&result)[kMTileCount], const A& a, B b) {
  using Element = B::Element;
  constexpr bool kInRegisters = requires { a[0].registers; };
  uint32_t a_address = 0, b_address = prevent_hoisting(b.template get_lane_address<true>());
  if constexpr (!kInRegisters) a_address = prevent_hoisting(a.template get_lane_address<false>());
  constexpr int kColumnGroupCount = (kWidth ? kWidth : kColumns) / 8;
  UNROLL
  for (int k = 0; k < ceil_div(kShapeK * sizeof(Element), 32); ++k) {
    uint32_t a_registers[kMTileCount][4], b_registers[4];
    UNROLL
    for (int m = 0; m < kMTileCount; ++m) {
      if constexpr (kInRegisters) {
        for (int i = 0; i < 4; ++i) a_registers[m][i] = a[m].get_k_slice(k)[i];
      } else {
        A::load(a_registers[m], a_address, m, k);
      }
    }
    UNROLL
    for (int column_group = 0; column_group < kColumnGroupCount; ++column_group) {
      if (column_group % 2 == 0) B::load(b_registers, b_address, column_group / 2, k);
      UNROLL
      for (int m = 0; m < kMTileCount; ++m)
        issue_mma<Element>(result[m].values + 4 * column_group, a_registers[m],
                           b_registers + column_group % 2 * 2);
    }
  }
}

// Rounds a warp's 16 rows and stores them to `tile`. `column_tile` has the XOR constraint of
// SmemFragmentLoader.
template <class Tile, int kColumns>
INLINE void store_fragments(Tile& tile, uint32_t row_tile, uint32_t column_tile,
                            const Accumulator<kColumns>& source) {
  const uint32_t lane_address = get_smem_address(
      tile.at(16 * row_tile + get_lane_index() / 4, 32 * column_tile + 4 * (get_lane_index() % 4)));
  UNROLL
  for (int i = 0; i < kColumns / 4; ++i) {
    const int column_group = i / 2, thread_row = i % 2;
    asm volatile(
        "st.shared.b32 [%0], %1;" ::"r"((lane_address ^ column_group % 8 * 16) +
                                        column_group / 8 * Tile::kSwizzleAtomBytes + thread_row * 8 * 128),
        "r"(pack_pair<typename Tile::Element>(source.values[2 * i], source.values[2 * i + 1]))
        : "memory");
  }
}

}  // namespace jax_flash
