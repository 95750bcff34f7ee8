"""Attention on inputs that defeat low-precision shortcuts: means, sinks, huge biases, NaN and long rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from tests.assertions import assert_same, compute_relative_error
from tests.harness import (
    jit_on_cpu,
    list_constants,
    list_launches,
    make_vjp_function,
    needs_kernels,
    run_kernels,
)
from tests.inputs import DISTRIBUTIONS, sample_attention_inputs, sample_normal, sample_qkv

LOWEST = float(np.finfo(np.float32).min)


def attend_varlen(q, k, v, **options):
    return jf.varlen_attention(q[0], k[0], v[0], [0, q.shape[1]], [0, k.shape[1]], **options)[None]


def make_attention_step(attend, **options):
    """Return `(cotangent, q, k, v) -> [out, dq, dk, dv]`. A ring has two devices, on a `vmap` axis."""
    if attend is not jf.ring_attention:
        return make_vjp_function(functools.partial(attend, **options), 3)
    per_device = make_vjp_function(functools.partial(attend, axis_name="ring", **options), 3)

    def run_ring(*arrays):
        shards = (x.reshape(1, 2, -1, *x.shape[2:]) for x in arrays)
        return [x.reshape(1, -1, *x.shape[3:]) for x in jax.vmap(per_device, 1, 1, axis_name="ring")(*shards)]

    return run_ring


def attend_unfused(q, k, v, *, causal):
    """`jax.nn.dot_product_attention` as XLA runs it on a GPU, where the scores' gradient is rounded too."""
    round_cotangent = jax.custom_vjp(lambda x: x)
    round_cotangent.defvjp(
        lambda x: (x, None), lambda _, x: (jax.lax.reduce_precision(x, 8, jnp.finfo(q.dtype).nmant),)
    )
    scores = round_cotangent(jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=np.float32))
    is_unmasked = np.tri(*scores.shape[2:], dtype=bool)[None, None] | (not causal)
    probabilities = jax.nn.softmax(scores * q.shape[-1] ** -0.5, where=is_unmasked)
    return jnp.einsum("bhts,bshd->bthd", probabilities.astype(v.dtype), v)


def check_against_jax(attend, operands, *, causal):
    """Each result's error is at most twice that of the unfused computation in the same dtype."""
    cotangent = sample_normal(3, *operands[0].shape, dtype=operands[0].dtype)
    actual = run_kernels(make_attention_step(attend, causal=causal), cotangent, *operands)
    run_reference = jit_on_cpu(make_attention_step(attend_unfused, causal=causal))
    exact, baseline = (
        run_reference(cotangent, *(x.astype(np.float32) for x in operands)),
        run_reference(cotangent, *operands),
    )
    for name, *results in zip(("out", "dq", "dk", "dv"), actual, baseline, exact, strict=True):
        error, baseline_error = (compute_relative_error(x, results[2]) for x in results[:2])
        assert error <= 2 * baseline_error, name


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.kernel_sweep(fallback_count=4)
def test_gradient_error_is_within_twice_that_of_jax(distribution, head_dim):
    check_against_jax(jf.attention, sample_attention_inputs(distribution, 512, 512, 2, head_dim), causal=True)


@pytest.mark.parametrize("distribution", ["uniform", "sink"])
@pytest.mark.parametrize(
    ("attend", "head_dim"), [(attend_varlen, 72), (jf.ring_attention, 64), (jf.ring_attention, 192)]
)
@pytest.mark.kernel_sweep(fallback_count=2)
def test_varlen_and_ring_gradient_errors(attend, head_dim, distribution):
    check_against_jax(attend, sample_attention_inputs(distribution, 512, 512, 2, head_dim), causal=True)


@pytest.mark.parametrize("distribution", ["mean", "sink"])
@pytest.mark.parametrize(
    ("q_length", "kv_length", "kernel"),
    [(8, 800, "cluster_decode"), (8, 14_000, "split_kv_decode"), (100, 2100, "split_kv_prefill")],
)
@pytest.mark.sm_count(132)
@pytest.mark.kernel_sweep(fallback_count=0)
def test_split_kv_gradient_errors(q_length, kv_length, kernel, distribution):
    operands = sample_attention_inputs(distribution, q_length, kv_length, 2, 64)
    assert f"jax_flash_{kernel}" in [x.kernel.name for x in list_launches(jf.attention, *operands)]
    check_against_jax(jf.attention, operands, causal=False)


