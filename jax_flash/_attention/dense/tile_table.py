"""Partitions a batch row into tiles. Kernels read the varlen table as `TileDescriptor`s."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_flash._attention.mask_bounds import KEY_BEGIN, KEY_END, QUERY_BEGIN, QUERY_END
from jax_flash._attention.problem import Problem, get_first_tile_row
from jax_flash._core.shapes import RowBlocks, ceil_div, partition_rows
from jax_flash._cuda.launch import LaunchSequence
from jax_flash._cuda.parameters import Parameter, make_batched_parameters

QUERIES, KEYS = range(2)
_BEGIN, _END = (QUERY_BEGIN, KEY_BEGIN), (QUERY_END, KEY_END)  # by side


@dataclass(frozen=True)
class TileTable:
    side: int  # QUERIES or KEYS
    tile_row_count: int
    tile_count: int  # per batch row. For varlen, it is an upper bound.
    parameters: dict[str, Parameter]

    @property
    def padded_row_count(self) -> int:
        return self.tile_count * self.tile_row_count


class TileTableBuilder:
    """Builds the tables for tiles of `sizes`: (queries, keys). `mask_bounds` is the call's operand."""

    def __init__(
        self, sequence: LaunchSequence, problem: Problem, mask_bounds: jax.Array, sizes: tuple[int, int]
    ) -> None:
        self.sequence, self.problem, self.mask_bounds, self.sizes = sequence, problem, mask_bounds, sizes

    @property
    def dq_accum_tile_count(self) -> int:
        """The dQ accumulator tiles per head and batch row. A sequence with one KV block needs none."""
        problem, (block_queries, block_keys) = self.problem, self.sizes
        extra_count = min(problem.kv_length // block_keys, problem.varlen_sequence_count)
        return (
            ceil_div(problem.q_length, block_queries) + extra_count if problem.kv_length > block_keys else 0
        )

    def build_tile_table(self, side: int, subtile_count: int = 1) -> TileTable:
        """Return the tiles along `side`.

        Idle subtiles go to a sequence's first tile, which is the cheapest one under a causal mask.
        """
        problem, size = self.problem, self.sizes[side]
        length = (problem.q_length, problem.kv_length)[side]
        used_count: Parameter = None
        count, table = ceil_div(length, size), self.mask_bounds
        if problem.varlen_sequence_count:
            build = jnp.vectorize(
                lambda mask_bounds: self._build_varlen_table(mask_bounds, side, subtile_count),
                signature="(b,c)->(s,e),()",
            )
            table, counts = build(self.mask_bounds)
            count, table, used_count = (
                table.shape[-2],
                table[..., None, :, :],
                self.sequence.add_operand(counts.max()),
            )
        parameters = {
            **make_batched_parameters(problem.batch_shape, mask_bounds=self.sequence.add_operand(table)),
            "tile_count": count,
            "used_tile_count": used_count,
            "tile_row_count": size,
            "first_row": get_first_tile_row(length, size, subtile_count),
            "q_length": problem.q_length,
            "kv_length": problem.kv_length,
            "sequence_count": problem.batch_shape[-1],
        }
        return TileTable(side, size, count, parameters)

    def _partition_rows(self, mask_bounds: jax.Array, side: int) -> RowBlocks:
        length = (self.problem.q_length, self.problem.kv_length)[side]
        return partition_rows(
            mask_bounds[:, _BEGIN[side]], mask_bounds[:, _END[side]], length, self.sizes[side]
        )

    def _build_varlen_table(
        self, mask_bounds: jax.Array, side: int, subtile_count: int
    ) -> tuple[jax.Array, jax.Array]:
        blocks, opposite_blocks = (
            self._partition_rows(mask_bounds, side),
            self._partition_rows(mask_bounds, 1 - side),
        )
        exists, sequence = jnp.arange(len(blocks.group), dtype=np.int32) < blocks.used_count, blocks.group
        begin, end = mask_bounds[sequence, _BEGIN[side]], mask_bounds[sequence, _END[side]]
        first_row = blocks.begin - begin + get_first_tile_row(end - begin, self.sizes[side], subtile_count)
        # Each earlier sequence with several KV blocks, and the padding before the first sequence, shifts the
        # later ones by one tile. That leaves space for its last, incomplete accumulator tile.
        extra_count = jnp.minimum(mask_bounds[sequence, KEY_BEGIN] // self.sizes[KEYS], sequence + 1)
        first_dq_accum_tile = mask_bounds[sequence, QUERY_BEGIN] // self.sizes[QUERIES] + extra_count
        columns = jnp.stack(
            [opposite_blocks.group_block_ranges[0][sequence], first_dq_accum_tile, sequence, first_row], 1
        )
        return jnp.where(
            exists[:, None], jnp.concatenate([mask_bounds[sequence], columns], 1), 0
        ), blocks.used_count
