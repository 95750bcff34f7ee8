"""The two grouped GEMM operations: M-grouped (forward and input gradient) and K-grouped (weight gradient)."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_flash._core.operation import Operation, Shaped, Signature, check_kernel_support
from jax_flash._core.shapes import pad_to_multiple
from jax_flash._cuda.device import Device
from jax_flash._gemm import fallback, launch, launch_fp8
from jax_flash._gemm.problem import GemmConfig
from jax_flash._quantization.fallback import fake_quantize
from jax_flash._quantization.launch import launch_quantize
from jax_flash._quantization.quantized import SCALE_BLOCK_SIZE, Quantized, dequantize


def dequantize_operand(values: jax.Array, scales: jax.Array, block_rows: int, dtype: DTypeLike) -> jax.Array:
    """Dequantize an operand of `GroupedMatmul`, whose scale blocks are `block_rows` x 128."""
    return dequantize(
        Quantized(values, scales, (*(1,) * (values.ndim - 2), block_rows, SCALE_BLOCK_SIZE)), dtype
    )


@dataclass(frozen=True)
class GroupedMatmul(Operation):
    """Takes lhs, rhs and the group ranges, followed by the float32 scales of each operand that is FP8."""

    name = "grouped_matmul"
    transpose_rhs: bool
    dtype: np.dtype
    fp8: bool = False
    has_lhs_scales: bool = False  # scales [M, K / 128]
    rhs_scale_rows: int = 0  # scales [G, N / this, K / 128], with rhs transposed
    expected_row_count: int | None = None
    shardable_axes: str = "kn"
    config: GemmConfig | None = None  # It replaces the heuristic's choice; see `select_gemm_config`.

    @property
    def signature(self) -> Signature:
        scales = (["mk"] if self.has_lhs_scales else []) + (["gnk"] if self.rhs_scale_rows else [])
        return Signature(
            ("mk", "gnk" if self.transpose_rhs else "gkn", "gs", *scales), ("mn",), self.shardable_axes
        )

    @property
    def _column_axis(self) -> int:
        return -2 if self.transpose_rhs else -1

    def infer_unbatched_shapes(self, *operands: Shaped) -> Sequence[jax.ShapeDtypeStruct]:
        lhs, rhs, *_ = operands
        return [jax.ShapeDtypeStruct((lhs.shape[-2], rhs.shape[self._column_axis]), self.dtype)]

    def run_fallback(self, *operands: jax.Array) -> Sequence[jax.Array]:
        lhs, rhs, group_ranges, *scales = operands
        if self.fp8:
            rows = self.rhs_scale_rows
            lhs = (
                dequantize_operand(lhs, scales[0], 1, np.float32)
                if self.has_lhs_scales
                else fake_quantize(lhs, (1, SCALE_BLOCK_SIZE))
            )
            rhs = (
                dequantize_operand(rhs, scales[-1], rows, np.float32)
                if rows
                else fake_quantize(rhs, (1, SCALE_BLOCK_SIZE, SCALE_BLOCK_SIZE))
            )
        return [
            fallback.compute_m_grouped_gemm(
                lhs, rhs.mT if self.transpose_rhs else rhs, group_ranges, self.dtype
            )
        ]

    def get_fallback_reason(self, device: Device, *operands: Shaped) -> str | None:
        return _get_fallback_reason(device, self.fp8, operands[0])

    def launch_kernels(self, device: Device, *operands: jax.Array) -> Sequence[jax.Array]:
        lhs, rhs, group_ranges, *scales = operands
        if self.fp8:
            out = self._launch_fp8_gemm(device, lhs, rhs, group_ranges, scales)
        else:
            padded_operands = launch.GemmOperands(
                pad_to_multiple(lhs, 8, -1), pad_to_multiple(rhs, 8, -2, -1), group_ranges
            )
            out = launch.launch_m_grouped_gemm(
                device, padded_operands, self.dtype, self.transpose_rhs, self.expected_row_count, self.config
            )
        return [out[..., : rhs.shape[self._column_axis]]]

    def _launch_fp8_gemm(
        self,
        device: Device,
        lhs: jax.Array,
        rhs: jax.Array,
        group_ranges: jax.Array,
        scales: Sequence[jax.Array],
    ) -> jax.Array:
        rhs = pad_to_multiple(rhs, 8, self._column_axis)
        if self.has_lhs_scales:
            scaled_lhs = launch_fp8.transform_scale_layout(lhs, scales[0])
        else:
            scaled_lhs = launch_quantize(device, lhs, for_gemm=True)
        if self.rhs_scale_rows:
            scaled_rhs = launch_fp8.transform_scale_layout(rhs, scales[-1])
        else:
            scaled_rhs = launch_quantize(
                device, rhs, square_blocks=True, transpose=not self.transpose_rhs, for_gemm=True
            )
        scale_per_column = self.rhs_scale_rows == 1
        return launch_fp8.launch_m_grouped_gemm(
            device,
            scaled_lhs,
            scaled_rhs,
            group_ranges,
            self.dtype,
            scale_per_column,
            self.expected_row_count,
            self.config,
        )


@dataclass(frozen=True)
class WeightGradient(Operation):
    """Computes `lhs[rows].T @ rhs[rows]` for the rows of each group."""

    name = "grouped_weight_gradient"
    dtype: np.dtype
    fp8: bool = False
    config: GemmConfig | None = None

    @property
    def signature(self) -> Signature:
        return Signature(("mk", "mn", "gs"), ("gkn",), shardable_axes="kn")

    def infer_unbatched_shapes(self, *operands: Shaped) -> Sequence[jax.ShapeDtypeStruct]:
        lhs, rhs, group_ranges = operands
        return [jax.ShapeDtypeStruct((group_ranges.shape[-2], lhs.shape[-1], rhs.shape[-1]), self.dtype)]

    def run_fallback(self, *operands: jax.Array) -> Sequence[jax.Array]:
        lhs, rhs, group_ranges = operands
        return [fallback.compute_k_grouped_gemm(lhs, rhs, group_ranges, self.fp8).astype(self.dtype)]

    def get_fallback_reason(self, device: Device, *operands: Shaped) -> str | None:
        return _get_fallback_reason(device, self.fp8, operands[0])

    def launch_kernels(self, device: Device, *operands: jax.Array) -> Sequence[jax.Array]:
        lhs, rhs, group_ranges = operands
        padded_operands = pad_to_multiple(lhs, 8, -1), pad_to_multiple(rhs, 8, -1)
        if self.fp8:
            out = launch_fp8.launch_k_grouped_gemm(
                device, *padded_operands, group_ranges, self.dtype, self.config
            )
        else:
            out = launch.launch_k_grouped_gemm(
                device, launch.GemmOperands(*padded_operands, group_ranges), self.dtype, config=self.config
            )
        return [out[..., : lhs.shape[-1], : rhs.shape[-1]]]


def _get_fallback_reason(device: Device, fp8: bool, lhs: Shaped) -> str | None:
    return check_kernel_support("A grouped GEMM", device, *([] if fp8 else [lhs.dtype]))