@pytest.mark.parametrize("level", [-1e7, -1e9, LOWEST, 1e30])
@pytest.mark.kernel_sweep(fallback_count=2)
def test_row_of_huge_finite_bias_is_uniform(level):
    ones = np.ones((1, 512, 2, 64), jnp.bfloat16)
    attend = make_vjp_function(lambda v, bias: jf.attention(0 * ones, ones, v, bias=bias), 1)
    out, dv = run_kernels(attend, ones, ones, np.full((1, 1, 512, 512), level, np.float32))
    assert_same([out, dv], [ones, ones])


@pytest.mark.parametrize("level", [-1e9, LOWEST])
@pytest.mark.parametrize(
    ("attend", "q_length", "kv_length"),
    [
        (jf.attention, 200, 300),
        (jf.attention, 3, 2100),
        (jf.attention, 40, 2100),
        (jf.ring_attention, 200, 296),
    ],
    ids=["dense", "decode", "split", "ring"],
)
@pytest.mark.sm_count(132)
@pytest.mark.kernel_sweep(fallback_count=2)
def test_left_padding_by_finite_bias_matches_jax(attend, q_length, kv_length, level):
    """Every third row is all padding. The sum of the bias and a score rounds to the bias, as in `jax.nn`."""
    operands = sample_qkv(1, q_length, kv_length, head_count=2)
    is_padding = (np.arange(q_length)[:, None] % 3 == 0) | (np.arange(kv_length) < 70)
    bias = np.where(is_padding, np.float32(level), np.float32(0))

    step = make_attention_step(
        attend, q_offset=0, score_mod=lambda s, b, h, i, j: s + jnp.asarray(bias)[i, j]
    )
    run_reference = jit_on_cpu(
        make_vjp_function(functools.partial(jax.nn.dot_product_attention, bias=bias[None, None]), 3)
    )
    actual = run_kernels(step, operands[0], *operands)
    exact = run_reference(operands[0], *(x.astype(np.float32) for x in operands))
    for x, y in zip(actual, exact, strict=True):
        assert compute_relative_error(x, y) < 2**-7


def test_huge_finite_bias_beside_an_equal_sink():
    ones = np.ones((1, 7, 1, 64), jnp.bfloat16)

    def attend(v, sinks):
        return jf.attention(0 * ones, ones, v, bias=np.full((1, 1, 1, 1), -1e9, np.float32), sinks=sinks)

    out, dv, d_sinks = run_kernels(make_vjp_function(attend, 2), ones, ones, np.full(1, -1e9, np.float32))
    assert_same([out, dv], [np.full_like(ones, 7 / 8)] * 2)
    np.testing.assert_allclose(d_sinks, -7 * 64 * 7 / 64, rtol=1e-3)


def test_huge_finite_bias_in_fp8():
    ones = np.ones((1, 200, 1, 64), jnp.float8_e4m3fn)
    out = run_kernels(lambda x: jf.attention(x, x, x, bias=np.full((1, 1, 1, 1), LOWEST, np.float32)), ones)
    assert_same(out, ones.astype(jnp.bfloat16))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"softcap": 30.0},
        {"bias": np.zeros((1, 1, 1, 1), np.float32)},
        {"alibi_slopes": np.ones(1, np.float32) / 64},
        {"dropout_rate": 1e-6, "dropout_key": np.array([1, 2], np.uint32)},
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_nan_in_q_reaches_every_gradient(options):
    q, k, v = sample_qkv(1, 100, head_count=1, kv_head_count=1)
    q[0, 5, 0, 0] = np.nan
    attend = make_vjp_function(functools.partial(jf.attention, **options), 3)
    out, dq, dk, dv = run_kernels(attend, np.ones_like(q), q, k, v)
    assert all(jnp.isnan(x).all() for x in (out[0, 5], dq[0, 5], dk, dv))


@pytest.mark.parametrize("q_length", [1, 40], ids=["decode", "prefill"])
@pytest.mark.parametrize("logit", [18, 40])
def test_fp8_pages_keep_small_probabilities(q_length, logit):
    """Key 0 has a value of zero, so the output consists of probabilities that float16 would flush."""
    q, k, v = sample_qkv(1, q_length, 256, head_count=4, kv_head_count=1)
    q[..., 0], k[..., 0], k[0, 0], v[0, 0] = 16, 0, 0, 0
    k[0, 0, 0, 0] = logit / 2
    check_fp8_pages(q, k, v)


