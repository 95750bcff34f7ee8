// Kernel: quantizes a matrix to e4m3 in one pass, with an optional transpose (kTranspose).
//
// A CTA processes a 128 x 128 tile. Each output row has one scale per 128 columns; with kSquareBlocks, each
// tile has one scale. A thread holds 16 adjacent columns of 8 output rows, so eight adjacent lanes cover
// those rows.
#pragma once

#include "common/convert.cuh"
#include "common/fp8.cuh"
#include "common/launch_interface.cuh"

namespace jax_flash {

using Element = config::element;                       // The type of `source`.
constexpr bool kTranspose = config::transpose;         // Output rows are source columns.
constexpr bool kSquareBlocks = config::square_blocks;  // A scale covers 128 output rows instead of one.
constexpr bool kPowerOfTwo = config::power_of_two;     // Scales are rounded up to powers of two.

struct Params : LaunchParams {
  const Element* source;  // [batch, source_row_count, source_column_count]
  const int* row_table;   // Interval[batch][row_tile_count], or null for consecutive tiles of 128 rows.
  float8* values;         // [batch, output_row_count, output_column_count]
  float* scales;          // It is indexed by batch, output row and block of 128 output columns.
  int source_row_count, source_column_count, row_tile_count;
  int output_row_count, output_column_count;
  int scale_batch_stride, scale_row_stride, scale_block_stride;
};

constexpr int kThreadCount = 128, kSmemBytes = 16;
constexpr int kRowsPerThread = 8, kColumnsPerThread = 16;
constexpr float kMinAmax = 0x1p-100f;

// Eight adjacent elements of the source.
struct alignas(16) Vector8 {
  uint32_t words[2 * sizeof(Element)];

  INLINE float operator[](int i) const {
    if constexpr (sizeof(Element) == 4) {
      return __uint_as_float(words[i]);
    } else {
      const float2 pair = unpack_pair<Element>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }
};

INLINE float compute_scale(float amax) {
  const float scale = fmaxf(amax, kMinAmax) * (1 / kFloat8Max);
  return kPowerOfTwo ? __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000) : scale;
}

INLINE void run(const Params& params) {
  // Adjacent CTAs read adjacent memory.
  const uint32_t column_tile_count = ceil_div(params.source_column_count, 128),
                 row_tile = blockIdx.x / column_tile_count % params.row_tile_count;
  const int batch = blockIdx.x / column_tile_count / params.row_tile_count,
            column_tile = blockIdx.x % column_tile_count;
  // `row_table` lists the source rows of each tile, so that every group can start a new scale block.
  const Interval rows =
      params.row_table
          ? reinterpret_cast<const Interval*>(params.row_table)[batch * params.row_tile_count + row_tile]
          : make_interval(128 * row_tile, 128).intersect({0, params.source_row_count});
  if (rows.empty()) return;

  const int first_thread_row = threadIdx.x / 8 * kRowsPerThread,
            first_thread_column = threadIdx.x % 8 * kColumnsPerThread;
  const Element* const source =
      params.source + int64_t(batch) * params.source_row_count * params.source_column_count;
  Vector8 vectors[2 * kRowsPerThread] = {};
  UNROLL
  for (int i = 0; i < 2 * kRowsPerThread; ++i) {
    const int row = rows.begin + (kTranspose ? first_thread_column + i : first_thread_row + i / 2);
    const int column = 128 * column_tile + (kTranspose ? first_thread_row : first_thread_column + i % 2 * 8);
    if (row < rows.end && column < params.source_column_count)
      vectors[i] =
          *reinterpret_cast<const Vector8*>(source + int64_t(row) * params.source_column_count + column);
  }
  const auto get_element = [&](int r, int c) INLINE_LAMBDA {
    return kTranspose ? vectors[c][r] : vectors[2 * r + c / 8][c % 8];
  };

  float amaxes[kRowsPerThread] = {};
  UNROLL
  for (int i = 0; i < kRowsPerThread * kColumnsPerThread; ++i) {
    float& amax = amaxes[kSquareBlocks ? 0 : i / kColumnsPerThread];
    amax = fmaxf(amax, fabsf(get_element(i / kColumnsPerThread, i % kColumnsPerThread)));
  }
  if constexpr (kSquareBlocks) {
    uint32_t (&warp_amaxes)[4] = get_shared_storage<uint32_t[4]>();
    warp_amaxes[threadIdx.x / 32] = __reduce_max_sync(kAllLanes, __float_as_uint(amaxes[0]));
    __syncthreads();
    amaxes[0] =
        __uint_as_float(max(max(warp_amaxes[0], warp_amaxes[1]), max(warp_amaxes[2], warp_amaxes[3])));
  }

  const int output_row_tile = kTranspose ? column_tile : row_tile,
            block = kTranspose ? row_tile : column_tile;
  float* const scales =
      params.scales + int64_t(batch) * params.scale_batch_stride + int64_t(block) * params.scale_block_stride;
  UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    float amax = amaxes[kSquareBlocks ? 0 : r];
    if constexpr (!kSquareBlocks) amax = quad_max(fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, 4)));
    const float scale = compute_scale(amax), inverse_scale = __frcp_rn(scale);
    uint32_t words[4];
    UNROLL
    for (int i = 0; i < 4; ++i) {
      words[i] =
          pack_fp8(get_element(r, 4 * i) * inverse_scale, get_element(r, 4 * i + 1) * inverse_scale,
                   get_element(r, 4 * i + 2) * inverse_scale, get_element(r, 4 * i + 3) * inverse_scale);
    }
    const int output_row = 128 * output_row_tile + first_thread_row + r,
              output_column = 128 * block + first_thread_column;
    if (output_row >= params.output_row_count || output_column >= params.output_column_count) continue;
    float8* const target =
        params.values + (int64_t(batch) * params.output_row_count + output_row) * params.output_column_count +
        output_column;
    *reinterpret_cast<uint4*>(target) = {words[0], words[1], words[2], words[3]};
    if (kSquareBlocks ? threadIdx.x + r == 0 : first_thread_column == 0) {
      scales[int64_t(kSquareBlocks ? output_row_tile : output_row) * params.scale_row_stride] = scale;
    }
  }
}

}  // namespace jax_flash
