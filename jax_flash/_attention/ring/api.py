"""The public `ring_attention`, and the validation of its arguments."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_flash._attention.api import (
    MAX_LENGTH,
    DescaleFactors,
    check_operands,
    check_option_names,
    normalize_options,
)
from jax_flash._attention.autodiff import apply_attention_vjp
from jax_flash._attention.mask_bounds import StaticDiagonalBounds, make_mask_bounds
from jax_flash._attention.mods.compose import SequenceLayout
from jax_flash._attention.options import Inputs
from jax_flash._attention.ring.ring import Ring
from jax_flash._core.sharding import get_axis_size, match_varying_axes
from jax_flash._core.validation import is_traced, require_float, validate_bool

_CHUNKS_PER_DEVICE = {"contiguous": 1, "zigzag": 2}


def _get_static_diagonal_bounds(
    q_length: int, kv_length: int, options: dict[str, Any]
) -> StaticDiagonalBounds | None:
    """Return the bounds of the global sequence, or None if they depend on array values."""
    unknown: dict[str, Any] = dict.fromkeys(("q_offset", "q_lengths", "kv_lengths"))
    if is_traced(options.get("window")) or any(options.get(name) is not None for name in unknown):
        return None
    return make_mask_bounds(
        (), q_length, kv_length, causal=options.get("causal", False), window=options.get("window"), **unknown
    )[1]


def ring_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    axis_name: Hashable,
    *,
    layout: str = "contiguous",
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Compute `attention` over a sequence that is sharded along a mesh axis, inside `shard_map` or `pmap`.

    This is context parallelism. Keys and values rotate around the devices, so each device needs memory only
    in proportion to its shard.

    Args:
        q: This device's `[B, T, H, D]`. B may be absent from all three arrays.
        k: This device's `[B, S, Hkv, D]`.
        v: This device's `[B, S, Hkv, Dv]`.
        axis_name: The axis along which the sequence is sharded.
        layout: "contiguous", or "zigzag" if the arrays were reordered by `zigzag`, which balances the work
            under a causal mask.
        return_lse: Also return the log-sum-exp of this device's queries.
        **options: The options of `attention`, except `mask` and `bias`. Positions, lengths and offsets refer
            to the global sequence. `segment_ids` are sharded and ordered like the tokens.

    Examples:
        >>> mesh, tokens = jax.make_mesh((1,), ("context",)), jax.P(None, "context")
        >>> q = jax.device_put(jnp.ones((2, 256, 4, 64), jnp.bfloat16), jax.NamedSharding(mesh, tokens))
        >>> attend = lambda q: ring_attention(q, q, q, "context", causal=True)
        >>> jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=tokens, out_specs=tokens))(q).shape
        (2, 256, 4, 64)
    """
    q, k, v = map(jnp.asarray, (q, k, v))
    check_operands(q, k, v)
    check_option_names("ring_attention", options)
    require_float("The dtype of q, k and v", q.dtype)
    if layout not in _CHUNKS_PER_DEVICE:
        raise ValueError(f'layout must be "contiguous" or "zigzag", but is {layout!r}.')
    if dense := [name for name in ("mask", "bias") if options.get(name) is not None]:
        raise TypeError(
            f"ring_attention takes no {dense[0]}, which would be quadratic in the global length. Use a mod."
        )
    batch, device_count, chunk_count = q.shape[:-3], get_axis_size(axis_name), _CHUNKS_PER_DEVICE[layout]
    q, k, v = (x if batch else x[None] for x in (q, k, v))
    q_length, kv_length = q.shape[1], k.shape[1]
    if (
        q_length % chunk_count
        or kv_length % chunk_count
        or device_count * max(q_length, kv_length) > MAX_LENGTH
    ):
        raise ValueError(
            f"Each shard must divide into {chunk_count} equal chunks, and a sequence can have at most "
            f"{MAX_LENGTH} tokens, but {device_count} shards have {q_length} queries and {kv_length} keys."
        )

    global_q = jax.ShapeDtypeStruct((len(q), device_count * q_length, *q.shape[2:]), q.dtype)
    static_options, rest = normalize_options(
        global_q,
        SequenceLayout(batch, device_count * kv_length, shard_count=device_count),
        DescaleFactors(),
        **options,
    )
    ring = Ring(
        static_options,
        axis_name,
        device_count,
        chunk_count,
        (q_length // chunk_count, kv_length // chunk_count),
        _get_static_diagonal_bounds(device_count * q_length, device_count * kv_length, options),
    )
    inputs = Inputs.unflatten(
        static_options, match_varying_axes(q, k, v, *rest, jax.lax.axis_index(axis_name))
    )[0]
    out, lse = apply_attention_vjp(ring, inputs)
    out, lse = (out, lse) if batch else (out[0], lse[0])
    return (out, lse) if validate_bool("return_lse", return_lse) else out
