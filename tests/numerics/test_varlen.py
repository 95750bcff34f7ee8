"""`varlen_attention` against attention on each sequence."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from tests import reference
from tests.assertions import assert_accurate, assert_same
from tests.harness import (
    jit_on_cpu,
    make_vjp_function,
    run_kernels,
)
from tests.inputs import sample_normal, sample_qkv
from tests.numerics.test_attention_options import TRAINED, H, S, sample_floats, sample_segment_ids


@pytest.mark.parametrize("kv_offsets", [None, [0, 150, 160, 160, 290]], ids=["self", "cross"])
def test_varlen_matches_per_sequence_attention(kv_offsets):
    q_offsets = np.array([0, 131, 131, 140, 280])
    offsets = q_offsets, q_offsets if kv_offsets is None else np.array(kv_offsets)
    q, k, v = (x[0] for x in sample_qkv(1, 300))
    d_out, table = sample_normal(3, *q.shape), sample_floats(0, 4, 4, 300)

    def options(sequence=None):
        def mod(s, b, h, p, j):
            return s + jnp.asarray(table)[b if sequence is None else sequence, h, j] * (p % 3)

        return {"causal": True, "window": (90, 0), "score_mod": mod}

    expected = [np.zeros_like(x) for x in (q, q, k, v)]
    for sequence, (rows, keys) in enumerate(
        zip(*(itertools.starmap(slice, itertools.pairwise(x)) for x in offsets), strict=True)
    ):
        expected_part = jit_on_cpu(make_vjp_function(functools.partial(jf.attention, **options(sequence)), 3))
        for whole, part, index in zip(
            expected,
            expected_part(d_out[rows], q[rows], k[keys], v[keys]),
            (rows, rows, keys, keys),
            strict=True,
        ):
            whole[index] = part
    q[280:], d_out[280:], k[offsets[1][-1] :], v[offsets[1][-1] :] = np.nan, np.nan, np.nan, np.nan
    varlen = make_vjp_function(functools.partial(jf.varlen_attention, **options()), 3)
    assert_same(run_kernels(varlen, d_out, q, k, v, q_offsets, kv_offsets and np.array(kv_offsets)), expected)


@pytest.mark.parametrize("head_dim", [64, 256])
@pytest.mark.kernel_sweep(fallback_count=1)
def test_varlen_indexes_bias_and_mask_by_packed_offset(head_dim):
    offsets, (q, k, v) = np.array([0, 0, 9, 170, S]), sample_qkv(1, S, head_dim=head_dim)
    sequence = np.searchsorted(offsets, np.arange(S), "right")[None]
    arrays = sample_floats(5, 1, H, S, S), TRAINED["sinks"]
    mask, ids = np.random.default_rng(0).random((1, 1, S, S)) < 0.8, sample_segment_ids(0, S, batch_size=1)

    def varlen(q, k, v, bias, sinks):
        options = {"bias": bias[0], "mask": mask[0], "segment_ids": ids[0], "sinks": sinks}
        return jf.varlen_attention(q[0], k[0], v[0], offsets, **options)[None]

    def masked(q, k, v, bias, sinks):
        options = {"bias": bias, "mask": mask & (sequence[..., None] == sequence)[None], "sinks": sinks}
        return reference.attention(q, k, v, options | {"segment_ids": (ids, ids)})[0]

    actual = run_kernels(make_vjp_function(varlen, 4), q, q, k, v, *arrays)
    exact, low_precision = (
        jit_on_cpu(make_vjp_function(masked, 4))(q, *(x.astype(t) for x in (q, k, v)), *arrays)
        for t in (np.float32, q.dtype)
    )
    for results in zip(("out", "dq", "dk", "dv", "bias"), actual, exact, low_precision, strict=True):
        assert_accurate(*results)


@pytest.mark.parametrize("offsets", [([0, 0, 0, 1023], [0, 0, 1, 2046]), ([5], [9])], ids=str)
def test_varlen_with_empty_sequences(offsets):
    q, k, v = (x[0] for x in sample_qkv(1, 1023, 2046, head_count=1, kv_head_count=1))
    actual = run_kernels(
        make_vjp_function(functools.partial(jf.varlen_attention, causal=True), 3),
        q,
        q,
        k,
        v,
        *map(np.array, offsets),
    )
    expected_part = run_kernels(
        make_vjp_function(functools.partial(jf.attention, causal=True), 3), q, q, k[1:], v[1:]
    )
    expected = [
        np.pad(x, [(len(y) - len(x), 0), (0, 0), (0, 0)]) for x, y in zip(expected_part, actual, strict=True)
    ]
    assert_same(actual, expected if len(offsets[0]) > 1 else list(map(np.zeros_like, expected)))


def test_fp8_varlen_matches_per_sequence_attention():
    (q, k, v), offsets = sample_qkv(1, 700, head_dim=128, dtype=jnp.float8_e4m3fn), [0, 131, 131, 400, 700]
    attend = functools.partial(jf.attention, causal=True)
    expected_part = [
        run_kernels(attend, *(x[0, a:b] for x in (q, k, v))) for a, b in itertools.pairwise(offsets) if a < b
    ]
    assert_same(
        run_kernels(functools.partial(jf.varlen_attention, causal=True), q[0], k[0], v[0], np.array(offsets)),
        np.concatenate(expected_part),
    )
