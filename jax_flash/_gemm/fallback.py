"""The XLA fallback of the grouped GEMMs, which loops over blocks of rows that each lie in one group."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_flash._core.shapes import RowBlocks, partition_rows, round_up
from jax_flash._quantization.fallback import fake_quantize
from jax_flash._quantization.quantized import SCALE_BLOCK_SIZE


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    accumulator_dtype = np.float64 if a.dtype == np.float64 else np.float32
    return jnp.dot(a, b, precision=lax.Precision.HIGHEST, preferred_element_type=accumulator_dtype)


def _select_block_size(row_count: int, group_count: int) -> int:
    """Return a size at which the groups' incomplete blocks at most double the work."""
    return min(round_up(row_count // group_count + 1, 8), 256, row_count)


def _get_row_window(
    blocks: RowBlocks, i: jax.Array, row_count: int, block_size: int
) -> tuple[jax.Array, jax.Array]:
    """Return the start of a fixed-size window that covers block `i`, and a mask of the block in it."""
    start = jnp.minimum(blocks.begin[i], row_count - block_size)
    row = start + lax.broadcasted_iota(jnp.int32, (block_size, 1), 0)
    return start, (blocks.begin[i] <= row) & (row < blocks.end[i])


def compute_m_grouped_gemm(
    lhs: jax.Array, rhs: jax.Array, group_ranges: jax.Array, dtype: np.dtype
) -> jax.Array:
    """Multiply `[M, K]` by `[G, K, N]`."""
    zeros = jnp.zeros_like(lhs, dtype, (len(lhs), rhs.shape[2]))
    if not lhs.size or not rhs.size:
        return zeros
    block_size = _select_block_size(len(lhs), len(rhs))
    blocks = partition_rows(group_ranges[:, 1], group_ranges[:, 2], len(lhs), block_size)

    def process_block(i: jax.Array, out: jax.Array) -> jax.Array:
        start, is_in_block = _get_row_window(blocks, i, len(lhs), block_size)
        slice_window = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=block_size)
        result = _dot(slice_window(lhs), rhs[blocks.group[i]]).astype(dtype)
        return lax.dynamic_update_slice_in_dim(
            out, jnp.where(is_in_block, result, slice_window(out)), start, 0
        )

    return lax.fori_loop(np.int32(0), blocks.used_count, process_block, zeros)


def compute_k_grouped_gemm(lhs: jax.Array, rhs: jax.Array, group_ranges: jax.Array, fp8: bool) -> jax.Array:
    """Multiply the transpose of `[M, K]` by `[M, N]` per group, giving `[G, K, N]` in at least float32."""
    accumulator_dtype = np.float64 if lhs.dtype == np.float64 and not fp8 else np.float32
    zeros = jnp.zeros_like(lhs, accumulator_dtype, (len(group_ranges), lhs.shape[1], rhs.shape[1]))
    if not zeros.size or not len(lhs):
        return zeros
    block_size = min(SCALE_BLOCK_SIZE, len(lhs)) if fp8 else _select_block_size(len(lhs), len(group_ranges))
    blocks = partition_rows(group_ranges[:, 1], group_ranges[:, 2], len(lhs), block_size)

    def process_block(i: jax.Array, out: jax.Array) -> jax.Array:
        start, is_in_block = _get_row_window(blocks, i, len(lhs), block_size)
        a, b = (jnp.where(is_in_block, lax.dynamic_slice_in_dim(x, start, block_size), 0) for x in (lhs, rhs))
        if fp8:
            a, b = fake_quantize(a, (None, 1)), fake_quantize(b, (None, 1))
        return out.at[blocks.group[i]].add(_dot(a.T, b))

    return lax.fori_loop(np.int32(0), blocks.used_count, process_block, zeros)
