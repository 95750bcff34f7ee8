"""The description of a primitive, from which `primitive.py` and `partitioning.py` derive its rules."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import jax
import numpy as np

from jax_flash._cuda.device import Device

Function = Callable[..., Sequence[jax.Array]]


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...


@dataclass(frozen=True)
class Signature:
    """One label for each axis of each array, as in `einsum`, excluding the leading vmap axes.

    An axis in `shardable_axes` may be sharded over devices, as may the vmap axes. Its size may differ between
    arrays, as the head counts of q and k do. A result without that axis is summed over the devices.
    """

    operands: tuple[Sequence[str], ...]
    results: tuple[Sequence[str], ...]
    shardable_axes: str
    allows_psum: bool = True  # Several devices may use one index of such an axis, and sum their results.

    def batch_shape(self, operands: Sequence[Shaped]) -> tuple[int, ...]:
        """Return the vmap axes' shape. An operand has size 1 along a vmap axis that it is broadcast over."""
        rank = len(operands[0].shape) - len(self.operands[0])
        return np.broadcast_shapes(*(x.shape[:rank] for x in operands))


class Operation(abc.ABC):
    """A computation and its static options. Subclasses are frozen dataclasses."""

    name: ClassVar[str]

    @property
    @abc.abstractmethod
    def signature(self) -> Signature: ...

    @abc.abstractmethod
    def infer_unbatched_shapes(self, *operands: Shaped) -> Sequence[jax.ShapeDtypeStruct]:
        """Return the results' shapes without the vmap axes."""

    @abc.abstractmethod
    def run_fallback(self, *operands: jax.Array) -> Sequence[jax.Array]:
        """Compute one vmap index with the XLA fallback."""

    @abc.abstractmethod
    def get_fallback_reason(self, device: Device, *operands: Shaped) -> str | None:
        """Return why no kernel supports this call and what to change, or None if a kernel does."""

    @abc.abstractmethod
    def launch_kernels(self, device: Device, *operands: jax.Array) -> Sequence[jax.Array]:
        """Compute all vmap indices with the kernels. No operand is empty."""

    @property
    def no_derivative_message(self) -> str:
        """The error message for differentiating the primitive itself."""
        return f"jax_flash supports first derivatives only, but {self.name} was differentiated again."

    def run_batched_fallback(self, *operands: jax.Array) -> Sequence[jax.Array]:
        def map_over_axis(function: Function, axis: int, size: int) -> Function:
            axes = [0 if x.shape[axis] == size else None for x in operands]
            mapped = jax.vmap(function, axes)
            return lambda *xs: mapped(*(x[0] if a is None else x for x, a in zip(xs, axes, strict=True)))

        function: Function = self.run_fallback
        for axis, size in reversed(list(enumerate(self.signature.batch_shape(operands)))):
            function = map_over_axis(function, axis, size)
        return function(*operands)

    def infer_result_shapes(self, *operands: Shaped) -> list[jax.ShapeDtypeStruct]:
        batch = self.signature.batch_shape(operands)
        return [
            jax.ShapeDtypeStruct(batch + x.shape, x.dtype) for x in self.infer_unbatched_shapes(*operands)
        ]


def check_kernel_support(function_name: str, device: Device, *dtypes: np.dtype) -> str | None:
    """Return the fallback reason for kernels that need sm_80 and floats of at most 16 bits, or None."""
    if device.capability < 80:
        return f"{function_name} runs through XLA on {device.arch}: its kernels need sm_80 or later."
    if wide_dtypes := [dtype for dtype in dtypes if dtype.itemsize > 2]:
        return f"{function_name} runs {wide_dtypes[0]} through XLA. Its kernels need bfloat16 or float16."
    return None
