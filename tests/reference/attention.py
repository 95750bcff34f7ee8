"""Attention, with the score matrix materialized."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_BOUND_NAMES = "causal", "window", "q_offset", "q_lengths", "kv_lengths"


def _get_key_ranges(
    batch_size: int,
    q_length: int,
    kv_length: int,
    *,
    causal: bool = False,
    window: Any = None,
    q_offset: Any = None,
    q_lengths: Any = None,
    kv_lengths: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first key and the end key of each query, as `[B, T]`. Python integers cannot overflow."""

    def broadcast_to_batch(value: Any) -> np.ndarray:
        return np.broadcast_to(np.asarray(value).astype(object), (batch_size,))[:, None]

    query_count = broadcast_to_batch(q_length if q_lengths is None else q_lengths).clip(0, q_length)
    key_count = broadcast_to_batch(kv_length if kv_lengths is None else kv_lengths).clip(0, kv_length)
    offset = key_count - query_count if q_offset is None else broadcast_to_batch(q_offset)
    position = np.arange(q_length).astype(object) + offset
    begin, end = np.zeros_like(position), np.where(np.arange(q_length) < query_count, key_count, 0)
    left, right = window if isinstance(window, tuple) else (window, window)
    if causal:
        end = np.minimum(end, position + 1)
    if left is not None and left >= 0:
        begin = position - int(left)
    if right is not None and right >= 0:
        end = np.minimum(end, position + int(right) + 1)
    return begin.clip(0, kv_length).astype(np.int32), end.clip(0, kv_length).astype(np.int32)


def compute_mask(batch_size: int, q_length: int, kv_length: int, **bounds: Any) -> np.ndarray:
    """Return `[B, T, S]`, which is True where the options in `bounds` let a query attend to a key."""
    begin, end = _get_key_ranges(batch_size, q_length, kv_length, **bounds)
    return (np.arange(kv_length) >= begin[..., None]) & (np.arange(kv_length) < end[..., None])


def masked_attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    scale: Any,
    modify_scores: Callable | None = None,
    sinks: Any = None,
    dropout_weights: Any = 1,
    probability_bits: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Return `out` and `lse`. The softmax itself is in at least float32, as in `jax.nn`.

    `mask` is `[B, T, S]` or `[B, T, H, S]`. The latter is the shape of `dropout_weights` and of the scores.
    For FP8, `probability_bits` rounds the probabilities to that many mantissa bits, but not to FP8's range.
    """
    accumulator_dtype = jnp.promote_types(q.dtype, jnp.float32)
    k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bthd,bshd->bths", q, k).astype(accumulator_dtype) * scale
    mask = mask[:, :, None] if mask.ndim == 3 else mask
    scores = jnp.where(mask, modify_scores(jnp.where(mask, scores, 0)) if modify_scores else scores, -jnp.inf)
    sink = jnp.broadcast_to(-jnp.inf if sinks is None else sinks[None, None, :, None], (*scores.shape[:3], 1))
    scores = jnp.concatenate([scores, sink], -1)
    has_keys = (scores > -jnp.inf).any(-1)
    scores = jnp.where(has_keys[..., None], scores, 0)
    p = jnp.where(has_keys[..., None], jax.nn.softmax(scores), 0)[..., :-1] * dropout_weights
    p = p if probability_bits is None else jax.lax.reduce_precision(p, 8, probability_bits)
    out = jnp.einsum("bths,bshe->bthe", p.astype(v.dtype), v)
    return out, jnp.where(has_keys, jax.nn.logsumexp(scores, -1), -jnp.inf)


def attention(
    q: Any, k: Any, v: Any, options: Mapping[str, Any], dropout_weights: Any = 1, rows: Any = slice(None)
) -> tuple[jax.Array, jax.Array]:
    """Return `out` and `lse` of the queries `rows`, for the keyword arguments `options` of `jf.attention`."""
    (batch_size, q_length, head_count, head_dim), kv_length = q.shape, k.shape[1]
    b, i, h, j = jnp.ix_(
        jnp.arange(batch_size), jnp.arange(q_length)[rows], jnp.arange(head_count), jnp.arange(kv_length)
    )
    p = i + jnp.broadcast_to(options.get("q_offset", kv_length - q_length), batch_size)[b]

    def select_rows(x: Any) -> jax.Array:
        """Convert `[B, H, T, S]`, in which T may be 1, to the layout of the scores."""
        return (x if x.shape[2] == 1 else jnp.asarray(x)[:, :, rows]).swapaxes(1, 2)

    bounds = {name: options[name] for name in _BOUND_NAMES if name in options}
    begin, end = map(jnp.asarray, _get_key_ranges(batch_size, q_length, kv_length, **bounds))
    mask = (j >= begin[b, i]) & (j < end[b, i])
    if (ids := options.get("segment_ids")) is not None:
        q_ids, kv_ids = map(jnp.asarray, ids if isinstance(ids, tuple) else (ids, ids))
        mask &= q_ids[b, i] == kv_ids[b, j]
    if "mask" in options:
        mask &= select_rows(options["mask"])
    if "mask_mod" in options:
        mask &= jnp.vectorize(options["mask_mod"])(b, h, p, j)

    def modify_scores(s: jax.Array) -> jax.Array:
        s = options["softcap"] * jnp.tanh(s / options["softcap"]) if "softcap" in options else s
        s = s - jnp.asarray(options["alibi_slopes"])[h] * abs(p - j) if "alibi_slopes" in options else s
        s = s + select_rows(options["bias"]) if "bias" in options else s
        return jnp.vectorize(options["score_mod"])(s, b, h, p, j) if "score_mod" in options else s

    scale = options.get("scale", head_dim**-0.5)
    return masked_attention(
        q[:, rows], k, v, mask, scale, modify_scores, options.get("sinks"), dropout_weights
    )


def paged_attention(
    q: Any, k_pages: Any, v_pages: Any, page_table: Any, kv_lengths: Any, scale: float
) -> jax.Array:
    """Return causal attention in float32. Sequences run one at a time, which bounds the memory."""

    def attend_sequence(sequence: tuple[jax.Array, ...]) -> jax.Array:
        queries, pages, kv_length = sequence
        k, v = (x[pages].reshape(1, -1, *x.shape[2:]).astype(np.float32) for x in (k_pages, v_pages))
        _, i, j = jnp.ogrid[:1, : len(queries), : k.shape[1]]
        mask = j <= i + kv_length - len(queries)
        return masked_attention(queries[None].astype(np.float32), k, v, mask, scale)[0][0]

    return jax.lax.map(attend_sequence, (q, page_table, kv_lengths))


def rotate(x: Any, first_positions: Any, rope: Any) -> np.ndarray:
    """Apply the `jf.Rope` `rope` to `[B, T, H, D]`, with complex numbers in float64."""
    x, head_dim = np.asarray(x, np.float64), x.shape[-1]
    positions = np.reshape(first_positions, (-1, 1)) + np.arange(x.shape[1])
    angles = positions[:, :, None, None] * rope.theta ** (-np.arange(0, head_dim, 2) / head_dim) / rope.scale
    real, imaginary = (
        np.arange(head_dim).reshape(-1, 2).T if rope.interleaved else np.arange(head_dim).reshape(2, -1)
    )
    rotated = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)
    x[..., real], x[..., imaginary] = rotated.real, rotated.imag
    return x
