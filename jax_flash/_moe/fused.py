"""The 16-bit MoE layer, whose GEMMs gather their rows and apply the activation in their epilogues."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_flash._cuda.device import Device
from jax_flash._gemm import launch
from jax_flash._gemm.launch import GemmOperands
from jax_flash._moe.activation import generate_activation_source
from jax_flash._moe.launch_routing import launch_routing
from jax_flash._moe.routing import (
    MoeOperands,
    MoeOptions,
    combine_expert_outputs,
    is_routed,
    sum_by_expert,
)


class _BatchRouting:
    """The routing of all vmap indices, with row indices over the flattened batch."""

    def __init__(self, device: Device, operands: MoeOperands) -> None:
        self.assignment_shape = operands.expert_ids.shape
        self.row_count = math.prod(self.assignment_shape[-2:])
        self.scatter_indices, self.gather_indices, self.group_ranges = launch_routing(
            device, operands.expert_ids, operands.w_in.shape[-3]
        )

    def make_output_shape(self, column_count: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.row_count, column_count), dtype)

    def reshape_by_assignment(self, x: jax.Array) -> jax.Array:
        return x.reshape(*self.assignment_shape, -1)


def launch_forward(
    device: Device, options: MoeOptions, operands: MoeOperands, keep_preactivations: bool
) -> list[jax.Array]:
    """Launch the forward pass. All operands except the weights have the full vmap shape."""
    routing, dtype, transposed = _BatchRouting(device, operands), operands.x.dtype, options.transpose_weights
    hidden_dim = operands.w_out.shape[-1 if transposed else -2]
    up_gemm = GemmOperands(
        operands.x,
        operands.w_in,
        routing.group_ranges,
        routing.gather_indices,
        routing.scatter_indices if keep_preactivations else None,
        operands.b_in,
    )
    saved_results = (
        {"preactivations": routing.make_output_shape(2 * hidden_dim, dtype)} if keep_preactivations else {}
    )
    hidden, *preactivations = launch.launch_gemm(
        device,
        "glu",
        up_gemm.make_problem(shape_n=hidden_dim, block_n=64),
        up_gemm,
        {"out": routing.make_output_shape(hidden_dim, dtype), **saved_results},
        transpose_rhs=transposed,
        generated=generate_activation_source(options.activation),
        config=options.config,
    )
    down_gemm = GemmOperands(
        hidden,
        operands.w_out,
        routing.group_ranges,
        scatter_indices=routing.scatter_indices,
        bias=operands.b_out,
    )
    outputs = routing.reshape_by_assignment(
        launch.launch_m_grouped_gemm(device, down_gemm, dtype, transposed, config=options.config)
    )
    return [
        combine_expert_outputs(outputs, operands, weighted=True),
        *map(routing.reshape_by_assignment, preactivations),
    ]


def launch_backward(
    device: Device, options: MoeOptions, operands: MoeOperands, preactivations: jax.Array, d_out: jax.Array
) -> MoeOperands:
    """Return all gradients, except the terms that `b_out` contributes."""
    routing, dtype, transposed = _BatchRouting(device, operands), operands.x.dtype, options.transpose_weights
    hidden_dim = preactivations.shape[-1] // 2
    up_gemm = GemmOperands(
        d_out, operands.w_out, routing.group_ranges, routing.gather_indices, routing.scatter_indices
    )
    problem = up_gemm.make_problem(shape_n=hidden_dim)
    d_preactivations, weighted, d_gate_parts = launch.launch_gemm(
        device,
        "glu_backward",
        problem,
        up_gemm,
        {
            "out": routing.make_output_shape(2 * hidden_dim, dtype),
            "weighted_activations": routing.make_output_shape(hidden_dim, dtype),
            "d_gate_weights": routing.make_output_shape(2 * problem.n_tile_count, np.dtype(np.float32)),
        },
        transpose_rhs=not transposed,
        generated=generate_activation_source(options.activation),
        inputs={"preactivations": preactivations, "gate_weights": operands.gate_weights},
        config=options.config,
    )
    d_w_out = launch.launch_k_grouped_gemm(
        device,
        GemmOperands(d_out, weighted, routing.group_ranges, routing.gather_indices),
        dtype,
        not transposed,
        options.config,
    )
    d_w_in = launch.launch_k_grouped_gemm(
        device,
        GemmOperands(operands.x, d_preactivations, routing.group_ranges, routing.gather_indices),
        dtype,
        transposed,
        options.config,
    )
    input_gemm = GemmOperands(
        d_preactivations, operands.w_in, routing.group_ranges, scatter_indices=routing.scatter_indices
    )
    d_x = combine_expert_outputs(
        routing.reshape_by_assignment(
            launch.launch_m_grouped_gemm(device, input_gemm, dtype, not transposed, config=options.config)
        ),
        operands,
        weighted=False,
    )
    d_gate_weights = jnp.where(is_routed(operands), routing.reshape_by_assignment(d_gate_parts).sum(-1), 0)
    d_b_in = (
        None
        if operands.b_in is None
        else sum_by_expert(d_preactivations, routing.group_ranges, operands.b_in.dtype)
    )
    return MoeOperands(d_x, d_w_in, d_w_out, None, d_gate_weights, d_b_in)
