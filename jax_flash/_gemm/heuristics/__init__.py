"""The cost model that selects a grouped GEMM's tile height and cluster size."""

import functools
import math

import numpy as np

from jax_flash._core.shapes import round_up
from jax_flash._cuda.device import Device
from jax_flash._gemm.heuristics.arch_spec import GemmArchSpec
from jax_flash._gemm.heuristics.sm80 import Sm80GemmSpec
from jax_flash._gemm.heuristics.sm90 import Sm90GemmSpec
from jax_flash._gemm.problem import GemmConfig, GemmProblem

_SPECS: dict[str, type[GemmArchSpec]] = {"sm80": Sm80GemmSpec, "sm90": Sm90GemmSpec}

_K_BLOCK_BYTES, _BLOCK_N = 128, 128
_L2_BYTES_PER_CYCLE = 36  # per SM while all SMs read, before the power limit lowers the clock
_MEMORY_BYTES_PER_CYCLE = 14  # per SM
_RELATIVE_GROUP_SIZES = np.array([0.55, 0.85, 1.15, 1.45])  # the assumed distribution around the mean
_TAIL_WAVES = 0.5
# Within this factor, the first config wins: a shorter tile has more stages, and no cluster has no peer.
_TIE_TOLERANCE = 1.01


def get_arch_spec(device: Device) -> GemmArchSpec:
    return _SPECS[device.backend_name](device)


def _estimate_cycles(problem: GemmProblem, device: Device, config: GemmConfig) -> float:
    """Estimate the runtime. Each k-block takes the slowest of the SM, L2 and memory."""
    spec = get_arch_spec(device)
    mean_group_size = problem.expected_row_count or problem.grouped_size / problem.group_count
    m_sizes: np.ndarray
    if problem.is_k_grouped:
        m_sizes, k_size, occupied_group_count = (
            np.array([problem.shape_m]),
            mean_group_size,
            problem.group_count,
        )
    else:
        m_sizes, k_size = (
            np.minimum(mean_group_size * _RELATIVE_GROUP_SIZES, problem.shape_m),
            problem.shape_k,
        )
        occupied_group_count = min(problem.group_count, problem.shape_m)
    k_block_count = math.ceil(k_size / (_K_BLOCK_BYTES if problem.fp8 else _K_BLOCK_BYTES // 2))
    m_tile_counts, alignment = np.ceil(m_sizes / config.block_m), spec.get_m_alignment(problem)
    row_counts = np.ceil(m_sizes / alignment) * alignment / m_tile_counts
    l2_cycles = _K_BLOCK_BYTES * (_BLOCK_N + row_counts / config.cluster_size) / _L2_BYTES_PER_CYCLE
    k_block_cycles = np.maximum(spec.estimate_k_block_cycles(problem, row_counts), l2_cycles)
    tile_cycles = k_block_count * np.average(k_block_cycles, weights=m_tile_counts)
    tile_cycles += spec.estimate_epilogue_cycles(config)

    group_count = problem.batch_size * occupied_group_count
    tile_count = group_count * m_tile_counts.mean() * round_up(problem.n_tile_count, config.cluster_size)
    wave_count = tile_count / device.sm_count + _TAIL_WAVES if tile_count > device.sm_count else 1
    weight_bytes = group_count * problem.n_tile_count * k_block_count * _K_BLOCK_BYTES * _BLOCK_N
    return float(max(wave_count * tile_cycles, weight_bytes / _MEMORY_BYTES_PER_CYCLE / device.sm_count))


@functools.lru_cache
def select_gemm_config(
    problem: GemmProblem, device: Device, preferred: GemmConfig | None = None
) -> GemmConfig:
    """Return `preferred` if it can run `problem`, and otherwise the fastest config under the cost model.

    An operation with several GEMMs passes the same `preferred` to all of them.
    """
    configs = get_arch_spec(device).list_configs(problem)
    if preferred and preferred in configs:
        return preferred
    cycles = {config: _estimate_cycles(problem, device, config) for config in configs}
    return next(config for config in configs if cycles[config] <= _TIE_TOLERANCE * min(cycles.values()))
