"""The public `attention`, and the validation and normalization of its arguments."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_flash._attention.autodiff import Passes, apply_attention_vjp
from jax_flash._attention.configs import BackwardConfig, ForwardConfig
from jax_flash._attention.mask_bounds import append_sequence_offsets, make_mask_bounds, narrow_to_segments
from jax_flash._attention.mods.compose import (
    ModComposer,
    ScoreOptions,
    SequenceLayout,
    validate_per_head_array,
)
from jax_flash._attention.options import MAX_HEAD_DIM, Inputs, Options, broadcast_to_heads
from jax_flash._core.jit_cache import jit_with_static_options
from jax_flash._core.operation import Shaped
from jax_flash._core.sharding import match_varying_axes
from jax_flash._core.validation import is_traced, require_float, require_static_shapes, validate_bool
from jax_flash._quantization.quantized import Operand, Quantized, as_operand
from jax_flash.mods import MaskMod, ScoreMod

MAX_LENGTH = 2**29  # The sum of two positions must fit in int32.

# The heuristics assume that packed documents have this length. It affects only speed.
_TYPICAL_SEGMENT_LENGTH = 768

Bound = int | jax.Array | None
Window = Bound | tuple[Bound, Bound]


def check_operands(
    q: jax.Array | Quantized,
    k: jax.Array | Quantized,
    v: jax.Array | Quantized,
    allow_any_head_dim: bool = False,
) -> None:
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    require_static_shapes("attention", q, k, v)
    if q.ndim not in (3, 4) or not q.ndim == k.ndim == v.ndim:
        raise ValueError(
            f"q, k and v must all be [batch, tokens, heads, dim] or all [tokens, heads, dim], but {shapes}. "
            "For more batch axes, use jax.vmap."
        )
    if q.shape[:-3] != k.shape[:-3]:
        raise ValueError(f"q and k must have the same batch size, but {shapes}.")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k and v must agree in all but their last axis, but {shapes}.")
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q and k must have the same head dimension, but {shapes}.")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q's head count must be a multiple of k's, but {shapes}.")
    if not all(x.shape[-1] >= 1 and (allow_any_head_dim or x.shape[-1] <= MAX_HEAD_DIM) for x in (q, v)):
        raise ValueError(f"Head dimensions must be from 1 to {MAX_HEAD_DIM}, but {shapes}.")
    if max(q.shape[-3], k.shape[-3]) > MAX_LENGTH:
        raise ValueError(f"Sequences can have at most {MAX_LENGTH} tokens, but {shapes}.")
    dtypes = [(x.qvalue if isinstance(x, Quantized) else x).dtype for x in (q, k, v)]
    if len(set(dtypes)) > 1:
        raise TypeError(f"q, k and v must have one dtype, but have {', '.join(map(str, dtypes))}.")
    if dtypes[0] != jnp.float8_e4m3fn:
        require_float("Unless it is float8_e4m3fn, the dtype of q, k and v", dtypes[0])


def split_per_head_scales(name: str, x: jax.Array | Quantized) -> tuple[jax.Array, jax.Array]:
    """Return an FP8 operand's values, and its scales as `[..., H]`, with size 1 along a broadcast axis."""
    x = x if isinstance(x, Quantized) else Quantized(x, 1.0)
    if x.scale.shape[-3] > 1 or x.scale.shape[-1] > 1:
        raise ValueError(
            f"{name} needs one scale for all tokens and columns of a head, but has {x.scale.shape} of them."
        )
    block = [1 if n > 1 else max(size, 1) for n, size in zip(x.scale.shape, x.shape, strict=True)]
    return x.qvalue, jnp.atleast_2d(x.expand_scales(block)[..., 0, :, 0])


class DescaleFactors(NamedTuple):
    """The FP8 descale factors of the scores and of the values, as `[B, H]`. Either axis may have size 1."""

    scores: jax.Array | None = None
    values: jax.Array | None = None


