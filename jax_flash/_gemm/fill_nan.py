"""Marks the rows of invalid groups with NaN, in results and in gradients, without a pass over valid rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_flash._core.operation import Operation, Shaped, Signature, check_kernel_support
from jax_flash._core.primitive import bind_operation
from jax_flash._core.shapes import ceil_div
from jax_flash._core.sharding import match_varying_axes, shard_like
from jax_flash._cuda.device import Device
from jax_flash._cuda.launch import LaunchSequence

_ROWS_PER_CTA = 256  # kThreadCount in fill_nan.cuh


@dataclass(frozen=True)
class FillNan(Operation):
    """Takes an array with the axes `labels`, and a boolean flag for each index of its first axis."""

    name = "fill_nan"
    labels: str

    @property
    def signature(self) -> Signature:
        return Signature((self.labels, self.labels[0]), (self.labels,), self.labels, allows_psum=False)

    def infer_unbatched_shapes(self, *operands: Shaped) -> Sequence[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(operands[0].shape[-len(self.labels) :], operands[0].dtype)]

    def run_fallback(self, *operands: jax.Array) -> Sequence[jax.Array]:
        rows, flags = operands
        return [jnp.where(jnp.expand_dims(flags, range(1, rows.ndim)), jnp.nan, rows)]

    def get_fallback_reason(self, device: Device, *operands: Shaped) -> str | None:
        return check_kernel_support("jf.grouped_matmul", device)

    def launch_kernels(self, device: Device, *operands: jax.Array) -> Sequence[jax.Array]:
        shape, row_rank = self.infer_result_shapes(*operands)[0].shape, len(self.labels) - 1
        sequence = LaunchSequence(device, *map(jnp.broadcast_to, operands, (shape, shape[:-row_rank])))
        rows, flags = sequence.alias_output(sequence.operands[0]), sequence.operands[1]
        sequence.launch(
            "fill_nan",
            "gemm/fill_nan.cuh",
            constants={},
            parameters={
                "rows": rows,
                "flags": flags,
                "row_count": flags.size,
                "row_shape": (math.prod(shape[-row_rank:-1]), shape[-1] * rows.dtype.itemsize),
            },
            cta_count=ceil_div(flags.size, _ROWS_PER_CTA),
        )
        return sequence.call(rows)


def _fill_nan(x: jax.Array, flags: jax.Array) -> jax.Array:
    return shard_like(bind_operation(FillNan("rcd"[: x.ndim]), *match_varying_axes(x, flags))[0], x)


@jax.custom_vjp
def poison_rows(x: jax.Array, flags: jax.Array) -> jax.Array:
    """Return `x` with NaN where `flags` is true along the first axis. The cotangent passes unchanged."""
    return _fill_nan(x, flags)


poison_rows.defvjp(lambda x, flags: (_fill_nan(x, flags), None), lambda _, cotangent: (cotangent, None))


@jax.custom_vjp
def poison_gradient(x: jax.Array, flags: jax.Array) -> jax.Array:
    """Return `x`, whose gradient is NaN where `flags` is true along the first axis."""
    return x


poison_gradient.defvjp(
    lambda x, flags: (x, flags), lambda flags, cotangent: (_fill_nan(cotangent, flags), None)
)
