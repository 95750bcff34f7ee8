"""Expert parallelism: a MoE layer whose experts are sharded over the devices of a mesh axis.

In each round, every device sends a fixed number of token-expert assignments to every other device with
`all_to_all`, and receives the results. Balanced routing takes one round. Skewed routing takes more, which
the backward pass recomputes, so memory does not depend on the routing.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_flash._core.shapes import ceil_div, round_up
from jax_flash._core.sharding import get_axis_size, match_varying_axes
from jax_flash._moe.routing import sort_by_expert

_CAPACITY_FACTOR = 1.25  # relative to balanced routing


def compute_capacity(assignment_count: int, device_count: int) -> int:
    """Return the assignments per round and peer: the mean with a margin, plus three standard deviations."""
    mean = assignment_count / device_count
    return min(round_up(math.ceil(_CAPACITY_FACTOR * mean + 3 * math.sqrt(mean)), 8), assignment_count)


def _gather_rows(x: jax.Array, index: jax.Array, fill: Any = 0) -> jax.Array:
    """Gather rows at unique indices, so that the gradient has no sum and is bitwise deterministic."""
    return x.at[index].get(mode="fill", fill_value=fill, unique_indices=True)


def run_expert_parallel(
    local_layer: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    expert_ids: jax.Array,
    gate_weights: jax.Array,
    local_expert_count: int,
    axis_name: Hashable,
) -> jax.Array:
    """`local_layer(rows, ids)` applies one of this device's experts to each row, or none for id -1."""
    device_count, (token_count, top_k), assignment_count = (
        get_axis_size(axis_name),
        expert_ids.shape,
        expert_ids.size,
    )
    x, ids, gate_weights, _ = match_varying_axes(
        x, expert_ids.ravel(), gate_weights, lax.axis_index(axis_name)
    )
    if not assignment_count:
        return jnp.zeros_like(x)
    is_routed = (ids >= 0) & (ids < device_count * local_expert_count)
    targets = jnp.where(is_routed, ids // local_expert_count, device_count)
    order, _, group_ranges = sort_by_expert(targets, device_count)
    starts, counts = group_ranges[:, 1], group_ranges[:, 2] - group_ranges[:, 1]
    sorted_positions = (
        jnp.zeros_like(order).at[order].set(jnp.arange(assignment_count, dtype=np.int32), unique_indices=True)
    )
    ranks = (
        sorted_positions - starts[jnp.minimum(targets, device_count - 1)]
    )  # among the assignments for one device
    capacity = compute_capacity(assignment_count, device_count)
    round_count = lax.pmax(ceil_div(counts.max(), capacity), axis_name)

    def exchange(rows: jax.Array) -> jax.Array:
        return lax.all_to_all(rows, axis_name, 0, 0, tiled=True)

    def dispatch_round(round_index: Any) -> jax.Array:
        rank = round_index * capacity + jnp.arange(capacity, dtype=np.int32)[None]
        sent = jnp.where(rank < counts[:, None], order[starts[:, None] + rank], assignment_count).ravel()
        rows, local_ids = (
            _gather_rows(x.repeat(top_k, 0), sent),
            _gather_rows(ids % local_expert_count, sent, -1),
        )
        results = exchange(local_layer(exchange(rows), exchange(local_ids)))
        is_in_round = is_routed & (ranks // capacity == round_index)
        outs = _gather_rows(
            results, jnp.where(is_in_round, targets * capacity + ranks % capacity, len(results))
        )
        weights = jnp.where(is_in_round.reshape(token_count, top_k), gate_weights, 0)[..., None]
        return (outs.reshape(token_count, top_k, x.shape[1]).astype(weights.dtype) * weights).sum(1)

    def run_round_if_needed(
        round_index: Any, add: Callable[[jax.Array], jax.Array], out: jax.Array
    ) -> jax.Array:
        return jax.checkpoint(lambda out: lax.cond(round_index < round_count, add, lambda out: out, out))(out)

    def dispatch_later_rounds(out: jax.Array) -> jax.Array:
        def step(out: jax.Array, round_index: jax.Array) -> tuple[jax.Array, None]:
            return run_round_if_needed(round_index, lambda out: out + dispatch_round(round_index), out), None

        return lax.scan(step, out, jnp.arange(1, ceil_div(assignment_count, capacity), dtype=np.int32))[0]

    out = dispatch_round(0)
    return (
        run_round_if_needed(1, dispatch_later_rounds, out) if capacity < assignment_count else out
    ).astype(x.dtype)
