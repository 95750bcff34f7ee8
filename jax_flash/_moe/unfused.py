"""The MoE layer composed of separate grouped GEMMs, for FP8 and for the XLA fallback."""

import jax
import jax.numpy as jnp

from jax_flash._core.primitive import bind_local_operation
from jax_flash._gemm.autodiff import compute_matmul_gradients
from jax_flash._gemm.operations import GroupedMatmul
from jax_flash._moe.routing import (
    MoeOperands,
    MoeOptions,
    Routing,
    combine_expert_outputs,
    is_routed,
    sort_by_expert,
    sum_by_expert,
)


def _activate(options: MoeOptions, preactivations: jax.Array) -> list[jax.Array]:
    gate, up = jnp.split(preactivations, 2, axis=-1)
    return [jnp.broadcast_to(x, gate.shape) for x in options.activation([], gate=gate, up=up)]


def _unpermute_rows(rows: jax.Array, routing: Routing, operands: MoeOperands) -> jax.Array:
    row = jnp.arange(len(rows), dtype=jnp.int32)
    row_of_assignment = (
        jnp.zeros_like(routing.assignments).at[routing.assignments].set(row, unique_indices=True)
    )
    return rows[row_of_assignment].reshape(*operands.expert_ids.shape, *rows.shape[1:])


def _permute_rows(values: jax.Array, routing: Routing) -> jax.Array:
    return values.reshape(len(routing.assignments), *values.shape[2:])[routing.assignments]


def compute_forward(options: MoeOptions, operands: MoeOperands) -> tuple[jax.Array, jax.Array]:
    routing = sort_by_expert(operands.expert_ids, len(operands.w_in))
    dtype, accumulator_dtype = operands.x.dtype, operands.gate_weights.dtype

    def apply_linear(
        rows: jax.Array, weights: jax.Array, scales: jax.Array | None, scale_rows: int, bias: jax.Array | None
    ) -> jax.Array:
        operation = GroupedMatmul(
            options.transpose_weights, dtype, options.fp8, rhs_scale_rows=scale_rows, config=options.config
        )
        (out,) = bind_local_operation(
            operation, rows, weights, routing.group_ranges, *([] if scales is None else [scales])
        )
        return out if bias is None else (out.astype(accumulator_dtype) + bias[routing.experts]).astype(dtype)

    rows = operands.x[routing.assignments // operands.expert_ids.shape[1]]
    preactivations = apply_linear(
        rows, operands.w_in, operands.w_in_scales, options.scale_rows[0], operands.b_in
    )
    hidden = _activate(options, preactivations.astype(accumulator_dtype))[0].astype(dtype)
    outputs = apply_linear(
        hidden, operands.w_out, operands.w_out_scales, options.scale_rows[1], operands.b_out
    )
    out = combine_expert_outputs(_unpermute_rows(outputs, routing, operands), operands, weighted=True)
    return out, _unpermute_rows(preactivations, routing, operands)


def compute_backward(
    options: MoeOptions, operands: MoeOperands, preactivations: jax.Array, d_out: jax.Array
) -> MoeOperands:
    """Return all gradients, except the terms that `b_out` contributes."""
    routing = sort_by_expert(operands.expert_ids, len(operands.w_in))
    dtype, accumulator_dtype = operands.x.dtype, operands.gate_weights.dtype
    operation = GroupedMatmul(options.transpose_weights, dtype, options.fp8, config=options.config)
    tokens = routing.assignments // operands.expert_ids.shape[1]
    weights = _permute_rows(operands.gate_weights, routing)[:, None]

    hidden, *derivatives = _activate(
        options, _permute_rows(preactivations, routing).astype(accumulator_dtype)
    )
    weighted = (weights * hidden).astype(dtype)
    d_hidden, d_w_out = compute_matmul_gradients(
        bind_local_operation, operation, weighted, operands.w_out, routing.group_ranges, d_out[tokens]
    )
    d_hidden = d_hidden.astype(accumulator_dtype)
    d_gate_weights = jnp.where(
        is_routed(operands), _unpermute_rows((d_hidden * hidden).sum(1), routing, operands), 0
    )

    d_preactivations = jnp.concatenate(
        [weights * d_hidden * derivative for derivative in derivatives], -1
    ).astype(dtype)
    d_rows, d_w_in = compute_matmul_gradients(
        bind_local_operation,
        operation,
        operands.x[tokens],
        operands.w_in,
        routing.group_ranges,
        d_preactivations,
    )
    d_x = combine_expert_outputs(_unpermute_rows(d_rows, routing, operands), operands, weighted=False)
    d_b_in = (
        None
        if operands.b_in is None
        else sum_by_expert(d_preactivations, routing.group_ranges, accumulator_dtype)
    )
    return MoeOperands(d_x, d_w_in, d_w_out, None, d_gate_weights, d_b_in)
