"""The public `varlen_attention`, for packed variable-length sequences."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_flash._attention.api import check_operands, check_option_names, run_attention
from jax_flash._core.jit_cache import jit_with_static_options
from jax_flash._core.sharding import replicate_array
from jax_flash._core.validation import validate_and_clamp
from jax_flash._quantization.quantized import Operand, as_operand


def validate_cu_seqlens(name: str, value: ArrayLike, count: int, token_count: int) -> jax.Array:
    """Return `count` non-decreasing offsets in [0, token_count]."""
    return jax.lax.cummax(replicate_array(validate_and_clamp(name, value, 0, token_count, (count,))))


@jit_with_static_options
def varlen_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_kv: ArrayLike | None = None,
    **options: Any,
) -> Any:
    """Compute `attention` over packed variable-length sequences. No maximum length has to be declared.

    Args:
        q: `[N, H, D]`.
        k: `[M, Hkv, D]`.
        v: `[M, Hkv, Dv]`.
        cu_seqlens_q: `[B + 1]`, where each sequence starts and the last one ends. Sequences may be empty.
            Tokens past the last offset are never read, and get zero output and gradient.
        cu_seqlens_kv: The same for the keys. It defaults to `cu_seqlens_q`.
        **options: The options of `attention`, except the lengths. Positions count from the start of each
            sequence, and a mod's `b` is the sequence index.

    Examples:
        >>> x = jnp.ones((100, 4, 64), jnp.bfloat16)
        >>> varlen_attention(x, x, x, jnp.array([0, 30, 30, 95]), causal=True).shape
        (100, 4, 64)
    """
    q, k, v = map(as_operand, (q, k, v))
    if q.ndim != 3:
        raise ValueError(f"q must be [tokens, heads, dim], but is {q.shape}.")
    check_operands(q, k, v)
    check_option_names("varlen_attention", options)
    if length_options := {"q_lengths", "kv_lengths"} & options.keys():
        raise TypeError(f"varlen_attention takes no {min(length_options)}: the offsets give the lengths.")
    count = max(jnp.size(jnp.asarray(cu_seqlens_q)), 1)
    q_offsets = validate_cu_seqlens("cu_seqlens_q", cu_seqlens_q, count, q.shape[0])
    cu_seqlens_kv = cu_seqlens_q if cu_seqlens_kv is None else cu_seqlens_kv
    kv_offsets = validate_cu_seqlens("cu_seqlens_kv", cu_seqlens_kv, count, k.shape[0])
    options |= {"q_lengths": jnp.diff(q_offsets), "kv_lengths": jnp.diff(kv_offsets)}
    return run_attention(q, k, v, (q_offsets, kv_offsets), **options)
