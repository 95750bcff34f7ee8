"""Seeded random cases against the reference. Each test compiles once, and samples the run-time values.

`--random-cases` sets the number of samples per test. Values are often invalid, and padding is NaN.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from tests import reference
from tests.assertions import assert_accurate
from tests.harness import jit_on_cpu, make_attention_vjp, make_vjp_function
from tests.inputs import sample_attention_inputs, sample_normal, sample_qkv
from tests.numerics.test_paged_attention import PagedBatch
from tests.operation_cases import EXTREMES


@pytest.fixture
def generators(request):
    """Yield a random generator for each case. The output of a failure ends with the case's index."""

    def generate():
        for index in range(request.config.getoption("random_cases")):
            print("case", index)
            yield np.random.default_rng(index)

    return generate()


def sample_integers(rng, maximum, *shape):
    """Return values from 0 to `maximum`, of which a fifth are replaced by edge cases."""
    usual = rng.integers(0, maximum + 1, shape)
    return np.where(rng.random(shape) < 0.8, usual, rng.choice(EXTREMES, shape)).astype(np.int32)


def poison_padding(x, is_padding):
    return np.where(np.expand_dims(is_padding, tuple(range(is_padding.ndim, x.ndim))), np.nan, x).astype(
        x.dtype
    )


def compare_with_reference(actual, run_reference, operands, *rest):
    """`run_reference` runs in float32 and in the operands' dtype."""
    exact, low_precision = (
        run_reference(*(x.astype(t) for x in operands), *rest) for t in (np.float32, operands[0].dtype)
    )
    for index, results in enumerate(zip(*map(jax.tree.leaves, (actual, exact, low_precision)), strict=True)):
        assert_accurate(f"result {index}", *results)


@pytest.mark.parametrize("packed", [False, True], ids=["bounds", "segments"])
@pytest.mark.parametrize(("head_dim", "dtype"), [(40, jnp.float16), (128, jnp.bfloat16), (256, jnp.bfloat16)])
@pytest.mark.kernel_sweep(fallback_count=2)
def test_attention(generators, head_dim, dtype, packed):
    batch_size, q_length, kv_length = 4, 200, 333
    operands = sample_qkv(
        batch_size, q_length, kv_length, head_count=3, kv_head_count=1, head_dim=head_dim, dtype=dtype
    )
    cotangents = (
        sample_normal(3, *operands[0].shape, dtype=dtype),
        sample_normal(4, batch_size, q_length, 3, dtype=np.float32),
    )
    run_library = jax.jit(
        make_attention_vjp(lambda q, k, v, options: jf.attention(q, k, v, **options, return_lse=True))
    )
    run_reference = jit_on_cpu(make_attention_vjp(reference.masked_attention))
    for rng in generators:
        bounds = {
            "q_lengths": sample_integers(rng, 2 * q_length, batch_size),
            "kv_lengths": sample_integers(rng, 2 * kv_length, batch_size),
            "q_offset": sample_integers(rng, kv_length, batch_size),
            "window": (sample_integers(rng, kv_length), sample_integers(rng, kv_length)),
        }
        options, mask = (
            bounds | {"scale": np.float32(rng.uniform(-2, 2) * head_dim**-0.5)},
            reference.compute_mask(batch_size, q_length, kv_length, **bounds),
        )
        if packed:
            ids = (rng.random((batch_size, kv_length)) < rng.choice([0.005, 0.05, 1])).cumsum(
                1, np.int32
            ) % rng.integers(2, 9)
            options["segment_ids"] = ids[:, -q_length:], ids
            mask &= ids[:, -q_length:, None] == ids[:, None]
        is_padding = [
            np.arange(n) >= bounds[name][:, None]
            for n, name in ((q_length, "q_lengths"), (kv_length, "kv_lengths"))
        ]
        poisoned = (
            poison_padding(x, is_padding[n in (1, 2)]) for n, x in enumerate((*operands, *cotangents))
        )
        compare_with_reference(
            run_library(*poisoned, options), run_reference, operands, *cotangents, mask, options["scale"]
        )


