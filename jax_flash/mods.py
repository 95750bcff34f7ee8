"""Ready-made `mask_mod` and `score_mod` functions for `attention`, in the style of FlexAttention.

Each is a `jax.numpy` function of the scalars `(b, h, p, j)`: the sequence, the head, the query's position and
the key's index. Arrays may be traced, and an array without a batch axis applies to all sequences.

Examples:
    >>> import jax_flash as jf
    >>> q = jnp.ones((2, 256, 4, 64), jnp.bfloat16)
    >>> mask, table = and_masks(prefix_lm(jnp.array([10, 90])), chunked(128)), jnp.zeros((4, 65))
    >>> jf.attention(q, q, q, mask_mod=mask, score_mod=relative_bias(table)).shape
    (2, 256, 4, 64)
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

MaskMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
ScoreMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def _make_table_reader(name: str, array: ArrayLike, rank: int) -> Callable[..., jax.Array]:
    """Return a function that indexes `array`, whose leading axes may be missing or of size 1."""
    table = jnp.asarray(array)
    if table.ndim > rank:
        raise ValueError(f"{name} can have at most {rank} axes, but has shape {table.shape}.")
    return lambda *index: table[
        tuple(i if n > 1 else 0 for i, n in zip(index[rank - table.ndim :], table.shape, strict=True))
    ]


def and_masks(*masks: MaskMod) -> MaskMod:
    """Return the intersection of `masks`: a score is unmasked if it is unmasked in all of them."""
    return lambda *coordinates: functools.reduce(
        operator.and_, (mask(*coordinates) for mask in masks), jnp.bool(True)
    )


def or_masks(*masks: MaskMod) -> MaskMod:
    """Return the union of `masks`: a score is unmasked if it is unmasked in any of them."""
    return lambda *coordinates: functools.reduce(
        operator.or_, (mask(*coordinates) for mask in masks), jnp.bool(False)
    )


def prefix_lm(prefix_lengths: ArrayLike) -> MaskMod:
    """Return a causal mask in which every query also attends to the entire prefix.

    `prefix_lengths` is a scalar or `[B]`.
    """
    length = _make_table_reader("prefix_lengths", prefix_lengths, 1)
    return lambda b, h, p, j: (j <= p) | (j < length(b))


def chunked(size: int) -> MaskMod:
    """Return a mask that restricts each query to its own chunk of `size` tokens.

    With `causal=True`, this is Llama 4's local attention.
    """
    return lambda b, h, p, j: p // size == j // size


def block_sparse(blocks: ArrayLike, block_size: int | tuple[int, int]) -> MaskMod:
    """Return a mask of the blocks that are true in `blocks [B, H, query blocks, key blocks]`.

    The axes B and H are optional.
    """
    rows, columns = block_size if isinstance(block_size, tuple) else (block_size, block_size)
    block = _make_table_reader("blocks", blocks, 4)
    return lambda b, h, p, j: block(b, h, p // rows, j // columns)


def multi_item(prefix_lengths: ArrayLike, item_positions: ArrayLike) -> MaskMod:
    """Return a mask for scoring several items against one prefix.

    Each item attends to the prefix and to its own earlier tokens. `item_positions [B, tokens after the
    prefix]` is 0 on a delimiter, and then counts 1, 2, ... through the item. A delimiter attends only to the
    prefix, and no token attends to a delimiter.
    """
    length, item_position = (
        _make_table_reader("prefix_lengths", prefix_lengths, 1),
        _make_table_reader("item_positions", item_positions, 2),
    )

    def mask_mod(b: jax.Array, h: jax.Array, p: jax.Array, j: jax.Array) -> jax.Array:
        prefix = length(b).astype(p.dtype)
        return (j <= p) & (
            (j < prefix) | (j > p - item_position(b, jnp.maximum(p - prefix, 0)).astype(p.dtype))
        )

    return mask_mod


def tree(ancestors: ArrayLike, prefix_lengths: ArrayLike) -> MaskMod:
    """Return the mask for tree-based speculative decoding.

    The draft tokens follow the prefix. Each attends to the prefix, and to the draft tokens `j` for which
    `ancestors[b, i, j]` is true: itself and its ancestors. `ancestors` is `[B, n, n]`.
    """
    length, is_ancestor = (
        _make_table_reader("prefix_lengths", prefix_lengths, 1),
        _make_table_reader("ancestors", ancestors, 3),
    )

    def mask_mod(b: jax.Array, h: jax.Array, p: jax.Array, j: jax.Array) -> jax.Array:
        prefix = length(b).astype(p.dtype)
        return (j <= p) & (
            (j < prefix) | is_ancestor(b, jnp.maximum(p - prefix, 0), jnp.maximum(j - prefix, 0))
        )

    return mask_mod


def neighborhood(grid: Sequence[int], kernel: int | Sequence[int]) -> MaskMod:
    """Return the mask for neighborhood attention on a row-major `grid` of tokens.

    Each token attends to a box of size `kernel` around it, which is shifted to stay inside the grid.
    """
    sizes = [kernel] * len(grid) if isinstance(kernel, int) else kernel
    if len(sizes) != len(grid) or not all(
        0 < size <= extent for size, extent in zip(sizes, grid, strict=True)
    ):
        raise ValueError(
            f"kernel must have a size for each axis of the grid {grid} and fit in it, but is {kernel}."
        )

    def make_axis_mask(axis: int) -> MaskMod:
        stride, extent, size = math.prod(grid[axis + 1 :]), grid[axis], sizes[axis]

        def mask_mod(b: jax.Array, h: jax.Array, p: jax.Array, j: jax.Array) -> jax.Array:
            offset = j // stride % extent - jnp.clip(p // stride % extent - size // 2, 0, extent - size)
            return (offset >= 0) & (offset < size)

        return mask_mod

    return and_masks(*map(make_axis_mask, range(len(grid))))


def packed_bits(bits: ArrayLike) -> MaskMod:
    """Return a dense mask that is stored at one bit per score.

    `bits` is `jnp.packbits(mask, axis=-1, bitorder="little")` of a `[B, H, T, S]` mask.
    """
    byte = _make_table_reader("bits", bits, 4)
    return lambda b, h, p, j: (byte(b, h, p, j >> 3).astype(j.dtype) >> (j & 7)) & 1 == 1


def relative_bias(table: ArrayLike) -> ScoreMod:
    """Return a score mod that adds `table[h, r + clip(j - p, -r, r)]`.

    `table` is `[H, 2r + 1]`, and is differentiable.
    """
    shape = jnp.shape(table)
    if not shape or shape[-1] % 2 == 0:
        raise ValueError(
            f"table must have an odd number of distances along its last axis, but has shape {shape}."
        )
    max_distance, bias = shape[-1] // 2, _make_table_reader("table", table, 2)
    return lambda s, b, h, p, j: (
        s + bias(h, jnp.clip(j - p, -max_distance, max_distance) + max_distance).astype(s.dtype)
    )
