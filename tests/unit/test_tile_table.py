"""The tables from which the varlen kernels read their tiles."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_flash._attention.dense.tile_table import KEYS, QUERIES, TileTableBuilder
from jax_flash._attention.mask_bounds import append_sequence_offsets

SIZES, SEQUENCES = (300, 400), 6


@pytest.mark.parametrize("block", [(32, 32), (32, 64), (64, 64), (64, 128), (128, 128)], ids=str)
def test_dq_accum_indices_are_unique(block):
    """This includes the tiles of the padding, which the sm80 backend reads."""
    problem = SimpleNamespace(q_length=SIZES[0], kv_length=SIZES[1], varlen_sequence_count=SEQUENCES + 2)
    builder, rng = TileTableBuilder(None, problem, None, block), np.random.default_rng(0)

    @functools.partial(jax.jit, static_argnums=1)
    def build_table(offsets, side):
        return builder._build_varlen_table(
            append_sequence_offsets(jnp.zeros((SEQUENCES, 4), np.int32), offsets, SIZES), side, 1
        )

    for _ in range(500):
        offsets = tuple(np.sort(rng.integers(0, n + 1, SEQUENCES + 1, np.int32)) for n in SIZES)
        query_tiles, key_tiles = (
            np.asarray(x)[: int(n)] for x, n in (build_table(offsets, s) for s in (QUERIES, KEYS))
        )
        accum_indices, rows = [], []
        for begin, end, first_key, end_key, _, first_accum_tile, sequence, first_row in query_tiles[:, 4:]:
            rows += range(begin + first_row, min(begin + first_row + block[0], end))
            accum_indices += [first_accum_tile + first_row // block[0]] * int(end_key - first_key > block[1])
            assert (key_tiles[key_tiles[:, 10] == sequence, 9] == first_accum_tile).all()
        assert sorted(rows) == list(range(SIZES[0]))
        assert len(set(accum_indices)) == len(accum_indices) and set(accum_indices) <= set(
            range(builder.dq_accum_tile_count)
        )
