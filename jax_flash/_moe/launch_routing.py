"""Launches the counting sort of `moe/sort_by_expert.cuh`."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_flash._core.shapes import ceil_div, round_up
from jax_flash._cuda.device import Device
from jax_flash._cuda.launch import LaunchSequence
from jax_flash._cuda.parameters import Parameter
from jax_flash._moe.routing import sort_by_expert

_MAX_BIN_COUNT = 8192  # Two counters per bin fit in the shared memory of every GPU.
_CHUNK_ALIGNMENT = 1024  # the kernel's thread count
_MAX_SINGLE_CHUNK_SIZE = 2048  # Up to this, a second launch costs more than it saves.
_MAX_COUNT_ENTRIES = 2**14  # Every CTA reads the counts of all chunks.


def launch_routing(device: Device, expert_ids: jax.Array, expert_count: int) -> list[jax.Array]:
    """Return the scatter indices, gather indices and group ranges for `expert_ids [..., T, top_k]`."""
    *batch_shape, token_count, top_k = expert_ids.shape
    row_count, bin_count, batch_size = token_count * top_k, expert_count + 1, math.prod(batch_shape)
    if bin_count > _MAX_BIN_COUNT:
        sort = jnp.vectorize(
            lambda ids: tuple(sort_by_expert(ids, expert_count)), signature="(t,k)->(r),(r),(e,s)"
        )
        assignments, _, ranges = sort(expert_ids)
        assignments += row_count * np.arange(batch_size, dtype=np.int32).reshape(*batch_shape, 1)
        return [assignments, assignments // top_k, ranges]

    max_chunk_count = 1 if row_count <= _MAX_SINGLE_CHUNK_SIZE else _MAX_COUNT_ENTRIES // bin_count
    chunk_size = round_up(ceil_div(row_count, min(max_chunk_count, device.sm_count)), _CHUNK_ALIGNMENT)
    chunk_count = ceil_div(row_count, chunk_size)
    sequence = LaunchSequence(device, expert_ids)
    row_shape = *batch_shape, row_count
    shapes = {
        "scatter_indices": row_shape,
        "gather_indices": row_shape,
        "group_ranges": (*batch_shape, expert_count, 4),
    }
    outputs = {name: sequence.allocate(shape, np.int32) for name, shape in shapes.items()}
    parameters: dict[str, Parameter] = {
        **outputs,
        "expert_ids": sequence.operands[0],
        "chunk_counts": sequence.allocate((batch_size, chunk_count, bin_count), np.int32)
        if chunk_count > 1
        else None,
        "row_count": row_count,
        "top_k": top_k,
        "chunk_count": chunk_count,
        "chunk_size": chunk_size,
        "bin_count": bin_count,
    }
    for counts_only in (True, False) if chunk_count > 1 else (False,):
        sequence.launch(
            "count_by_expert" if counts_only else "sort_by_expert",
            "moe/sort_by_expert.cuh",
            constants={"counts_only": counts_only, "max_bin_count": _MAX_BIN_COUNT},
            parameters=parameters,
            cta_count=batch_size * chunk_count,
        )
    return sequence.call(*outputs.values())
