"""Launches `attention/compute_block_mask.cuh`."""

import math

import numpy as np

from jax_flash._attention.dense.tile_table import KEYS, TileTable
from jax_flash._attention.mods.codegen import KernelMods
from jax_flash._core.shapes import ceil_div
from jax_flash._cuda.launch import LaunchSequence
from jax_flash._cuda.parameters import Parameter

_HEADER_WORD_COUNT = 2
_MAX_FULLY_UNROLLED_INSTRUCTIONS = 32


def launch_block_mask(
    sequence: LaunchSequence, mods: KernelMods, tiles: TileTable, *, block_size: int, heads_per_tile: int
) -> dict[str, Parameter]:
    """Compute the block mask of each of `tiles`, if the call has a mask, and return its `BlockMaskParams`.

    All heads share one block mask, unless the mask depends on `h`.
    """
    if not mods.mods.mask:
        return {"mask_count": 1, "heads_per_mask": 1}  # Kernels compute a block mask's address in any case.
    problem, varies_by_head = mods.problem, mods.does_mask_vary_by_head()
    heads_per_mask = heads_per_tile if varies_by_head else problem.head_count
    shape = problem.batch_size, problem.head_count // heads_per_mask, tiles.tile_count
    column_count = problem.q_length if tiles.side == KEYS else problem.kv_length
    word_count = _HEADER_WORD_COUNT + ceil_div(column_count, 32 * block_size)
    parameters: dict[str, Parameter] = {
        "block_masks": sequence.allocate((*shape, word_count, 2), np.int32),
        "column_ranges": sequence.allocate((*shape, tiles.tile_row_count, 2), np.int32),
        "mask_count": shape[1],
        "heads_per_mask": heads_per_mask,
        "mask_tile_count": tiles.tile_count,
        "mask_word_count": word_count,
    }
    is_short = len(mods.mods.mask.program.instructions) <= _MAX_FULLY_UNROLLED_INSTRUCTIONS
    sequence.launch(
        "attention_block_mask",
        "attention/compute_block_mask.cuh",
        constants={
            **mods.constants,
            "tiles_are_keys": tiles.side == KEYS,
            "has_segments": bool(mods.mods.segments),
            "only_segments": mods.mods.only_segments,
            "unroll_count": 32 if is_short else 8,
        },
        parameters={
            "block_size": block_size,
            "evaluated_head_count": heads_per_tile if varies_by_head else 1,
            **tiles.parameters,
            **mods.parameters,
            **parameters,
        },
        cta_count=math.prod(shape),
        generated=mods.generate_source(),
    )
    return parameters
