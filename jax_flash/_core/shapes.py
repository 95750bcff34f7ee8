"""Arithmetic on sizes and offsets."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

Size = TypeVar("Size", int, jax.Array)


def ceil_div(a: Size, b: int) -> Size:
    return -(-a // b)


def round_up(a: Size, b: int) -> Size:
    return ceil_div(a, b) * b


def clamp(x: int, low: int, high: int) -> int:
    return min(max(x, low), high)


def pad_to_multiple(x: jax.Array, multiple: int, *axes: int, mode: str = "constant") -> jax.Array:
    """Pad the end of `axes`, which are negative, with `jnp.pad`'s `mode`. An aligned `x` is not copied."""
    widths = [(0, -size % multiple if axis in axes else 0) for axis, size in enumerate(x.shape, -x.ndim)]
    return jnp.pad(x, widths, mode) if any(extra for _, extra in widths) else x


def pad_for_tma(x: jax.Array) -> jax.Array:
    """Pad the last axis to a multiple of 16 bytes, as TMA requires."""
    return pad_to_multiple(x, 16 // x.dtype.itemsize, -1)


def search_sorted(sorted_values: jax.Array, bounds: jax.Array) -> jax.Array:
    """Replace `jnp.searchsorted`, which fails inside a partly manual `shard_map` under JAX 0.11."""
    if sorted_values.size * bounds.size <= 2**25:
        return (sorted_values[None] < bounds[:, None]).sum(1, dtype=jnp.int32)
    count = jnp.zeros_like(bounds, jnp.int32)
    for bit in reversed(range(len(sorted_values).bit_length())):
        candidate = count + 2**bit
        count = jnp.where(
            (candidate <= len(sorted_values)) & (sorted_values[candidate - 1] < bounds), candidate, count
        )
    return count


class RowBlocks(NamedTuple):
    """Groups of rows, each partitioned into its own blocks. Blocks from `used_count` on are empty."""

    used_count: jax.Array
    group: jax.Array  # the group of each block
    begin: jax.Array
    end: jax.Array
    group_block_ranges: tuple[jax.Array, jax.Array]  # each group's first and end block


def partition_rows(begin: jax.Array, end: jax.Array, row_count: int, block_size: int) -> RowBlocks:
    """Partition the disjoint row ranges [begin, end) of an array of `row_count` rows into blocks."""
    max_block_count = min((row_count + len(begin) * (block_size - 1)) // block_size, row_count)
    counts, index = ceil_div(end - begin, block_size), jnp.arange(max_block_count, dtype=jnp.int32)
    ends = counts.cumsum(dtype=jnp.int32)
    starts, ends = (ends - counts).clip(0, max_block_count), ends.clip(0, max_block_count)
    group = search_sorted(ends[:-1], index + 1)
    first = begin[group] + (index - starts[group]) * block_size
    return RowBlocks(ends[-1], group, first, jnp.minimum(first + block_size, end[group]), (starts, ends))
