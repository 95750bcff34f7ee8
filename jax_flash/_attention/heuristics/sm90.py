"""The tilings and the cost model of the wgmma attention kernels."""

import itertools
from dataclasses import replace

from jax_flash._attention.configs import (
    BackwardKernelConfig,
    BackwardKernels,
    BackwardTileShape,
    ForwardTiling,
)
from jax_flash._attention.heuristics.arch_spec import ArchSpec, estimate_forward_smem_bytes
from jax_flash._attention.problem import Problem, get_swizzled_row_bytes
from jax_flash._core.shapes import ceil_div

# Registers per consumer thread.
_FRAGMENT_REGISTER_COUNTS = {1: 216, 2: 208, 3: 128}  # available for S, P and O, by warpgroup count
_MOD_REGISTER_COUNT = 16
_MASK_INDEX_REGISTER_COUNT = 4
_WIDE_EPILOGUE_REGISTER_COUNT = 12
_MERGE_REGISTER_COUNT = 40

_FORWARD_RESERVED_BYTES = 7 * 1024  # for barriers, the tile queue and the row writers
_ONES_TILE_BYTES = 2048  # see sm90_ones_column.cuh
_BACKWARD_TABLE_BYTES = 9 * 1024

# The cost model, fitted on an H100.
_ITERATION_OVERHEAD_NANOSECONDS = 60
_KEY_COLUMNS_PER_NANOSECOND = 49  # wgmma throughput for one warpgroup's 64 rows
# A warpgroup's own critical path: a fixed latency, the softmax, and the part of its wgmmas that it waits for.
_LATENCY_NANOSECONDS = 130
_SOFTMAX_NANOSECONDS_PER_KEY, _CONTENTION_NANOSECONDS_PER_KEY = 2.4, 1.9  # The second is per warpgroup.
_EXPOSED_WGMMA_FRACTION = 0.25
_L2_REQUEST_NANOSECONDS = 2.3
_UNSTAGED_BIAS_NANOSECONDS_PER_KEY = 10  # per warpgroup
_TILE_OVERHEAD_KEYS = 64
# With segments, tiles have uneven lengths and few KV blocks add to each dQ tile.
_DQ_LEAD_ITERATIONS_WITH_SEGMENTS = 8


def _count_free_registers(problem: Problem, warpgroup_count: int, block_keys: int) -> int:
    # In FP8, P replaces S in the same registers.
    fragment_count = problem.value_dim // 2 + (block_keys // 2 if problem.is_fp8 else block_keys * 3 // 4)
    reserved_count = problem.reserved_register_count if warpgroup_count > 1 else 0
    # A thread at its register limit has none left for a mask's array indices, or for promotion.
    if (warpgroup_count == 3 and problem.has_only_a_mask) or (
        reserved_count and problem.has_mask and problem.promotion_length
    ):
        reserved_count += _MASK_INDEX_REGISTER_COUNT
    if problem.has_heavy_mods:
        reserved_count += _MOD_REGISTER_COUNT
    return _FRAGMENT_REGISTER_COUNTS[warpgroup_count] - fragment_count - reserved_count


