"""The 16-bit grouped GEMM and its gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from jax_flash._gemm.heuristics import get_arch_spec
from jax_flash._gemm.problem import GemmProblem
from tests import reference
from tests.assertions import assert_accurate, assert_same
from tests.harness import (
    DEVICE,
    ON_GPU,
    RUNS_KERNELS,
    jit_on_cpu,
    list_constants,
    make_vjp_function,
    needs_kernels,
    run_gemm_config,
    run_kernels,
)
from tests.inputs import sample_normal

run_reference = jit_on_cpu(make_vjp_function(reference.grouped_matmul, 2))


def check_matmul(
    multiply,
    groups,
    group_count,
    shape_k=72,
    shape_n=136,
    dtype=jnp.bfloat16,
    transpose_rhs=False,
    group_arguments=(),
):
    """`groups` gives each row's group. Rows in no group hold NaN, also in the cotangent."""
    lhs, rhs = (
        sample_normal(0, len(groups), shape_k, dtype=dtype),
        sample_normal(1, group_count, shape_k, shape_n, dtype=dtype),
    )
    cotangent = sample_normal(2, len(groups), shape_n, dtype=dtype)
    exact, low_precision = (
        run_reference(cotangent, lhs.astype(t), rhs.astype(t), groups) for t in (np.float32, dtype)
    )
    lhs, cotangent = (np.where(groups[:, None] < 0, np.nan, x).astype(dtype) for x in (lhs, cotangent))

    def to_stored_layout(x):
        return x.swapaxes(1, 2) if transpose_rhs else x

    multiply = functools.partial(multiply, transpose_rhs=transpose_rhs)
    out, d_lhs, d_rhs = map(
        np.asarray,
        run_kernels(make_vjp_function(multiply, 2), cotangent, lhs, to_stored_layout(rhs), *group_arguments),
    )
    for name, *results in zip(
        ("out", "d_lhs", "d_rhs"), (out, d_lhs, to_stored_layout(d_rhs)), exact, low_precision, strict=True
    ):
        assert_accurate(name, *results)
    assert not out[groups < 0].any() and not d_lhs[groups < 0].any()
    assert not d_rhs[~np.isin(np.arange(group_count), groups)].any()
    return out


def check_sizes(sizes, row_count, multiply=jf.grouped_matmul, **shape):
    groups = reference.get_row_groups(sizes, row_count)
    return check_matmul(multiply, groups, len(sizes), group_arguments=[np.array(sizes)], **shape)


