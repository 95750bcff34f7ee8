"""Selects the tiling and the GQA packing of the dense forward pass."""

import functools
import math
from dataclasses import replace

import numpy as np

from jax_flash._attention.configs import SUBTILE_ROWS, ForwardConfig, ForwardTiling
from jax_flash._attention.heuristics import get_arch_spec
from jax_flash._attention.heuristics.makespan import estimate_makespan
from jax_flash._attention.problem import Problem, get_first_tile_row, list_divisors
from jax_flash._core.shapes import ceil_div
from jax_flash._cuda.device import Device

_L2_SECTION_BYTES = 20 * 2**20  # the K and V of one section of tile_order.cuh
_TIE_TOLERANCE = 1.015  # Within it, the first config wins, so that similar shapes share a kernel.


class QueryGrid:
    """The partition of the queries into tiles."""

    def __init__(self, problem: Problem, subtile_count: int, packed_head_count: int) -> None:
        self.tokens_per_subtile = SUBTILE_ROWS // packed_head_count
        self.tokens_per_tile = subtile_count * self.tokens_per_subtile
        self.batch_head_count = problem.batch_size * problem.head_count // packed_head_count
        self.tiles_per_batch_head = ceil_div(problem.q_length, self.tokens_per_tile)
        self.first_token = get_first_tile_row(problem.q_length, self.tokens_per_tile, subtile_count)


def reserve_merge_registers(problem: Problem, device: Device) -> Problem:
    """Return `problem` with registers reserved for merging O into an attention state."""
    if problem.value_dim <= 96:
        return problem
    count = get_arch_spec(device).get_merge_register_count(problem)
    return replace(problem, reserved_register_count=max(problem.reserved_register_count, count))


def _estimate_runtime(
    problem: Problem, device: Device, tiling: ForwardTiling, packed_head_count: int
) -> tuple[float, ForwardConfig]:
    spec, grid = get_arch_spec(device), QueryGrid(problem, tiling.subtile_count, packed_head_count)
    starts = grid.first_token + grid.tokens_per_tile * np.arange(grid.tiles_per_batch_head)[::-1]
    begin, end = problem.diagonals.get_block_ranges(
        starts, grid.tokens_per_tile, problem.q_length, problem.kv_length
    )
    iteration_counts = np.maximum(-((begin - end) // tiling.block_keys), 1) + spec.estimate_tile_overhead(
        tiling
    )
    kv_heads_in_l2 = _L2_SECTION_BYTES // (2 * problem.kv_length * (problem.head_dim + problem.value_dim))
    section_size = min(
        max(kv_heads_in_l2, 1) * problem.gqa_group_size // packed_head_count, grid.batch_head_count
    )
    tile_costs = iteration_counts * spec.estimate_iteration_nanoseconds(problem, tiling)
    worker_count = device.sm_count * spec.get_ctas_per_sm(problem, tiling)
    runtime = estimate_makespan(tile_costs, grid.batch_head_count, section_size, worker_count)
    return runtime, ForwardConfig(tiling, packed_head_count, section_size)


@functools.lru_cache
def select_forward_config(problem: Problem, device: Device) -> ForwardConfig:
    # Packed heads must share their KV head and their scale.
    packable_head_count = math.gcd(problem.gqa_group_size, problem.heads_per_scale)
    packed_head_counts = [x for x in reversed(list_divisors(packable_head_count)) if x <= SUBTILE_ROWS]
    # Relative-position tables and bias tiles require that a warp's rows are tokens of one head.
    estimates = [
        _estimate_runtime(problem, device, tiling, count)
        for tiling in get_arch_spec(device).list_tilings(problem)
        for count in ([1] if tiling.uses_relative_table or tiling.bias_stage_count else packed_head_counts)
    ]
    best = min(runtime for runtime, _ in estimates)
    return next(config for runtime, config in estimates if runtime <= _TIE_TOLERANCE * best)
