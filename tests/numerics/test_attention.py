"""Both passes against the reference, on the inputs that break attention kernels."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from jax_flash._cuda.parameters import Buffer
from tests.assertions import assert_same, check_attention
from tests.harness import DEVICE, list_launches, make_attention_vjp, needs_kernels, run_kernels
from tests.inputs import sample_normal, sample_qkv

OPTIONS = {
    "scale": 0.3,
    "causal": True,
    "window": (70, 9),
    "q_offset": np.array([3, 120]),
    "q_lengths": np.array([150, 33]),
    "kv_lengths": np.array([129, 300]),
}


@pytest.mark.parametrize(
    "names",
    [names for count in (0, 1, 2, 6) for names in itertools.combinations(OPTIONS, count)],
    ids="+".join,
)
@pytest.mark.kernel_sweep(fallback_count=6)
def test_option_combinations(names):
    check_attention(*sample_qkv(q_length=200, kv_length=300), **{name: OPTIONS[name] for name in names})


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.kernel_sweep(fallback_count=1)
def test_traced_options(head_dim):
    check_attention(*sample_qkv(q_length=200, kv_length=300, head_dim=head_dim), **OPTIONS, traced=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("q_length", "kv_length", "head_dim"),
    [
        (1, 1, 64),
        (1, 1025, 128),
        (63, 65, 64),
        (64, 127, 128),
        (129, 64, 128),
        (704, 192, 64),
        (1025, 704, 128),
    ],
)
@pytest.mark.kernel_sweep(fallback_count=2)
def test_tile_tails(q_length, kv_length, head_dim, causal):
    check_attention(*sample_qkv(q_length=q_length, kv_length=kv_length, head_dim=head_dim), causal=causal)


@pytest.mark.parametrize(
    ("head_dim", "value_dim"),
    [
        *((d, d) for d in (8, 11, 32, 40, 72, 80, 96, 128, 160, 192, 256)),
        (192, 128),
        (8, 256),
        (256, 24),
        (64, 128),
    ],
)
@pytest.mark.kernel_sweep(fallback_count=2)
def test_head_dims(head_dim, value_dim):
    operands = sample_qkv(q_length=333, kv_length=420, head_dim=head_dim, value_dim=value_dim)
    check_attention(*operands, causal=True, kv_lengths=np.array([420, 290]))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.kernel_sweep(fallback_count=1)
def test_float16(head_dim):
    check_attention(*sample_qkv(q_length=300, head_dim=head_dim, dtype=jnp.float16), causal=True)


@pytest.mark.parametrize("q_length", [5, 260])
@pytest.mark.parametrize(("head_count", "kv_head_count"), [(3, 3), (6, 2), (7, 1), (32, 2), (71, 1)])
@pytest.mark.kernel_sweep(fallback_count=2)
def test_gqa_ratios(head_count, kv_head_count, q_length):
    check_attention(*sample_qkv(1, q_length, 260, head_count, kv_head_count), causal=True)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "q_offset": 0},
        {"causal": True, "q_offset": -150},
        {"window": (0, 0)},
        {"window": 17},
        {"window": (None, 40)},
        {"window": (130, -1)},
        {"window": (2**31 - 1, 5), "q_offset": 2**31 - 100},
        {"window": (5, 2**31 - 1), "q_offset": -(2**31) + 100},
    ],
    ids=str,
)
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.kernel_sweep(fallback_count=5)
def test_causal_alignment_and_windows(options, traced):
    check_attention(*sample_qkv(q_length=260, kv_length=390), **options, traced=traced)


@pytest.mark.parametrize("window", [1000, 2**31 - 1, 2**40])
def test_window_larger_than_sequence_matches_full_attention(window):
    operands = sample_qkv()
    assert_same(
        run_kernels(lambda *xs: jf.attention(*xs, window=window), *operands),
        run_kernels(jf.attention, *operands),
    )


@pytest.mark.parametrize(
    ("head_dim", "options"), [(64, {}), (128, {"causal": True}), (256, {"window": (300, 0)})]
)
@needs_kernels
def test_tile_count_exceeds_sm_count(head_dim, options):
    lengths = np.random.default_rng(0).integers(0, 641, 12)
    operands = sample_qkv(12, 640, head_count=6, kv_head_count=3, head_dim=head_dim)
    *_, launch = list_launches(functools.partial(jf.attention, **options), *operands)
    # A persistent kernel gets a tile counter only if it has more tiles than CTAs.
    assert launch.cta_count > DEVICE.sm_count or isinstance(launch.parameters["tile_counter"], Buffer)
    check_attention(*operands, q_lengths=lengths, kv_lengths=lengths, **options)


@pytest.mark.parametrize("causal", [False, True])
def test_empty_sequences(causal):
    lengths = {"q_lengths": np.array([0, 0, 1023, 9]), "kv_lengths": np.array([0, 1, 2045, 0])}
    check_attention(*sample_qkv(4, 1023, 2045, head_count=1, kv_head_count=1), **lengths, causal=causal)


def test_lengths_are_clamped():
    lengths = {"q_lengths": np.array([-5, 2**31 - 1]), "kv_lengths": np.array([2**31 - 1, 999])}
    check_attention(*sample_qkv(), **lengths, causal=True, traced=True)


@pytest.mark.parametrize(
    "shape", [{"batch_size": 0}, {"q_length": 0, "kv_length": 5}, {"kv_length": 0}], ids=str
)
def test_empty_arrays(shape):
    q, k, v = sample_qkv(**shape)
    attend = make_attention_vjp(lambda *xs: jf.attention(*xs, causal=True, return_lse=True))
    results = jax.jit(attend)(q, k, v, jnp.ones_like(q), jnp.ones(q.shape[:3]))
    assert (results.pop("lse") == -np.inf).all()
    for name, like in {"out": q, "dq": q, "dk": k, "dv": v}.items():
        np.testing.assert_array_equal(results[name], np.zeros_like(like), strict=True)


@pytest.mark.parametrize("offset", [-120, -110_000, 3_000])
def test_large_logit_offset(offset):
    q, k, v = sample_qkv()
    q[..., 0], k[..., 0] = 16, offset / 2
    actual = check_attention(q, k, v, causal=True)
    # Rounded scores make the low-precision reference useless here, so also compare with unshifted scores.
    k[..., 0] = 0
    # A float32 score near -110,000 is rounded to 2^-7, which changes its probability by as much.
    expected = np.asarray(jf.attention(q, k, v, causal=True), np.float32)
    np.testing.assert_allclose(
        np.asarray(actual["out"], np.float32), expected, atol=2**-6 * abs(expected).max()
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_softmax_with_increasing_row_max(dtype):
    q, k, v = sample_qkv(1, 8, 100_000, head_count=1, kv_head_count=1, dtype=dtype)
    q[..., 0], k[0, :, 0, 0] = 8, np.linspace(0, 60, 100_000)
    check_attention(q, k, v)


@pytest.mark.parametrize("scale", [0, -0.2])
def test_non_positive_scale(scale):
    check_attention(*sample_qkv(), scale=scale, causal=True)


def test_nan_is_isolated_per_sequence():
    q, k, v = sample_qkv(batch_size=3)
    attend = make_attention_vjp(lambda *xs: jf.attention(*xs, causal=True, return_lse=True))
    cotangents = sample_normal(3, *q.shape), sample_normal(4, *q.shape[:3])
    clean = run_kernels(attend, q, k, v, *cotangents)
    q[1], k[1], v[1] = np.nan, np.inf, np.nan
    corrupted = run_kernels(attend, q, k, v, *cotangents)
    assert np.isnan(np.asarray(corrupted["out"][1], np.float32)).all()
    assert_same(*jax.tree.map(lambda x: x[::2], (corrupted, clean)))


def test_unbatched_inputs():
    q, k, v = sample_qkv(batch_size=1)
    unbatched = run_kernels(lambda *xs: jf.attention(*xs, kv_lengths=90, return_lse=True), q[0], k[0], v[0])
    assert_same(unbatched, [x[0] for x in jf.attention(q, k, v, kv_lengths=[90], return_lse=True)])


@needs_kernels
def test_forward_is_deterministic():
    operands = sample_qkv(8, 1000, head_count=8)
    first, *others = (np.asarray(jf.attention(*operands, causal=True)) for _ in range(4))
    assert all(np.array_equal(first, other) for other in others)
