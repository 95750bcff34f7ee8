"""A drop-in replacement for `jax.lax.ragged_dot`."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_flash._core.primitive import SlowPathWarning
from jax_flash._core.validation import FLOAT_NAMES
from jax_flash._gemm.api import grouped_matmul

# The algorithm that the kernels run, by the dtype of both operands.
_KERNEL_ALGORITHMS = {"bfloat16": "BF16_BF16_F32", "float16": "F16_F16_F32"}


def _is_precision_satisfied(precision: Any, lhs_dtype: np.dtype, rhs_dtype: np.dtype) -> bool:
    """Return whether exact multiplication with float32 accumulation is what `precision` asks for."""
    name = precision.name if isinstance(precision, jax.lax.DotAlgorithmPreset) else precision
    if name == "DEFAULT" or (lhs_dtype == rhs_dtype and name == _KERNEL_ALGORITHMS.get(lhs_dtype.name)):
        return True
    levels = precision if isinstance(precision, tuple | list) else [precision]
    return all(
        x is None or isinstance(x, jax.lax.Precision) or x in ("default", "high", "highest") for x in levels
    )


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: Any = None,
    *,
    reduction_order: Any = None,
) -> jax.Array:
    """Replace `jax.lax.ragged_dot` with the grouped GEMM kernels.

    Multiplication is exact and accumulation is in float32, which satisfies every `Precision`, and the
    presets `BF16_BF16_F32` and `F16_F16_F32` on operands of that dtype. A call with integers, FP8, another
    `DotAlgorithm` or a `reduction_order` goes to JAX's own function, with a `SlowPathWarning`.

    Args:
        lhs: `[M, K]`.
        rhs: `[G, K, N]`.
        group_sizes: `[G]`. Rows past their sum come out zero.
        precision: As for `jax.lax.dot`.
        preferred_element_type: The dtype of the result, `[M, N]`. By default that of the operands.
        group_offset: `rhs` holds only the groups from this index on.
        out_sharding: The sharding of the result, under an Explicit mesh.
        reduction_order: As for `jax.lax.dot`.

    Examples:
        >>> lhs, rhs = jnp.ones((100, 64), jnp.bfloat16), jnp.ones((3, 64, 32), jnp.bfloat16)
        >>> ragged_dot(lhs, rhs, jnp.array([10, 0, 90])).shape
        (100, 32)
    """
    left, right = jnp.asarray(lhs), jnp.asarray(rhs)
    preferred = (
        None if preferred_element_type is None else jax.dtypes.canonicalize_dtype(preferred_element_type)
    )
    has_kernel_precision = _is_precision_satisfied(precision, left.dtype, right.dtype)
    dtypes = left.dtype, right.dtype, left.dtype if preferred is None else preferred
    if not (has_kernel_precision and reduction_order is None and all(x.name in FLOAT_NAMES for x in dtypes)):
        warnings.warn(
            "jf.ragged_dot passes this call to jax.lax.ragged_dot. Its kernels need bfloat16 or float16, "
            "no reduction_order, and no DotAlgorithm other than float32 accumulation of those dtypes.",
            SlowPathWarning,
            stacklevel=2,
        )
        forwarded: dict[str, Any] = {
            "group_offset": group_offset,
            "out_sharding": out_sharding,
            "reduction_order": reduction_order,
        }
        options = {name: x for name, x in forwarded.items() if x is not None}
        return jax.lax.ragged_dot(left, right, jnp.asarray(group_sizes), precision, preferred, **options)

    common = jnp.promote_types(left.dtype, right.dtype)
    out_dtype = common if preferred is None else preferred
    common = out_dtype if out_dtype == np.float64 else common
    out = grouped_matmul(
        left.astype(common), right.astype(common), group_sizes, group_offset=group_offset, out_dtype=out_dtype
    )
    return out if out_sharding is None else jax.sharding.reshard(out, out_sharding)
