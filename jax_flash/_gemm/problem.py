"""The sizes of one grouped GEMM, and the tile configurations that can run it."""

import math
from dataclasses import dataclass

from jax_flash._core.shapes import ceil_div, round_up

_MAX_ROW_COUNT = 2**31 - 2**16  # Kernels index rows in int32, and a tile may extend past the last one.


@dataclass(frozen=True)
class GemmProblem:
    """`[M, K] @ [K, N]`, where the groups partition M, or with `is_k_grouped` K."""

    batch_shape: tuple[int, ...]
    group_count: int
    shape_m: int
    shape_k: int
    shape_n: int
    is_k_grouped: bool = False
    expected_row_count: int | None = None  # per group, if the groups do not fill the array
    block_n: int = 128
    fp8: bool = False
    gather: bool = False

    def __post_init__(self) -> None:
        other_size = self.shape_m if self.is_k_grouped else self.shape_k
        weight_row_count = self.group_count * max(other_size, 2 * self.shape_n)
        if (row_count := self.batch_size * max(self.grouped_size, weight_row_count)) >= _MAX_ROW_COUNT:
            raise ValueError(
                f"Each operand of a grouped GEMM must have fewer than {_MAX_ROW_COUNT} rows over all groups "
                f"and vmap axes, but one has {row_count}, for {self.group_count} groups with "
                f"M={self.shape_m}, K={self.shape_k} and N={self.shape_n}."
            )

    @property
    def batch_size(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def grouped_size(self) -> int:
        """The size of the axis that the groups partition."""
        return self.shape_k if self.is_k_grouped else self.shape_m

    @property
    def n_tile_count(self) -> int:
        return ceil_div(self.shape_n, self.block_n)


@dataclass(frozen=True)
class GemmConfig:
    block_m: int  # the maximum; each tile uses only the rows that it needs
    cluster_size: int

    def count_tiles(self, problem: GemmProblem) -> int:
        """Return an upper bound on the work tiles, counting one for each CTA of a cluster."""
        m_tile_count = ceil_div(problem.shape_m, self.block_m)
        if problem.is_k_grouped:
            m_tile_count *= problem.group_count
        else:
            m_tile_count += problem.group_count - 1
        return problem.batch_size * m_tile_count * round_up(problem.n_tile_count, self.cluster_size)
