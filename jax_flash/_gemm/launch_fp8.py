"""Launches the block-scaled FP8 grouped GEMMs, and the quantization that the weight gradient needs."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_flash._core.shapes import pad_for_tma, pad_to_multiple, partition_rows
from jax_flash._cuda.device import Device
from jax_flash._cuda.launch import LaunchSequence
from jax_flash._cuda.parameters import make_batch_strides, make_matrix_tensor_map
from jax_flash._gemm import launch
from jax_flash._gemm.heuristics import get_arch_spec, select_gemm_config
from jax_flash._gemm.problem import GemmConfig, GemmProblem
from jax_flash._quantization.launch import launch_quantize
from jax_flash._quantization.quantized import SCALE_BLOCK_SIZE

# K-major values `[..., MN, K]`, and their scales `[..., k-blocks, MN padded to 4]`.
ScaledOperand = Sequence[jax.Array]


def transform_scale_layout(values: jax.Array, scales: jax.Array) -> ScaledOperand:
    """Convert `values [..., MN, K]` and `scales [..., MN or MN / 128, k-blocks]` to the kernel's layout."""
    batch_shape = np.broadcast_shapes(values.shape[:-2], scales.shape[:-2])
    values, scales = (jnp.broadcast_to(x, batch_shape + x.shape[-2:]) for x in (values, scales))
    return pad_for_tma(values), pad_to_multiple(scales.mT, 4, -1)


def _launch_gemm(
    device: Device,
    problem: GemmProblem,
    lhs: ScaledOperand,
    rhs: ScaledOperand,
    group_ranges: jax.Array,
    dtype: np.dtype,
    scale_per_column: bool,
    config: GemmConfig | None,
) -> jax.Array:
    sequence = LaunchSequence(device, *lhs, *rhs, group_ranges)
    lhs_values, lhs_scales, rhs_values, rhs_scales, ranges = sequence.operands
    group_shape = (problem.group_count,) if problem.is_k_grouped else ()
    out = sequence.allocate((*problem.batch_shape, *group_shape, problem.shape_m, problem.shape_n), dtype)
    config = select_gemm_config(problem, device, config)
    launch.add_gemm_launch(
        sequence,
        "grouped_fp8",
        get_arch_spec(device).fp8_header,
        problem,
        config,
        variant=launch.GemmVariant(
            lhs_values.dtype, dtype, transposed_rhs=True, scale_per_column=scale_per_column
        ),
        parameters={
            "lhs": make_matrix_tensor_map(lhs_values, box_rows=config.block_m // config.cluster_size),
            "rhs": make_matrix_tensor_map(rhs_values, box_rows=problem.block_n),
            "lhs_scales": lhs_scales,
            "rhs_scales": rhs_scales,
            "group_ranges": ranges,
            "out": out,
            "lhs_scale_stride": lhs_scales.shape[-1],
            "rhs_scale_stride": rhs_scales.shape[-1],
            **make_batch_strides(problem.batch_shape, lhs=lhs_values, rhs=rhs_values, group_ranges=ranges),
        },
    )
    return sequence.call(out)[0]


def launch_m_grouped_gemm(
    device: Device,
    lhs: ScaledOperand,
    rhs: ScaledOperand,
    group_ranges: jax.Array,
    dtype: np.dtype,
    scale_per_column: bool,
    expected_row_count: int | None,
    config: GemmConfig | None,
) -> jax.Array:
    """Multiply `[M, K]` by `[G, N, K]`."""
    batch_shape = np.broadcast_shapes(lhs[0].shape[:-2], rhs[0].shape[:-3], group_ranges.shape[:-2])
    (shape_m, shape_k), (group_count, shape_n, _) = lhs[0].shape[-2:], rhs[0].shape[-3:]
    problem = GemmProblem(
        batch_shape, group_count, shape_m, shape_k, shape_n, expected_row_count=expected_row_count, fp8=True
    )
    return _launch_gemm(device, problem, lhs, rhs, group_ranges, dtype, scale_per_column, config)


def launch_k_grouped_gemm(
    device: Device,
    lhs: jax.Array,
    rhs: jax.Array,
    group_ranges: jax.Array,
    dtype: np.dtype,
    config: GemmConfig | None,
) -> jax.Array:
    """Multiply the transpose of `[K, M]` by `[K, N]` per group.

    Both operands are first transposed and quantized, with a new scale block at the start of each group.
    """
    batch_shape = np.broadcast_shapes(*(x.shape[:-2] for x in (lhs, rhs, group_ranges)))
    lhs, rhs, group_ranges = (
        jnp.broadcast_to(x, batch_shape + x.shape[-2:]) for x in (lhs, rhs, group_ranges)
    )

    def align_groups(ranges: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the source rows of each scale block, and the group ranges after padding to blocks."""
        blocks = partition_rows(ranges[:, 1], ranges[:, 2], lhs.shape[-2], SCALE_BLOCK_SIZE)
        begin, end = (SCALE_BLOCK_SIZE * x for x in blocks.group_block_ranges)
        return jnp.stack([blocks.begin, blocks.end], -1), jnp.stack([begin, begin, end, end], -1)

    row_table, group_ranges = jnp.vectorize(align_groups, signature="(g,s)->(b,t),(g,s)")(group_ranges)
    scaled_lhs, scaled_rhs = (
        launch_quantize(device, x, transpose=True, for_gemm=True, row_table=row_table) for x in (lhs, rhs)
    )
    shape_m, shape_k = scaled_lhs[0].shape[-2:]
    problem = GemmProblem(
        batch_shape, group_ranges.shape[-2], shape_m, shape_k, rhs.shape[-1], is_k_grouped=True, fp8=True
    )
    return _launch_gemm(device, problem, scaled_lhs, scaled_rhs, group_ranges, dtype, True, config)
