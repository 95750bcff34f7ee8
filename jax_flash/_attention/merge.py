"""Merges attention states, which are `(out, lse)` pairs, over disjoint keys."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_flash._attention.options import Outputs


def merge_attention(
    outs: Sequence[ArrayLike] | jax.Array, lses: Sequence[ArrayLike] | jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Combine the results of attention over disjoint parts of the keys. Differentiable.

    Args:
        outs: Each part's `out [..., Dv]`: a sequence, or one array with the parts first.
        lses: Each part's `lse [...]`, in the same form. Pass sinks to one part only.

    Returns:
        `(out, lse)`, as if all the keys had been attended to at once.

    Examples:
        >>> x = jnp.ones((8, 2, 16), jnp.bfloat16)
        >>> from jax_flash import attention
        >>> parts = [attention(x, keys, keys, return_lse=True) for keys in (x[:3], x[3:])]
        >>> merge_attention(*zip(*parts))[0].shape
        (8, 2, 16)
    """
    out_arrays, lse_arrays = [jnp.asarray(x) for x in outs], [jnp.asarray(x) for x in lses]
    shapes = {x.shape for x in out_arrays}
    if (
        len(out_arrays) != len(lse_arrays)
        or len(shapes) != 1
        or {x.shape for x in lse_arrays} != {shapes.pop()[:-1]}
    ):
        raise ValueError(
            "outs must all have one shape [..., Dv], and lses must hold one array of shape [...] for each, "
            f"but outs are {[x.shape for x in out_arrays]} and lses are {[x.shape for x in lse_arrays]}."
        )
    dtype = "float64" if lse_arrays[0].dtype == "float64" else "float32"
    merged = merge_outputs(
        [Outputs(x, lse.astype(dtype)) for x, lse in zip(out_arrays, lse_arrays, strict=True)]
    )
    return merged.out.astype(out_arrays[0].dtype), merged.lse


def make_outputs(out: jax.Array, row_max: jax.Array, log_sum: jax.Array) -> Outputs:
    """Return `out` with the LSE `row_max + log_sum`, and the rounding error of that sum."""
    lse = row_max + log_sum
    return Outputs(out, lse, jnp.where(lse == -jnp.inf, 0, (row_max - lse) + log_sum))


def merge_outputs(parts: Sequence[Outputs]) -> Outputs:
    """Merge results over disjoint keys, whose arrays broadcast. The merged `out` has the dtype of `lse`."""
    row_max = jax.lax.stop_gradient(functools.reduce(jnp.maximum, (part.lse for part in parts)))
    is_empty = row_max == -jnp.inf
    weights = [jnp.exp(-part.subtract_lse(jnp.where(is_empty, 0, row_max))) for part in parts]
    total = jnp.where(is_empty, 1, sum(weights))
    out = sum(
        (weight / total)[..., None] * x.restore_out().out for weight, x in zip(weights, parts, strict=True)
    )
    return make_outputs(jnp.asarray(out), row_max, jnp.log(total))
