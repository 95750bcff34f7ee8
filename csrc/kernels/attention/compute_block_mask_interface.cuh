// The interface of compute_block_mask.cuh.
#pragma once

#include "attention/interfaces/mods.cuh"
#include "attention/interfaces/tiles.cuh"

namespace jax_flash {

constexpr bool kTilesAreKeys = config::tiles_are_keys;  // The block mask is for the backward pass.
constexpr bool kHasSegments = config::has_segments;     // The mask requires equal segment ids.
constexpr bool kOnlySegments = config::only_segments;   // It requires nothing else.
constexpr int kUnrollCount = config::unroll_count;      // Evaluations of the mask mod per loop iteration.

struct Params : LaunchParams, ModParams, TileTableParams, BlockMaskParams {
  int block_size;            // Columns per block.
  int evaluated_head_count;  // It is `heads_per_mask` if the mask depends on the head, and otherwise 1.
};

}  // namespace jax_flash
