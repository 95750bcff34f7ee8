"""Selects the head splits and the tile order of the backward pass."""

import functools

import numpy as np

from jax_flash._attention.configs import BackwardConfig
from jax_flash._attention.heuristics import get_arch_spec
from jax_flash._attention.heuristics.makespan import estimate_makespan
from jax_flash._attention.problem import Problem, list_divisors
from jax_flash._core.shapes import ceil_div
from jax_flash._cuda.device import Device

# The cost model's unit is one mainloop iteration: a KV block against a block of queries.
_TILE_OVERHEAD_ITERATIONS = 1.5  # loading K and V, and storing dK and dV
_SPLIT_OVERHEAD_ITERATIONS = 1.5  # passing dK and dV to the next split
# If each CTA reads more than this between the starts of two tiles, adjacent tiles no longer share L2 lines.
_MAX_BYTES_BETWEEN_TILE_STARTS, _L2_MISS_PENALTY = 48 * 1024, 2
_MAX_SEQUENCES_PER_KV_BLOCK = 4  # Each varlen sequence takes an entire tile of dkv_accum.


@functools.lru_cache
def select_backward_config(problem: Problem, device: Device) -> BackwardConfig:
    spec = get_arch_spec(device)
    kernels = spec.select_backward_kernels(problem)
    block_keys, block_queries = kernels.tile_shape.block_keys, kernels.tile_shape.block_queries
    starts = np.arange(0, problem.kv_length, block_keys)
    begin, end = problem.diagonals.transpose().get_block_ranges(
        starts, block_keys, problem.kv_length, problem.q_length
    )
    query_block_counts = np.where(begin < end, -(-end // block_queries) - begin // block_queries, 0)
    # Under a sliding window, a tile reaches a query block some iterations after its neighbor in any case.
    # That lag is shortest if each tile finishes one head at a time.
    is_narrow = bool(query_block_counts.max() < ceil_div(problem.q_length, block_queries) * 3 // 4)
    is_packed = problem.has_segments or problem.varlen_sequence_count > 0
    heads_outermost = spec.supports_heads_outermost and is_narrow and not is_packed
    lead_iterations = spec.get_dq_lead_iterations(problem, kernels.launches[-1], heads_outermost)
    if heads_outermost:
        lead_iterations -= block_keys / block_queries
    bytes_per_iteration = 2 * block_queries * (problem.head_dim + problem.value_dim)

    def estimate_runtime(heads_per_split: int) -> tuple[float, BackwardConfig]:
        iteration_counts = query_block_counts * heads_per_split
        split_count = problem.gqa_group_size // heads_per_split
        batch_head_count = problem.batch_size * problem.kv_head_count * split_count
        tile_start_interval = max(iteration_counts.mean(), 1) / device.sm_count
        section_size = min(max(round(lead_iterations / tile_start_interval), 1), batch_head_count)
        overhead = _TILE_OVERHEAD_ITERATIONS + (_SPLIT_OVERHEAD_ITERATIONS if split_count > 1 else 0)
        runtime = estimate_makespan(
            iteration_counts + overhead, batch_head_count, section_size, device.sm_count
        )
        if heads_per_split > 1 and tile_start_interval * bytes_per_iteration > _MAX_BYTES_BETWEEN_TILE_STARTS:
            runtime *= _L2_MISS_PENALTY
        # Concurrent splits reduce dK and dV one after another.
        runtime = max(runtime, iteration_counts.max() + _SPLIT_OVERHEAD_ITERATIONS * split_count)
        return runtime, BackwardConfig(kernels, heads_per_split, section_size, heads_outermost)

    max_sequence_count = _MAX_SEQUENCES_PER_KV_BLOCK * problem.batch_shape[-1] * len(starts)
    may_split = problem.varlen_sequence_count <= max_sequence_count
    candidates = list_divisors(problem.gqa_group_size) if may_split else [problem.gqa_group_size]
    return min(map(estimate_runtime, candidates), key=lambda estimate: estimate[0])[1]
