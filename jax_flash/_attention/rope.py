"""Rotary position embedding (RoPE), which the kernels apply to cached keys as they read them."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_static
@dataclass(frozen=True)
class Rope:
    """RoPE settings: column pair `m` of D is rotated by `position * theta ** (-2 * m / D) / scale`.

    Args:
        theta: The base of the wavelengths.
        scale: Positions are divided by it.
        interleaved: Pair `m` is columns `2m` and `2m + 1`, and not `m` and `m + D / 2`.

    Examples:
        >>> Rope(theta=500_000.0)  # as `rope` in `paged_attention`
        Rope(theta=500000.0, scale=1.0, interleaved=False)
    """

    theta: float = 10000.0
    scale: float = 1.0
    interleaved: bool = False

    def __post_init__(self) -> None:
        for name, value in ("theta", self.theta), ("scale", self.scale):
            if not (isinstance(value, int | float | np.number) and 0 < float(value) < math.inf):
                raise ValueError(
                    f"Rope's {name} must be a positive number that is known while tracing, but is {value!r}."
                )


def compute_rope_frequencies(rope: Rope, dim: int) -> np.ndarray:
    """Return each pair's angle per position, in units of 2^-32 revolutions.

    Multiplying by a position then wraps modulo one revolution, and stays exact at any position.
    """
    revolutions = float(rope.theta) ** (-np.arange(0, dim, 2) / dim) / (2 * np.pi * float(rope.scale))
    return np.rint(revolutions % 1 * 2**32).astype(np.int64).astype(np.int32)


def apply_rope(rope: Rope, x: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotate `x [..., heads, dim]` by its int32 `positions [...]`. The result is at least float32."""
    x = x.astype(np.float64 if x.dtype == np.float64 else np.float32)
    phases = positions[..., None, None] * jnp.expand_dims(
        compute_rope_frequencies(rope, x.shape[-1]), range(x.ndim - 1)
    )
    angles = phases.astype(x.dtype) * (2 * math.pi / 2**32)
    axis, pair_shape = (-1, (x.shape[-1] // 2, 2)) if rope.interleaved else (-2, (2, x.shape[-1] // 2))
    first, second = jnp.unstack(x.reshape(*x.shape[:-1], *pair_shape), axis=axis)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.stack([first * cos - second * sin, second * cos + first * sin], axis).reshape(x.shape)