def test_mods(generators):
    """With one KV head, a mask that differs by head, and rows whose bias is all finite padding."""
    operands, ids = sample_qkv(2, 136, 264, head_count=2, kv_head_count=1), np.arange(264)[None].repeat(2, 0)
    cotangents = sample_normal(3, *operands[0].shape), sample_normal(4, 2, 136, 2, dtype=np.float32)

    def run_both_passes(attend, q, k, v, bias, table, blocks, ids):
        def attend_with_arrays(q, k, v, bias, table):
            mods = {"score_mod": jf.mods.relative_bias(table), "mask_mod": jf.mods.block_sparse(blocks, 24)}
            return attend(q, k, v, mods | {"bias": bias, "segment_ids": (ids[:, -136:], ids)})

        (out, lse), pullback = jax.vjp(attend_with_arrays, q, k, v, bias, table)
        # The huge `lse` of the padded rows would hide errors in the others.
        return out, jnp.maximum(lse, -1e3), *pullback((cotangents[0].astype(out.dtype), cotangents[1]))

    run_library = jax.jit(
        functools.partial(run_both_passes, lambda *xs: jf.attention(*xs[:3], **xs[3], return_lse=True))
    )
    run_reference = jit_on_cpu(functools.partial(run_both_passes, reference.attention))
    for rng in generators:
        bias, table = (rng.standard_normal(shape, np.float32) for shape in [(1, 2, 136, 264), (2, 41)])
        bias[rng.random(bias.shape[:3]) < 0.1] = rng.choice([-1e9, -1e30])
        rest = (
            bias,
            table,
            rng.random((2, 2, 11, 11)) < rng.uniform(0.2, 1.2),
            ids // rng.integers(20, 300),
        )
        compare_with_reference(run_library(*operands, *rest), run_reference, operands, *rest)


@pytest.mark.kernel_sweep(fallback_count=1)
@pytest.mark.parametrize("head_dim", [32, 128])
def test_sliced_operands_with_means_and_sink_tokens(generators, head_dim):
    """XLA passes the slices of one flat array in place, at addresses that are not aligned."""
    shape = 1, 200, 2, head_dim
    cotangents = sample_normal(3, *shape), sample_normal(4, *shape[:3], dtype=np.float32)
    attend = make_attention_vjp(
        lambda q, k, v, left: jf.attention(q, k, v, window=(left, 0), return_lse=True)
    )

    @jax.jit
    def run_library(flat, left):
        size = len(flat) // 3
        return attend(*(flat[1 + n * size :][:size].reshape(shape) for n in range(3)), *cotangents, left)

    run_reference = jit_on_cpu(make_attention_vjp(reference.masked_attention))
    for rng in generators:
        operands = sample_attention_inputs(rng.choice(["mean", "sink"]), 200, 200, 2, head_dim, rng=rng)
        flat, left = (
            np.concatenate([np.zeros(1, jnp.bfloat16), *map(np.ravel, operands)]),
            rng.integers(1, 400),
        )
        mask = reference.compute_mask(1, 200, 200, window=(left, 0))
        compare_with_reference(
            run_library(flat, left), run_reference, operands, *cotangents, mask, head_dim**-0.5
        )


@pytest.mark.kernel_sweep(fallback_count=1)
@pytest.mark.parametrize(("head_dim", "dtype"), [(64, jnp.bfloat16), (136, jnp.float16)])
def test_varlen_attention(generators, head_dim, dtype):
    sizes, sequences = (300, 400), 6
    operands = sample_qkv(1, *sizes, head_count=2, kv_head_count=1, head_dim=head_dim, dtype=dtype)
    cotangents = (
        sample_normal(3, *operands[0].shape, dtype=dtype),
        sample_normal(4, 1, sizes[0], 2, dtype=np.float32),
    )

    def attend(q, k, v, offsets, window):
        return [
            x[None] for x in jf.varlen_attention(q[0], k[0], v[0], *offsets, window=window, return_lse=True)
        ]

    run_library, run_reference = (
        jax.jit(make_attention_vjp(lambda *xs: tuple(attend(*xs)))),
        jit_on_cpu(make_attention_vjp(reference.masked_attention)),
    )
    for rng in generators:
        offsets, window = (
            [np.sort(sample_integers(rng, n, sequences + 1)) for n in sizes],
            tuple(sample_integers(rng, 300, 2)),
        )
        offsets[0][rng.integers(sequences)] = rng.integers(-9, 99)
        (rows, keys), mask = (
            (np.maximum.accumulate(x.clip(0, n)) for x, n in zip(offsets, sizes, strict=True)),
            np.zeros((1, *sizes), bool),
        )
        for first, end, first_key, end_key in zip(rows, rows[1:], keys, keys[1:], strict=False):
            mask[:, first:end, first_key:end_key] = reference.compute_mask(
                1, end - first, end_key - first_key, window=window
            )
        is_padding = [
            ~np.isin(np.arange(n), range(x[0], x[-1]))[None] for x, n in zip((rows, keys), sizes, strict=True)
        ]
        poisoned = (
            poison_padding(x, is_padding[n in (1, 2)]) for n, x in enumerate((*operands, *cotangents))
        )
        compare_with_reference(
            run_library(*poisoned, offsets, window),
            run_reference,
            operands,
            *cotangents,
            mask,
            head_dim**-0.5,
        )


