"""The split-KV paths: which kernel runs, how keys are split, and which blocks are skipped."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from tests import reference
from tests.assertions import assert_accurate, assert_same, check_attention
from tests.harness import jit_on_cpu, list_launches, needs_kernels, run_kernels
from tests.inputs import sample_normal, sample_qkv
from tests.paged_batch import PagedBatch


@pytest.mark.sm_count(132)
def test_result_independent_of_split_count():
    """The scheduler splits the keys inside the window, and one program serves every window."""
    paged_batch, sinks = (
        PagedBatch([1, 20], [3000, 3000], head_count=4, kv_head_count=1),
        np.arange(4, dtype=np.float32),
    )
    attend = jax.jit(
        functools.partial(jf.paged_attention, cu_seqlens_q=paged_batch.offsets, sinks=sinks, return_lse=True)
    )
    operands = (
        paged_batch.pack_tokens(paged_batch.q),
        *paged_batch.caches,
        paged_batch.table,
        paged_batch.lengths,
    )
    prepare, *_ = list_launches(attend, *operands)
    assert prepare.parameters["partition_count"] > 1 and prepare.parameters["partial_tile_capacity"] > 1
    for left in 0, 17, 40, 100, 333, 1000, 2999:
        actual = attend(*operands, window=jnp.array([left, 0]))
        paged_batch.compare(actual, paged_batch.q, *paged_batch.dequantized, window=(left, 0), sinks=sinks)


def test_deterministic_mode_is_batch_invariant():
    paged_batch = PagedBatch([1, 150, 3, 1], [3000, 2500, 1500, 65])
    batched = paged_batch.attend(deterministic=True)
    paged_batch.check(deterministic=True)
    for b, (n, start) in enumerate(zip(paged_batch.counts, paged_batch.offsets, strict=False)):
        attend = functools.partial(jf.paged_attention, deterministic=True, return_lse=True)
        unbatched = run_kernels(
            attend,
            paged_batch.q[b : b + 1, :n],
            *paged_batch.caches,
            paged_batch.table[b : b + 1],
            paged_batch.lengths[b : b + 1],
        )
        for x, y in zip(unbatched, batched, strict=True):
            np.testing.assert_array_equal(
                np.asarray(x[0], np.float32), np.asarray(y[start : start + n], np.float32)
            )


@pytest.mark.parametrize("q_length", [1, 7, 100])
@pytest.mark.kernel_sweep(fallback_count=1)
@pytest.mark.sm_count(132)
def test_dense_attention_with_few_queries_is_split(q_length):
    operands, lengths = (
        sample_qkv(3, q_length, 3000),
        {"q_lengths": [q_length, 1, 0], "kv_lengths": [3000, 1234, 9]},
    )
    check_attention(*operands, causal=True, **lengths)
    assert list_launches(jf.attention, *operands)[-1].kernel.name in (
        "jax_flash_split_kv_combine",
        "jax_flash_cluster_decode",
    )


@pytest.mark.parametrize("q_length", [2, 40])
@pytest.mark.kernel_sweep(fallback_count=1)
def test_dense_attention_keeps_its_options_when_split(q_length):
    operands = sample_qkv(2, q_length, 2100)
    options = {
        "bias": sample_normal(5, 2, 1, q_length, 2100),
        "mask": (sample_normal(6, 1, 4, 1, 2100) > 0) & (np.arange(2100) % 500 > 300),
        "sinks": np.arange(4.0, dtype=np.float32),
    }
    actual, run_reference = (
        run_kernels(functools.partial(jf.attention, **options), *operands),
        jit_on_cpu(lambda *xs: reference.attention(*xs, options)[0]),
    )
    assert_accurate(
        "out", actual, *(run_reference(*(x.astype(t) for x in operands)) for t in (np.float32, jnp.bfloat16))
    )
    attend_with_dropout = functools.partial(
        jf.attention, dropout_rate=0.5, dropout_key=np.array([1, 2], np.uint32)
    )
    assert_same(run_kernels(attend_with_dropout, *operands), jit_on_cpu(attend_with_dropout)(*operands))


MASK_MODS = {
    "chunked": jf.mods.chunked(700),
    "first_and_recent": lambda b, h, p, j: (j < 200) | (p - j < 300),
    "block_sparse": jf.mods.block_sparse(np.random.default_rng(0).random((12, 12)) < 0.5, 256),
}


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("name", MASK_MODS)
@pytest.mark.kernel_sweep(fallback_count=1)
def test_mask_mods_with_constant_ranges(name, page_size):
    PagedBatch([1, 150, 40], [2900, 2850, 1500], page_size, head_count=2, kv_head_count=1).check(
        mask_mod=MASK_MODS[name]
    )


@needs_kernels
@pytest.mark.parametrize("q_length", [1, 100])
@pytest.mark.parametrize("name", ["chunked", "first_and_recent"])
def test_masked_blocks_are_not_read(name, q_length):
    """A read of an invalid page would make the result NaN. `deterministic` keeps a prefill in one split."""
    paged_batch, options = PagedBatch(q_length, [3000]), {"mask_mod": MASK_MODS[name], "deterministic": True}
    expected = paged_batch.attend(**options)
    paged_batch.table[0, 512 // 16 : 2304 // 16] = -1
    assert_same(paged_batch.attend(**options), expected)


@pytest.mark.parametrize(
    ("kernel_name", "max_length"),
    [("cluster_decode", 1100), ("split_kv_decode", 24_000)],
    ids=["cluster", "stream_k"],
)
@pytest.mark.sm_count(132)
@pytest.mark.kernel_sweep(fallback_count=0)
def test_decode_kernels(kernel_name, max_length):
    """Sequence 1 is empty, and sequence 2 is shorter than one KV block."""
    paged_batch = PagedBatch(2, [max_length, 0, 5], head_count=5, kv_head_count=1, head_dim=40)
    operands = paged_batch.q, *paged_batch.caches, paged_batch.table, paged_batch.lengths
    assert f"jax_flash_{kernel_name}" in [x.kernel.name for x in list_launches(jf.paged_attention, *operands)]
    sinks = np.arange(5, dtype=np.float32)
    paged_batch.check(sinks=sinks)
    paged_batch.table[0, 60] = -1
    assert all(np.isnan(x[0]).all() and not np.isnan(x[1:]).any() for x in paged_batch.attend(sinks=sinks))
