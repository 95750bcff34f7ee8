"""Launches the 16-bit grouped GEMMs of `csrc/kernels/gemm`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple

import jax
import numpy as np

from jax_flash._core.promotion import get_gemm_promotion_length
from jax_flash._cuda.device import Device
from jax_flash._cuda.kernel import GeneratedCode
from jax_flash._cuda.launch import LaunchSequence
from jax_flash._cuda.parameters import Parameter, make_batch_strides, make_matrix_tensor_map
from jax_flash._gemm.heuristics import get_arch_spec, select_gemm_config
from jax_flash._gemm.problem import GemmConfig, GemmProblem

_MIN_WAVES_FOR_DYNAMIC_SCHEDULING = 3  # Below this, clearing the tile counter costs more than it gains.


class GemmOperands(NamedTuple):
    """The operands, with their vmap axes. Each row is a multiple of 16 bytes."""

    lhs: jax.Array
    rhs: jax.Array
    group_ranges: jax.Array
    # These have the full vmap shape, and the indices count rows over the flattened batch.
    gather_indices: jax.Array | None = None  # The GEMM's row r is this row of lhs.
    scatter_indices: jax.Array | None = None  # The GEMM's row r is stored to this row.
    bias: jax.Array | None = None  # float32, [G, N]

    def make_problem(
        self,
        *,
        shape_n: int,
        is_k_grouped: bool = False,
        expected_row_count: int | None = None,
        block_n: int = GemmProblem.block_n,
    ) -> GemmProblem:
        batch_shape = np.broadcast_shapes(*(x.shape[: self.lhs.ndim - 2] for x in self[:3]))
        row_count = self.lhs.shape[-2] if self.gather_indices is None else self.gather_indices.shape[-1]
        shape_m, shape_k = (
            (self.lhs.shape[-1], row_count) if is_k_grouped else (row_count, self.lhs.shape[-1])
        )
        return GemmProblem(
            batch_shape,
            self.group_ranges.shape[-2],
            shape_m,
            shape_k,
            shape_n,
            is_k_grouped,
            expected_row_count,
            block_n,
            gather=self.gather_indices is not None,
        )


@dataclass(frozen=True)
class GemmVariant:
    """The constants of `gemm/interface.cuh` that do not follow from the problem or the config."""

    element: np.dtype
    output: np.dtype
    transposed_rhs: bool
    gathers_rhs: bool = False
    scatter: bool = False
    gated: bool = False
    scale_per_column: bool = False


def add_gemm_launch(
    sequence: LaunchSequence,
    name: str,
    header: str,
    problem: GemmProblem,
    config: GemmConfig,
    variant: GemmVariant,
    parameters: Mapping[str, Parameter],
    generated: GeneratedCode | None = None,
) -> None:
    """Append a persistent GEMM kernel, adding the sizes and the tile scheduler's parameters."""
    device, tile_count = sequence.device, config.count_tiles(problem)
    max_cta_count = device.sm_count // config.cluster_size * config.cluster_size
    is_long = tile_count > _MIN_WAVES_FOR_DYNAMIC_SCHEDULING * max_cta_count
    is_dynamic = is_long and get_arch_spec(device).is_compute_bound(config)
    size_names = "batch_size", "group_count", "shape_m", "shape_k", "shape_n", "n_tile_count"
    sequence.launch(
        f"{name}_k_grouped" if problem.is_k_grouped else name,
        header,
        constants={
            **asdict(variant),
            **asdict(config),
            "is_k_grouped": problem.is_k_grouped,
            "gather": problem.gather,
            "promotion_length": get_gemm_promotion_length(problem.shape_k, variant.element),
        },
        parameters={
            **parameters,
            **{size_name: getattr(problem, size_name) for size_name in size_names},
            "tile_counter": sequence.allocate_tile_counter() if is_dynamic else None,
        },
        cta_count=min(tile_count, max_cta_count),
        cluster_size=config.cluster_size,
        tile=(config.block_m, problem.block_n),
        generated=generated,
    )


