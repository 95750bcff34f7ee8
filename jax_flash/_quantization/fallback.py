"""The XLA fallback of quantization, for blocks of any shape."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_flash._quantization.quantized import Block, Quantized, dequantize, get_scale_shape

_MIN_AMAX = 2.0**-100  # It gives a block of zeros a non-zero scale.


def quantize(
    x: jax.Array, block: Block, dtype: DTypeLike = jnp.float8_e4m3fn, power_of_two: bool = False
) -> Quantized:
    x, counts = x.astype(jnp.float32), get_scale_shape(x.shape, block)
    sizes = [size if n is None else min(n, size) for n, size in zip(block, x.shape, strict=True)]
    padded_x = jnp.pad(
        x, [(0, count * n - size) for count, n, size in zip(counts, sizes, x.shape, strict=True)]
    )
    tiles = padded_x.reshape([size for pair in zip(counts, sizes, strict=True) for size in pair])
    amax = jnp.abs(tiles).max(tuple(range(1, tiles.ndim, 2)), keepdims=True, initial=_MIN_AMAX)
    max_value = float(jnp.finfo(dtype).max)
    scale = amax * (1 / max_value)
    if power_of_two:
        scale = ((scale.view(jnp.int32) + 0x7FFFFF) & 0x7F800000).view(jnp.float32)
    values = (tiles * (1 / scale)).clip(-max_value, max_value).astype(dtype).reshape(padded_x.shape)
    return Quantized(values[tuple(map(slice, x.shape))], scale.reshape(counts), block)


def fake_quantize(x: jax.Array, block: Block) -> jax.Array:
    """Return `x` quantized and dequantized, in float32, which is what an FP8 GEMM multiplies."""
    return dequantize(quantize(x, block))
