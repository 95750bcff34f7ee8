"""Launches `quantization/quantize.cuh`."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_flash._core.shapes import ceil_div, pad_to_multiple, round_up
from jax_flash._cuda.device import Device
from jax_flash._cuda.launch import LaunchSequence
from jax_flash._quantization.quantized import SCALE_BLOCK_SIZE


def launch_quantize(
    device: Device,
    x: jax.Array,
    *,
    square_blocks: bool = False,
    transpose: bool = False,
    power_of_two: bool = False,
    for_gemm: bool = False,
    row_table: jax.Array | None = None,
) -> list[jax.Array]:
    """Return e4m3 values `[..., rows, columns]`, with columns padded to 16, and their float32 scales.

    Args:
        device: The target GPU.
        x: `[..., rows, columns]`, or `[..., columns, rows]` with `transpose`.
        square_blocks: Use one scale per 128 rows, instead of one per row.
        transpose: See `x`.
        power_of_two: Round the scales up to powers of two.
        for_gemm: Lay the scales out as `[..., blocks, rows]` for the GEMM, instead of `[..., rows, blocks]`.
        row_table: `[..., blocks, 2]`, the range of rows of `x` that forms each transposed block. The rest
            of a block is zeros, but a block with an empty range is not written.
    """
    *batch, row_count, column_count = x.shape
    row_tile_count = ceil_div(row_count, SCALE_BLOCK_SIZE) if row_table is None else row_table.shape[-2]
    output_row_count, output_column_count = (
        (column_count, row_count if row_table is None else SCALE_BLOCK_SIZE * row_tile_count)
        if transpose
        else (row_count, column_count)
    )
    scale_row_count, block_count = (
        ceil_div(output_row_count, SCALE_BLOCK_SIZE) if square_blocks else output_row_count,
        ceil_div(output_column_count, SCALE_BLOCK_SIZE),
    )

    sequence = LaunchSequence(device, pad_to_multiple(x, 8, -1), *([] if row_table is None else [row_table]))
    source, *table = sequence.operands
    values = sequence.allocate(
        (*batch, output_row_count, round_up(output_column_count, 16)), jnp.float8_e4m3fn
    )
    scale_shape = (block_count, round_up(scale_row_count, 4)) if for_gemm else (scale_row_count, block_count)
    scales = sequence.allocate((*batch, *scale_shape), np.float32)
    if for_gemm and scale_row_count % 4:  # The GEMM loads the padding, but never uses it.
        sequence.fill(scales, 0)
    sequence.launch(
        "quantize",
        "quantization/quantize.cuh",
        constants={
            "element": x.dtype,
            "square_blocks": square_blocks,
            "transpose": transpose,
            "power_of_two": power_of_two,
        },
        parameters={
            "source": source,
            "row_table": table[0] if table else None,
            "values": values,
            "scales": scales,
            "source_row_count": row_count,
            "source_column_count": source.shape[-1],
            "row_tile_count": row_tile_count,
            "output_row_count": output_row_count,
            "output_column_count": values.shape[-1],
            "scale_batch_stride": math.prod(scale_shape),
            "scale_row_stride": 1 if for_gemm else scale_shape[1],
            "scale_block_stride": scale_shape[1] if for_gemm else 1,
        },
        cta_count=math.prod(batch) * row_tile_count * ceil_div(column_count, SCALE_BLOCK_SIZE),
    )
    return sequence.call(values, scales)