def launch_gemm(
    device: Device,
    kernel_name: str,
    problem: GemmProblem,
    operands: GemmOperands,
    results: Mapping[str, jax.ShapeDtypeStruct],
    *,
    transpose_rhs: bool = False,
    gathers_rhs: bool = False,
    generated: GeneratedCode | None = None,
    inputs: Mapping[str, jax.Array] | None = None,
    config: GemmConfig | None = None,
) -> list[jax.Array]:
    """Launch `gemm/<kernel_name>.cuh`, whose epilogue reads the further `inputs` and writes `results`."""
    arrays = {name: x for name, x in operands._asdict().items() if x is not None} | dict(inputs or {})
    sequence = LaunchSequence(device, *arrays.values())
    buffers = dict(zip(arrays, sequence.operands, strict=True))
    outputs = {name: sequence.allocate(problem.batch_shape + x.shape, x.dtype) for name, x in results.items()}
    lhs, rhs = buffers.pop("lhs"), buffers.pop("rhs")
    config = select_gemm_config(problem, device, config)
    lhs_box_rows = (64 if problem.is_k_grouped else config.block_m) // config.cluster_size
    add_gemm_launch(
        sequence,
        f"grouped_{kernel_name}",
        f"gemm/{kernel_name}.cuh",
        problem,
        config,
        generated=generated,
        variant=GemmVariant(
            rhs.dtype,
            outputs["out"].dtype,
            transpose_rhs,
            gathers_rhs=gathers_rhs,
            scatter="scatter_indices" in buffers,
            gated=kernel_name == "glu",
        ),
        parameters={
            "lhs": make_matrix_tensor_map(lhs, box_rows=lhs_box_rows),
            "rhs": make_matrix_tensor_map(rhs, box_rows=64),
            "gather_source": lhs,
            "bias": None,  # Unlike the other optional operands, it does not select another kernel.
            **buffers,
            **outputs,
            **make_batch_strides(problem.batch_shape, lhs=lhs, rhs=rhs, group_ranges=buffers["group_ranges"]),
        },
    )
    return sequence.call(*outputs.values())


def launch_m_grouped_gemm(
    device: Device,
    operands: GemmOperands,
    dtype: np.dtype,
    transpose_rhs: bool,
    expected_row_count: int | None = None,
    config: GemmConfig | None = None,
) -> jax.Array:
    """Multiply `[M, K]` by `[G, K, N]`, or with `transpose_rhs` by `[G, N, K]`."""
    shape_n = operands.rhs.shape[-2 if transpose_rhs else -1]
    problem = operands.make_problem(shape_n=shape_n, expected_row_count=expected_row_count)
    results = {"out": jax.ShapeDtypeStruct((problem.shape_m, shape_n), dtype)}
    return launch_gemm(
        device, "matmul", problem, operands, results, transpose_rhs=transpose_rhs, config=config
    )[0]


def launch_k_grouped_gemm(
    device: Device,
    operands: GemmOperands,
    dtype: np.dtype,
    transpose: bool = False,
    config: GemmConfig | None = None,
) -> jax.Array:
    """Multiply the transpose of `[K, M]` by `[K, N]` per group, giving `[G, M, N]`, or `[G, N, M]`."""
    gathers_rhs = transpose and get_arch_spec(device).can_gather_rhs
    if gathers_rhs:
        operands, transpose = operands._replace(lhs=operands.rhs, rhs=operands.lhs), False
    problem = operands.make_problem(is_k_grouped=True, shape_n=operands.rhs.shape[-1])
    matrix_shape = (problem.shape_n, problem.shape_m) if transpose else (problem.shape_m, problem.shape_n)
    results = {"out": jax.ShapeDtypeStruct((problem.group_count, *matrix_shape), dtype)}
    kernel_name = "matmul_transposed" if transpose else "matmul"
    return launch_gemm(
        device, kernel_name, problem, operands, results, gathers_rhs=gathers_rhs, config=config
    )[0]
