"""Every score and mask option against the reference, with the gradients of its arrays."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from jax_flash._attention.api import run_attention
from jax_flash._attention.configs import ForwardConfig
from jax_flash._attention.heuristics import get_arch_spec
from jax_flash._attention.heuristics.backward import select_backward_config
from tests import reference
from tests.assertions import assert_accurate, assert_same, compute_relative_error
from tests.harness import (
    DEVICE,
    get_training_problem,
    jit_on_cpu,
    list_constants,
    make_vjp_function,
    needs_kernels,
    run_kernels,
)
from tests.inputs import sample_normal, sample_qkv

B, T, S, H = 2, 150, 301, 4


def sample_floats(seed, *shape):
    return sample_normal(seed, *shape, dtype=np.float32)


def sample_segment_ids(seed, length, mean=60, batch_size=B):
    """Return contiguous segments whose ids are not sorted."""
    rng = np.random.default_rng(seed)
    return rng.permutation(1000)[(rng.random((batch_size, length)) < 1 / mean).cumsum(1)] * 7919 - 3_000_000


def get_dropout_weights(shape, rate, key):
    """Return `[B, T, H, S]`: the output of the XLA fallback for equal scores and one-hot values."""
    batch_size, q_length, head_count, kv_length = shape
    q, k = (
        np.zeros((batch_size, q_length, head_count, 1), np.float32),
        np.zeros((batch_size, kv_length, 1, 1), np.float32),
    )
    attend = jit_on_cpu(lambda q, k, v, key: jf.attention(q, k, v, dropout_rate=rate, dropout_key=key))
    values = np.broadcast_to(
        np.eye(kv_length, dtype=np.float32)[None, :, None], (batch_size, kv_length, 1, kv_length)
    )
    parts = [attend(q, k, values[..., start : start + 256], key) for start in range(0, kv_length, 256)]
    return (np.concatenate(parts, -1) > 0) / np.float32(1 - rate)


def check_options(options, trained=None, operands=None, attend=jf.attention):
    """`options(trained)` gives the keyword arguments, and `trained` holds the arrays that get gradients."""
    operands, trained = operands or sample_qkv(B, T, S, H), trained or {}
    (batch_size, q_length, head_count, _), inputs = operands[0].shape, options(trained)
    shape = batch_size, q_length, head_count, operands[1].shape[1]
    weights = (
        get_dropout_weights(shape, inputs["dropout_rate"], inputs["dropout_key"])
        if "dropout_rate" in inputs
        else 1
    )
    # The errors of two gradients with four entries cannot be compared, so small ones get many cotangents.
    sample_count = 12 if any(x.size < 32 for x in trained.values()) else 1
    cotangents = (
        sample_normal(3, sample_count, *shape[:3], operands[2].shape[3], dtype=operands[0].dtype),
        sample_floats(4, sample_count, *shape[:3]),
    )

    def run_both_passes(attend, q, k, v, trained, cotangents, weights):
        (out, lse), pullback = jax.vjp(lambda *xs: attend(*xs[:3], options(xs[3]), weights), q, k, v, trained)
        dq, dk, dv, rest = jax.lax.map(pullback, (cotangents[0].astype(out.dtype), cotangents[1]))
        return {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv, **rest}

    run_library = functools.partial(
        run_both_passes, lambda q, k, v, options, _: attend(q, k, v, **options, return_lse=True)
    )
    actual, run_reference = (
        run_kernels(run_library, *operands, trained, cotangents, 0),
        jit_on_cpu(functools.partial(run_both_passes, reference.attention)),
    )
    exact, low_precision = (
        run_reference(*(x.astype(t) for x in operands), trained, cotangents, weights)
        for t in (np.float32, operands[0].dtype)
    )
    for name in exact:
        assert_accurate(name, actual[name], exact[name], low_precision[name])
    assert all(actual[name].dtype == x.dtype for name, x in trained.items())
    return actual


MASK = np.random.default_rng(0).random((B, 1, T, S)) < np.repeat([0.0, 0.5, 1.0], 128)[:S]
TRAINED = {
    "alibi_slopes": np.linspace(0.002, 0.05, H, dtype=np.float32),
    "bias": sample_floats(5, 1, H, T, S),
    "sinks": 4 + sample_floats(6, H),
    "score_mod": sample_floats(7, H, 41),
}
FIXED = {
    "causal": {"causal": True},
    "segment_ids": {"segment_ids": (sample_segment_ids(0, S)[:, -T:], sample_segment_ids(0, S))},
    "mask": {"mask": MASK},
    "mask_mod": {"mask_mod": lambda b, h, p, j: (j // 70 + h + b) % 3 != p // 90 % 3},
    "softcap": {"softcap": 1.5},
    "dropout": {"dropout_rate": 0.25, "dropout_key": np.array([1, 2], np.uint32)},
}


def combine_options(names, **other_options):
    def options(trained):
        arrays = {name: jf.mods.relative_bias(x) if name == "score_mod" else x for name, x in trained.items()}
        return functools.reduce(
            dict.__or__, (FIXED[name] for name in names if name in FIXED), arrays | other_options
        )

    return options, {name: TRAINED[name] for name in names if name in TRAINED}


# Any two options meet in at least one of these, which needs far fewer kernels than a test for each pair.
OPTION_SETS = [
    ("causal", "segment_ids", "mask", "mask_mod", "sinks"),
    ("causal", "softcap", "alibi_slopes", "bias", "score_mod", "dropout"),
    ("segment_ids", "softcap", "alibi_slopes", "sinks", "dropout"),
    ("mask", "mask_mod", "softcap", "alibi_slopes", "dropout"),
    ("segment_ids", "mask", "mask_mod", "bias", "score_mod", "sinks"),
]


def test_score_mod_with_search_and_conditional():
    """The mod is T5's bias, with a learned value for each bucket of distances."""
    edges = np.array([-64, -16, -4, 0, 1, 2, 4, 16, 64], np.int32)

    def options(trained):
        def add_bias(score, b, h, p, j):
            biased = score + trained["table"][h, jnp.searchsorted(edges, p - j)]
            return jax.lax.cond(biased > 1, jnp.sqrt, lambda x: x, biased)

        return {"score_mod": add_bias}

    check_options(options, {"table": sample_floats(0, H, len(edges) + 1)})


