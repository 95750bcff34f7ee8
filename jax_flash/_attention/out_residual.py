"""Eight more mantissa bits for each element of a 16-bit `out`. `out_residual.cuh` defines the format."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _get_shift(dtype: np.dtype) -> int:
    """Return the float32 bit position of the residual's unit, which is 1/256 ULP of `dtype`."""
    return jnp.finfo(np.float32).nmant - jnp.finfo(dtype).nmant - 8


def split_residual(out: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """Return the float32 `out` rounded to `dtype`, and the int8 residual of that rounding."""
    # XLA may drop a conversion to `dtype` and back, but never `reduce_precision`.
    rounded = lax.reduce_precision(out, 8, jnp.finfo(dtype).nmant)
    distance = lax.bitcast_convert_type(out, np.int32) - lax.bitcast_convert_type(rounded, np.int32)
    shift = _get_shift(dtype)
    return rounded.astype(dtype), ((distance + 2 ** (shift - 1)) >> shift).clip(-128, 127).astype(np.int8)


def add_residual(out: jax.Array, residual: jax.Array) -> jax.Array:
    """Return `out` in float32, corrected by `residual`."""
    bits = lax.bitcast_convert_type(out.astype(np.float32), np.int32)
    return lax.bitcast_convert_type(bits + residual.astype(np.int32) * 2 ** _get_shift(out.dtype), np.float32)