@pytest.mark.parametrize(
    ("sizes", "row_count", "shape"),
    [
        ([1] * 32, 32, {}),
        ([0, 0, 9, 0, 0, 40, 0, 0, 1] * 2, 100, {"shape_k": 64, "shape_n": 43}),
        ([100, 29, 200], 329, {"shape_k": 96}),
        ([100, 29, 200], 329, {"shape_k": 13, "shape_n": 1}),
        ([0, 700, 0], 700, {}),
        ([3 * 192, 5 * 128, 193], 1409, {"shape_k": 200, "shape_n": 384}),
        ([50, 20, 7], 329, {}),
        ([0, 0, 0], 329, {}),
        ([200, -7, 2**31 - 1], 329, {}),
        (list(range(70)), 2415, {"shape_k": 8, "shape_n": 16}),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.kernel_sweep(fallback_count=5)
def test_group_sizes(sizes, row_count, shape):
    check_sizes(sizes, row_count, **shape)


@pytest.mark.parametrize(("dtype", "transpose_rhs"), [(jnp.bfloat16, True), (jnp.float16, False)])
def test_layouts_and_dtypes(dtype, transpose_rhs):
    check_sizes([100, 29, 190], 329, dtype=dtype, transpose_rhs=transpose_rhs)


def test_float32_output_has_no_intermediate_rounding():
    lhs, rhs, sizes = sample_normal(0, 329, 72), sample_normal(1, 3, 72, 136), np.array([100, 29, 190])
    out = run_kernels(functools.partial(jf.grouped_matmul, out_dtype=jnp.float32), lhs, rhs, sizes)
    operands_fp32 = lhs.astype(np.float32), rhs.astype(np.float32)
    assert_same(
        out, jit_on_cpu(reference.grouped_matmul)(*operands_fp32, reference.get_row_groups(sizes, 329))
    )


@needs_kernels
@pytest.mark.parametrize(
    "config",
    get_arch_spec(DEVICE).list_configs(GemmProblem((), 1, 1, 1, 1, is_k_grouped=True)),
    ids=lambda x: f"{x.block_m}x{x.cluster_size}",
)
def test_all_gemm_configs_multi_wave(config):
    multiply = functools.partial(run_gemm_config, config)
    check_sizes([2600, 0, 17, 530, 191, 1, 1000], 4400, multiply, shape_k=392, shape_n=2120)


@needs_kernels
@pytest.mark.parametrize("is_weight_gradient", [False, True], ids=["forward", "weight_gradient"])
def test_long_contraction_is_not_truncated(is_weight_gradient):
    """All terms are positive, so the truncation of the tensor cores' accumulators would add up."""
    length, rng = (2**20 if ON_GPU else 2**15) + 200, np.random.default_rng(0)
    a, b = (rng.uniform(2**-4, 2**-3, shape).astype(np.float16) for shape in [(40, length), (length, 16)])

    def multiply(a, b):
        if not is_weight_gradient:
            return jf.grouped_matmul(a, b[None], [len(a)])
        _, pullback = jax.vjp(
            lambda rhs: jf.grouped_matmul(a.T, rhs, [length]), jnp.zeros((1, 40, 16), a.dtype)
        )
        return pullback(b)[0][0]

    assert any(list_constants("promotion_length", multiply, a, b))
    exact = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_allclose(np.asarray(run_kernels(multiply, a, b), np.float64), exact, rtol=1.1 * 2**-11)


@pytest.mark.parametrize(
    "ids", [[2, -1, -1, 0, 0, 0, -1, 3], [-1, 7, 1, 1, -5, -1, -1, -1], [-1] * 8], ids=str
)
def test_group_ids(ids):
    ids = np.repeat(ids, 41)
    multiply = lambda lhs, rhs, ids, **options: jf.grouped_matmul(lhs, rhs, group_ids=ids, **options)  # noqa: E731
    check_matmul(multiply, np.where((ids >= 0) & (ids < 4), ids, -1), 4, group_arguments=[ids])


@pytest.mark.parametrize("form", ["group_sizes", "group_ids"])
def test_group_offset(form):
    sizes = np.array([40, 100, 0, 130, 50])
    ids = reference.get_row_groups(sizes, 329)

    def multiply(lhs, rhs, groups, offset, **options):
        return jf.grouped_matmul(lhs, rhs, **{form: groups}, group_offset=offset, **options)

    check_matmul(
        multiply,
        np.where((ids >= 1) & (ids < 4), ids - 1, -1),
        3,
        group_arguments=[sizes if form == "group_sizes" else ids, 1],
    )


@pytest.mark.parametrize(("expected_rows", "transpose_rhs"), [(None, False), (4, True)])
def test_masked(expected_rows, transpose_rhs):
    counts, capacity = np.array([0, 8, 150, 77, -3, 999]), 150

    def multiply(lhs, rhs, counts, **options):
        out = jf.masked_grouped_matmul(
            lhs.reshape(6, capacity, -1), rhs, counts, expected_rows=expected_rows, **options
        )
        return out.reshape(len(lhs), -1)

    groups = np.where(np.arange(capacity) < counts[:, None], np.arange(6)[:, None], -1).ravel()
    check_matmul(multiply, groups, 6, group_arguments=[counts], transpose_rhs=transpose_rhs)


def test_grouped_matmul_matches_ragged_dot():
    arguments = (
        sample_normal(2, 329, 136),
        sample_normal(0, 329, 72),
        sample_normal(1, 3, 72, 136),
        np.array([100, 29, 190], np.int32),
    )
    assert_same(
        run_kernels(make_vjp_function(jf.grouped_matmul, 2), *arguments),
        jit_on_cpu(make_vjp_function(jax.lax.ragged_dot, 2))(*arguments),
    )


def test_nan_is_isolated_per_group():
    lhs, rhs, sizes = sample_normal(0, 329, 72), sample_normal(1, 3, 72, 136), np.array([100, 29, 200])
    clean = np.asarray(jf.grouped_matmul(lhs, rhs, sizes))
    rhs[1] = np.nan
    others = reference.get_row_groups(sizes, 329) != 1
    np.testing.assert_array_equal(np.asarray(jf.grouped_matmul(lhs, rhs, sizes))[others], clean[others])


@pytest.mark.parametrize(
    ("row_count", "groups", "shape_k", "shape_n"), [(0, 2, 8, 8), (5, 0, 8, 8), (5, 2, 0, 8), (5, 2, 8, 0)]
)
def test_empty_arrays(row_count, groups, shape_k, shape_n):
    arrays = (
        sample_normal(2, row_count, shape_n),
        sample_normal(0, row_count, shape_k),
        sample_normal(1, groups, shape_k, shape_n),
    )
    results = jax.jit(make_vjp_function(jf.grouped_matmul, 2))(*arrays, np.ones(groups, int))
    assert_same(results, [np.zeros_like(x) for x in arrays])


@pytest.mark.parametrize("mapped", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)], ids=str)
def test_vmap(mapped):
    stacks = (
        sample_normal(0, 2, 329, 72),
        sample_normal(1, 2, 3, 72, 136),
        np.array([[100, 29, 190], [0, 300, 29]]),
    )
    run_example = jax.jit(
        functools.partial(make_vjp_function(jf.grouped_matmul, 2), sample_normal(2, 329, 136))
    )
    examples = [
        run_example(*(x[0 if axis is None else i] for x, axis in zip(stacks, mapped, strict=True)))
        for i in range(2)
    ]
    arguments = [x[0] if axis is None else x for x, axis in zip(stacks, mapped, strict=True)]
    assert_same(
        run_kernels(jax.vmap(run_example, mapped), *arguments),
        [np.stack(pair) for pair in zip(*examples, strict=True)],
    )


