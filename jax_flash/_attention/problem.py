"""The sizes and features of one attention call on one device, which the heuristics depend on."""

import math
from dataclasses import astuple, dataclass, replace

import jax
import numpy as np

from jax_flash._attention.mask_bounds import StaticDiagonalBounds
from jax_flash._attention.options import Inputs, Options, get_output_dtype
from jax_flash._core.operation import Shaped
from jax_flash._core.promotion import get_promotion_length
from jax_flash._core.shapes import Size, ceil_div, clamp

# `cu_seqlens` is often padded, so its length overstates the number of short sequences.
_MIN_TYPICAL_LENGTH = 512
MAX_TOKEN_COUNT = 2**31 - 2**16  # Kernels index tokens in int32, and a tile may extend past the last one.
_COMPENSATION_REGISTER_COUNT, _SINK_REGISTER_COUNT = 40, 4


def list_divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]


def get_swizzled_row_bytes(column_count: int, itemsize: int = 2) -> int:
    """Return the size of one row of a SharedTile, whose swizzle atoms are 128 bytes wide."""
    return 128 * ceil_div(column_count * itemsize, 128)


def get_first_tile_row(length: Size, size: int, subtile_count: int) -> Size:
    """Return the first row of a sequence's first tile, which is negative if that tile has idle subtiles."""
    return -(-ceil_div(length, size // subtile_count) % subtile_count) * (size // subtile_count)


def _fits_tma(bias: Shaped, q_length: int, kv_length: int) -> bool:
    size, row_count = bias.dtype.itemsize, math.prod(bias.shape[:-1])
    is_aligned = size <= 4 and kv_length * size % 16 == 0
    return bias.shape[-2:] == (q_length, kv_length) and is_aligned and row_count < MAX_TOKEN_COUNT


@dataclass(frozen=True)
class Problem:
    batch_shape: tuple[int, ...]
    q_length: int
    kv_length: int
    head_count: int
    kv_head_count: int
    head_dim: int
    value_dim: int
    dtype: np.dtype  # of q and k
    diagonals: StaticDiagonalBounds
    modifies_scores: bool  # by a score mod or by dropout
    has_heavy_mods: bool  # The forward pass needs more than a few instructions per score for them.
    has_mask: bool
    has_only_a_mask: bool  # There is a mask, but no segments, score mod or dropout.
    has_segments: bool  # `diagonals` is then only an estimate.
    heads_per_scale: int
    relative_term_count: int  # the score mod's terms that depend only on `j - i`; see hoisting.py
    varlen_sequence_count: int  # per batch row, or 0 unless the call is varlen
    dense_bias_dtype: np.dtype | None  # None unless there is a bias that TMA can load
    training: bool
    reserved_register_count: int  # per consumer thread, for work outside the mainloop

    @classmethod
    def from_operands(cls, options: Options, inputs: Inputs, *others: Shaped) -> "Problem":
        q, _, v = inputs[:3]
        vmap_shape = np.broadcast_shapes(*(x.shape[: len(q.shape) - 4] for x in (*inputs.flatten(), *others)))
        batch_shape = (*vmap_shape, q.shape[-4])
        (q_length, head_count, head_dim), (kv_length, kv_head_count, value_dim) = q.shape[-3:], v.shape[-3:]
        if (token_count := math.prod(batch_shape) * max(q_length, kv_length)) >= MAX_TOKEN_COUNT:
            raise ValueError(
                f"batch_size * max(q_length, kv_length) must be less than {MAX_TOKEN_COUNT} per device, but "
                f"is {token_count} for q {q.shape} and v {v.shape}. Split the batch, or shard it further."
            )
        mods, hoisted = options.mods, options.mods.hoist_score_terms()
        bias = None if hoisted.bias_array is None else jax.typeof(inputs.arrays[hoisted.bias_array])
        fills_warpgroup = q_length >= 64  # without GQA packing
        is_light = (
            fills_warpgroup
            and len(hoisted.rest.instructions) <= 3
            and not (bias or mods.mask or mods.dropout)
        )
        stages_bias = (
            fills_warpgroup and bias and _fits_tma(bias, q_length, kv_length) and not options.is_varlen
        )
        reserved_register_count = _SINK_REGISTER_COUNT if options.has_sinks and mods.mask else 0
        if options.compensates_pv:
            reserved_register_count = _COMPENSATION_REGISTER_COUNT
        return cls(
            batch_shape,
            q_length,
            kv_length,
            head_count,
            kv_head_count,
            head_dim,
            value_dim,
            q.dtype,
            options.diagonals,
            modifies_scores=bool(mods.score or mods.dropout),
            has_heavy_mods=bool(mods) and not is_light,
            has_mask=bool(mods.mask),
            has_only_a_mask=bool(mods.mask) and not (mods.score or mods.dropout or mods.segments),
            has_segments=bool(mods.segments),
            heads_per_scale=head_count // inputs.scale.shape[-1],
            relative_term_count=len(hoisted.relative_terms.outputs) if fills_warpgroup else 0,
            varlen_sequence_count=inputs.mask_bounds.shape[-2] if options.is_varlen else 0,
            dense_bias_dtype=bias.dtype if bias and stages_bias else None,
            training=options.training,
            reserved_register_count=reserved_register_count,
        )

    @property
    def promotion_length(self) -> int:
        """`kPromotionLength` of the forward pass."""
        return get_promotion_length(self.kv_length, self.dtype, training=self.training)

    def get_representative_problem(self) -> "Problem":
        """Return the problem that tiles are selected for, in which varlen sequences have equal lengths."""
        if not self.varlen_sequence_count:
            return self
        count = clamp(
            self.varlen_sequence_count - 2,
            1,
            ceil_div(max(self.q_length, self.kv_length), _MIN_TYPICAL_LENGTH),
        )
        q_length, kv_length = ceil_div(self.q_length, count), ceil_div(self.kv_length, count)
        shift = kv_length - q_length - (self.kv_length - self.q_length)
        diagonals = StaticDiagonalBounds(
            *(clamp(x + shift, -q_length, kv_length) for x in astuple(self.diagonals))
        )
        batch_shape = *self.batch_shape[:-1], count
        return replace(
            self, batch_shape=batch_shape, q_length=q_length, kv_length=kv_length, diagonals=diagonals
        )

    @property
    def batch_size(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def has_mods(self) -> bool:
        return self.modifies_scores or self.has_mask

    @property
    def is_fp8(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def bias_element(self) -> np.dtype:
        return get_output_dtype(self.dtype) if self.dense_bias_dtype is None else self.dense_bias_dtype

    @property
    def gqa_group_size(self) -> int:
        return self.head_count // self.kv_head_count
