"""Attention over paged KV caches, against the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from tests.assertions import assert_same
from tests.harness import needs_gpu, needs_kernels, run_kernels
from tests.inputs import sample_normal, sample_qkv
from tests.paged_batch import E4M3, E5M2, MIXED, PagedBatch


@pytest.mark.parametrize(
    "layout",
    [
        {"page_size": 1},
        {"page_size": 7, "head_count": 7, "kv_head_count": 1, "head_dim": 72},
        {"page_size": 256, "head_count": 3, "kv_head_count": 3, "head_dim": 128, "dtype": jnp.float16},
        {"page_size": 48, "head_count": 48, "kv_head_count": 1, "head_dim": 11, "value_dim": 40},
        {"page_size": 8, "head_dim": 256},
        {"head_dim": 192, "value_dim": 128},
        {"head_dim": 128, "fp8": E4M3},
        {"head_dim": 256, "fp8": E4M3},
        {"head_dim": 80, "fp8": E5M2, "dtype": jnp.float16},
    ],
    ids=str,
)
@pytest.mark.kernel_sweep(fallback_count=3)
def test_mixed_batches(layout):
    PagedBatch(*MIXED, **layout).check()


@pytest.mark.parametrize("q_length", [1, 5, 70])
@pytest.mark.kernel_sweep(fallback_count=2)
def test_uniform_query_counts(q_length):
    PagedBatch(q_length, [2000, 0, 3, 64, 129]).check(causal=q_length != 5)


def test_all_options():
    table, ancestors = (
        sample_normal(5, 8, 41, dtype=np.float32),
        np.random.default_rng(0).random((7, 150, 150)) < 0.7,
    )
    PagedBatch(*MIXED, window=300).check(
        window=(300, 0),
        scale=-0.2,
        softcap=5.0,
        alibi_slopes=np.linspace(0.002, 0.05, 8, dtype=np.float32),
        sinks=np.array([50, -50, -np.inf, 0, 1, 2, 3, 4], np.float32),
        score_mod=jf.mods.relative_bias(table),
        mask_mod=jf.mods.tree(ancestors, np.subtract(*MIXED[::-1])),
    )


@pytest.mark.parametrize(
    ("rope", "layout"),
    [(jf.Rope(), {"head_dim": 128}), (jf.Rope(500.0, 4.0, True), {"head_dim": 36, "fp8": E4M3})],
    ids=["halves", "interleaved"],
)
def test_rope(rope, layout):
    PagedBatch(*MIXED, **layout).check(rope=rope)


@pytest.mark.parametrize("level", [-120, -100_000, "rising"])
def test_extreme_logit_range(level):
    paged_batch = PagedBatch(
        1, [100_000 if level == "rising" else 5000], page_size=64, head_count=2, kv_head_count=1
    )
    paged_batch.check(score_mod=lambda s, b, h, p, j: s + (j / 1000 if level == "rising" else level))


@pytest.mark.parametrize(("batch_size", "length"), [(3, 1000), (1100, 70)])
@pytest.mark.kernel_sweep(fallback_count=0)
def test_sequences_of_one_length(batch_size, length):
    PagedBatch(1, [length] * batch_size).check()


@needs_kernels
def test_many_short_sequences():
    rng = np.random.default_rng(0)
    PagedBatch(rng.integers(0, 3, 1500), rng.integers(0, 40, 1500)).check()


def test_invalid_page_yields_nan_for_its_sequence_only():
    paged_batch = PagedBatch(*MIXED)
    expected = paged_batch.attend()
    paged_batch.table[0, 20], paged_batch.table[1, 20] = -1, len(paged_batch.caches[0])
    for before, after in zip(expected, paged_batch.attend(), strict=True):
        assert np.isnan(after[2:153]).all()
        np.testing.assert_array_equal(*(np.asarray(x[153:], np.float32) for x in (before, after)))


def test_invalid_lengths_and_offsets_are_clamped():
    paged_batch = PagedBatch([2, 1, 0], [16, 0, 0])
    paged_batch.table = paged_batch.table[:, :1]
    expected = paged_batch.attend()
    paged_batch.lengths, paged_batch.offsets = (
        np.array([2**31 - 1, -5, -(2**31)], np.int32),
        np.array([2, 4, 5, -9], np.int32),
    )
    assert_same(paged_batch.attend(), expected)


@pytest.mark.parametrize(
    ("counts", "head_count", "layout"),
    [
        (1, 16, {}),
        (2, 128, {"page_size": 64}),
        (1, 40, {"fp8": E5M2}),
        ([1, 9, 0, 2], 20, {"page_size": 1, "dtype": jnp.float16}),
        ([3, 1, 1, 0], 16, {"fp8": E4M3}),
    ],
    ids=str,
)
@pytest.mark.kernel_sweep(fallback_count=2)
def test_mla_attention(counts, head_count, layout):
    paged_batch = PagedBatch(
        counts,
        [1300, 70, 0, 129],
        head_count=head_count,
        kv_head_count=1,
        head_dim=64,
        value_dim=512,
        **layout,
    )
    q_latent = sample_normal(7, *paged_batch.q.shape[:3], 512, dtype=paged_batch.q.dtype)
    caches = [
        jf.Quantized(x.qvalue[:, :, 0], x.scale[:, :, 0]) if "fp8" in layout else x[:, :, 0]
        for x in paged_batch.caches[::-1]
    ]
    attend = functools.partial(
        jf.mla_attention, scale=0.07, cu_seqlens_q=paged_batch.offsets, return_lse=True
    )
    actual = run_kernels(
        attend,
        *map(paged_batch.pack_tokens, (q_latent, paged_batch.q)),
        *caches,
        paged_batch.table,
        paged_batch.lengths,
    )
    q, k = np.concatenate([q_latent, paged_batch.q], -1), np.concatenate(paged_batch.dequantized[::-1], -1)
    paged_batch.compare(actual, q, k, paged_batch.dequantized[1], scale=0.07)


def test_incremental_decode_matches_prefill():
    """Decoding runs in one scan, over caches that are stacked by layer."""
    (q, k, v), rope = sample_qkv(2, 50), jf.Rope()
    table, cache = (
        np.random.default_rng(0).permutation(14).reshape(2, 7),
        np.full((3, 14, 8, 2, 64), np.nan, q.dtype),
    )

    def extend(caches, new, length):
        lengths, layer = jnp.full(2, length), jnp.int32(1)
        caches = jf.append_kv(*caches, *new[1:], table, lengths, layer=layer)
        return caches, jf.paged_attention(new[0], *caches, table, lengths, layer=layer, rope=rope)

    def decode(caches, *new):
        steps = [x.swapaxes(0, 1)[:, :, None] for x in new], jnp.arange(1, 51)
        caches, outs = jax.lax.scan(lambda caches, step: extend(caches, *step), caches, steps)
        return caches, outs[:, :, 0].swapaxes(0, 1)

    (caches, out), (prefill_caches, prefill_out) = (
        run_kernels(decode, (cache, cache), q, k, v),
        run_kernels(lambda caches, *new: extend(caches, new, 50), (cache, cache), q, k, v),
    )
    assert_same(out, prefill_out)
    np.testing.assert_array_equal(np.asarray(caches, np.float32), np.asarray(prefill_caches, np.float32))
    assert np.isnan(caches[0][::2]).all() and np.array_equal(
        caches[1][1][table].reshape(2, 56, 2, 64)[:, :50], v
    )


def test_append_kv_drops_out_of_range_writes_and_saturates():
    cache = jf.Quantized(np.zeros((4, 2, 1), E4M3), 0.5)
    new = np.array([1, 2, 3, 4, 5, 1e6, 7], np.float32)[:, None]
    table, lengths, offsets = [[-1, 0], [1, 1], [3, 4], [2, 2]], [3, 0, 3, 1], [0, 2, 3, 5, 6]
    for written in jax.jit(
        functools.partial(jf.append_kv, page_table=table, kv_lengths=lengths, cu_seqlens_q=offsets)
    )(cache, cache, new, new):
        assert jf.dequantize(written)[..., 0].tolist() == [[2, 0], [0, 0], [224, 0], [0, 4]]


@pytest.mark.parametrize("offsets", [None, [0, 6]], ids=["batched", "is_ragged"])
def test_append_kv_drops_tokens_past_the_table(offsets):
    cache, new = np.zeros((2, 2, 1), np.float32), np.arange(1, 7, dtype=np.float32)[:, None]
    new = new if offsets else new[None]
    written = jax.jit(functools.partial(jf.append_kv, cu_seqlens_q=offsets))(
        cache, cache, new, new, np.array([[1, 0]]), np.array([6])
    )
    assert written[0][..., 0].tolist() == [[3, 4], [1, 2]]


def test_layer_counts_from_the_end_and_is_checked():
    cache = np.arange(1, 4).astype(jnp.bfloat16).reshape(3, 1, 1, 1, 1) * np.ones((2, 4, 1, 8), jnp.bfloat16)
    q, paging = np.zeros((2, 1, 1, 8), jnp.bfloat16), (np.array([[0], [1]]), np.array([4, 0]))

    def step(layer):
        out = jf.paged_attention(q, cache, cache, *paging, layer=layer)
        return out[:, 0, 0, 0], jf.append_kv(cache, cache, q, q, *paging, layer=layer)[0][:, 0, 3, 0, 0]

    expected = {-1: (3, [1, 2, 0]), -3: (1, [0, 2, 3]), 3: (np.nan, [1, 2, 3]), -4: (np.nan, [1, 2, 3])}
    for layer, (value, written) in expected.items():
        out, stored = jax.jit(step)(layer)
        np.testing.assert_array_equal(np.asarray(out, np.float32), [value, 0])
        assert stored.tolist() == written
    assert step(-1)[0].tolist() == [3, 0]
    with pytest.raises(ValueError, match="layer must be from -3 to 2 for caches of 3 layers, but is 3"):
        step(3)


@needs_gpu
@pytest.mark.parametrize("dtype", [jnp.bfloat16, E4M3])
def test_scan_over_donated_layers_copies_no_cache(dtype):
    cache, (q, k, v) = jax.ShapeDtypeStruct((4, 4096, 16, 2, 64), dtype), sample_qkv(2, 1)

    def step(caches, q, k, v, table, lengths):
        def layer(caches, n):
            caches = jf.append_kv(*caches, k, v, table, lengths, layer=n)
            return caches, jf.paged_attention(q, *caches, table, lengths, layer=n)

        return jax.lax.scan(layer, caches, jnp.arange(4))

    compiled = (
        jax.jit(step, donate_argnums=0)
        .lower((cache, cache), q, k, v, np.zeros((2, 8), np.int32), np.ones(2, np.int32))
        .compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < cache.size // 8


@needs_gpu
def test_cache_with_64_bit_offsets():
    paged_batch = PagedBatch([1, 40], [100, 100], page_size=64, head_dim=128, fp8=E4M3)
    small_caches, shift = [cache.qvalue for cache in paged_batch.caches], 2**31 // (64 * 2 * 128) + 5
    (k, v), table = (
        paged_batch.dequantized,
        np.where(
            (paged_batch.table >= 0) & (paged_batch.table < len(small_caches[0])),
            paged_batch.table + shift,
            -1,
        ),
    )

    def attend(q, *new):
        large_caches = [
            jf.Quantized(jnp.zeros((shift + len(x), *x.shape[1:]), E4M3), cache.scale)
            for x, cache in zip(small_caches, paged_batch.caches, strict=True)
        ]
        caches = jf.append_kv(*large_caches, *new, table, paged_batch.lengths)
        return jf.paged_attention(
            q, *caches, table, paged_batch.lengths, cu_seqlens_q=paged_batch.offsets, return_lse=True
        )

    paged_batch.compare(
        run_kernels(attend, paged_batch.pack_tokens(paged_batch.q), k[:, :100], v[:, :100]),
        paged_batch.q,
        k,
        v,
    )


@pytest.mark.parametrize("mapped", [(0, None, None, None), (None, 0, None, 0), (0, 0, 0, 0)], ids=str)
def test_vmap(mapped):
    paged_batch = PagedBatch([1, 30], [300, 200])
    k, v = paged_batch.caches
    choices = [(x, x * np.asarray(0.5, x.dtype)) for x in (paged_batch.pack_tokens(paged_batch.q), k, v)] + [
        (paged_batch.lengths, paged_batch.lengths - 50)
    ]
    attend = jax.jit(
        lambda q, k, v, lengths: jf.paged_attention(
            q, k, v, paged_batch.table, lengths, cu_seqlens_q=paged_batch.offsets
        )
    )
    operands = [
        pair[0] if axis is None else np.stack(pair) for pair, axis in zip(choices, mapped, strict=True)
    ]
    examples = [
        attend(*(pair[0 if axis is None else n] for pair, axis in zip(choices, mapped, strict=True)))
        for n in range(2)
    ]
    assert_same(run_kernels(jax.vmap(attend, mapped), *operands), np.stack(examples))


@pytest.mark.parametrize(
    ("shape", "offsets"), [((0, 1), None), ((2, 0), None), ((0,), [0, 0, 0]), ((3,), [0])], ids=str
)
def test_empty_work(shape, offsets):
    q, cache, batch_size = (
        np.ones((*shape, 2, 8), jnp.bfloat16),
        np.ones((3, 4, 2, 8), jnp.bfloat16),
        shape[0] if offsets is None else len(offsets) - 1,
    )
    paging = np.zeros((batch_size, 2), np.int32), np.ones(batch_size, np.int32)
    out = jf.paged_attention(q, cache, cache, *paging, cu_seqlens_q=offsets)
    assert out.shape == q.shape and not out.any()
    assert (jf.append_kv(cache, cache, 2 * q, 2 * q, *paging, cu_seqlens_q=offsets)[0] == 1).all()


Q, CACHE = np.ones((2, 1, 4, 8), jnp.bfloat16), np.ones((5, 4, 2, 8), jnp.bfloat16)
VALID_ARGUMENTS = {
    "q": Q,
    "k_pages": CACHE,
    "v_pages": CACHE,
    "page_table": np.zeros((2, 3), int),
    "kv_lengths": [1, 2],
}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, r"q must be \[B, T, H, 8\]"),
        ({"cu_seqlens_q": [0, 1, 2]}, ValueError, r"With cu_seqlens_q, q must be \[N, H, 8\]"),
        ({"q": Q[:, :, :3]}, ValueError, "H is a multiple of 2"),
        ({"q": Q.astype(np.float16)}, TypeError, "the queries' dtype"),
        ({"k_pages": CACHE[None]}, ValueError, "pass layer"),
        ({"layer": 0}, ValueError, r"k_pages must be \[L, P, page, Hkv, D\]"),
        ({"v_pages": CACHE[1:]}, ValueError, "caches must agree"),
        ({"page_table": np.zeros((3, 3), int)}, ValueError, r"page_table must be \[2, pages\]"),
        ({"page_table": np.zeros((2, 3))}, TypeError, "page_table must hold integers"),
        ({"kv_lengths": 3}, ValueError, "kv_lengths must have shape"),
        (
            {"k_pages": jf.Quantized(CACHE.astype(E4M3), np.ones((5, 1, 1, 1), np.float32))},
            ValueError,
            "one scale for all pages",
        ),
        ({"rope": True}, TypeError, "jf.Rope"),
    ],
)
def test_invalid_arguments_raise(changes, error, message):
    with pytest.raises(error, match=message):
        jf.paged_attention(**VALID_ARGUMENTS | changes)


def test_paged_attention_gradient_raises():
    with pytest.raises(NotImplementedError, match="has no gradient"):
        jax.grad(lambda q: jf.paged_attention(**VALID_ARGUMENTS | {"q": q}).sum())(Q)