def test_every_pair_is_covered():
    covered = {frozenset(pair) for names in OPTION_SETS for pair in itertools.combinations(names, 2)}
    assert covered == set(map(frozenset, itertools.combinations([*FIXED, *TRAINED], 2)))


@pytest.mark.parametrize("names", [*((name,) for name in [*FIXED, *TRAINED][1:]), *OPTION_SETS], ids="+".join)
@pytest.mark.kernel_sweep(fallback_count=4)
def test_option_combinations(names):
    check_options(*combine_options(names))


@pytest.mark.parametrize(("head_dim", "dtype"), [(128, jnp.float16), (256, jnp.bfloat16)])
@pytest.mark.kernel_sweep(fallback_count=1)
def test_all_options(head_dim, dtype):
    bounds = {
        "window": (200, 0),
        "q_offset": np.array([151, 90]),
        "kv_lengths": np.array([301, 222]),
        "deterministic": head_dim == 128,
    }
    check_options(
        *combine_options([*FIXED, *TRAINED], **bounds), sample_qkv(B, T, S, H, head_dim=head_dim, dtype=dtype)
    )


@pytest.mark.parametrize("shape", [(B, 1, T, S), (1, 1, 1, S), (B, H, T, 1)], ids=str)
def test_broadcasting(shape):
    bias = sample_normal(5, *shape)
    bias[..., 1::7] = -np.inf
    check_options(lambda x: x | {"mask": MASK[:, :, :1]}, {"bias": bias})


@pytest.mark.parametrize(
    ("head_dim", "dtype", "other_options"),
    [
        (32, jnp.bfloat16, {}),
        (64, np.float32, {"softcap": 9.0}),
        (128, jnp.bfloat16, {}),
        (128, np.float32, {"segment_ids": (sample_segment_ids(0, 304)[:, -T:], sample_segment_ids(0, 304))}),
    ],
)
@pytest.mark.kernel_sweep(fallback_count=1)
def test_bias_loaded_by_tma(head_dim, dtype, other_options):
    """The rows of the bias are multiples of 16 bytes, and the window starts at an unaligned key."""
    bounds = {"window": (101, 30), "q_offset": np.array([154, 77]), "kv_lengths": np.array([304, 203])}
    bias, operands = sample_normal(5, B, H, T, 304, dtype=dtype), sample_qkv(B, T, 304, H, head_dim=head_dim)
    if DEVICE.backend_name == "sm90":
        assert all(
            list_constants(
                "bias_stage_count",
                functools.partial(jf.attention, bias=bias, **bounds, **other_options),
                *operands,
            )
        )
    check_options(lambda x: x | bounds | other_options, {"bias": bias}, operands)


