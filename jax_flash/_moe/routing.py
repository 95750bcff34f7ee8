"""The operands and static options of a MoE layer, and its routing.

An assignment is one of a token's top-k experts. The GEMMs' rows are the assignments, sorted by expert.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_flash._core.primitive import bind_local_operation
from jax_flash._core.shapes import search_sorted
from jax_flash._gemm.group_ranges import make_ranges_from_bounds
from jax_flash._gemm.operations import WeightGradient
from jax_flash._gemm.problem import GemmConfig
from jax_flash._scalar.ir import ScalarProgram


class MoeOperands(NamedTuple):
    """None stands for an array that is absent."""

    x: Any
    w_in: Any
    w_out: Any
    expert_ids: Any  # int32; the expert count means that there is no expert
    gate_weights: Any
    b_in: Any = None
    b_out: Any = None
    w_in_scales: Any = None
    w_out_scales: Any = None

    def flatten(self) -> list[Any]:
        return [x for x in self if x is not None]


@dataclass(frozen=True)
class MoeOptions:
    activation: ScalarProgram  # It maps gate and up to the value and its two partial derivatives.
    transpose_weights: bool
    fp8: bool
    is_present: tuple[bool, ...]  # for each field of `MoeOperands`
    scale_rows: tuple[int, int] = (0, 0)  # of w_in and w_out, as in `GroupedMatmul`
    config: GemmConfig | None = None  # It replaces the heuristic's choice; see `select_gemm_config`.

    def unflatten_operands(self, arrays: Sequence[Any]) -> MoeOperands:
        remaining = iter(arrays)
        return MoeOperands(*(next(remaining) if is_present else None for is_present in self.is_present))

    def filter_present_operands(self, operands: MoeOperands) -> list[Any]:
        return [x for x, is_present in zip(operands, self.is_present, strict=True) if is_present]


class Routing(NamedTuple):
    assignments: jax.Array  # of each row. Assignments without an expert come last.
    experts: jax.Array  # of each row
    group_ranges: jax.Array


def sort_by_expert(expert_ids: jax.Array, expert_count: int) -> Routing:
    keys = expert_ids.ravel().astype(
        np.min_scalar_type(expert_count)
    )  # A radix sort takes one pass per byte.
    sorted_keys, assignments = jax.lax.sort_key_val(keys, jnp.arange(keys.size, dtype=jnp.int32))
    bounds = search_sorted(sorted_keys, jnp.arange(expert_count + 1, dtype=keys.dtype))
    return Routing(assignments, sorted_keys, make_ranges_from_bounds(bounds, keys.size))


def combine_expert_outputs(values: jax.Array, operands: MoeOperands, weighted: bool) -> jax.Array:
    """Sum `[..., T, top_k, D]` over top_k in a fixed order. Rows without an expert may hold anything."""
    terms = values.astype(operands.gate_weights.dtype)
    terms = terms * operands.gate_weights[..., None] if weighted else terms
    terms = jnp.where(is_routed(operands)[..., None], terms, 0)
    # XLA fuses explicit additions into a single pass over memory.
    return sum(jnp.unstack(terms, axis=-2), jnp.zeros_like(terms, shape=operands.x.shape)).astype(
        operands.x.dtype
    )


def is_routed(operands: MoeOperands) -> jax.Array:
    return operands.expert_ids < operands.w_in.shape[-3]


def sum_by_expert(rows: jax.Array, group_ranges: jax.Array, dtype: np.dtype) -> jax.Array:
    """Sum each expert's `rows` as a GEMM with ones, which unlike a scatter has a fixed order."""
    ones = jnp.ones_like(rows, shape=(*rows.shape[:-1], 8))
    return bind_local_operation(WeightGradient(dtype), ones, rows, group_ranges)[0][..., 0, :]
