"""The tilings and the cost model of the `mma.sync` attention kernels."""

from jax_flash._attention.configs import (
    SUBTILE_ROWS,
    BackwardKernelConfig,
    BackwardKernels,
    BackwardTileShape,
    ForwardTiling,
)
from jax_flash._attention.heuristics.arch_spec import ArchSpec, estimate_forward_smem_bytes
from jax_flash._attention.problem import Problem
from jax_flash._core.shapes import round_up

# Registers per thread.
_FRAGMENT_REGISTER_COUNT = 192  # available for S and O
_MOD_REGISTER_COUNT = 32
_FP8_PROMOTION_REGISTER_COUNT = 48
_MERGE_REGISTER_COUNT = 24
_MAX_WARPGROUPS_PER_SM = 2  # at 255 registers per thread

_WORK_TILE_BYTES = 256
_BACKWARD_TABLE_BYTES = 6 * 1024

# The cost model, fitted to these kernels on an H100. Rates are per SM.
_MULTIPLY_ADDS_PER_NANOSECOND = 2300
_SMEM_BYTES_PER_NANOSECOND = 190
_BARRIER_NANOSECONDS = 150
_SOFTMAX_SCORES_PER_NANOSECOND = 20
# The fraction of the softmax and barrier time that another CTA, or another warpgroup of this CTA, overlaps.
_OVERLAP_BETWEEN_CTAS, _OVERLAP_BETWEEN_WARPGROUPS = 0.6, 0.3
_TILE_OVERHEAD_ITERATIONS = 0.6


def _fits_registers(problem: Problem, tiling: ForwardTiling) -> bool:
    count = tiling.subtiles_per_warpgroup * (problem.value_dim + tiling.block_keys) // 2
    count += problem.reserved_register_count
    count += _MOD_REGISTER_COUNT if problem.has_mods else 0
    count += _FP8_PROMOTION_REGISTER_COUNT if problem.is_fp8 else 0
    is_smallest = (tiling.subtiles_per_warpgroup, tiling.block_keys) == (1, 32)
    return count <= _FRAGMENT_REGISTER_COUNT or is_smallest


class Sm80Spec(ArchSpec):
    has_persistent_forward = False
    supports_compensated_pv = True
    supports_skipping_masked_warps = False
    supports_heads_outermost = False
    needs_dq_postprocess = True

    def get_forward_header(self, problem: Problem) -> str:
        return "attention/forward/sm80.cuh"

    def list_tilings(self, problem: Problem) -> list[ForwardTiling]:
        """List each CTA shape, with its fastest KV block size."""

        def fits(tiling: ForwardTiling) -> bool:
            return _fits_registers(problem, tiling) and self.get_ctas_per_sm(problem, tiling) > 0

        def estimate_nanoseconds_per_key(tiling: ForwardTiling) -> float:
            key_count = tiling.block_keys * self.get_ctas_per_sm(problem, tiling)
            return self.estimate_iteration_nanoseconds(problem, tiling) / key_count

        # With the widest O, promotion takes the registers that a table would need.
        has_free_registers = not (problem.promotion_length and problem.value_dim > 192)
        uses_table = problem.relative_term_count > 0 and has_free_registers
        tilings = []
        for subtiles, warpgroups in (2, 1), (1, 1), (1, 2):
            candidates = [
                ForwardTiling(
                    warpgroups, keys, uses_relative_table=uses_table, subtiles_per_warpgroup=subtiles
                )
                for keys in ((64, 32) if problem.has_mask else (128, 64, 32))
            ]
            tilings += sorted(filter(fits, candidates), key=estimate_nanoseconds_per_key)[:1]
        return tilings

    def estimate_iteration_nanoseconds(self, problem: Problem, tiling: ForwardTiling) -> float:
        keys, rows = tiling.block_keys, SUBTILE_ROWS * tiling.subtile_count
        width = round_up(problem.head_dim, 16) + problem.value_dim
        mma_time = rows * keys * width / _MULTIPLY_ADDS_PER_NANOSECOND
        # Every warp reads K and V, and `cp.async` writes them once.
        element_count = (4 * tiling.warpgroup_count + 1) * keys * width + rows * problem.head_dim
        smem_time = problem.dtype.itemsize * element_count / _SMEM_BYTES_PER_NANOSECOND
        softmax_time = _BARRIER_NANOSECONDS + rows * keys / _SOFTMAX_SCORES_PER_NANOSECOND
        cta_count = self.get_ctas_per_sm(problem, tiling)
        if cta_count > 1:
            softmax_time *= 1 - _OVERLAP_BETWEEN_CTAS
        elif tiling.warpgroup_count > 1:
            softmax_time *= 1 - _OVERLAP_BETWEEN_WARPGROUPS
        return cta_count * (max(mma_time, smem_time) + softmax_time)

    def estimate_tile_overhead(self, tiling: ForwardTiling) -> float:
        return _TILE_OVERHEAD_ITERATIONS

    def get_ctas_per_sm(self, problem: Problem, tiling: ForwardTiling) -> int:
        smem_bytes = estimate_forward_smem_bytes(problem, tiling) + _WORK_TILE_BYTES
        return min(self.device.get_ctas_per_sm(smem_bytes), _MAX_WARPGROUPS_PER_SM // tiling.warpgroup_count)

    def get_merge_register_count(self, problem: Problem) -> int:
        return _MERGE_REGISTER_COUNT

    def get_mla_tile_shape(self, problem: Problem) -> tuple[int, int]:
        return 16 if problem.q_length * problem.head_count <= 16 else 32, 32

    def select_backward_kernels(self, problem: Problem) -> BackwardKernels:
        """Select the largest blocks that fit in shared memory, with dK and dV in half of the registers."""
        width = round_up(max(problem.head_dim, problem.value_dim), 64)
        shapes = [(64, 64), (64, 32), (32, 32)]
        if width <= 128:
            shapes.insert(0, (128, 64))
        if width == 64 and not problem.has_mods:
            shapes.insert(0, (128, 128))
        for keys, queries in shapes:
            if (free_bytes := self.count_free_backward_smem(problem, keys, queries, 1)) >= 0:
                break
        shape = BackwardTileShape(keys, queries, queries // 2, round_up(problem.head_dim, 16), 2 * width)
        return BackwardKernels(shape, (BackwardKernelConfig(),), free_bytes >= _BACKWARD_TABLE_BYTES)