def test_bias_in_padding_is_ignored():
    operands, lengths, bias = sample_qkv(B, T, S, H), np.array([T, 70]), sample_floats(5, B, 1, T, S)
    attend = make_vjp_function(
        lambda q, k, v, bias: jf.attention(q, k, v, bias=bias, q_lengths=lengths, kv_lengths=lengths), 4
    )
    poisoned = bias.copy()
    poisoned[1, :, 70:] = poisoned[1, ..., 70:] = np.nan
    assert_same(*(run_kernels(attend, operands[0], *operands, x) for x in (poisoned, bias)))


@pytest.mark.parametrize("level", [-1e9, np.finfo(np.float32).min])
def test_huge_negative_bias_matches_mask(level):
    operands, mask = sample_qkv(B, T, S, H), np.arange(S)[None, None, None] < 100
    attend = make_vjp_function(lambda q, k, v, bias: jf.attention(q, k, v, bias=bias), 3)
    results = [
        run_kernels(attend, operands[0], *operands, np.where(mask, 0, x).astype(np.float32))
        for x in (level, -np.inf)
    ]
    assert_same(*results)


def test_softcap_parameter_gradients_use_fp32_output():
    """These gradients sum whole rows of the score gradient, which cancel."""
    options, trained = combine_options(["causal", "softcap", "alibi_slopes", "score_mod"])
    operands = sample_qkv(B, T, S, H)

    def gradients(q, k, v, d_out):
        return jax.vjp(lambda arrays: jf.attention(q, k, v, **options(arrays)), trained)[1](d_out)[0]

    arguments = *operands, sample_normal(3, *operands[0].shape)
    actual, exact = (
        run_kernels(gradients, *arguments),
        jit_on_cpu(gradients)(*(x.astype(np.float32) for x in arguments)),
    )
    for name in trained:
        assert compute_relative_error(actual[name], exact[name]) < 2**-10, name


def test_extreme_sinks_and_caps():
    check_options(
        lambda x: x | {"softcap": 1.5, "scale": 9.0}, {"sinks": np.array([50, -50, -np.inf, 0], np.float32)}
    )


def limit_window_by_head(b, h, p, j):
    return (j <= p) & (p - j < 16 * (h + 1))


@pytest.mark.parametrize("is_dense", [False, True], ids=["mask_mod", "mask"])
def test_mask_varies_by_head_with_one_kv_head(is_dense):
    q, k, v = sample_qkv(1, 256, head_count=4, kv_head_count=1)
    mask = limit_window_by_head(*np.ogrid[:1, :4, :256, :256])
    options = {"mask": mask} if is_dense else {"mask_mod": limit_window_by_head}
    lse = check_options(lambda _: options, operands=[np.zeros_like(q), k, v])["lse"]
    np.testing.assert_allclose(np.exp(lse[0, -1]), [16, 32, 48, 64], rtol=1e-5)


def check_config(options, operands, packed_head_count, select_tiling, **backward_changes):
    problem = get_training_problem(*operands, **options)
    tiling = select_tiling(get_arch_spec(DEVICE).list_tilings(problem))
    attend = functools.partial(
        run_attention,
        forward_config=ForwardConfig(tiling, packed_head_count, batch_heads_per_section=1),
        backward_config=dataclasses.replace(select_backward_config(problem, DEVICE), **backward_changes),
    )
    check_options(lambda _: options, operands=operands, attend=attend)


@needs_kernels
def test_mask_varies_by_head_when_all_heads_share_a_tile():
    operands = sample_qkv(1, 256, head_count=4, kv_head_count=1)
    check_config(
        {"mask_mod": limit_window_by_head}, operands, 4, lambda tilings: tilings[0], heads_per_split=4
    )


def test_segment_ids_in_any_order():
    ids = [np.random.default_rng(n).integers(-2, 3, (B, n)) * 2**29 for n in (T, S)]
    check_options(lambda _: {"segment_ids": tuple(ids)})


