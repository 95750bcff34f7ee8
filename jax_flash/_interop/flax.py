"""An `attention_fn` for Flax's attention modules. It does not import Flax."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_flash._core.jit_cache import jit_with_static_options
from jax_flash._core.shapes import pad_to_multiple
from jax_flash._interop.nn import attend_top_left, expand_to_rank


def _sample_dropout_bits(key: jax.Array, rate: float, shape: tuple[int, ...]) -> jax.Array:
    """Sample the same dropout mask as Flax, packed at 32 keys per word."""
    is_kept = pad_to_multiple(jax.random.bernoulli(key, 1 - rate, shape), 32, -1)
    bits = is_kept.reshape(*shape[:-1], is_kept.shape[-1] // 32, 32).astype(np.uint32)
    return (bits << jax.lax.broadcasted_iota(np.uint32, bits.shape, len(shape))).sum(-1, dtype=np.uint32)


@jit_with_static_options
def flax_attention_fn(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    promote_dtype: Callable[..., Any] | None = None,
    is_causal: bool = False,
    *,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    input_positions: Any = None,
) -> jax.Array:
    """Replace the `dot_product_attention` of NNX and Linen. The difference: a fully masked row is zero.

    Give the module `dtype=jnp.bfloat16`. float32 is never downcast, and so runs on the XLA fallback.
    Attention weights are never materialized, so `sow_weights` and custom einsums raise errors.

    Args:
        query: `[batch..., T, heads, dim]`.
        key: `[batch..., S, KV heads, dim]`.
        value: `[batch..., S, KV heads, value dim]`.
        bias: Broadcasts to `[batch..., heads, T, S]`.
        mask: Broadcasts like `bias`, and has any dtype. Zero masks a score.
        broadcast_dropout: Use one dropout mask for all sequences and heads.
        dropout_rng: The key. It gives the same mask as Flax's function, which is stored at one bit per score.
        dropout_rate: The probability with which each attention weight is set to zero.
        deterministic: Disable dropout.
        dtype: The dtype of the computation. It defaults to the inputs' common dtype.
        precision: Every value is satisfied, since multiplication is exact and accumulation is in float32.
        module: Must be None.
        promote_dtype: `f((query, key, value), dtype=dtype)`, in place of the usual promotion.
        is_causal: Query `i` attends only to the keys `j <= i`.
        force_fp32_for_softmax: The softmax is in float32 either way.
        einsum_dot_general: Must be None.
        qk_attn_weights_einsum: Must be None.
        attn_weights_value_einsum: Must be None.
        input_positions: Accepted from NNX. This attention encodes no positions.

    Examples:
        >>> q = k = v = jnp.ones((2, 256, 4, 64), jnp.bfloat16)
        >>> flax_attention_fn(q, k, v, mask=jnp.ones((2, 1, 1, 256))).shape
        (2, 256, 4, 64)
    """
    if any(
        x is not None for x in (module, einsum_dot_general, qk_attn_weights_einsum, attn_weights_value_einsum)
    ):
        raise ValueError(
            "jf.flax_attention_fn never forms the attention weights, so it cannot sow them or pass them "
            "to a custom einsum. Use Flax's own attention_fn for that call."
        )
    operands = [jnp.asarray(x) for x in (query, key, value)]
    common = jnp.result_type(*operands, float) if dtype is None else dtype
    q, k, v = promote_dtype(operands, dtype=dtype) if promote_dtype else (x.astype(common) for x in operands)
    batch = q.shape[:-3]
    if not q.ndim == k.ndim == v.ndim >= 3 or not batch == k.shape[:-3] == v.shape[:-3]:
        raise ValueError(
            f"query, key and value must be [batch..., length, heads, dim] with equal batch axes, but are "
            f"{q.shape}, {k.shape} and {v.shape}."
        )

    def flatten_batch(x: Any) -> jax.Array:
        """Return `x` with one batch axis, which has size 1 if all sequences share `x`."""
        x = expand_to_rank(x, q.ndim)
        batch_shape = x.shape[:-3] if math.prod(x.shape[:-3]) == 1 else batch
        return jnp.broadcast_to(x, batch_shape + x.shape[-3:]).reshape(math.prod(batch_shape), *x.shape[-3:])

    dropout = {}
    if dropout_rate and not deterministic:
        if dropout_rng is None:
            raise ValueError("A dropout_rate above 0 needs a dropout_rng, unless deterministic is set.")
        heads = (1, 1) if broadcast_dropout else (math.prod(batch), q.shape[-2])
        bits = _sample_dropout_bits(dropout_rng, dropout_rate, (*heads, q.shape[-3], k.shape[-3]))
        dropout = {"dropout_rate": dropout_rate, "dropout_mask_bits": bits}
    bias = None if bias is None else flatten_batch(bias)
    mask = None if mask is None else flatten_batch(jnp.asarray(mask).astype(bool))
    out = attend_top_left(
        flatten_batch(q), flatten_batch(k), flatten_batch(v), bias, mask, causal=is_causal, **dropout
    )
    return out.reshape(batch + out.shape[1:])
