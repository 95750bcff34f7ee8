"""Grouped GEMM and the MoE layer, as one dense matmul per group. Weights take the activations' dtype."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def get_row_groups(group_sizes: Any, row_count: int) -> np.ndarray:
    """Return the group index of each row, or -1 for a row in no group."""
    ends = np.cumsum(np.asarray(group_sizes, np.int64).clip(0))
    group = np.searchsorted(ends, np.arange(row_count), side="right")
    return np.where(group < len(ends), group, -1)


def _sum_over_groups(compute_term: Callable, shape: tuple[int, ...], *arrays: Any) -> jax.Array:
    """Sum `compute_term(index, *rows)` over axis 0 of `arrays`, in float32 and in constant memory."""

    def add_term(total: jax.Array, group: Any) -> tuple[jax.Array, None]:
        return total + jax.checkpoint(compute_term)(*group).astype(np.float32), None

    return jax.lax.scan(add_term, jnp.zeros(shape, np.float32), (jnp.arange(len(arrays[0])), *arrays))[0]


def grouped_matmul(lhs: Any, rhs: Any, row_groups: Any) -> jax.Array:
    def multiply_group(index: jax.Array, weights: jax.Array) -> jax.Array:
        return jnp.where(row_groups[:, None] == index, lhs @ weights.astype(lhs.dtype), 0)

    return _sum_over_groups(multiply_group, (len(lhs), rhs.shape[2]), rhs).astype(lhs.dtype)


def moe(
    x: Any,
    w_in: Any,
    w_out: Any,
    gate_weights: Any,
    b_in: Any,
    b_out: Any,
    expert_ids: Any,
    activation: Callable = lambda gate, up: jax.nn.silu(gate) * up,
) -> jax.Array:
    """`b_in` and `b_out` may be None."""
    dtype, x = x.dtype, x.astype(np.float32)  # so that the experts' gradients of x are summed in float32

    def project(rows: jax.Array, weights: jax.Array, bias: Any) -> jax.Array:
        rows = rows.astype(dtype) @ weights.astype(dtype)
        return rows if bias is None else rows + bias[None].astype(dtype)

    def run_expert(index: jax.Array, w_in: jax.Array, w_out: jax.Array, b_in: Any, b_out: Any) -> jax.Array:
        out = project(activation(*jnp.split(project(x, w_in, b_in), 2, -1)), w_out, b_out)
        weight = jnp.where(expert_ids == index, gate_weights, 0).sum(1, keepdims=True).astype(dtype)
        return weight.astype(np.float32) * out.astype(np.float32)

    return _sum_over_groups(run_expert, x.shape, w_in, w_out, b_in, b_out).astype(dtype)