class Sm90Spec(ArchSpec):
    has_persistent_forward = True
    supports_compensated_pv = False  # The mainloop has no free registers for it.
    supports_skipping_masked_warps = True
    supports_heads_outermost = True
    needs_dq_postprocess = False

    def get_forward_header(self, problem: Problem) -> str:
        return "attention/forward/sm90_fp8.cuh" if problem.is_fp8 else "attention/forward/sm90.cuh"

    def _find_fitting_tiling(
        self, problem: Problem, warpgroup_count: int, block_keys: int
    ) -> ForwardTiling | None:
        free_count = _count_free_registers(problem, warpgroup_count, block_keys)
        # With a wide O, the epilogue has the highest register pressure.
        is_wide = problem.value_dim > 128 and not problem.is_fp8
        if free_count < (_WIDE_EPILOGUE_REGISTER_COUNT if is_wide else 0):
            return None
        if problem.has_only_a_mask:  # Iterations that skip the rescale evaluate no mask.
            free_count += _MOD_REGISTER_COUNT
        early_exp_count = min(max(free_count - block_keys // 4, 1), block_keys // 8)
        uses_table = problem.relative_term_count > 0
        candidates = (
            ForwardTiling(
                warpgroup_count, block_keys, stages, query_stages, early_exp_count, uses_table, bias_stages
            )
            for bias_stages in ((0,) if problem.dense_bias_dtype is None else (2, 1, 0))
            for query_stages, stages in ((2, 4), (2, 3), (2, 2), (1, 2))
        )
        capacity = (
            self.device.smem_bytes - _FORWARD_RESERVED_BYTES - (_ONES_TILE_BYTES if problem.training else 0)
        )
        return next((x for x in candidates if estimate_forward_smem_bytes(problem, x) <= capacity), None)

    def list_tilings(self, problem: Problem) -> list[ForwardTiling]:
        # A block mask is computed 32 keys at a time.
        block_sizes = [128] if problem.is_fp8 else [128, 96, 64] if problem.has_mask else [128, 96, 80, 64]
        shapes = itertools.product((2, 3, 1), block_sizes)
        return [tiling for shape in shapes if (tiling := self._find_fitting_tiling(problem, *shape))]

    def list_prefill_tilings(self, problem: Problem, uses_cp_async: bool) -> list[ForwardTiling]:
        max_warpgroup_count = 2 if uses_cp_async else 3  # Producers that gather need more registers.
        tilings = self.list_tilings(problem)
        return [x for x in tilings if x.warpgroup_count <= max_warpgroup_count and x.block_keys % 64 == 0]

    def estimate_iteration_nanoseconds(self, problem: Problem, tiling: ForwardTiling) -> float:
        """Take the slowest of the tensor cores, one warpgroup's critical path, and the loads."""
        keys, warpgroup_count = tiling.block_keys, tiling.warpgroup_count
        qk_columns = 16 * ceil_div(problem.head_dim * problem.dtype.itemsize, 32)
        wgmma_time = keys * (qk_columns + problem.value_dim) / _KEY_COLUMNS_PER_NANOSECOND
        softmax_time = keys * (
            _SOFTMAX_NANOSECONDS_PER_KEY + _CONTENTION_NANOSECONDS_PER_KEY * warpgroup_count
        )
        critical_path = _LATENCY_NANOSECONDS + softmax_time + wgmma_time * _EXPOSED_WGMMA_FRACTION
        # A row that straddles cache lines takes one more request.
        widths = problem.head_dim * problem.dtype.itemsize, problem.value_dim * 2
        request_count = sum(ceil_div(width, 128) + (width % 128 > 0 and width != 64) for width in widths)
        load_time = _L2_REQUEST_NANOSECONDS * keys * request_count
        if problem.dense_bias_dtype is not None and not tiling.bias_stage_count:
            load_time = max(load_time, _UNSTAGED_BIAS_NANOSECONDS_PER_KEY * keys * warpgroup_count)
        return _ITERATION_OVERHEAD_NANOSECONDS + max(warpgroup_count * wgmma_time, critical_path, load_time)

    def estimate_tile_overhead(self, tiling: ForwardTiling) -> float:
        return _TILE_OVERHEAD_KEYS / tiling.block_keys

    def get_ctas_per_sm(self, problem: Problem, tiling: ForwardTiling) -> int:
        return 1

    def get_merge_register_count(self, problem: Problem) -> int:
        return _MERGE_REGISTER_COUNT if problem.has_mods else 0

    def get_mla_tile_shape(self, problem: Problem) -> tuple[int, int]:
        return 64, 64

    def select_backward_kernels(self, problem: Problem) -> BackwardKernels:
        if max(problem.head_dim, problem.value_dim) <= 128:
            return self._configure_single_kernel(problem)
        return self._configure_split_kernels(problem)

    def _configure_single_kernel(self, problem: Problem) -> BackwardKernels:
        width = problem.head_dim + problem.value_dim
        queries = 128 if max(problem.head_dim, problem.value_dim) <= 64 and not problem.has_mods else 64
        shape = BackwardTileShape(128, queries, queries, max(problem.head_dim, 16), width)
        kv_fits_registers = queries == 64 and width <= (128 if problem.has_mods else 160)
        kernel = BackwardKernelConfig(
            keys_in_registers=kv_fits_registers, values_in_registers=kv_fits_registers
        )
        if not problem.modifies_scores:
            kernel = replace(kernel, query_stage_count=3, issues_dq_first=False, uses_pingpong=queries == 64)
        if problem.dense_bias_dtype is not None:
            # Staging a bias gains more than staging dQ does, so the bias has priority.
            free_bytes = self.count_free_backward_smem(problem, 128, queries, 2)
            free_bytes -= 2 * queries * get_swizzled_row_bytes(128, problem.dense_bias_dtype.itemsize)
            free_bytes -= _BACKWARD_TABLE_BYTES if problem.relative_term_count else 0
            shape = replace(shape, stages_bias=free_bytes > 0)
            kernel = replace(kernel, stages_dq=not 0 < free_bytes <= 4 * queries * shape.dq_columns)
        return BackwardKernels(shape, (kernel,), fits_relative_table=True)

    def _configure_split_kernels(self, problem: Problem) -> BackwardKernels:
        """Use one launch for dV and another for dQ and dK, since dK and dV together exceed the registers."""
        head_dim, value_dim = problem.head_dim, problem.value_dim
        k_fits_registers = head_dim + 2 * value_dim <= 448 and not problem.has_mods
        dv_kernel = BackwardKernelConfig(
            computes_dq_dk=False,
            stages_dq=False,
            keys_in_registers=k_fits_registers,
            uses_pingpong=not k_fits_registers,
        )
        dq_dk_kernel = BackwardKernelConfig(computes_dv=False, stages_dq=False)
        if head_dim > 192 or self.count_free_backward_smem(problem, 128, 64, 2) <= 0:
            dq_dk_kernel = replace(
                dq_dk_kernel, query_stage_count=1, d_out_stage_count=1, issues_dq_first=False
            )
        if head_dim > 192 and not problem.has_mask:
            dq_dk_kernel = replace(dq_dk_kernel, consumer_register_count=240)
        shape = BackwardTileShape(128, 64, 64, max(head_dim, 16), head_dim + value_dim)
        return BackwardKernels(shape, (dv_kernel, dq_dk_kernel), fits_relative_table=False)

    def get_dq_lead_iterations(
        self, problem: Problem, dq_kernel: BackwardKernelConfig, heads_outermost: bool
    ) -> float:
        if problem.has_segments:
            return _DQ_LEAD_ITERATIONS_WITH_SEGMENTS
        return super().get_dq_lead_iterations(problem, dq_kernel, heads_outermost)
