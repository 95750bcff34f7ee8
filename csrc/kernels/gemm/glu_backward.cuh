// Kernel: the first GEMM of the MoE backward pass, d_hidden = d_out @ w_out.T, fused with three results:
//
//   out                  = gate_weight * d_hidden * activation'(gate, up), the pre-activations' gradient
//   weighted_activations = gate_weight * activation(gate, up), recomputed for the gradient of w_out
//   d_gate_weights       = rowsum(d_hidden * activation(gate, up)), as two partial sums per N tile
#pragma once

#include "common/convert.cuh"
#include "gemm/activation.cuh"
#include "gemm/interface.cuh"
#include "gemm/mainloop.cuh"

namespace jax_flash {

struct GluBackwardEpilogue {
  struct Fetched {
    Vector8<Element> gates[2], ups[2];
    float weight;
  };

  static INLINE bool is_in_bounds(const Params& params, const OutputCoord& coord, int subtile) {
    return coord.is_valid && coord.columns[subtile] < params.shape_n;
  }

  static INLINE void prefetch(const Params& params, const WorkTile& tile, int scattered_row) {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int column =
          min(get_rhs_column(params, tile, i % 2), params.shape_n - 8) + i / 2 * params.shape_n;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(
          &get_vector(params.preactivations, scattered_row, 2 * params.shape_n, column)));
    }
  }

  static INLINE Fetched fetch(const Params& params, const OutputCoord& coord) {
    Fetched fetched = {};
    UNROLL
    for (int subtile = 0; subtile < 2; ++subtile) {
      if (!is_in_bounds(params, coord, subtile)) continue;
      const int column = coord.columns[subtile];
      fetched.gates[subtile] =
          get_vector(params.preactivations, coord.scattered_row, 2 * params.shape_n, column);
      fetched.ups[subtile] =
          get_vector(params.preactivations, coord.scattered_row, 2 * params.shape_n, params.shape_n + column);
    }
    if (coord.is_valid) fetched.weight = params.gate_weights[coord.scattered_row];
    return fetched;
  }

  static INLINE void apply(const Params& params, const WorkTile& tile, const OutputCoord& coord,
                           const Fetched& fetched, const Vector8<Element> (&vectors)[2]) {
    float d_weight = 0;
    UNROLL
    for (int subtile = 0; subtile < 2; ++subtile) {
      if (!is_in_bounds(params, coord, subtile)) continue;
      Vector8<Element> weighted, d_gates, d_ups;
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const float2 gate = unpack_pair<Element>(fetched.gates[subtile].words[i]),
                     up = unpack_pair<Element>(fetched.ups[subtile].words[i]);
        const float2 d = unpack_pair<Element>(vectors[subtile].words[i]);
        const Activation x = evaluate_activation(gate.x, up.x), y = evaluate_activation(gate.y, up.y);
        d_weight = fmaf(d.y, y.value, fmaf(d.x, x.value, d_weight));
        const float weight = fetched.weight;
        weighted.words[i] = pack_pair<Element>(weight * x.value, weight * y.value);
        d_gates.words[i] = pack_pair<Element>(weight * d.x * x.d_gate, weight * d.y * y.d_gate);
        d_ups.words[i] = pack_pair<Element>(weight * d.x * x.d_up, weight * d.y * y.d_up);
      }
      const int column = coord.columns[subtile];
      get_vector(params.weighted_activations, coord.row, params.shape_n, column) = weighted;
      get_vector(params.out, coord.row, 2 * params.shape_n, column) = d_gates;
      get_vector(params.out, coord.row, 2 * params.shape_n, params.shape_n + column) = d_ups;
    }
    // Each quad stores its own partial sum, so that the total has a fixed order. The last cluster along N may
    // have a tile past `n_tile_count`.
    d_weight = quad_sum(d_weight);
    if (coord.is_valid && get_lane_index() % 4 == 0 && tile.n_tile < params.n_tile_count) {
      const int64_t parts = int64_t(coord.scattered_row) * params.n_tile_count + tile.n_tile;
      params.d_gate_weights[2 * parts + coord.columns[0] / 32 % 2] = d_weight;
    }
  }
};

constexpr int kSmemBytes = kGemmSmemBytes<Element, GluBackwardEpilogue>;

INLINE void run(const Params& params) { run_gemm_with_epilogue<Element, GluBackwardEpilogue>(params); }

}  // namespace jax_flash
