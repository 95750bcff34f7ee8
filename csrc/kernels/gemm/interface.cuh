// The interface of all grouped GEMM kernels. They compute [M, K] @ [K, N] for each group.
#pragma once

#include "common/launch_interface.cuh"

namespace jax_flash {

using Element = config::element;  // The type of lhs and rhs.
using Output = config::output;    // The type of `out`.

constexpr bool kIsKGrouped = config::is_k_grouped;       // The groups partition K instead of M.
constexpr bool kTransposedRhs = config::transposed_rhs;  // rhs is stored as [N, K].
constexpr bool kGather = config::gather;                 // An operand's rows come from `gather_indices`.
constexpr bool kGathersRhs = config::gathers_rhs;        // On sm80, that operand is rhs instead of lhs.
constexpr bool kScatter = config::scatter;               // The epilogue uses `scatter_indices`.
constexpr bool kGated = config::gated;  // rhs has 2 * N columns: the gate's, and the up projection's.
constexpr bool kScalePerColumn =
    config::scale_per_column;  // In FP8, rhs has one scale per column, not per 128.

// These are `GemmConfig` in problem.py.
constexpr int kBlockM = config::block_m;            // The maximum rows of a tile.
constexpr int kClusterSize = config::cluster_size;  // The CTAs that share a tile of lhs by multicast.

struct Params : LaunchParams {
  // [batch, M, K]. With kIsKGrouped in 16 bits, it is [batch, K, M].
  TmaOperand<Element> lhs;
  // [batch, group_count, K, N], or [.., N, K] with kTransposedRhs. With kIsKGrouped, it has no group axis.
  TmaOperand<Element> rhs;
  const int* group_ranges;  // GroupRange[batch][group_count]
  BATCH_STRIDES(lhs_batch);
  BATCH_STRIDES(rhs_batch);
  BATCH_STRIDES(group_ranges_batch);
  Output* out;  // [batch, M, N], or with kIsKGrouped [batch, group_count, M, N]
  int batch_size, group_count, shape_m, shape_k, shape_n;
  int n_tile_count;
  int* tile_counter;  // It starts at 0. If it is null, tiles are assigned round-robin.

  const float* bias;             // [batch, group_count, columns of rhs], or null.
  const Element* gather_source;  // On sm90, lhs as a pointer.
  const int* gather_indices;     // One per row of the grouped axis, over the flattened batch.
  const int* scatter_indices;    // One per row of the result, over the flattened batch.

  // The scales of the FP8 GEMMs, as [matrix, k-blocks, stride].
  const float *lhs_scales, *rhs_scales;
  int lhs_scale_stride, rhs_scale_stride;

  // These are for glu.cuh and glu_backward.cuh. All but `weighted_activations` are in scattered row order.
  Element* preactivations;        // [batch * M, 2 * N]
  const float* gate_weights;      // [batch * M]
  Element* weighted_activations;  // [batch * M, N]
  float* d_gate_weights;          // [batch * M, 2 * n_tile_count]
};

}  // namespace jax_flash