def test_score_mod_nan_at_masked_positions_is_ignored():
    check_options(
        lambda _: {"causal": True, "score_mod": lambda s, b, h, p, j: s - jnp.log1p((p - j).astype(s.dtype))}
    )


@needs_kernels
@pytest.mark.parametrize("deterministic", [False, True])
def test_block_sparse_multi_word_multi_wave(deterministic):
    def select_tallest(tilings):
        return max(tilings, key=lambda x: (x.subtile_count, -x.block_keys))

    blocks = np.random.default_rng(0).random((1, 4, 25, 25)) < 0.15
    options = {"mask_mod": jf.mods.block_sparse(blocks, 100), "deterministic": deterministic}
    operands = sample_qkv(1, 2500, head_count=4, kv_head_count=1, head_dim=128, value_dim=16)
    check_config(options, operands, 2, select_tallest, heads_per_split=2, heads_outermost=deterministic)


@needs_kernels
def test_deterministic_gradients_repeat_bit_for_bit():
    def attend(q, k, v, table, bias):
        options = {
            "segment_ids": sample_segment_ids(0, 2048, 900),
            "score_mod": jf.mods.relative_bias(table),
            "bias": bias,
        }
        return jf.attention(q, k, v, **options, deterministic=True)

    operands = sample_qkv(B, 2048, head_count=8)
    arguments = jax.device_put(
        [operands[0], *operands, sample_floats(0, 8, 41), sample_floats(1, 1, 1, 1, 2048)]
    )
    step = jax.jit(make_vjp_function(attend, 5))
    first = jax.device_get(step(*arguments))
    assert all(np.array_equal(x, y) for _ in range(10) for x, y in zip(first, step(*arguments), strict=True))


