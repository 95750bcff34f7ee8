"""The configs and the cost model of the wgmma grouped GEMMs."""

import numpy as np

from jax_flash._gemm.heuristics.arch_spec import EPILOGUE_CYCLES, GemmArchSpec
from jax_flash._gemm.problem import GemmConfig, GemmProblem

# Cycles per k-block.
_WGMMA_CYCLES_PER_ROW = 4
_SMEM_CYCLES, _SMEM_CYCLES_PER_ROW = 128, 2
_FP8_LATENCY_CYCLES = 450  # one warpgroup's wgmma and promotion, which do not overlap

_MAX_PINGPONG_BLOCK_M = 192  # Both warpgroups share a taller tile, so nothing overlaps its epilogue.
_MAX_GATHERED_ROWS_PER_CTA = 96  # A gathering thread has registers for twelve row indices.


class Sm90GemmSpec(GemmArchSpec):
    fp8_header = "gemm/sm90_fp8.cuh"
    can_gather_rhs = False

    def list_configs(self, problem: GemmProblem) -> list[GemmConfig]:
        heights = (64, 128, 192) if problem.fp8 or problem.is_k_grouped else (32, 64, 128, 192)
        configs = [GemmConfig(m, size) for m in heights for size in (1, 2) if size == 1 or m >= 128]
        if problem.gather:
            configs = [x for x in configs if x.block_m <= _MAX_GATHERED_ROWS_PER_CTA * x.cluster_size]
        if problem.gather and not problem.is_k_grouped:
            # NVRTC 13.0 makes this one spill, and the taller tile does the same work.
            configs.remove(GemmConfig(block_m=128, cluster_size=2))
        elif not problem.fp8:
            configs.append(GemmConfig(block_m=256, cluster_size=2))
        return configs

    def get_m_alignment(self, problem: GemmProblem) -> int:
        return 64 if problem.fp8 or problem.is_k_grouped else 16

    def estimate_k_block_cycles(self, problem: GemmProblem, row_counts: np.ndarray) -> np.ndarray:
        other_cycles = (
            _FP8_LATENCY_CYCLES if problem.fp8 else _SMEM_CYCLES + _SMEM_CYCLES_PER_ROW * row_counts
        )
        return np.maximum(_WGMMA_CYCLES_PER_ROW * row_counts, other_cycles)

    def estimate_epilogue_cycles(self, config: GemmConfig) -> int:
        return EPILOGUE_CYCLES if config.block_m > _MAX_PINGPONG_BLOCK_M else 0

    def is_compute_bound(self, config: GemmConfig) -> bool:
        return config.cluster_size > 1
