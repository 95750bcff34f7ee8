"""Every tiling of attention's kernels, whichever the heuristics would select."""

import dataclasses
import functools

import numpy as np
import pytest

from jax_flash._attention.api import run_attention
from jax_flash._attention.configs import ForwardConfig
from jax_flash._attention.heuristics import get_arch_spec
from jax_flash._attention.heuristics.backward import select_backward_config
from tests.assertions import check_attention
from tests.harness import DEVICE, get_training_problem, list_constants, needs_kernels
from tests.inputs import sample_qkv

pytestmark = needs_kernels


@pytest.mark.parametrize(
    ("head_dim", "tiling"),
    [
        pytest.param(
            head_dim, x, id=f"d{head_dim}-{x.warpgroup_count}x{x.subtiles_per_warpgroup}x{x.block_keys}"
        )
        for head_dim in (64, 128, 256)
        for x in get_arch_spec(DEVICE).list_tilings(get_training_problem(*sample_qkv(head_dim=head_dim)))
    ],
)
def test_every_forward_tiling(head_dim, tiling):
    config = ForwardConfig(tiling, packed_head_count=3, batch_heads_per_section=5)
    attend = functools.partial(run_attention, forward_config=config)
    operands = sample_qkv(4, 500, head_count=3, kv_head_count=1, head_dim=head_dim)
    assert list_constants("block_keys", attend, *operands) == [tiling.block_keys]
    lengths = {"q_lengths": np.array([500, 0, 333, 1]), "kv_lengths": np.array([500, 64, 499, 257])}
    check_attention(*operands, attend=attend, window=(300, 30), **lengths)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("heads_per_split", "heads_outermost"), [(2, False), (6, False), (3, True)])
def test_backward_gqa_head_splits(head_dim, heads_per_split, heads_outermost):
    operands = sample_qkv(2, 700, head_count=6, kv_head_count=1, head_dim=head_dim)
    config = dataclasses.replace(
        select_backward_config(get_training_problem(*operands), DEVICE),
        heads_per_split=heads_per_split,
        heads_outermost=heads_outermost,
        batch_heads_per_section=1,
    )
    check_attention(
        *operands, attend=functools.partial(run_attention, backward_config=config), window=(400, 30)
    )
