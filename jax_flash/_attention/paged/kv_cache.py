"""The paged KV cache and the batch description, which all paged functions validate in the same way."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_flash._attention.api import MAX_LENGTH, split_per_head_scales
from jax_flash._attention.mods.compose import SequenceLayout
from jax_flash._attention.split_kv.page_metadata import PageMetadata
from jax_flash._attention.varlen import validate_cu_seqlens
from jax_flash._core.jit_cache import Arguments, Result
from jax_flash._core.shapes import search_sorted
from jax_flash._core.validation import is_traced, require_float, validate_and_clamp, validate_integers
from jax_flash._quantization.quantized import FP8_DTYPES, Quantized, as_operand


class PagedCache:
    """The K or V cache. `values` is `[L, P, page, Hkv, D]`, with size 1 for the axes that it lacks."""

    def __init__(self, name: str, cache: Any, *, is_stacked: bool, has_heads: bool) -> None:
        self.original = as_operand(cache)
        axes = [*(["L"] if is_stacked else []), "P", "page", *(["Hkv"] if has_heads else []), "D"]
        if self.original.ndim != len(axes) or 0 in self.original.shape:
            hint = "" if is_stacked else " For caches that are stacked by layer, pass layer."
            raise ValueError(
                f"{name} must be [{', '.join(axes)}] and not empty, but is {self.original.shape}.{hint}"
            )
        new_layer_axis, new_head_axis = () if is_stacked else (None,), () if has_heads else (None,)
        index = (*new_layer_axis, ..., *new_head_axis, slice(None))
        self.stored = self.original.qvalue if isinstance(self.original, Quantized) else self.original
        self.values = self.stored[index]
        self.scales = jnp.ones((1, 1), np.float32)  # by layer and head
        if isinstance(self.original, Quantized):
            *leading, columns = self.original.block
            block = (*(1 for _ in new_layer_axis), *leading, *(1 for _ in new_head_axis), columns)
            scales = split_per_head_scales(name, Quantized(self.values, self.original.scale[index], block))[1]
            if scales.shape[1] > 1:
                raise ValueError(
                    f"{name} needs one scale for all pages, but has {self.original.scale.shape} of them."
                )
            self.scales = scales[:, 0]
        elif not self.is_fp8:
            require_float(f"Unless it is FP8, the dtype of {name}", self.values.dtype)

    @property
    def is_fp8(self) -> bool:
        return self.values.dtype in FP8_DTYPES

    def get_scale(self, layer: jax.Array) -> jax.Array:
        """Return the scales of `layer`, as `[1, Hkv]` or `[1, 1]`."""
        return self.scales if len(self.scales) == 1 else self.scales[layer]


def _validate_int32(name: str, value: Any, max_value: int, shape: tuple[int, ...]) -> jax.Array:
    """Return `value` as int32. An int32 array is not clamped, since the kernels check its values."""
    checked = validate_and_clamp(name, value, -1, max_value, shape)
    return jnp.asarray(value) if getattr(value, "dtype", None) == np.int32 else checked


def _normalize_layer(layer: Any, layer_count: int) -> jax.Array:
    """Return `layer` as an index from 0, or -1 if it is traced and out of range."""
    index = validate_integers("layer", layer, ())
    is_valid = (index >= -layer_count) & (index < layer_count)
    if not is_traced(layer) and not is_valid:
        raise ValueError(
            f"layer must be from {-layer_count} to {layer_count - 1} for caches of {layer_count} layers, "
            f"but is {layer}."
        )
    return jnp.where(is_valid, index % layer_count, -1).astype(np.int32)


def move_layer_to_device(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Pass a host `layer` to `function` as a device array, so that all layers share one compiled program.

    A `layer` that is out of range stays on the host, where `_normalize_layer` raises for it.
    """
    names = list(inspect.signature(function).parameters)
    pool_name = next(name for name in names if name.endswith("_pages"))

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if isinstance(layer := kwargs.get("layer"), int | np.integer):
            pool = (dict(zip(names, args, strict=False)) | kwargs).get(pool_name)
            if (shape := getattr(pool, "shape", ())) and -shape[0] <= layer < shape[0]:
                kwargs["layer"] = jax.device_put(layer)
        return function(*args, **kwargs)

    return call


class PagedBatch:
    """The new tokens of a batch of sequences. `shape` is `(B, T)`, or `(N,)` with `offsets`."""

    def __init__(
        self,
        shape: tuple[int, ...],
        caches: tuple[PagedCache, PagedCache],
        page_table: Any,
        kv_lengths: Any,
        offsets: Any,
        layer: Any,
    ) -> None:
        if (layout := caches[0].values.shape[:-1]) != caches[1].values.shape[:-1]:
            raise ValueError(
                f"The K and V caches must agree in all but their last axis, "
                f"but are {caches[0].original.shape} and {caches[1].original.shape}."
            )
        layer_count, page_count, page_size, _ = layout
        is_nested = isinstance(page_table, list | tuple)
        table_shape = jnp.shape(jnp.asarray(page_table) if is_nested else page_table)
        if len(table_shape) != 2 or table_shape[1] == 0 or (offsets is None and table_shape[0] != shape[0]):
            rows = shape[0] if offsets is None else "B"
            raise ValueError(
                f"page_table must be [{rows}, pages], with at least one page, but is {table_shape}."
            )
        self.size, self.q_length = table_shape[0], shape[-1]
        self.max_kv_length = min(table_shape[1] * page_size, MAX_LENGTH)
        self.is_varlen = offsets is not None
        self.kv_lengths = validate_and_clamp("kv_lengths", kv_lengths, 0, self.max_kv_length, (self.size,))
        self.offsets = (
            validate_cu_seqlens("cu_seqlens_q", offsets, self.size + 1, self.q_length)
            if self.is_varlen
            else None
        )
        self.q_lengths = self.q_length if self.offsets is None else jnp.diff(self.offsets)
        self.page_metadata = PageMetadata(
            _validate_int32("page_table", page_table, page_count, table_shape),
            _validate_int32("kv_lengths", kv_lengths, self.max_kv_length, (self.size,)),
            jnp.zeros(1, np.int32) if self.offsets is None else self.offsets[:-1],
            _normalize_layer(0 if layer is None else layer, layer_count)[None],
        )

    @property
    def layout(self) -> SequenceLayout:
        return SequenceLayout(
            (self.size,), self.max_kv_length, kv_length_offsets=self.max_kv_length - self.kv_lengths
        )

    def get_token_positions(self, kv_lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return each new token's sequence and position, as `[B, T]` or `[1, N]`. Padding gets -1."""
        shifts = kv_lengths - self.q_lengths
        if self.offsets is None:
            sequence, index = (
                jax.lax.broadcasted_iota(np.int32, (self.size, self.q_length), axis) for axis in (0, 1)
            )
            return sequence, shifts[:, None] + index
        sequence, index = (x[None] for x in _map_tokens_to_sequences(self.offsets, self.q_length))
        is_in_sequence = sequence < self.size
        position = jnp.pad(shifts, (0, 1))[sequence] + index
        return jnp.where(is_in_sequence, sequence, -1), jnp.where(is_in_sequence, position, -1)


def _map_tokens_to_sequences(offsets: jax.Array, token_count: int) -> tuple[jax.Array, jax.Array]:
    """Return each token's sequence, and its index in that sequence. Padding gets sequence B."""
    token = jnp.arange(token_count, dtype=jnp.int32)
    sequence = search_sorted(offsets, token + 1) - 1
    return jnp.where(sequence < 0, len(offsets) - 1, sequence), token - offsets[jnp.maximum(sequence, 0)]
