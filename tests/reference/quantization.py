"""Block-scaled FP8, for NumPy or JAX arrays. In a block shape, None spans a whole axis."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

_MAX_E4M3 = np.float32(448)


def _expand_scales(scales: Any, block: Sequence[int | None], shape: Sequence[int]) -> Any:
    for axis, (block_size, size) in enumerate(zip(block, shape, strict=True)):
        if scales.shape[axis] > 1:
            scales = scales.take(np.arange(size) // (block_size or size), axis)
    return scales


def quantize(x: Any, block: Sequence[int | None]) -> tuple[Any, Any]:
    """Return the e4m3 values, and one float32 scale per block."""
    xp, x = x.__array_namespace__(), x.astype(np.float32)
    axes = [(size, block_size or size) for size, block_size in zip(x.shape, block, strict=True)]
    padded = xp.pad(abs(x), [(0, -size % block_size) for size, block_size in axes])
    blocks = padded.reshape([n for size, block_size in axes for n in (-(-size // block_size), block_size)])
    scales = blocks.max(tuple(range(1, blocks.ndim, 2))) / _MAX_E4M3
    return (x / _expand_scales(scales, block, x.shape)).astype(jnp.float8_e4m3fn), scales


def dequantize(values: Any, scales: Any, block: Sequence[int | None]) -> Any:
    return values.astype(np.float32) * _expand_scales(scales, block, values.shape)
