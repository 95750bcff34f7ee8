"""What the attention heuristics and launchers need to know about one kernel backend."""

import abc
from dataclasses import dataclass
from typing import ClassVar

from jax_flash._attention.configs import SUBTILE_ROWS, BackwardKernelConfig, BackwardKernels, ForwardTiling
from jax_flash._attention.problem import Problem, get_swizzled_row_bytes
from jax_flash._core.shapes import round_up
from jax_flash._cuda.device import Device

_BACKWARD_RESERVED_BYTES = 3 * 1024  # for barriers, row statistics and the tile queue


@dataclass(frozen=True)
class ArchSpec(abc.ABC):
    device: Device

    has_persistent_forward: ClassVar[bool]
    supports_compensated_pv: ClassVar[bool]
    supports_skipping_masked_warps: ClassVar[bool]
    supports_heads_outermost: ClassVar[bool]
    needs_dq_postprocess: ClassVar[bool]  # dq_accum is cleared before the main kernel, and converted after.

    @abc.abstractmethod
    def get_forward_header(self, problem: Problem) -> str: ...

    @abc.abstractmethod
    def list_tilings(self, problem: Problem) -> list[ForwardTiling]:
        """List the forward tilings that fit in registers and shared memory, in order of preference."""

    def list_prefill_tilings(self, problem: Problem, uses_cp_async: bool) -> list[ForwardTiling]:
        """List the tilings that the split-KV prefill kernel supports."""
        return self.list_tilings(problem)

    @abc.abstractmethod
    def estimate_iteration_nanoseconds(self, problem: Problem, tiling: ForwardTiling) -> float:
        """Estimate the time of one forward mainloop iteration, on an SM that is fully occupied."""

    @abc.abstractmethod
    def estimate_tile_overhead(self, tiling: ForwardTiling) -> float:
        """Estimate the time of a forward tile's prologue and epilogue, in mainloop iterations."""

    @abc.abstractmethod
    def get_ctas_per_sm(self, problem: Problem, tiling: ForwardTiling) -> int: ...

    @abc.abstractmethod
    def get_merge_register_count(self, problem: Problem) -> int:
        """Return the registers that the forward epilogue needs to merge a wide O into an attention state."""

    @abc.abstractmethod
    def get_mla_tile_shape(self, problem: Problem) -> tuple[int, int]:
        """Return the rows and the keys of an MLA tile."""

    @abc.abstractmethod
    def select_backward_kernels(self, problem: Problem) -> BackwardKernels: ...

    def get_dq_lead_iterations(
        self, problem: Problem, dq_kernel: BackwardKernelConfig, heads_outermost: bool
    ) -> float:
        """Return the target lag, in mainloop iterations, between adjacent KV blocks that add to one dQ tile.

        A smaller lag stalls CTAs on the dq_accum semaphore. A larger one lets dq_accum be evicted from L2.
        """
        # Without a staging buffer the consumers wait on the semaphore, and under a window they gain no slack.
        return 4 if heads_outermost and not dq_kernel.stages_dq else 2.2

    def count_free_backward_smem(
        self, problem: Problem, block_keys: int, block_queries: int, stage_count: int
    ) -> int:
        """Return the bytes of shared memory that K, V, Q, dO and the score tiles leave."""
        row_bytes = get_swizzled_row_bytes(problem.head_dim) + get_swizzled_row_bytes(problem.value_dim)
        operand_bytes = (block_keys + stage_count * block_queries) * row_bytes
        score_bytes = block_keys * get_swizzled_row_bytes(2 * block_queries)
        return self.device.smem_bytes - operand_bytes - score_bytes - _BACKWARD_RESERVED_BYTES


def estimate_forward_smem_bytes(problem: Problem, tiling: ForwardTiling) -> int:
    """Return the size of the forward kernel's operand tiles and relative-position tables."""
    keys, rows = tiling.block_keys, SUBTILE_ROWS * tiling.subtile_count
    key_row_bytes = get_swizzled_row_bytes(problem.head_dim, problem.dtype.itemsize)
    if problem.is_fp8:  # V is transposed.
        value_bytes = problem.value_dim * get_swizzled_row_bytes(keys, 1)
    else:
        value_bytes = keys * get_swizzled_row_bytes(problem.value_dim)
    bias_dtype = problem.dense_bias_dtype
    bias_bytes = 0 if bias_dtype is None else rows * get_swizzled_row_bytes(keys, bias_dtype.itemsize)
    table_bytes = rows // 16 * 4 * problem.relative_term_count * round_up(keys + 15, 32)
    return (
        tiling.query_stage_count * rows * key_row_bytes
        + tiling.stage_count * (keys * key_row_bytes + value_bytes)
        + tiling.bias_stage_count * bias_bytes
        + table_bytes
    )
