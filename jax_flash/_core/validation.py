"""Argument validation that several public functions share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Integers = jax.Array | np.ndarray
FLOAT_NAMES = "bfloat16", "float16", "float32", "float64"


def is_traced(value: object) -> bool:
    """Return whether `value` holds a tracer or a device array, which must not be copied to the host."""
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def validate_integers(name: str, value: Any, *shapes: tuple[int, ...]) -> Integers:
    """Return `value` as signed integers of one of `shapes`, with saturation.

    The dtype is int64 for a host value, and JAX's widest integer type for a traced one.
    """
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, but its dtype is {array.dtype}.")
    if array.shape not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, but has {array.shape}.")
    widest_dtype = (
        np.dtype(np.int64) if isinstance(array, np.ndarray) else jax.dtypes.canonicalize_dtype(np.int64)
    )
    if array.dtype.kind == "u" and array.dtype.itemsize >= widest_dtype.itemsize:
        array = array.clip(max=np.asarray(np.iinfo(widest_dtype).max, array.dtype))
    return array.astype(widest_dtype)


def validate_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, known while tracing, but is {value!r}.")
    return bool(value)


def validate_and_clamp(name: str, value: Any, low: int, high: int, *shapes: tuple[int, ...]) -> jax.Array:
    """Return `value` as an int32 array of one of `shapes`, clamped to [low, high]."""
    return jnp.asarray(validate_integers(name, value, *shapes).clip(low, high).astype(np.int32))


def require_float(name: str, dtype: np.dtype) -> None:
    if dtype.name not in FLOAT_NAMES:
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, but is {dtype}.")


def require_static_shapes(function_name: str, *arguments: object) -> None:
    for array in arguments:
        if isinstance(array, jax.Array) and any(map(jax.export.is_symbolic_dim, array.shape)):
            raise TypeError(
                f"jf.{function_name} does not support symbolic shapes, since it selects its kernels by size, "
                f"but got an array of shape {array.shape}. Export one program for each concrete shape."
            )
