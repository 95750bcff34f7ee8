"""The public `paged_attention` and `mla_attention`, and the validation of their arguments."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_flash._attention.api import DescaleFactors, Window, normalize_options
from jax_flash._attention.options import MAX_HEAD_DIM, Inputs
from jax_flash._attention.paged.kv_cache import PagedBatch, PagedCache, move_layer_to_device
from jax_flash._attention.paged.operations import MlaForward, PagedForward
from jax_flash._attention.rope import Rope, apply_rope
from jax_flash._core.jit_cache import jit_with_static_options
from jax_flash._core.primitive import bind_operation
from jax_flash._core.sharding import match_varying_axes
from jax_flash._core.validation import require_float, validate_bool
from jax_flash._quantization.quantized import Operand
from jax_flash.mods import MaskMod, ScoreMod


def _validate_queries(name: str, q: ArrayLike, cache: PagedCache, is_varlen: bool) -> jax.Array:
    """Return `q` as `[B, T, H, D]`, or for varlen as `[1, N, H, D]`."""
    q = jnp.asarray(q)
    kv_head_count, dim = cache.values.shape[-2:]
    if q.ndim != (3 if is_varlen else 4) or q.shape[-1] != dim or q.shape[-2] % kv_head_count:
        axes = "With cu_seqlens_q, {} must be [N, H, {}]" if is_varlen else "{} must be [B, T, H, {}]"
        raise ValueError(
            f"{axes.format(name, dim)} for a cache of {cache.original.shape}, "
            f"where H is a multiple of {kv_head_count}. It is {q.shape}."
        )
    require_float(name, q.dtype)
    return q[None] if is_varlen else q


def _get_token_shape(queries: jax.Array, is_varlen: bool) -> tuple[int, ...]:
    return queries.shape[1:2] if is_varlen else queries.shape[:2]


def _check_dtypes(queries: list[jax.Array], caches: tuple[PagedCache, PagedCache]) -> None:
    query_dtypes, cache_dtypes = {x.dtype for x in queries}, {cache.values.dtype for cache in caches}
    if (
        len(query_dtypes) > 1
        or len(cache_dtypes) > 1
        or not (caches[0].is_fp8 or query_dtypes == cache_dtypes)
    ):
        dtypes = ", ".join(str(x.dtype) for x in (*queries, *(cache.values for cache in caches)))
        raise TypeError(
            f"Both caches must have the queries' dtype, or one FP8 dtype, but their dtypes are {dtypes}."
        )


def _unpack_results(results: Any, batch: PagedBatch, return_lse: bool) -> Any:
    out, lse = (x[0] for x in results) if batch.is_varlen else results
    return (out, lse) if validate_bool("return_lse", return_lse) else out


@move_layer_to_device
@jit_with_static_options
def paged_attention(
    q: ArrayLike,
    k_pages: Operand,
    v_pages: Operand,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    cu_seqlens_q: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    causal: bool = True,
    rope: Rope | None = None,
    deterministic: bool = False,
    scale: float | jax.Array | None = None,
    window: Window = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    return_lse: bool = False,
) -> Any:
    """Compute attention of each sequence's newest tokens over a paged KV cache.

    One call handles prefill, decode or a mix of both. There is no plan step, and no gradient.

    Args:
        q: `[B, T, H, D]`, or `[N, H, D]` with `cu_seqlens_q`, where prefills and decodes mix in any order.
        k_pages: `[P, page, Hkv, D]`. It may be an FP8 array, or `Quantized` per tensor or per head.
        v_pages: `[P, page, Hkv, Dv]`, with the same options.
        page_table: `[B, pages]`. Entries past a sequence's length, or before its window, may hold anything.
            Any other entry that is out of range makes the sequence's output NaN.
        kv_lengths: `[B]`, including the new tokens, which are the last ones. Length 0 gives zeros.
        cu_seqlens_q: `[B + 1]`, the offsets of the sequences' queries.
        layer: The layer to read, if the caches are stacked as `[L, P, ...]`. A negative one counts from the
            end. One out of range raises an error, or gives NaN if it is traced.
        causal: Attend only to the keys `j <= p`.
        rope: Apply RoPE to the queries, and to the keys as they are read. The cache holds unrotated keys.
        deterministic: Make the result batch-invariant: bitwise independent of the other sequences.
        scale: As in `attention`.
        window: As in `attention`.
        softcap: As in `attention`.
        alibi_slopes: As in `attention`.
        sinks: As in `attention`.
        score_mod: As in `attention`.
        mask_mod: As in `attention`.
        return_lse: As in `attention`.

    Returns:
        `out` with q's dtype and shape, but head dimension Dv; or `(out, lse)`.

    Examples:
        >>> q, cache = jnp.ones((2, 1, 8, 64), jnp.bfloat16), jnp.ones((10, 16, 2, 64), jnp.bfloat16)
        >>> paged_attention(q, cache, cache, [[7, 2], [4, 0]], [20, 3]).shape
        (2, 1, 8, 64)
    """
    is_stacked, is_varlen = layer is not None, cu_seqlens_q is not None
    k, v = caches = (
        PagedCache("k_pages", k_pages, is_stacked=is_stacked, has_heads=True),
        PagedCache("v_pages", v_pages, is_stacked=is_stacked, has_heads=True),
    )
    queries = _validate_queries("q", q, k, is_varlen)
    _check_dtypes([queries], caches)
    if max(cache.values.shape[-1] for cache in caches) > MAX_HEAD_DIM:
        raise ValueError(
            f"Head dimensions must be at most {MAX_HEAD_DIM}, "
            f"but the caches are {k.original.shape} and {v.original.shape}."
        )
    batch = PagedBatch(
        _get_token_shape(queries, is_varlen), caches, page_table, kv_lengths, cu_seqlens_q, layer
    )
    if rope is not None:
        if not isinstance(rope, Rope):
            raise TypeError(f"rope must be a jf.Rope or None, but is {rope!r}.")
        if queries.shape[-1] % 4:
            raise ValueError(f"rope needs a head dimension that is a multiple of 4, but q is {jnp.shape(q)}.")
        queries = apply_rope(rope, queries, batch.get_token_positions(batch.kv_lengths)[1]).astype(
            queries.dtype
        )

    options, rest = normalize_options(
        queries,
        batch.layout,
        DescaleFactors(
            k.get_scale(batch.page_metadata.layer) if k.is_fp8 else None,
            v.get_scale(batch.page_metadata.layer),
        ),
        scale=scale,
        causal=causal,
        window=window,
        q_lengths=batch.q_lengths,
        kv_lengths=batch.max_kv_length,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        score_mod=score_mod,
        mask_mod=mask_mod,
        deterministic=deterministic,
    )
    operands = match_varying_axes(queries, k.values, v.values, *rest, *batch.page_metadata)
    return _unpack_results(
        bind_operation(PagedForward(options, batch.is_varlen, rope), *operands), batch, return_lse
    )


@move_layer_to_device
@jit_with_static_options
def mla_attention(
    q_latent: ArrayLike,
    q_rope: ArrayLike,
    latent_pages: Operand,
    rope_pages: Operand,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    scale: float | jax.Array,
    cu_seqlens_q: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    causal: bool = True,
    return_lse: bool = False,
) -> Any:
    """Compute multi-head latent attention (MLA) over a paged KV cache. The caller absorbs the projections.

    A score is `scale * (q_latent · latent + q_rope · rope)`, and the values are the latents themselves.

    Args:
        q_latent: `[B, T, H, 512]`, or `[N, H, 512]` with `cu_seqlens_q`.
        q_rope: Shaped like `q_latent` but 64 wide, and already rotated.
        latent_pages: `[P, page, 512]`. It may be an FP8 array, or `Quantized` with one scale.
        rope_pages: `[P, page, 64]`, with the same options, and already rotated.
        page_table: As in `paged_attention`.
        kv_lengths: As in `paged_attention`.
        scale: Usually that of the head before absorption, `192 ** -0.5`.
        cu_seqlens_q: As in `paged_attention`.
        layer: As in `paged_attention`.
        causal: As in `paged_attention`.
        return_lse: As in `attention`.

    Returns:
        `out` in the shape and dtype of `q_latent`, or `(out, lse)`.

    Examples:
        >>> queries = [jnp.ones((2, 1, 16, dim), jnp.bfloat16) for dim in (512, 64)]
        >>> caches = [jnp.ones((10, 16, dim), jnp.bfloat16) for dim in (512, 64)]
        >>> mla_attention(*queries, *caches, [[7, 2], [4, 0]], [20, 3], scale=0.07).shape
        (2, 1, 16, 512)
    """
    is_stacked, is_varlen = layer is not None, cu_seqlens_q is not None
    latent, rope_cache = caches = (
        PagedCache("latent_pages", latent_pages, is_stacked=is_stacked, has_heads=False),
        PagedCache("rope_pages", rope_pages, is_stacked=is_stacked, has_heads=False),
    )
    queries = [
        _validate_queries("q_latent", q_latent, latent, is_varlen),
        _validate_queries("q_rope", q_rope, rope_cache, is_varlen),
    ]
    if queries[0].shape[:-1] != queries[1].shape[:-1]:
        raise ValueError(
            f"q_latent and q_rope must agree in all but their last axis, "
            f"but are {jnp.shape(q_latent)} and {jnp.shape(q_rope)}."
        )
    if scale is None:
        raise TypeError("scale must be a real scalar, but is None.")
    _check_dtypes(queries, caches)
    batch = PagedBatch(
        _get_token_shape(queries[0], is_varlen), caches, page_table, kv_lengths, cu_seqlens_q, layer
    )
    scales = [cache.get_scale(batch.page_metadata.layer) for cache in caches]
    options, rest = normalize_options(
        queries[0],
        batch.layout,
        DescaleFactors(jnp.concatenate(scales, 1) if latent.is_fp8 else None, scales[0]),
        scale=scale,
        causal=causal,
        q_lengths=batch.q_lengths,
        kv_lengths=batch.max_kv_length,
    )
    inputs = Inputs.unflatten(options, [queries[0], rope_cache.values, latent.values, *rest])[0]
    operands = match_varying_axes(*inputs.flatten(), *batch.page_metadata, queries[1])
    return _unpack_results(bind_operation(MlaForward(options, is_varlen), *operands), batch, return_lse)
