"""Reduces causality, sliding windows, offsets and lengths to four integers per sequence.

Query `i` attends to key `j` if `i < q_length`, `j < kv_length` and `min_diagonal <= j - i <= max_diagonal`.
The kernels read these as `MaskBounds`, in mask_bounds.cuh.

For varlen, four more integers give the range of each sequence's queries and keys. The tokens before the first
sequence and after the last then form two more sequences, whose lengths are 0.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_flash._core.shapes import ceil_div
from jax_flash._core.sharding import unshard_axis
from jax_flash._core.validation import Integers, is_traced, validate_integers

QUERY_BEGIN, QUERY_END, KEY_BEGIN, KEY_END = range(4, 8)  # added by `append_sequence_offsets`

# Up to this many tokens, comparing all segment ids costs less than narrowing the bounds first.
_MIN_NARROWED_LENGTH = 2**15


@dataclass(frozen=True)
class StaticDiagonalBounds:
    """The diagonal bounds as far as they are known while tracing. They affect only the heuristics."""

    min_diagonal: int
    max_diagonal: int

    def transpose(self) -> "StaticDiagonalBounds":
        return StaticDiagonalBounds(-self.max_diagonal, -self.min_diagonal)

    def get_block_ranges(
        self, starts: np.ndarray, block_size: int, row_count: int, column_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the range of unmasked columns for each block of rows that begins at one of `starts`."""
        begin = (starts.clip(0) + self.min_diagonal).clip(0, column_count)
        return begin, ((starts + block_size).clip(max=row_count) + self.max_diagonal).clip(
            begin, column_count
        )


