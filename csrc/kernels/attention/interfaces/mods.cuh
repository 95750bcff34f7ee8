// The constants and parameters that describe an attention call's mods and batch layout.
#pragma once

#include "common/launch_interface.cuh"

namespace jax_flash {

constexpr bool kHasScoreMod = config::has_score_mod;  // A soft cap, ALiBi, a bias or a user's score mod.
constexpr bool kHasMask = config::has_mask;           // Segment ids, a dense mask or a user's mask mod.
constexpr bool kHasDropout = config::has_dropout;
constexpr bool kHasMods = config::has_mods;    // Any of these three.
constexpr bool kIsVarlen = config::is_varlen;  // A batch row holds several packed sequences.

// `config::GeneratedParams` has the arrays that the mods capture, which only generated code accesses.
struct ModParams : config::GeneratedParams {
  float dropout_scale;  // 1 / (1 - dropout_rate)
};

}  // namespace jax_flash
