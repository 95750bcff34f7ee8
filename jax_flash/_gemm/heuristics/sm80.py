"""The configs and the cost model of the `mma.sync` grouped GEMM."""

import numpy as np

from jax_flash._gemm.heuristics.arch_spec import EPILOGUE_CYCLES, GemmArchSpec
from jax_flash._gemm.problem import GemmConfig, GemmProblem

_K_BLOCK_CYCLES, _K_BLOCK_CYCLES_PER_ROW = 300, 6
_TALL_TILE_SMEM_BYTES = 3 * 128 * (256 + 128)  # three stages of a 256 x 128 tile


class Sm80GemmSpec(GemmArchSpec):
    fp8_header = "gemm/matmul.cuh"
    can_gather_rhs = True

    def list_configs(self, problem: GemmProblem) -> list[GemmConfig]:
        # FP8 needs a second accumulator for promotion, which leaves no registers for the tallest tile.
        fits_tall_tile = not problem.fp8 and self.device.smem_bytes >= _TALL_TILE_SMEM_BYTES
        return [GemmConfig(block_m, 1) for block_m in ((64, 128, 256) if fits_tall_tile else (64, 128))]

    def get_m_alignment(self, problem: GemmProblem) -> int:
        return 64

    def estimate_k_block_cycles(self, problem: GemmProblem, row_counts: np.ndarray) -> np.ndarray:
        return _K_BLOCK_CYCLES + _K_BLOCK_CYCLES_PER_ROW * row_counts

    def estimate_epilogue_cycles(self, config: GemmConfig) -> int:
        return EPILOGUE_CYCLES

    def is_compute_bound(self, config: GemmConfig) -> bool:
        return config.block_m > 64