def _validate_scale(scale: ArrayLike, dtype: np.dtype) -> tuple[jax.Array, bool]:
    """Return `scale` as an array, and whether it is known to be positive."""
    value = jnp.asarray(scale) if is_traced(scale) else np.asarray(scale)
    if value.shape or not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"scale must be a real scalar, but has shape {value.shape} and dtype {value.dtype}.")
    value = value.astype(dtype)
    return jnp.asarray(value), not is_traced(scale) and bool(value >= np.finfo(np.float32).tiny)


@jit_with_static_options
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    scale: float | jax.Array | None = None,
    causal: bool = False,
    window: Window = None,
    q_offset: ArrayLike | None = None,
    q_lengths: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    mask: ArrayLike | None = None,
    mask_mod: MaskMod | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Compute `softmax(scale * q @ k.T) @ v` for each head, without materializing the scores.

    Query `i` is at position `p = i + q_offset`. A fully masked query gives zeros, an `lse` of minus infinity
    and zero gradients. Offsets, lengths and window bounds may be traced.

    Args:
        q: `[B, T, H, D]`. B may be absent from all three arrays. All three may be `Quantized` in e4m3, with
            one scale per tensor or per sequence and head; there is then no gradient.
        k: `[B, S, Hkv, D]`, where Hkv divides H. Hkv < H is grouped-query attention (GQA), and 1 is MQA.
        v: `[B, S, Hkv, Dv]`. D and Dv are at most 256.
        scale: A scalar, `D ** -0.5` by default. It has no gradient.
        causal: Attend only to the keys `j <= p`.
        window: A sliding window. `(left, right)` attends to `p - left <= j <= p + right`, and one integer is
            both bounds. `None` or -1 is no bound. A model's `sliding_window=W` is `(W - 1, 0)`.
        q_offset: A scalar or `[B]`. The default, `kv_length - q_length`, is bottom-right alignment.
        q_lengths: `[B]`. Queries past a sequence's length are never read.
        kv_lengths: `[B]`. Keys and values past a sequence's length are never read.
        segment_ids: `[B, T]`, or a tuple of that and `[B, S]`. A query attends only to keys with its own id.
        mask: Boolean `[B, H, T, S]`, where any axis may be 1. False masks a score.
        mask_mod: `f(b, h, p, j) -> bool`, in `jax.numpy` on scalars. It may index arrays that it captures.
        softcap: Scores become `softcap * tanh(s / softcap)`.
        alibi_slopes: `[H]`. After the soft cap, `alibi_slopes[h] * abs(p - j)` is subtracted.
        bias: Shaped like `mask`, of any float dtype. It is added after ALiBi.
        score_mod: `f(score, b, h, p, j) -> score`, applied last. The arrays that it captures get gradients.
        sinks: `[H]` attention sinks: logits that join the softmax denominator and have no value.
        dropout_rate: The probability with which each attention weight is set to zero.
        dropout_key: A JAX key. It gives the same mask on every backend and under any sharding.
        deterministic: Make the gradients bitwise deterministic, as the forward pass always is.
        return_lse: Also return each query's log-sum-exp of scores: `[B, T, H]`, float32, differentiable.

    Returns:
        `out [B, T, H, Dv]` in q's dtype (bfloat16 for FP8), or `(out, lse)`.

    Examples:
        >>> q = jnp.ones((2, 1024, 8, 64), jnp.bfloat16)
        >>> k = v = jnp.ones((2, 1024, 2, 64), jnp.bfloat16)
        >>> attention(q, k, v, causal=True, window=(255, 0)).shape
        (2, 1024, 8, 64)
    """
    q, k, v = map(as_operand, (q, k, v))
    check_operands(q, k, v)
    return run_attention(
        q,
        k,
        v,
        scale=scale,
        causal=causal,
        window=window,
        q_offset=q_offset,
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        segment_ids=segment_ids,
        mask=mask,
        mask_mod=mask_mod,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        bias=bias,
        score_mod=score_mod,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        deterministic=deterministic,
        return_lse=return_lse,
    )


def check_option_names(function_name: str, names: Iterable[str]) -> None:
    """Raise unless all `names` are keyword arguments of `attention`."""
    parameters = inspect.signature(attention).parameters.values()
    known = [x.name for x in parameters if x.kind == x.KEYWORD_ONLY]
    if unknown := [name for name in names if name not in known]:
        raise TypeError(
            f"{function_name}() got an unexpected keyword argument {unknown[0]!r}. "
            f"It takes those of jf.attention: {', '.join(known)}."
        )


def run_attention(
    q: Any, k: Any, v: Any, offsets: Any = None, /, *, return_lse: bool = False, **options_by_name: Any
) -> Any:
    """Run `attention` on validated operands. `offsets` is that of `SequenceLayout`."""
    batch = q.shape[:-3]
    descale = DescaleFactors()
    if getattr(q, "qvalue", q).dtype.itemsize == 1:
        (q, q_scale), (k, k_scale), (v, value_scale) = map(split_per_head_scales, "qkv", (q, k, v))
        k_scale = broadcast_to_heads(k_scale, q.shape[-2]) if q_scale.shape[-1] > 1 else k_scale
        descale = DescaleFactors(q_scale * k_scale, value_scale)
    q, k, v = (x if batch else x[None] for x in (q, k, v))
    options, rest = normalize_options(
        q, SequenceLayout(batch, k.shape[1], offsets=offsets), descale, **options_by_name
    )
    results = apply_attention_vjp(
        Passes(options), Inputs.unflatten(options, match_varying_axes(q, k, v, *rest))[0]
    )
    out, lse = results if batch else (x[0] for x in results)
    return (out, lse) if validate_bool("return_lse", return_lse) else out


def normalize_options(
    q: Shaped,
    layout: SequenceLayout,
    descale: DescaleFactors,
    /,
    *,
    scale: ArrayLike | None = None,
    causal: bool = False,
    window: Window = None,
    q_offset: ArrayLike | None = None,
    q_lengths: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    deterministic: bool = False,
    forward_config: ForwardConfig | None = None,
    backward_config: BackwardConfig | None = None,
    **score_options: Any,
) -> tuple[Options, list[jax.Array]]:
    """Return the static options, and the fields of `Inputs` that follow q, k and v."""
    parsed_options = ScoreOptions(**score_options)
    mask_bounds, diagonals, offset = make_mask_bounds(
        layout.sequence_shape,
        q.shape[1],
        layout.kv_length,
        causal=validate_bool("causal", causal),
        window=window,
        q_offset=q_offset,
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        uses_positions=parsed_options.uses_positions,
    )
    accumulator_dtype = np.dtype(np.float64 if q.dtype == np.float64 else np.float32)
    scale, positive = _validate_scale(q.shape[-1] ** -0.5 if scale is None else scale, accumulator_dtype)
    scale = scale[None, None] if descale.scores is None else scale * descale.scores.astype(accumulator_dtype)
    value_scale = jnp.ones((1, 1), np.float32) if descale.values is None else descale.values
    composer = ModComposer(q, layout, offset, accumulator_dtype)
    mods, arrays = composer.build_mods(parsed_options)
    if layout.offsets:
        mask_bounds = append_sequence_offsets(mask_bounds, layout.offsets, (q.shape[1], layout.kv_length))
    elif mods.segments and not layout.shard_count:
        mask_bounds = narrow_to_segments(mask_bounds, *composer.segment_ids)
    if mods.segments:
        diagonals = replace(
            diagonals,
            min_diagonal=max(
                diagonals.min_diagonal, min(diagonals.max_diagonal, 0) - _TYPICAL_SEGMENT_LENGTH
            ),
            max_diagonal=min(diagonals.max_diagonal, _TYPICAL_SEGMENT_LENGTH),
        )
    logits = (
        jnp.zeros(1, accumulator_dtype)
        if sinks is None
        else validate_per_head_array("sinks", sinks, q.shape[2]).astype(accumulator_dtype)
    )

    options = Options(
        diagonals,
        positive_scale=positive and descale.scores is None,
        mods=mods,
        has_sinks=sinks is not None,
        deterministic=validate_bool("deterministic", deterministic),
        is_varlen=bool(layout.offsets),
        forward_config=forward_config,
        backward_config=backward_config,
    )
    return options, [mask_bounds, scale, value_scale, logits[None], *map(jnp.asarray, arrays)]
