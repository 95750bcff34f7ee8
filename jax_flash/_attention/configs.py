"""The tile shapes and schedules of the dense attention kernels, which `heuristics` selects.

The fields of `ForwardTiling`, `BackwardTileShape` and `BackwardKernelConfig` are compile-time constants. The
kernels' `interface.cuh` headers describe each of them.
"""

from dataclasses import dataclass

SUBTILE_ROWS = 64  # the M of one wgmma


@dataclass(frozen=True)
class ForwardTiling:
    warpgroup_count: int
    block_keys: int
    stage_count: int = 1
    query_stage_count: int = 1
    early_exp_count: int = 0
    uses_relative_table: bool = False
    bias_stage_count: int = 0
    subtiles_per_warpgroup: int = 1

    @property
    def subtile_count(self) -> int:
        return self.warpgroup_count * self.subtiles_per_warpgroup


@dataclass(frozen=True)
class ForwardConfig:
    tiling: ForwardTiling
    packed_head_count: int  # GQA packing: the query heads of one KV head that share a tile
    batch_heads_per_section: int  # see tile_order.cuh


@dataclass(frozen=True)
class BackwardTileShape:
    """The constants that all launches of one backward pass share."""

    block_keys: int
    block_queries: int
    warp_queries: int
    dq_columns: int
    dkv_columns: int
    stages_bias: bool = False


@dataclass(frozen=True)
class BackwardKernelConfig:
    """The constants of one launch of the main kernel. The sm80 kernel supports only the defaults."""

    computes_dq_dk: bool = True
    computes_dv: bool = True
    query_stage_count: int = 2
    d_out_stage_count: int = 2
    stages_dq: bool = True
    issues_dq_first: bool = True
    keys_in_registers: bool = False
    values_in_registers: bool = False
    uses_pingpong: bool = False
    consumer_register_count: int = 232


@dataclass(frozen=True)
class BackwardKernels:
    tile_shape: BackwardTileShape
    launches: tuple[BackwardKernelConfig, ...]
    fits_relative_table: bool  # Shared memory has space for the tables of relative-position terms.


@dataclass(frozen=True)
class BackwardConfig:
    kernels: BackwardKernels
    heads_per_split: int  # the query heads of one GQA group that a work tile processes
    batch_heads_per_section: int  # see tile_order.cuh
    heads_outermost: bool  # A tile finishes one head before it starts the next.
