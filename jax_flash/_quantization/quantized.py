"""`Quantized`, the pytree of FP8 values and scales, and `dequantize`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_flash._core.shapes import ceil_div

Block = Sequence[int | None]

FP8_DTYPES = jnp.float8_e4m3fn, jnp.float8_e5m2
SCALE_BLOCK_SIZE = 128  # of the quantization kernel and the FP8 GEMM


def validate_block_shape(block: Block, shape: tuple[int, ...]) -> tuple[int | None, ...]:
    sizes_fit = isinstance(block, Sequence) and len(block) == len(shape)
    if not (sizes_fit and all(n is None or (isinstance(n, int | np.integer) and n > 0) for n in block)):
        raise ValueError(
            f"block must have a positive size or None for each axis of {shape}, but is {block!r}."
        )
    return tuple(None if n is None else int(n) for n in block)


def get_scale_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return tuple(1 if n is None else ceil_div(size, n) for size, n in zip(shape, block, strict=True))


@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """An FP8 array whose dequantized value is `qvalue * scale`, with one scale per block. It is a pytree.

    Args:
        qvalue: `float8_e4m3fn` or `float8_e5m2`.
        scale: float32 or `float8_e8m0fnu`, of the same rank; or a scalar.
        block: One size for each axis, where `None` spans the axis and the last block may be partial.
            It can be left out if each axis of `scale` has size 1 or is full.

    Examples:
        >>> values = jnp.ones((4, 200), jnp.float8_e4m3fn)
        >>> float(dequantize(Quantized(values, jnp.full((4, 2), 0.5), block=(1, 128)))[0, 199])
        0.5
    """

    def __init__(self, qvalue: ArrayLike, scale: ArrayLike, block: Block | None = None) -> None:
        self.qvalue, self.scale = jnp.asarray(qvalue), jnp.asarray(scale)
        if self.scale.ndim == 0:
            dtype = jnp.float32 if self.scale.weak_type else self.scale.dtype
            self.scale = self.scale.astype(dtype).reshape((1,) * self.qvalue.ndim)
        if self.qvalue.dtype not in FP8_DTYPES:
            raise TypeError(f"qvalue must be float8_e4m3fn or float8_e5m2, but is {self.qvalue.dtype}.")
        if self.scale.dtype not in (jnp.float32, jnp.float8_e8m0fnu):
            raise TypeError(f"scale must be float32 or float8_e8m0fnu, but is {self.scale.dtype}.")
        implied = (
            [None if n == 1 else 1 for n in self.scale.shape]
            if self.scale.ndim == self.ndim
            else [1] * self.ndim
        )
        self._block = validate_block_shape(implied if block is None else block, self.shape)
        if self.scale.shape != (expected := get_scale_shape(self.shape, self._block)):
            raise ValueError(
                f"A qvalue of {self.shape} in blocks of {self._block} needs a scale of shape {expected}, "
                f"but it has {self.scale.shape}. Pass the block that the scales were made for."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.qvalue.shape

    @property
    def ndim(self) -> int:
        return self.qvalue.ndim

    @property
    def block(self) -> tuple[int | None, ...]:
        """The block shape. Leading axes that `vmap` or `scan` has added have one scale per index."""
        return ((1,) * self.ndim + self._block)[len(self._block) :]

    @property
    def mT(self) -> "Quantized":
        """This array with its last two axes swapped."""
        *leading, rows, columns = self.block
        return Quantized(self.qvalue.mT, self.scale.mT, (*leading, columns, rows))

    def expand_scales(self, block: Sequence[int]) -> jax.Array:
        """Return the scales in float32, repeated for a `block` shape that subdivides this array's blocks."""
        scale = self.scale.astype(jnp.float32)
        counts = get_scale_shape(self.shape, block)
        for axis, (own_size, requested_size, count) in enumerate(zip(self.block, block, counts, strict=True)):
            if scale.shape[axis] != count:
                scale = jax.lax.slice_in_dim(
                    scale.repeat(count if own_size is None else ceil_div(own_size, requested_size), axis),
                    0,
                    count,
                    axis=axis,
                )
        return scale

    def is_constant_over(self, block: Sequence[int]) -> bool:
        axes = zip(self.block, block, self.shape, strict=True)
        return all(
            own_size is None or own_size >= size or own_size % requested_size == 0
            for own_size, requested_size, size in axes
        )

    def __repr__(self) -> str:
        return f"Quantized(qvalue={self.qvalue!r}, scale={self.scale!r}, block={self._block})"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return [
            (jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in ("qvalue", "scale")
        ], self._block

    @classmethod
    def tree_unflatten(cls, block: tuple[int | None, ...], leaves: Sequence[Any]) -> "Quantized":
        quantized = object.__new__(cls)  # JAX also builds pytrees whose leaves are not arrays.
        (quantized.qvalue, quantized.scale), quantized._block = leaves, block
        return quantized


Operand = ArrayLike | Quantized


def as_operand(x: Any) -> "Quantized | jax.Array":
    """Convert `x` to an array or a `Quantized`. It may be a `qwix.QArray`, whose blocks divide its axes."""
    if isinstance(x, Quantized):
        return x
    if not hasattr(x, "qvalue"):
        return jnp.asarray(x)
    if x.zero_point is not None:
        raise ValueError("A QArray must be symmetric, but this one has a zero_point.")
    block = [max(size // count, 1) for size, count in zip(x.qvalue.shape, x.scale.shape, strict=True)]
    return Quantized(x.qvalue, x.scale.astype(jnp.float32), block)


def dequantize(x: Quantized, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Return the values of a `Quantized` or a `qwix.QArray` in `dtype`, in the shape of its `qvalue`.

    Examples:
        >>> dequantize(Quantized(jnp.ones(2, jnp.float8_e4m3fn), 0.5)).tolist()
        [0.5, 0.5]
    """
    quantized = as_operand(x)
    if not isinstance(quantized, Quantized):
        raise TypeError(f"dequantize takes a Quantized, but got an array of {quantized.dtype}.")
    return (quantized.qvalue.astype(jnp.float32) * quantized.expand_scales((1,) * quantized.ndim)).astype(
        dtype
    )
