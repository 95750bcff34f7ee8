"""A drop-in replacement for `jax.nn.dot_product_attention`."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_flash._attention.api import check_operands, run_attention
from jax_flash._core.jit_cache import jit_with_static_options
from jax_flash._core.validation import is_traced, validate_integers


def expand_to_rank(x: ArrayLike, rank: int) -> jax.Array:
    array = jnp.asarray(x)
    return jnp.expand_dims(array, range(max(rank - array.ndim, 0)))


def attend_top_left(
    q: jax.Array, k: jax.Array, v: jax.Array, bias: ArrayLike | None, mask: ArrayLike | None, **options: Any
) -> Any:
    """Run attention with top-left alignment, a bias of any dtype, and any head dimension."""
    check_operands(q, k, v, allow_any_head_dim=True)
    if bias is not None:
        bias = expand_to_rank(bias, 4)
        bias = bias if jnp.issubdtype(bias.dtype, jnp.floating) else bias.astype(np.float32)
    mask = None if mask is None else expand_to_rank(mask, 4)
    options.setdefault("q_offset", 0)
    return run_attention(q, k, v, bias=bias, mask=mask, **options)


def _convert_local_window(size: Any, causal: bool, max_distance: int, kv_lengths: Any) -> dict[str, Any]:
    """Return attention's options for `size`. In `jax.nn`, a negative bound shifts or empties the window."""
    bounds = size if isinstance(size, tuple | list) else (size, size)
    left, right = (
        validate_integers("local_window_size", bound, ()).clip(-max_distance, max_distance)
        for bound in bounds
    )
    right = right.clip(max=0) if causal else right
    xp: Any = jnp if is_traced([left, right, kv_lengths]) else np
    return {
        "q_offset": right,
        "window": ((left + right).clip(min=0), 0),
        "kv_lengths": xp.where(
            left + right < 0, 0, max_distance if kv_lengths is None else xp.asarray(kv_lengths)
        ),
    }


@jit_with_static_options
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """Replace `jax.nn.dot_product_attention`. The difference: a fully masked row is zero.

    Args:
        query: `[B, T, N, H]` or `[T, N, H]`.
        key: `[B, S, K, H]` or `[S, K, H]`, where K divides N.
        value: Shaped like `key`.
        bias: Broadcasts to `[B, N, T, S]`, and is added to the scaled scores.
        mask: Boolean, and broadcasts like `bias`. False masks a score.
        scale: `H ** -0.5` by default. It has no gradient.
        is_causal: Query `i` attends only to the keys `j <= i`, also when T and S differ.
        query_seq_lengths: `[B]`.
        key_value_seq_lengths: `[B]`.
        local_window_size: `(left, right)` attends to `i - left <= j <= i + right`. One integer is both.
        implementation: JAX's values are accepted and ignored, so that existing calls need not change.
        return_residual: Also return the log-sum-exp, `[B, T, N]`, in the inputs' dtype and without gradient.

    Examples:
        >>> q = k = v = jnp.ones((2, 256, 4, 64), jnp.bfloat16)
        >>> dot_product_attention(q, k, v, is_causal=True).shape
        (2, 256, 4, 64)
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation must be 'xla', 'cudnn' or None, but is {implementation!r}.")
    q, k, v = (expand_to_rank(x, 4) for x in (query, key, value))
    options = {"causal": is_causal, "kv_lengths": key_value_seq_lengths}
    if local_window_size is not None:
        options = _convert_local_window(
            local_window_size, is_causal, q.shape[1] + k.shape[1], key_value_seq_lengths
        )
    out, lse = attend_top_left(
        q, k, v, bias, mask, scale=scale, q_lengths=query_seq_lengths, return_lse=True, **options
    )
    absent = tuple(range(4 - jnp.ndim(query)))
    out, residual = out.squeeze(absent), jax.lax.stop_gradient(lse.squeeze(absent).astype(q.dtype))
    return (out, residual) if return_residual else out