def is_unmasked(mask_bounds: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
    """Return whether query `i` of one sequence attends to key `j`."""
    q_length, kv_length, min_diagonal, max_diagonal = mask_bounds
    return (i < q_length) & (j < kv_length) & (j - i >= min_diagonal) & (j - i <= max_diagonal)


def get_key_range(mask_bounds: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the beginning and the end of the keys that query `i` of one sequence attends to."""
    q_length, kv_length, min_diagonal, max_diagonal = mask_bounds
    end = jnp.where((i >= 0) & (i < q_length), i + max_diagonal + 1, 0)
    return (i + min_diagonal).clip(0, kv_length), end.clip(0, kv_length)


def has_unmasked_scores(mask_bounds: jax.Array) -> jax.Array:
    q_length, kv_length, min_diagonal, max_diagonal = jnp.unstack(mask_bounds, axis=-1)
    return ((q_length > 0) & (kv_length > 0) & (min_diagonal < kv_length) & (max_diagonal > -q_length)).any()


def truncate_kv_length(mask_bounds: jax.Array, length: jax.Array) -> jax.Array:
    """Return `mask_bounds [4]` for a sequence of `length` keys, keeping the bottom-right alignment."""
    q_length, kv_length, *diagonals = mask_bounds
    new_length = length.clip(0, kv_length)
    return jnp.stack(
        [q_length, new_length, *(jnp.maximum(x + new_length - kv_length, -q_length) for x in diagonals)]
    )


def parse_window(window: Any) -> list[Integers]:
    """Return the left and the right bound of `window`. A negative one is unbounded."""
    is_pair = isinstance(window, tuple | list) or np.shape(window) == (2,)
    if is_pair and len(window) != 2:
        raise ValueError(f"window must be an integer or a pair (left, right), but is {window!r}.")
    bounds = [
        validate_integers("window", -1 if bound is None else bound, ())
        for bound in (window if is_pair else [window] * 2)
    ]
    if any(isinstance(bound, np.ndarray) and bound < -1 for bound in bounds):
        raise ValueError(f"window bounds must be at least 0, or None or -1 for no bound, but are {window!r}.")
    return bounds


def _compute_diagonal_bounds(
    xp: Any, q_capacity: int, kv_capacity: int, causal: bool, left: Any, right: Any, offset: Any
) -> tuple[Any, Any]:
    """Return `offset - left` and `offset + right`, clipped to [-q_capacity, kv_capacity] without overflow."""
    right = xp.zeros_like(right) if causal else right
    bounded_left, bounded_right = xp.maximum(left, 0), xp.maximum(right, 0)
    min_diagonal = xp.minimum(xp.maximum(offset, bounded_left - q_capacity) - bounded_left, kv_capacity)
    max_diagonal = xp.maximum(xp.minimum(offset, kv_capacity - bounded_right) + bounded_right, -q_capacity)
    return xp.where(left < 0, -q_capacity, min_diagonal), xp.where(right < 0, kv_capacity, max_diagonal)


def make_mask_bounds(
    batch: tuple[int, ...],
    q_capacity: int,
    kv_capacity: int,
    *,
    causal: bool,
    window: Any,
    q_offset: Any,
    q_lengths: Any,
    kv_lengths: Any,
    uses_positions: bool = False,
) -> tuple[jax.Array, StaticDiagonalBounds, Integers]:
    """Return the bounds, what is known of them while tracing, and the query offset.

    The bounds are `[B, 4]`, or `[1, 4]` if all sequences share them. `q_capacity` and `kv_capacity` are the
    sizes of the arrays' token axes.
    """
    left, right = parse_window(window)
    uses_positions |= causal or any(is_traced(bound) or bound >= 0 for bound in (left, right))
    if (
        uses_positions
        and q_capacity == kv_capacity
        and q_offset is None
        and (q_lengths is None) != (kv_lengths is None)
    ):
        passed, other = ("q_lengths", "kv_lengths") if kv_lengths is None else ("kv_lengths", "q_lengths")
        raise ValueError(
            f"With {passed} alone and as many queries as keys, the queries' positions are ambiguous. "
            f"Pass {other} too, or q_offset (0 puts the first query at the first key)."
        )

    def validate_per_sequence(name: str, value: Any, default: Any) -> Integers:
        return validate_integers(name, default if value is None else value, *dict.fromkeys([batch, ()]))

    q_length = validate_per_sequence("q_lengths", q_lengths, q_capacity).clip(0, q_capacity)
    kv_length = validate_per_sequence("kv_lengths", kv_lengths, kv_capacity).clip(0, kv_capacity)
    offset = validate_per_sequence("q_offset", q_offset, kv_length - q_length)

    known_left, known_right = (-1 if is_traced(bound) else bound for bound in (left, right))
    typical_offset = kv_capacity - q_capacity if is_traced(offset) or not offset.size else np.max(offset)
    hint = StaticDiagonalBounds(
        *map(
            int,
            _compute_diagonal_bounds(
                np, q_capacity, kv_capacity, causal, known_left, known_right, typical_offset
            ),
        )
    )

    values = [q_length, kv_length, left, right, offset]
    xp: Any = jnp if is_traced(values) else np
    if xp is jnp:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
        values = [
            x if is_traced(x) else jnp.asarray(x.clip(limits.min, limits.max), limits.dtype) for x in values
        ]
    columns = *values[:2], *_compute_diagonal_bounds(xp, q_capacity, kv_capacity, causal, *values[2:])
    mask_bounds = jnp.asarray(xp.stack(xp.broadcast_arrays(*columns), axis=-1).astype(np.int32))
    return mask_bounds.reshape(-1, 4), hint, offset


def append_sequence_offsets(
    mask_bounds: jax.Array, offsets: tuple[jax.Array, jax.Array], sizes: tuple[int, int]
) -> jax.Array:
    """Return the varlen bounds, given the query and key `offsets`, and the token axes' `sizes`."""
    columns = [
        jnp.concatenate(parts)
        for cu_seqlens, size in zip(offsets, sizes, strict=True)
        for parts in (
            [cu_seqlens[:-1], cu_seqlens[:1] * 0, cu_seqlens[-1:]],
            [cu_seqlens[1:], cu_seqlens[:1], cu_seqlens[:1] * 0 + size],
        )
    ]
    return jnp.concatenate([jnp.pad(mask_bounds, [(0, 2), (0, 0)]), jnp.stack(columns, 1)], 1)


def narrow_to_segments(mask_bounds: jax.Array, query_ids: jax.Array, key_ids: jax.Array) -> jax.Array:
    """Narrow the bounds to the diagonals that can hold equal ids, which keeps the block-mask pass linear."""
    longest = max(query_ids.shape[1], key_ids.shape[1])
    if min(query_ids.shape[1], key_ids.shape[1]) <= _MIN_NARROWED_LENGTH:
        return mask_bounds
    size = max(1024, ceil_div(longest, 1024))
    query_blocks, key_blocks = (
        jnp.pad(x, [(0, 0), (0, -x.shape[1] % size)], "edge").reshape(len(x), -1, size)
        for x in (unshard_axis(query_ids, 1), unshard_axis(key_ids, 1))
    )
    min_query_id, max_query_id = query_blocks.min(2)[:, :, None], query_blocks.max(2)[:, :, None]
    may_match = (min_query_id <= key_blocks.max(2)[:, None]) & (key_blocks.min(2)[:, None] <= max_query_id)
    row, column = (jax.lax.broadcasted_iota(np.int32, (1, *may_match.shape[1:]), axis) for axis in (1, 2))
    block_diagonal = jnp.where(may_match, column - row, 0)
    low, high = (size * x[:, None] for x in (block_diagonal.min((1, 2)) - 1, block_diagonal.max((1, 2)) + 1))
    return jnp.where(np.arange(4)[None] < 2, mask_bounds, mask_bounds.clip(low, high))