def test_fp8_pages_keep_small_query_columns():
    q, k, v = sample_qkv(1, 1, 256, head_count=4, kv_head_count=1)
    q[..., 0], k[..., 0] = 1e12, 0
    check_fp8_pages(q, k, v)


def check_fp8_pages(q, k, v):
    k, v = (x.astype(jnp.float8_e4m3fn) for x in (k, v))
    pages = (x.reshape(16, 16, 1, -1) for x in (k, v))
    actual = run_kernels(
        functools.partial(jf.paged_attention, causal=False), q, *pages, np.arange(16)[None], np.array([256])
    )
    exact = jit_on_cpu(jax.nn.dot_product_attention)(*(x.astype(np.float32) for x in (q, k, v)))
    assert compute_relative_error(actual, exact) < 0.004


LONG_LENGTH = 2**20 if jax.default_backend() == "gpu" else 2**14


def assert_ones(x):
    np.testing.assert_allclose(np.asarray(x, np.float32), 1, rtol=2**-11)


@needs_kernels
def test_long_unsplit_row_sums_to_one():
    q, k, _ = sample_qkv(1, 64, LONG_LENGTH, head_count=1, kv_head_count=1, dtype=jnp.float16)
    assert any(list_constants("promotion_length", attend_varlen, q, k, k))
    assert_ones(run_kernels(attend_varlen, q, k, np.ones_like(k)))


@needs_kernels
def test_long_column_gradient_sums_to_one():
    """Each of the 64 keys gets 1/64 of every cotangent, which add up to 64."""
    q, k, v = sample_qkv(1, LONG_LENGTH, 64, head_count=1, kv_head_count=1, dtype=jnp.float16)
    attend = make_vjp_function(lambda v, q: jf.attention(q, 0 * k + k[:, :1], v), 1)
    cotangent = (np.random.default_rng(0).uniform(0.5, 1.5, q.shape) * 2**-4).astype(jnp.float16)
    assert any(list_constants("promotion_length", attend, cotangent, v, q))
    dv = run_kernels(attend, cotangent, v, q)[1]
    assert_ones(np.asarray(dv, np.float64) * 64 / cotangent.sum(1, np.float64, keepdims=True))


@needs_kernels
@pytest.mark.parametrize(("q_length", "is_mla"), [(1, False), (40, False), (1, True), (40, True)])
def test_long_paged_row_sums_to_one(q_length, is_mla):
    """With `deterministic`, a prefill is never split. All of the table's entries name the same four pages."""
    batch_size = 132 if is_mla and q_length == 1 and LONG_LENGTH > 2**14 else 1
    q, k = (
        sample_normal(0, batch_size, q_length, 1, 64, dtype=jnp.float16),
        sample_normal(1, 4, 64, 1, 64, dtype=jnp.float16),
    )
    paging = (
        np.arange(batch_size * LONG_LENGTH // 64).reshape(batch_size, -1) % 4,
        np.full(batch_size, LONG_LENGTH),
    )

    def attend(q, k):
        if not is_mla:
            return jf.paged_attention(q, k, jnp.ones_like(k), *paging, deterministic=True)
        latents = jnp.ones((4, 64, 512), k.dtype)
        return jf.mla_attention(
            jnp.zeros((*q.shape[:3], 512), q.dtype), q, latents, k[:, :, 0], *paging, scale=0.1
        )

    assert any(list_constants("promotion_length", attend, q, k))
    assert_ones(run_kernels(attend, q, k))


@needs_kernels
def test_promoted_sums_are_rescaled():
    """Keys are processed from last to first, and the row maximum rises after each promotion."""
    q, k, v = sample_qkv(1, 64, 9000, head_count=1, kv_head_count=1, dtype=jnp.float16)
    q[..., 0], k[0, :, 0, 0] = 8, np.repeat([15, 14, 0], 3000)
    v += np.repeat([0, 2, 9], 3000).astype(v.dtype)[:, None, None]
    assert any(list_constants("promotion_length", attend_varlen, q, k, v))
    exact = jit_on_cpu(jax.nn.dot_product_attention)(*(x.astype(np.float32) for x in (q, k, v)))
    assert compute_relative_error(run_kernels(attend_varlen, q, k, v), exact) < 2**-10