def test_dropout_rate_and_key_independence():
    first, second = (get_dropout_weights((2, 200, 3, 256), 0.25, jax.random.key(n)) > 0 for n in range(2))
    assert abs(first.mean() - 0.75) < 0.004
    for other in second, *(np.roll(first, 1, axis) for axis in range(4)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01


def test_vmap_over_captured_arrays():
    q, k, v = sample_qkv(B, T, S, H)

    def attend(table, length):
        return jf.attention(
            q, k, v, score_mod=jf.mods.relative_bias(table), mask_mod=jf.mods.prefix_lm(length)
        )

    run_example, tables, lengths = (
        jax.jit(functools.partial(make_vjp_function(attend, 1), q)),
        sample_floats(0, 3, H, 41),
        np.array([5, 250, 200]),
    )
    examples = [run_example(*pair) for pair in zip(tables, lengths, strict=True)]
    assert_same(
        run_kernels(jax.vmap(run_example), tables, lengths),
        [np.stack(x) for x in zip(*examples, strict=True)],
    )


@pytest.mark.parametrize("is_sorted", [True, False])
def test_segment_bounds_keep_all_matching_ids(is_sorted):
    """Each token's value is its id, and `lse` counts the tokens with the same id."""
    ids = np.arange(40_000) // 700
    ids[-5:] = ids[-5:] if is_sorted else ids[30_000]
    x, values = np.zeros((len(ids), 1, 8), jnp.bfloat16), ids[:, None, None].astype(jnp.bfloat16)
    out, lse = run_kernels(
        lambda x, v, ids: jf.attention(x, x, v, segment_ids=ids, return_lse=True), x, values, ids
    )
    np.testing.assert_allclose(np.exp(lse[:, 0]), np.bincount(ids)[ids], rtol=1e-4)
    assert_same(out, values)


@pytest.mark.parametrize(
    ("head_dim", "block", "kv_length", "is_varlen"),
    [
        (128, (1, None, 1, None), S, False),
        (256, (None,) * 4, S, False),
        *((72, (1, None, 1, None), 100_000, x) for x in (False, True)),
    ],
)
@pytest.mark.kernel_sweep(fallback_count=1)
def test_fp8(head_dim, block, kv_length, is_varlen):
    """Key 7 has a tenth of the probability of the last query's first head.

    With many keys, `attention` uses split-KV, and `varlen_attention` the FP8 kernel.
    """
    q, k, v = sample_qkv(
        B, 9 if kv_length > S else T, kv_length, head_count=4, head_dim=head_dim, dtype=np.float32
    )
    q *= np.array([1, 0.5, 2, 0.25], np.float32)[:, None]
    k[:, 7, 0], v = q[:, -1, 0] * np.log(kv_length / 9) / head_dim**0.5, v + 1
    operands = [jit_on_cpu(functools.partial(jf.quantize, block=block))(x) for x in (q, k, v)]
    attend = functools.partial(jf.attention, causal=True, return_lse=True)
    if is_varlen:
        offsets = {"cu_seqlens_q": [0, q.shape[1]], "cu_seqlens_kv": [0, kv_length]}
        attend = jax.vmap(functools.partial(jf.varlen_attention, **offsets, **attend.keywords))
    actual = run_kernels(attend, *jax.device_get(operands))
    dequantized, mask = (
        [np.asarray(jf.dequantize(x)) for x in operands],
        reference.compute_mask(B, q.shape[1], kv_length, causal=True),
    )
    exact, low_precision = (
        jit_on_cpu(functools.partial(reference.masked_attention, probability_bits=bits))(
            *(x.astype(t) for x in dequantized), mask, head_dim**-0.5
        )
        for t, bits in ((np.float32, None), (jnp.bfloat16, 3))
    )
    assert actual[0].dtype == jnp.bfloat16
    for name, *results in zip(("out", "lse"), actual, exact, low_precision, strict=True):
        assert_accurate(name, *results)
    # The values' mean is 1, so coarse sums would show as a loss that does not average out.
    # The mean of v is 1, so a low-precision accumulator would show as a bias.


def test_fp8_has_no_gradient():
    x = jnp.ones((8, 1, 16), jnp.float8_e4m3fn)
    with pytest.raises(TypeError, match="FP8 has no gradient"):
        jax.grad(lambda sinks: jf.attention(x, x, x, sinks=sinks).sum())(jnp.zeros(1))


def test_merge_attention_matches_full_attention():
    def attend_whole(q, k, v, sinks):
        return jf.attention(q, k, v, causal=True, q_offset=-9, sinks=sinks)

    def attend_merged(q, k, v, sinks):
        chunks = (slice(0, 100), -9, sinks), (slice(100, None), -109, None)
        parts = [
            jf.attention(q, k[:, s], v[:, s], causal=True, q_offset=n, sinks=x, return_lse=True)
            for s, n, x in chunks
        ]
        return jf.merge_attention(*zip(*parts, strict=True))[0]

    operands = sample_qkv(dtype=np.float32)
    for sinks in sample_floats(0, 4), None:
        assert_same(
            *(
                jit_on_cpu(make_vjp_function(f, 3))(operands[0], *operands, sinks)
                for f in (attend_merged, attend_whole)
            )
        )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": np.ones((T, S), bool)}, ValueError, r"mask must be \[B, H, T, S\]"),
        ({"mask": np.ones((1, 1, T, S), np.float32)}, TypeError, "mask must be boolean"),
        ({"bias": np.ones((1, 3, T, S), np.float32)}, ValueError, "bias must be"),
        ({"segment_ids": np.zeros((B, T), int)}, ValueError, "segment_ids must have shape"),
        ({"sinks": np.ones(3, np.float32)}, ValueError, "each of the 4 heads"),
        ({"softcap": -1.0}, ValueError, "softcap must be at least 0"),
        ({"dropout_rate": 0.1}, ValueError, "needs a dropout_key"),
        ({"dropout_rate": 1.0}, ValueError, "below 1"),
        ({"mask_mod": lambda b, h, p, j: p - j}, TypeError, "must return a bool"),
        ({"mask_mod": lambda b, h, p, j: jnp.stack([p, j]) > 0}, ValueError, "must return one scalar"),
        ({"score_mod": lambda s, *_: jnp.sort(jnp.stack([s, -s]))[0]}, ValueError, "score_mod uses `sort`"),
        ({"score_mod": lambda s, *_: s.astype(jnp.float8_e4m3fn)}, ValueError, "type on float8_e4m3fn`"),
        ({"mask_mod": lambda b, h, *_: jnp.ones(H, jnp.int4)[h] > 0}, ValueError, "on int4`"),
        ({"mask_mod": lambda b, *_: jax.random.bernoulli(jax.random.key(b))}, ValueError, "mask_mod uses"),
    ],
)
def test_invalid_options_raise(options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(functools.partial(jf.attention, **options), *sample_qkv(B, T, S, H))