@pytest.mark.parametrize(
    ("page_size", "head_dim", "fp8"), [(1, 64, None), (16, 128, jnp.float8_e4m3fn), (48, 256, None)]
)
@pytest.mark.kernel_sweep(fallback_count=1)
def test_paged_attention(generators, page_size, head_dim, fp8):
    """Counts of new tokens are shuffled, and one sequence is the longest, so that shapes stay the same."""
    run_library, run_reference = (
        jax.jit(functools.partial(jf.paged_attention, return_lse=True)),
        jit_on_cpu(reference.masked_attention),
    )
    for rng in generators:
        counts, left = rng.permutation([0, 1, 1, 1, 3, 17, 90]), int(rng.integers(1, 1000))
        lengths = rng.permutation([700, *sample_integers(rng, 700, 6).clip(0, 700)])
        paged_batch = PagedBatch(
            counts, lengths, page_size, head_count=4, kv_head_count=1, head_dim=head_dim, fp8=fp8, window=left
        )
        paging = *paged_batch.caches, paged_batch.table, paged_batch.lengths
        actual = run_library(
            paged_batch.pack_tokens(paged_batch.q),
            *paging,
            cu_seqlens_q=paged_batch.offsets,
            window=(left, 0),
        )
        bounds = {"window": (left, 0), "q_lengths": counts, "kv_lengths": lengths}
        mask = reference.compute_mask(7, 90, paged_batch.dequantized[0].shape[1], **bounds)

        def run_packed_reference(*arguments, paged_batch=paged_batch):
            return list(map(paged_batch.pack_tokens, run_reference(*arguments), (0, -np.inf)))

        compare_with_reference(
            actual, run_packed_reference, [paged_batch.q, *paged_batch.dequantized], mask, head_dim**-0.5
        )


def test_mla_attention(generators):
    run_library, run_reference = (
        jax.jit(functools.partial(jf.mla_attention, scale=0.07, return_lse=True)),
        jit_on_cpu(reference.masked_attention),
    )
    q_latent = sample_normal(7, 4, 2, 8, 512)
    for rng in generators:
        lengths = rng.permutation([400, *sample_integers(rng, 400, 3).clip(0, 400)])
        paged_batch = PagedBatch(2, lengths, head_count=8, kv_head_count=1, value_dim=512)
        caches = (cache[:, :, 0] for cache in paged_batch.caches[::-1])
        q, k = (
            np.concatenate([q_latent, paged_batch.q], -1),
            np.concatenate(paged_batch.dequantized[::-1], -1),
        )
        mask = reference.compute_mask(4, 2, k.shape[1], causal=True, kv_lengths=lengths)
        compare_with_reference(
            run_library(q_latent, paged_batch.q, *caches, paged_batch.table, lengths),
            run_reference,
            [q, k, paged_batch.dequantized[1]],
            mask,
            0.07,
        )


@pytest.mark.parametrize(("groups", "shape_k", "shape_n"), [(3, 136, 43), (40, 72, 264)])
def test_grouped_matmul(generators, groups, shape_k, shape_n):
    rows = 600
    lhs, rhs, cotangent = (
        sample_normal(0, rows, shape_k),
        sample_normal(1, groups, shape_k, shape_n),
        sample_normal(2, rows, shape_n),
    )
    run_library, run_reference = (
        jax.jit(make_vjp_function(jf.grouped_matmul, 2)),
        jit_on_cpu(make_vjp_function(reference.grouped_matmul, 2)),
    )
    for rng in generators:
        sizes = sample_integers(rng, 2 * rows // groups, groups) * (rng.random(groups) < rng.random())
        row_groups = reference.get_row_groups(sizes, rows)
        actual = run_library(
            poison_padding(cotangent, row_groups < 0), poison_padding(lhs, row_groups < 0), rhs, sizes
        )
        compare_with_reference(actual, run_reference, [cotangent, lhs, rhs], row_groups)


def test_moe(generators):
    token_count, experts, dim, hidden = 150, 6, 136, 72
    weights = [
        sample_normal(n, experts, *shape) / 8 for n, shape in enumerate([(dim, 2 * hidden), (hidden, dim)])
    ]
    operands = [
        x.astype(jnp.bfloat16)
        for x in (sample_normal(2, token_count, dim), sample_normal(3, token_count, dim), *weights)
    ]
    gates = sample_normal(4, token_count, 3, dtype=np.float32)
    run_library = jax.jit(
        make_vjp_function(lambda x, w_in, w_out, gates, ids: jf.moe(x, w_in, w_out, ids, gates), 4)
    )
    run_reference = jit_on_cpu(make_vjp_function(lambda *xs: reference.moe(*xs[:4], None, None, xs[4]), 4))
    for rng in generators:
        ids = sample_integers(rng, rng.integers(experts), token_count, 3)
        compare_with_reference(run_library(*operands, gates, ids), run_reference, operands, gates, ids)
