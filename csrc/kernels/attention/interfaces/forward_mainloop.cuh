// The constants of the forward mainloops, for dense attention and split-KV prefill. Those from
// kWarpgroupCount on are `ForwardTiling` in configs.py.
#pragma once

#include "attention/interfaces/mods.cuh"
#include "attention/interfaces/outputs.cuh"

namespace jax_flash {

constexpr int kHeadDim = config::head_dim;               // The head dimension of Q and K.
using BiasElement = config::bias_element;                // The type of a staged bias.
constexpr bool kPositiveScale = config::positive_scale;  // The softmax scale is known to be positive.
// A warp skips the softmax of a KV block in which all of its scores are masked.
constexpr bool kSkipsMaskedWarps = config::skips_masked_warps;

constexpr int kWarpgroupCount = config::warpgroup_count;               // Consumer warpgroups.
constexpr int kSubtilesPerWarpgroup = config::subtiles_per_warpgroup;  // Each has 64 rows. It is 1 on sm90.
constexpr int kBlockKeys = config::block_keys;                         // Keys per KV block.
constexpr bool kUsesRelativeTable = config::uses_relative_table;       // See relative_position_table.cuh.

// These apply only to sm90.
constexpr int kStageCount = config::stage_count;             // Pipeline stages of K, and of V.
constexpr int kQueryStageCount = config::query_stage_count;  // Pipeline stages of Q.
constexpr int kBiasStageCount = config::bias_stage_count;    // With 0, a bias is read from global memory.
// The exponentials that a thread computes while the previous P @ V still reads the registers of P.
constexpr int kEarlyExpCount = config::early_exp_count;

}  // namespace jax_flash