def test_sizes_whose_sum_would_overflow():
    sizes = np.full(40_000, 2**31 - 1)
    sizes[:39_998] = 0
    rhs = jnp.zeros((40_000, 8, 8), jnp.bfloat16).at[39_998].set(1)
    out = run_kernels(jf.grouped_matmul, jnp.ones((60_000, 8), jnp.bfloat16), rhs, sizes)
    assert (np.asarray(out) == 8).all()


@pytest.mark.skipif(RUNS_KERNELS, reason="about the XLA fallback")
def test_fallback_memory_independent_of_group_count():
    lhs, rhs = jax.ShapeDtypeStruct((8192, 256), np.float32), jax.ShapeDtypeStruct((128, 256, 16), np.float32)
    compiled = jax.jit(jf.grouped_matmul).lower(lhs, rhs, np.full(128, 64)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * lhs.size


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"lhs": np.ones((4, 9), np.float32)}, ValueError, r"lhs must be \[M, K\] and rhs \[G, K, N\]"),
        ({"transpose_rhs": True}, ValueError, r"rhs \[G, N, K\]"),
        ({"lhs": np.ones((4, 8), np.float16)}, TypeError, "same dtype"),
        ({"rhs": np.ones((2, 8, 3), np.int32)}, TypeError, "rhs must be bfloat16"),
        ({"group_sizes": None}, ValueError, "either group_sizes or group_ids"),
        ({"group_ids": [0] * 4}, ValueError, "either group_sizes or group_ids"),
        ({"group_sizes": [1, 1, 1]}, ValueError, r"group_sizes must have shape \(2,\)"),
        ({"group_sizes": [1.0, 1.0]}, TypeError, "group_sizes must hold integers"),
        ({"out_dtype": np.int8}, TypeError, "out_dtype must be"),
    ],
)
def test_invalid_arguments_raise(changes, error, message):
    valid = {"lhs": np.ones((4, 8), np.float32), "rhs": np.ones((2, 8, 3), np.float32), "group_sizes": [1, 3]}
    with pytest.raises(error, match=message):
        jf.grouped_matmul(**valid | changes)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("ids", "invalid_rows", "split_groups"),
    [([0, 1, 0, 1, 2], [2, 3], [0, 1]), ([0, -1, 0, 1, 2], [2], [0]), ([2, 2, -1, 0, 1], [], [])],
    ids=str,
)
def test_non_adjacent_group_ids_give_nan(ids, invalid_rows, split_groups, fp8):
    """The operands are small integers, so every other result is exact."""
    ids, lhs = np.array(ids), np.ones((5, 16), jnp.bfloat16)
    rhs = np.array([1, 2, 4], jnp.bfloat16)[:, None, None] * np.ones((16, 8), jnp.bfloat16)
    multiply = make_vjp_function(lambda lhs, rhs, ids: jf.grouped_matmul(lhs, rhs, group_ids=ids, fp8=fp8), 2)
    actual = run_kernels(multiply, lhs[:, :8], lhs, rhs, ids)
    expected = jit_on_cpu(make_vjp_function(reference.grouped_matmul, 2))(lhs[:, :8], lhs, rhs, ids)
    for x, y, invalid in zip(actual, expected, (invalid_rows, invalid_rows, split_groups), strict=True):
        y = np.array(y, np.float32)
        y[invalid] = np.nan
        np.testing.assert_array_equal(np.asarray(x, np.float32), y)
