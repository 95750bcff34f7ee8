"""The custom VJP of the grouped GEMM."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jax_flash._core.primitive import bind_operation
from jax_flash._core.sharding import shard_like
from jax_flash._gemm.operations import GroupedMatmul, WeightGradient, dequantize_operand

Bind = Callable[..., Sequence[jax.Array]]


def reject_quantized_gradients(*primals: CustomVJPPrimal) -> None:
    if any(primal.perturbed for primal in primals):
        raise TypeError(
            "A Quantized operand has no gradient. To train in FP8, pass 16-bit operands and fp8=True."
        )


def compute_matmul_gradients(
    bind: Bind,
    operation: GroupedMatmul,
    lhs: jax.Array,
    rhs: jax.Array,
    group_ranges: jax.Array,
    d_out: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Return the gradients of unquantized `lhs` and `rhs`. XLA removes one that is not used."""
    d_out, fp8, config = d_out.astype(lhs.dtype), operation.fp8, operation.config
    lhs_gradient = GroupedMatmul(
        not operation.transpose_rhs,
        lhs.dtype,
        fp8,
        expected_row_count=operation.expected_row_count,
        config=config,
    )
    operands = (d_out, lhs) if operation.transpose_rhs else (lhs, d_out)
    return (
        bind(lhs_gradient, d_out, rhs, group_ranges)[0],
        bind(WeightGradient(rhs.dtype, fp8, config), *operands, group_ranges)[0],
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def apply_matmul_vjp(operation: GroupedMatmul, *operands: jax.Array) -> jax.Array:
    return bind_operation(operation, *operands)[0]


def _matmul_fwd(operation: GroupedMatmul, *primals: CustomVJPPrimal) -> tuple[jax.Array, Any]:
    lhs, rhs, _, *scales = primals
    is_quantized = operation.has_lhs_scales, operation.rhs_scale_rows > 0
    reject_quantized_gradients(*scales, *itertools.compress((lhs, rhs), is_quantized))
    operands = [primal.value for primal in primals]
    return bind_operation(operation, *operands)[0], operands


def _matmul_bwd(operation: GroupedMatmul, operands: Sequence[jax.Array], d_out: Any) -> tuple[Any, ...]:
    lhs, rhs, group_ranges, *scales = operands
    if isinstance(d_out, SymbolicZero):
        return (None,) * len(operands)
    if operation.has_lhs_scales:
        lhs = dequantize_operand(lhs, scales[0], 1, jnp.bfloat16)
    if operation.rhs_scale_rows:
        rhs = dequantize_operand(rhs, scales[-1], operation.rhs_scale_rows, jnp.bfloat16)
    d_lhs, d_rhs = map(
        shard_like,
        compute_matmul_gradients(bind_operation, operation, lhs, rhs, group_ranges, d_out),
        (lhs, rhs),
    )
    return (
        None if operation.has_lhs_scales else d_lhs,
        None if operation.rhs_scale_rows else d_rhs,
        None,
        *[None] * len(scales),
    )


apply_matmul_vjp.defvjp(_matmul_fwd, _matmul_bwd, symbolic_zeros=True)
