"""Composes the options that modify or mask scores into one scalar function of each kind."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_flash._attention.options import Mods
from jax_flash._core.operation import Shaped
from jax_flash._core.validation import Integers, is_traced, require_float, validate_integers
from jax_flash._scalar.tracing import Captures, ScalarFunction
from jax_flash.mods import MaskMod, ScoreMod

# The labels of the arrays that depend on which chunk of a sequence a ring step processes.
QUERY_IDS, KEY_IDS, ORIGIN = "bt", "bs", "o"
_COORDINATE_DTYPES = dict.fromkeys("bhij", np.int32)


class SequenceLayout(NamedTuple):
    """How a call's sequences are stored in its arrays."""

    batch: tuple[int, ...]  # `(B,)`, or empty if the user's arrays lack that axis
    kv_length: int
    # For ring attention, whose calls process chunks. Segment ids then belong to one shard, and the other
    # options are relative to an origin: the chunk's first query and key, which the caller fills in.
    shard_count: int = 0
    offsets: tuple[jax.Array, jax.Array] | None = None  # varlen: `cu_seqlens` of the queries and the keys
    kv_length_offsets: jax.Array | None = None  # `[B]`: the keys that the primitive removes from each bound

    @property
    def sequence_shape(self) -> tuple[int, ...]:
        return self.batch if self.offsets is None else (len(self.offsets[0]) - 1,)


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """The options of `attention` that apply to individual scores, before validation."""

    segment_ids: Any = None
    mask: ArrayLike | None = None
    mask_mod: MaskMod | None = None
    softcap: float | None = None
    alibi_slopes: ArrayLike | None = None
    bias: ArrayLike | None = None
    score_mod: ScoreMod | None = None
    dropout_rate: float = 0.0
    dropout_key: jax.Array | None = None
    dropout_mask_bits: jax.Array | None = None  # `[B, H, T, S / 32]`, which replaces `dropout_key`

    @property
    def uses_positions(self) -> bool:
        return any(option is not None for option in (self.mask_mod, self.score_mod, self.alibi_slopes))


def _validate_static_number(name: str, value: Any, low: float, high: float) -> float:
    if is_traced(value) or not isinstance(value, int | float | np.number):
        raise TypeError(f"{name} must be a number that is known while tracing, but is {value!r}.")
    if not low <= float(value) < high:
        raise ValueError(f"{name} must be at least {low} and below {high}, but is {value}.")
    return float(value)


def validate_per_head_array(name: str, value: Any, head_count: int) -> jax.Array:
    array = jnp.asarray(value)
    require_float(name, array.dtype)
    if array.shape != (head_count,):
        raise ValueError(
            f"{name} must have one entry for each of the {head_count} heads, but has shape {array.shape}."
        )
    return array


def _hash_uint32(x: jax.Array) -> jax.Array:
    """Apply a 32-bit bijection in which every bit of the result depends on every bit of `x`."""
    for shift, multiplier in (16, 0x7FEB352D), (15, 0x846CA68B):
        x = (x ^ (x >> shift)) * np.uint32(multiplier)
    return x ^ (x >> 16)


