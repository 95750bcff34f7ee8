// Kernel: the MoE up projection, fused with the gated activation: out = activation(x @ w_gate, x @ w_up).
// With kScatter, it also stores the pre-activations for the backward pass.
#pragma once

#include "common/convert.cuh"
#include "gemm/activation.cuh"
#include "gemm/interface.cuh"
#include "gemm/mainloop.cuh"

namespace jax_flash {

struct GluEpilogue : NoEpilogueInputs {
  static INLINE void apply(const Params& params, const WorkTile&, const OutputCoord& coord, int,
                           const Vector8<Element> (&vectors)[2]) {
    if (!coord.is_valid || coord.columns[0] >= params.shape_n) return;
    Vector8<Element> activations;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const float2 gate = unpack_pair<Element>(vectors[0].words[i]),
                   up = unpack_pair<Element>(vectors[1].words[i]);
      activations.words[i] = pack_pair<Element>(evaluate_activation(gate.x, up.x).value,
                                                evaluate_activation(gate.y, up.y).value);
    }
    get_vector(params.out, coord.row, params.shape_n, coord.columns[0]) = activations;
    if constexpr (kScatter) {
      get_vector(params.preactivations, coord.scattered_row, 2 * params.shape_n, coord.columns[0]) =
          vectors[0];
      get_vector(params.preactivations, coord.scattered_row, 2 * params.shape_n, coord.columns[1]) =
          vectors[1];
    }
  }
};

constexpr int kSmemBytes = kGemmSmemBytes<Element, GluEpilogue>;

INLINE void run(const Params& params) { run_gemm_with_epilogue<Element, GluEpilogue>(params); }

}  // namespace jax_flash
