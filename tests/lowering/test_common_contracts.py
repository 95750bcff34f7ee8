"""What holds for every function: integer dtypes, transformations, and invalid values on the device."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from jax_flash._core.jit_cache import jit_with_static_options
from tests.assertions import assert_same
from tests.harness import CUDA_GRAPHS, needs_gpu
from tests.inputs import sample_normal
from tests.operation_cases import CASE_NAMES, corrupt_arguments, make_case, make_mods_case

# `attention` itself is covered by test_transforms.py.
FUNCTIONS = "varlen", "paged", "mla-cp-async", "append", "grouped", "grouped-fp8", "masked", "moe"


def assert_identical(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(x, np.float32), np.asarray(y, np.float32))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_integer_dtypes_under_strict_promotion(name):
    case = make_case(name)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        jax.jit(case).lower(case.floats, [x.astype(np.int64) for x in case.integers])
    case = dataclasses.replace(case, has_gradient=False)
    expected = jax.jit(case)(case.floats, case.integers)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        for dtype in np.int64, np.uint32:
            assert_identical(jax.jit(case)(case.floats, [x.astype(dtype) for x in case.integers]), expected)
    assert_identical(
        jax.jit(lambda floats: case(floats, [x.tolist() for x in case.integers]))(case.floats), expected
    )


@pytest.mark.parametrize("name", ["dense-64", *FUNCTIONS])
def test_eager_matches_jit(name):
    case = make_case(name)
    case.has_gradient = False
    floats, integers = jax.device_put((case.floats, case.integers))
    for values in integers, [x // 2 for x in integers]:
        assert_identical(case(floats, values), jax.jit(case)(floats, values))


def test_eager_cache_key_includes_option_type():
    q = jnp.ones((8, 1, 8), jnp.bfloat16)
    jf.attention(q, q, q, causal=True)
    with pytest.raises(TypeError, match="causal must be True or False"):
        jf.attention(q, q, q, causal=1)


def test_eager_call_sees_changes_to_what_a_partial_mod_closes_over():
    x, limits = jnp.zeros((8, 1, 8), jnp.bfloat16), []
    mask_mod = jax.tree_util.Partial(lambda b, h, p, j: j < limits[-1])
    for limit in 2, 5:
        limits.append(limit)
        lse = jf.attention(x, x, x, mask_mod=mask_mod, return_lse=True)[1]
        np.testing.assert_allclose(np.exp(lse), limit, rtol=1e-5)


@pytest.mark.parametrize("transform", [jax.jacrev, jax.vmap])
def test_transformed_call_is_traced_once(transform):
    traces = []

    @jit_with_static_options
    def double_values(x, dtype):
        traces.append(dtype)
        return (2 * x).astype(dtype)

    for _ in range(3):
        transform(lambda x: double_values(x, jnp.bfloat16))(jnp.ones(4))
    assert traces == [jnp.bfloat16]


QUERIES, KEYS, POOLS = (
    sample_normal(seed, *shape) for seed, shape in enumerate([(1, 2, 1, 16), (1, 9, 1, 16), (4, 1, 9, 1, 16)])
)
EAGER_CALLS = {
    "q_offset": lambda q, k, pools, n: jf.attention(q, k, k, causal=True, q_offset=n),
    "q_offset-mod": lambda q, k, pools, n: jf.attention(q, k, k, mask_mod=jf.mods.chunked(2), q_offset=n),
    "kv_lengths": lambda q, k, pools, n: jf.attention(q, k, k, causal=True, kv_lengths=np.array([n])),
    "layer": lambda q, k, pools, n: jf.paged_attention(q, pools, pools, jnp.zeros((1, 1), int), [9], layer=n),
    "append-layer": lambda q, k, pools, n: jf.append_kv(
        pools, pools, q, q, jnp.zeros((1, 1), int), jnp.full(1, 2), layer=-n
    )[0],
}


@pytest.mark.parametrize("name", EAGER_CALLS)
def test_new_host_integers_do_not_recompile(name, caplog):
    call, operands = EAGER_CALLS[name], jax.device_put([QUERIES, KEYS, POOLS])
    with jax.log_compiles():
        call(*operands, 1)
        caplog.clear()
        results = {n: call(*operands, n) for n in (2, 3)}
        assert not [message for message in caplog.messages if "Compiling" in message]
        for n, result in results.items():
            assert_same(result, jax.jit(call, static_argnums=3)(*operands, n))
        assert [message for message in caplog.messages if "Compiling" in message]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_matches_checkpointed_map(name):
    """The first array and the integers are mapped, and the other operands are broadcast."""
    case = make_case(name)
    first, *rest = case.floats
    examples = np.stack([first, first[::-1]]), [np.stack([x, x // 2]) for x in case.integers]
    if name in ("paged", "mla-cp-async"):  # Their caches hold NaN wherever example 0 does not read.
        examples, rest = jax.tree.map(lambda x: np.where(x == x, x, x.dtype.type(0)), (examples, rest))
        examples[1][0] %= len(rest[-1])  # Their page tables hold invalid ids there.

    def run_example(example):
        return case([example[0], *rest], example[1])

    if name in ("append", "grouped-fp8"):  # halved ids would name a page or a group twice
        examples[1][0][1] = case.integers[0][::-1]
    mapped = jax.jit(jax.vmap(run_example))(examples)
    case.function = jax.checkpoint(case.function)
    assert_same(mapped, jax.jit(lambda xs: jax.lax.map(run_example, xs))(examples))


@pytest.mark.parametrize("name", CASE_NAMES)
@pytest.mark.kernel_sweep(fallback_count=0)
def test_invalid_inputs_do_not_affect_later_calls(name):
    """Each invalid call terminates, and the next valid call gives the same result as before."""
    case = make_case(name)
    step = jax.jit(case)
    before = step(case.floats, case.integers)
    for seed in range(3):
        jax.block_until_ready(step(*corrupt_arguments(case, np.random.default_rng(seed))))
    (assert_identical if case.is_deterministic else assert_same)(step(case.floats, case.integers), before)


def concatenate_ranges(*ranges):
    return np.r_[tuple(slice(*bounds) for bounds in ranges)]


EXTREME_VALUES = np.nan, np.inf, -np.inf, 3e38


@pytest.mark.parametrize("name", ["varlen", "varlen-fp8"])
@pytest.mark.parametrize(
    ("queries", "kv_length"),
    [([(3, 300)], [(0, 310)]), ([(0, 3), (300, 440), (690, 700)], [(310, 400), (777, 800)])],
    ids=["first", "middle-and-padding"],
)
@pytest.mark.kernel_sweep(fallback_count=2)
def test_varlen_nan_is_isolated_per_sequence(name, queries, kv_length):
    case = make_case(name)
    step, corrupt_rows = (
        jax.jit(case),
        [concatenate_ranges(*ranges) for ranges in (queries, queries, kv_length, kv_length)],
    )
    clean = step(case.floats, case.integers)
    for index, value in np.ndindex(3, len(EXTREME_VALUES)):
        floats = [x.copy() for x in case.floats]
        floats[index][corrupt_rows[1 + index], :, 5] = np.float32(EXTREME_VALUES[value])
        assert_identical(
            *(
                [np.delete(x, rows, 0) for x, rows in zip(results, corrupt_rows, strict=False)]
                for results in (step(floats, case.integers), clean)
            )
        )


@pytest.mark.parametrize("name", ["dense-64", "dense-256", "dense-fp8", "dense-split", "masked"])
@pytest.mark.kernel_sweep(fallback_count=2)
def test_nan_is_isolated_per_batch_element(name):
    case = make_case(name)
    step = jax.jit(case)
    clean = step(case.floats, case.integers)
    for index, value in np.ndindex(len(case.floats), len(EXTREME_VALUES)):
        floats = [x.copy() for x in case.floats]
        floats[index][0, ..., 5] = np.float32(EXTREME_VALUES[value])
        assert_identical(*([x[1:] for x in results] for results in (step(floats, case.integers), clean)))


@pytest.mark.parametrize("deterministic", [False, True])
def test_bias_gradient_is_isolated_per_batch_element(deterministic):
    case = make_mods_case(deterministic)
    case.floats[3] = np.concatenate([case.floats[3]] * 2)
    step = jax.jit(lambda floats: case(floats, case.integers)[4][1:])
    clean = step(case.floats)
    for value in EXTREME_VALUES:
        case.floats[2][0, ..., 5] = np.float32(value)
        assert_identical(step(case.floats), clean)


@pytest.mark.parametrize("name", ["paged", "paged-cp-async", "mla-cp-async"])
@pytest.mark.kernel_sweep(fallback_count=2)
def test_paged_nan_is_isolated_per_sequence(name):
    case = make_case(name)
    (table, lengths, offsets), step = case.integers, jax.jit(case)
    (clean,), rows = step(case.floats, case.integers), slice(offsets[1], offsets[2])
    pages = table[1, : -(-lengths[1] // case.floats[-1].shape[1])]
    floats, invalid_table = [x.copy() for x in case.floats], table.copy()
    floats[0][rows], floats[-2][pages], floats[-1][pages], invalid_table[1, 3] = (
        np.inf,
        np.nan,
        np.inf,
        2**31 - 1,
    )
    for arguments in (floats, case.integers), (case.floats, [invalid_table, lengths, offsets]):
        (out,) = step(*arguments)
        assert jnp.isnan(out[rows]).all()
        assert_identical([np.delete(out, rows, 0)], [np.delete(clean, rows, 0)])


def test_moe_nan_is_isolated_per_token():
    case = make_case("moe")
    step = jax.jit(case)
    clean = step(case.floats, case.integers)
    case.floats[0][0], case.floats[3][1] = np.nan, np.inf
    corrupted = step(case.floats, case.integers)
    assert_identical(*([results[n][2:] for n in (0, 1, 4)] for results in (corrupted, clean)))


@needs_gpu
@pytest.mark.no_buffer_poisoning
@pytest.mark.parametrize("name", ["dense-64", "mods", "paged", "grouped", "grouped-fp8", "moe"])
def test_operands_may_be_misaligned_slices(name):
    """XLA passes each slice in place, three elements past an aligned address."""
    case = make_case(name)
    padded = [np.concatenate([np.zeros(3, x.dtype), x.ravel(), np.zeros(5, x.dtype)]) for x in case.floats]

    def call_on_slices(padded):
        floats = [x[3:-5].reshape(like.shape) for x, like in zip(padded, case.floats, strict=True)]
        return case(floats, case.integers)

    expected = jax.jit(case)(case.floats, case.integers)
    assert_same(jax.jit(call_on_slices)(padded), expected)
    assert_same(jax.jit(call_on_slices, compiler_options=CUDA_GRAPHS)(padded), expected)
