"""Reduces every way of specifying groups to four row indices per group, which kernels read as `GroupRange`.

They are `zeros_begin <= begin <= end <= zeros_end`. The group has the rows [begin, end), and the surrounding
rows belong to no group and are zeroed. Together, the ranges cover every row, and none exceeds the array.
"""

import jax
import jax.numpy as jnp
import numpy as np


def make_ranges_from_bounds(bounds: jax.Array, row_count: int) -> jax.Array:
    """Return the ranges of contiguous groups, given their `G + 1` boundaries."""
    begin, end, group = bounds[:-1], bounds[1:], np.arange(len(bounds) - 1)
    return jnp.stack(
        [jnp.where(group == 0, 0, begin), begin, end, jnp.where(group == len(group) - 1, row_count, end)], -1
    )


def make_ranges_from_sizes(
    sizes: jax.Array, first_group: jax.Array, group_count: int, row_count: int
) -> jax.Array:
    sizes = jnp.pad(sizes, (1, 0))
    if len(sizes) * row_count < 2**31:
        bounds = jnp.minimum(sizes.cumsum(dtype=jnp.int32), row_count)
    else:
        bounds = jax.lax.associative_scan(lambda a, b: jnp.minimum(a + b, row_count), sizes)
    return make_ranges_from_bounds(
        jax.lax.dynamic_slice_in_dim(bounds, first_group, group_count + 1), row_count
    )


def make_ranges_from_ids(ids: jax.Array, group_count: int) -> jax.Array:
    """Give each group its first set of adjacent rows, in any order of groups. Other ids are padding."""
    row_count, row = len(ids), jnp.arange(len(ids), dtype=jnp.int32)
    padded_ids = jnp.pad(ids, 1, constant_values=-1)

    def select_edge_ids(neighbours: jax.Array) -> jax.Array:
        return jnp.where((ids != neighbours) & (ids >= 0), ids, group_count)

    begin = (
        jnp.full_like(ids, row_count, shape=group_count)
        .at[select_edge_ids(padded_ids[:-2])]
        .min(row, mode="drop")
    )
    end = jnp.full_like(begin, row_count).at[select_edge_ids(padded_ids[2:])].min(row + 1, mode="drop")
    next_begin = jnp.where(begin[None] >= end[:, None], begin[None], row_count).min(1, initial=row_count)
    # The first group zeroes the rows before it. If all groups are empty, that is group 0.
    is_first = jnp.arange(group_count) == begin.argmin() if group_count else False
    return jnp.stack([jnp.where(is_first, 0, begin), begin, end, next_begin], -1)


def find_stray_rows(ids: jax.Array, group_ranges: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return flags for the rows outside their group's range, and for the groups that have such rows."""
    group_count, row = len(group_ranges), jnp.arange(len(ids), dtype=jnp.int32)
    group = jnp.where((ids >= 0) & (ids < group_count), ids, group_count)
    is_stray = row >= jnp.pad(group_ranges[:, 2], (0, 1), constant_values=len(ids))[group]
    stray_groups = jnp.where(is_stray, group, group_count)
    return is_stray, jnp.zeros_like(ids, bool, group_count).at[stray_groups].set(True, mode="drop")


def make_ranges_from_counts(counts: jax.Array, capacity: int) -> jax.Array:
    """Return the ranges for `masked_grouped_matmul`, in which each group is its own batch element."""
    zero = jnp.zeros_like(counts)
    return jnp.stack([zero, zero, counts, zero + capacity], -1)[:, None]
