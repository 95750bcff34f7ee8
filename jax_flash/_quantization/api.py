"""The public `quantize`, and its operation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_flash._core.jit_cache import jit_with_static_options
from jax_flash._core.operation import Operation, Shaped, Signature, check_kernel_support
from jax_flash._core.primitive import bind_operation
from jax_flash._core.validation import require_float, validate_bool
from jax_flash._cuda.device import Device
from jax_flash._quantization import fallback, launch
from jax_flash._quantization.quantized import (
    FP8_DTYPES,
    SCALE_BLOCK_SIZE,
    Block,
    Quantized,
    get_scale_shape,
    validate_block_shape,
)


@dataclass(frozen=True)
class Quantize(Operation):
    """Quantizes a matrix to e4m3, in the scale blocks that the grouped GEMM reads."""

    name = "quantize"
    block_rows: int
    power_of_two: bool
    shardable_axes: str  # the axes that sharding can divide without splitting a scale block

    @property
    def signature(self) -> Signature:
        return Signature(("rc",), ("rc", "rc"), self.shardable_axes, allows_psum=False)

    def infer_unbatched_shapes(self, *operands: Shaped) -> Sequence[jax.ShapeDtypeStruct]:
        shape = operands[0].shape[-2:]
        scales = get_scale_shape(shape, (self.block_rows, SCALE_BLOCK_SIZE))
        return jax.ShapeDtypeStruct(shape, jnp.float8_e4m3fn), jax.ShapeDtypeStruct(scales, np.float32)

    def run_fallback(self, *operands: jax.Array) -> Sequence[jax.Array]:
        quantized = fallback.quantize(
            operands[0], (self.block_rows, SCALE_BLOCK_SIZE), power_of_two=self.power_of_two
        )
        return quantized.qvalue, quantized.scale

    def get_fallback_reason(self, device: Device, *operands: Shaped) -> str | None:
        return check_kernel_support("jf.quantize", device)

    def launch_kernels(self, device: Device, *operands: jax.Array) -> Sequence[jax.Array]:
        (x,), has_square_blocks = operands, self.block_rows > 1
        source = (
            x if has_square_blocks else x.reshape(-1, x.shape[-1])
        )  # Short matrices then still fill the tiles.
        values, scales = launch.launch_quantize(
            device, source, square_blocks=has_square_blocks, power_of_two=self.power_of_two
        )
        return values[..., : x.shape[-1]].reshape(x.shape), scales.reshape(
            self.infer_result_shapes(x)[1].shape
        )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _quantize(x: jax.Array, block: Block, dtype: np.dtype, power_of_two: bool) -> Sequence[jax.Array]:
    gemm_blocks = [(*(1,) * (x.ndim - 2), rows, SCALE_BLOCK_SIZE) for rows in (1, SCALE_BLOCK_SIZE)]
    if dtype != jnp.float8_e4m3fn or block not in gemm_blocks:
        return jax.tree.leaves(fallback.quantize(x, block, dtype, power_of_two))
    rows = block[-2] or 1
    is_divisible = {"r": x.shape[-2] % rows == 0, "c": x.shape[-1] % SCALE_BLOCK_SIZE == 0}
    shardable_axes = "".join(label for label in "rc" if is_divisible[label])
    return bind_operation(Quantize(rows, power_of_two, shardable_axes), x)


@_quantize.defjvp
def _reject_jvp(*_: object) -> NoReturn:
    raise TypeError("quantize has no derivative. To train in FP8, pass 16-bit operands and fp8=True.")


@jit_with_static_options
def quantize(
    x: ArrayLike, block: Block, *, dtype: DTypeLike = jnp.float8_e4m3fn, power_of_two: bool = False
) -> Quantized:
    """Scale each block of `x` so that its largest magnitude fills the range of `dtype`, and round.

    Args:
        x: Any floating-point array.
        block: One size for each axis; `None` spans the axis. The last block of an axis may be partial.
        dtype: `float8_e4m3fn` or `float8_e5m2`.
        power_of_two: Round the scales up to powers of two, and keep them as `float8_e8m0fnu`.

    Examples:
        >>> quantize(jnp.ones((8, 256, 300)), (1, 128, 128)).scale.shape
        (8, 2, 3)
    """
    x = jnp.asarray(x)
    require_float("x", x.dtype)
    if np.dtype(dtype) not in FP8_DTYPES:
        raise TypeError(f"dtype must be float8_e4m3fn or float8_e5m2, but is {np.dtype(dtype)}.")
    block = validate_block_shape(block, x.shape)
    x = x.astype(np.float32) if x.dtype == np.float64 else x
    values, scales = _quantize(x, block, np.dtype(dtype), validate_bool("power_of_two", power_of_two))
    return Quantized(values, scales.astype(jnp.float8_e8m0fnu) if power_of_two else scales, block)
