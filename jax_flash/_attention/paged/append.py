"""The public `append_kv`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_flash._attention.paged.kv_cache import PagedBatch, PagedCache, move_layer_to_device
from jax_flash._core.jit_cache import jit_with_static_options
from jax_flash._core.sharding import match_row_sharding, replicate_array
from jax_flash._core.validation import require_float, validate_and_clamp
from jax_flash._quantization.quantized import Operand, Quantized


def _convert_to_cache_dtype(name: str, new: jax.Array, cache: PagedCache, layer: jax.Array) -> jax.Array:
    """Convert `new [tokens, Hkv, D]` to the dtype of `cache`, quantizing it for FP8."""
    dtype = cache.values.dtype
    if not cache.is_fp8:
        if new.dtype != dtype:
            raise TypeError(f"{name} must have the dtype of its cache, {dtype}, but has {new.dtype}.")
        return new
    require_float(name, new.dtype)
    max_value = float(jnp.finfo(dtype).max)
    return (
        (new.astype(np.float32) / cache.get_scale(layer)[..., None]).clip(-max_value, max_value).astype(dtype)
    )


@move_layer_to_device
@jit_with_static_options
def append_kv(
    k_pages: Operand,
    v_pages: Operand,
    k: ArrayLike,
    v: ArrayLike,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    cu_seqlens_q: ArrayLike | None = None,
    layer: ArrayLike | None = None,
) -> tuple[Any, Any]:
    """Write the keys and values of new tokens into a paged KV cache. Donated caches are updated in place.

    Args:
        k_pages: `[P, page, Hkv, D]`, or `[P, page, D]` for MLA. Values written to an FP8 cache are divided
            by its scale, which does not change, and saturate.
        v_pages: The same for the values.
        k: `[B, T, Hkv, D]`, or `[N, Hkv, D]` with `cu_seqlens_q`. It has no head axis if the cache has none.
        v: The same for the values.
        page_table: `[B, pages]`. A token past the table's capacity is dropped, as is a token whose page id
            is out of range.
        kv_lengths: `[B]`, including the new tokens, which are the last ones.
        cu_seqlens_q: `[B + 1]`, the offsets of the sequences' new tokens.
        layer: The layer to write, if the caches are stacked as `[L, P, ...]`. A negative one counts from the
            end. One out of range raises an error, or drops the writes if it is traced.

    Returns:
        The updated `k_pages` and `v_pages`.

    Examples:
        >>> cache, new = jnp.zeros((4, 2, 1, 8)), jnp.ones((1, 3, 1, 8))
        >>> append_kv(cache, cache, new, new, [[3, 1]], [3])[0][:, :, 0, 0].tolist()
        [[0.0, 0.0], [1.0, 0.0], [0.0, 0.0], [1.0, 1.0]]
    """
    new_kv, rank = [jnp.asarray(x) for x in (k, v)], 2 if cu_seqlens_q is None else 1
    is_stacked = layer is not None
    has_heads = len(jnp.shape(getattr(k_pages, "qvalue", k_pages))) > (4 if is_stacked else 3)
    caches = (
        PagedCache("k_pages", k_pages, is_stacked=is_stacked, has_heads=has_heads),
        PagedCache("v_pages", v_pages, is_stacked=is_stacked, has_heads=has_heads),
    )
    token_shape = new_kv[0].shape[:rank]
    for name, new, cache in zip("kv", new_kv, caches, strict=True):
        row = cache.original.shape[-2:] if has_heads else cache.original.shape[-1:]
        if new.shape != (*token_shape, *row) or len(token_shape) < rank:
            leading = "B, T" if rank == 2 else "N"
            raise ValueError(
                f"{name} must be [{leading}, {', '.join(map(str, row))}], "
                f"but k is {new_kv[0].shape} and v is {new_kv[1].shape}."
            )
    batch = PagedBatch(token_shape, caches, page_table, kv_lengths, cu_seqlens_q, layer)
    _, page_count, page_size, head_count, _ = caches[0].values.shape
    lengths = validate_and_clamp("kv_lengths", kv_lengths, 0, 2**31 - 1, (batch.size,))
    sequence, position = (replicate_array(x).ravel() for x in batch.get_token_positions(lengths))
    # An empty batch gets one table row, so that the gather is valid.
    table = jnp.pad(replicate_array(batch.page_metadata.page_table), [(0, 0 if batch.size else 1), (0, 0)])
    page = table[sequence, position // page_size]
    is_valid = (
        (position >= 0) & (position < batch.max_kv_length) & (page >= 0) & (batch.page_metadata.layer >= 0)
    )
    page = jnp.where(is_valid, page, page_count)
    index = (*([batch.page_metadata.layer[0]] if is_stacked else []), page, position % page_size)

    def write_rows(name: str, new: jax.Array, cache: PagedCache) -> Any:
        rows = _convert_to_cache_dtype(
            name, new.reshape(len(page), head_count, new.shape[-1]), cache, batch.page_metadata.layer
        )
        original = cache.original
        values = cache.stored.at[index].set(
            match_row_sharding(cache.stored, rows if has_heads else rows[:, 0]), mode="drop"
        )
        return (
            Quantized(values, original.scale, original.block) if isinstance(original, Quantized) else values
        )

    return write_rows("k", new_kv[0], caches[0]), write_rows("v", new_kv[1], caches[1])