class ModComposer:
    """Validates the options against `q` and `layout`, and traces them. `q_offset` is a scalar or `[B]`."""

    def __init__(
        self, q: Shaped, layout: SequenceLayout, q_offset: Integers, accumulator_dtype: np.dtype
    ) -> None:
        self.captures = captures = Captures()
        self.shape = q.shape[0], q.shape[2], q.shape[1], layout.kv_length  # of the scores
        self.is_batched, self.accumulator_dtype, self.shard_count = (
            bool(layout.batch),
            accumulator_dtype,
            layout.shard_count,
        )
        self.origin = captures.make_reader(np.zeros(2, np.int32), ORIGIN)
        self.sequence = captures.make_reader(np.arange(math.prod(layout.sequence_shape), dtype=np.int32), "b")
        self.head = captures.make_reader(np.arange(q.shape[2], dtype=np.int32), "h")
        if layout.kv_length_offsets is not None:
            q_offset = jnp.asarray(q_offset, np.int32) - layout.kv_length_offsets
        self.query_offset = captures.make_reader(
            q_offset.clip(-(2**31), 2**31 - 1).astype(np.int32).reshape(-1), "b"
        )
        self.segment_ids: list[jax.Array] = []  # `[B, T]` and `[B, S]`, after validation
        self.starts = layout.offsets and [captures.make_reader(x[:-1], "b") for x in layout.offsets]

    def build_mods(self, options: ScoreOptions) -> tuple[Mods, list[Any]]:
        """Return the mods, and the arrays that they capture."""
        ids: Any = None if options.segment_ids is None else self._make_segment_readers(options.segment_ids)
        equal = [lambda b, h, i, j: ids[0](b, i) == ids[1](b, j)] if ids else []
        terms = [*equal, *map(self._offset_by_chunk_origin, self._build_mask_terms(options))]
        score, dropout = (
            f and self._offset_by_chunk_origin(f)
            for f in (self._build_score_mod(options), self._build_dropout_mask(options))
        )

        def mask(*coordinates: jax.Array) -> jax.Array:
            return functools.reduce(operator.and_, (term(*coordinates) for term in terms))

        def trace_segment_id(side: int, index: str) -> ScalarFunction:
            def read(b: jax.Array, token: jax.Array) -> jax.Array:
                return ids[side](b, token).astype(np.uint32)

            return ScalarFunction.from_callable("segment_ids", read, b=np.int32, **{index: np.int32})

        mods = Mods(
            score=score
            and ScalarFunction.from_callable(
                "score_mod", score, s=self.accumulator_dtype, **_COORDINATE_DTYPES
            ),
            mask=ScalarFunction.from_callable("mask_mod", mask, **_COORDINATE_DTYPES) if terms else None,
            segments=(trace_segment_id(0, "i"), trace_segment_id(1, "j")) if ids else None,
            only_segments=len(terms) == len(equal) == 1
            and not jax.config.jax_enable_x64,  # Kernels compare 32 bits.
            dropout=dropout and ScalarFunction.from_callable("dropout", dropout, **_COORDINATE_DTYPES),
            dropout_rate=float(options.dropout_rate),
        )
        return replace(mods, array_labels=tuple(self.captures.labels)), self.captures.arrays

    def _offset_by_chunk_origin(self, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        if not self.shard_count:
            return function
        return lambda *xs: function(*xs[:-2], xs[-2] + self.origin(0), xs[-1] + self.origin(1))

    def _to_global_indices(
        self, b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array
    ) -> tuple[jax.Array, ...]:
        return self.sequence(b), self.head(h), i + self.query_offset(b), j

    def _to_packed_index(self, side: int, b: jax.Array, index: jax.Array) -> jax.Array:
        """Return the position in the batch row of a sequence's query (`side` 0) or key (`side` 1)."""
        return index + self.starts[side](b) if self.starts else index

    def _make_dense_reader(self, name: str, array: jax.Array) -> Callable[..., jax.Array]:
        full = self.shape if self.is_batched else self.shape[1:]
        if array.ndim != len(full) or any(
            n not in (1, size) for n, size in zip(array.shape, full, strict=True)
        ):
            axes = "[B, H, T, S]" if self.is_batched else "[H, T, S]"
            raise ValueError(
                f"{name} must be {axes}, which is {full}, or 1 along any axis. It is {array.shape}."
            )
        read = self.captures.make_reader(array if self.is_batched else array[None], "bhts")
        return lambda b, h, i, j: read(b, h, self._to_packed_index(0, b, i), self._to_packed_index(1, b, j))

    def _make_segment_readers(self, segment_ids: Any) -> list[Callable[..., jax.Array]]:
        batch, q_length, kv_length = self.shape[0], *(n // (self.shard_count or 1) for n in self.shape[2:])
        id_arrays = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        if len(id_arrays) != 2:
            raise ValueError(
                f"segment_ids must be an array or a tuple of two, but is a tuple of {len(id_arrays)}."
            )
        for ids, length in zip(id_arrays, (q_length, kv_length), strict=True):
            validate_integers("segment_ids", ids, (batch, length) if self.is_batched else (length,))
        arrays = [ids if is_traced(ids) else np.asarray(ids) for ids in id_arrays]
        if not is_traced(id_arrays):  # Ranks preserve equality, and always fit in 32 bits.
            ranks = np.unique(np.concatenate(arrays, -1), return_inverse=True)[1].astype(np.int32)
            arrays = np.split(ranks.reshape(*arrays[0].shape[:-1], q_length + kv_length), [q_length], -1)
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(*arrays)
        self.segment_ids = [
            jnp.asarray(x).astype(dtype).reshape(batch, n)
            for x, n in zip(arrays, (q_length, kv_length), strict=True)
        ]
        read_query_id, read_key_id = map(self.captures.make_reader, self.segment_ids, (QUERY_IDS, KEY_IDS))
        return [
            lambda b, i: read_query_id(b, self._to_packed_index(0, b, i)),
            lambda b, j: read_key_id(b, self._to_packed_index(1, b, j)),
        ]

    def _build_mask_terms(self, options: ScoreOptions) -> list[Callable[..., jax.Array]]:
        terms = []
        if options.mask is not None:
            mask = jnp.asarray(options.mask)
            if mask.dtype != np.bool_:
                raise TypeError(
                    f"mask must be boolean, but is {mask.dtype}. To add it to the scores, pass it as bias."
                )
            terms.append(self._make_dense_reader("mask", mask))
        if options.mask_mod is not None:
            mask_mod = self.captures.inline_function("mask_mod", options.mask_mod, [np.int32] * 4)

            def apply_mask_mod(*coordinates: jax.Array) -> jax.Array:
                result = mask_mod(*self._to_global_indices(*coordinates))
                if result.dtype != np.bool_:
                    raise TypeError(f"mask_mod must return a bool, but returns {result.dtype}.")
                return result

            terms.append(apply_mask_mod)
        return terms

    def _build_score_mod(self, options: ScoreOptions) -> Any:
        score_mods: list[Callable[..., jax.Array]] = []
        if options.softcap is not None and (
            cap := _validate_static_number("softcap", options.softcap, 0, np.inf)
        ):
            score_mods.append(lambda s, *_: cap * jnp.tanh(s * (1 / cap)))
        if options.alibi_slopes is not None:
            slope = self.captures.make_reader(
                validate_per_head_array("alibi_slopes", options.alibi_slopes, self.shape[1]), "h"
            )

            def alibi(s: jax.Array, b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
                distance = (i + self.query_offset(b) - j).astype(s.dtype)
                return s - slope(h).astype(s.dtype) * jnp.abs(distance)

            score_mods.append(alibi)
        if options.bias is not None:
            array = jnp.asarray(options.bias)
            if not jnp.issubdtype(array.dtype, jnp.floating):
                raise TypeError(f"bias must have a float dtype, but has {array.dtype}.")
            bias = self._make_dense_reader(
                "bias", array.astype(np.float32) if array.dtype.itemsize == 1 else array
            )
            score_mods.append(lambda s, *coordinates: s + bias(*coordinates).astype(s.dtype))
        if options.score_mod is not None:
            score_mod = self.captures.inline_function(
                "score_mod", options.score_mod, [self.accumulator_dtype, *[np.int32] * 4]
            )
            score_mods.append(
                lambda s, *coordinates: score_mod(s, *self._to_global_indices(*coordinates)).astype(s.dtype)
            )

        def apply_score_mods(s: jax.Array, *coordinates: jax.Array) -> jax.Array:
            return functools.reduce(lambda s, mod: mod(s, *coordinates), score_mods, s)

        return apply_score_mods if score_mods else None

    def _build_dropout_mask(self, options: ScoreOptions) -> Any:
        rate = _validate_static_number("dropout_rate", options.dropout_rate, 0, 1)
        if not rate:
            return None
        if options.dropout_mask_bits is not None:
            word = self.captures.make_reader(options.dropout_mask_bits, "bhtw")
            return lambda b, h, i, j: word(b, h, i, j >> 5) >> (j & 31).astype(np.uint32) & 1 == 1
        if options.dropout_key is None:
            raise ValueError("A dropout_rate above 0 needs a dropout_key.")
        seed = self.captures.make_reader(jax.random.bits(options.dropout_key, (2,), np.uint32), "z")

        def is_kept(b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
            # The query and the key are hashed separately, so each score costs only the last hash.
            query = seed(0)
            for index in self.sequence(b), self.head(h), i:
                query = _hash_uint32(query + index.astype(np.uint32))
            return _hash_uint32(query ^ _hash_uint32(seed(1) + j.astype(np.uint32))) >= np.uint32(
                int(rate * 2**32)
            )

        return is_kept
