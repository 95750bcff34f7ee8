"""Estimates the runtime of persistent CTAs that process tiles in the order of `tile_order.cuh`."""

import heapq

import numpy as np

_SIMULATED_WAVE_COUNT = 12


def estimate_makespan(
    tile_costs: np.ndarray, batch_head_count: int, batch_heads_per_section: int, worker_count: int
) -> float:
    """Simulate the last waves, and assume that the earlier ones are perfectly balanced.

    Every batch-head has the same `tile_costs`.
    """
    simulated_count = _SIMULATED_WAVE_COUNT * worker_count
    work_indices = np.arange(
        max(batch_head_count * len(tile_costs) - simulated_count, 0), batch_head_count * len(tile_costs)
    )
    first_section_size = batch_head_count % batch_heads_per_section
    later_indices = work_indices - first_section_size * len(tile_costs)
    tiles = np.where(
        later_indices < 0,
        work_indices // max(first_section_size, 1),
        later_indices // batch_heads_per_section % len(tile_costs),
    )
    costs = tile_costs[tiles]
    finish_times = [0.0] * worker_count
    for cost in costs.tolist():
        heapq.heapreplace(finish_times, finish_times[0] + cost)
    balanced_time = (batch_head_count * tile_costs.sum() - costs.sum()) / worker_count
    return float(max(balanced_time + max(finish_times), tile_costs.max()))
