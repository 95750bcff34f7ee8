"""Quantization and the FP8 grouped GEMM."""

import functools
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from jax_flash._gemm.heuristics import get_arch_spec
from jax_flash._gemm.problem import GemmConfig, GemmProblem
from tests import reference
from tests.assertions import assert_same, compute_relative_error
from tests.harness import DEVICE, jit_on_cpu, make_vjp_function, needs_kernels, run_gemm_config, run_kernels
from tests.inputs import sample_normal

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


def sample_uneven_scales(seed, *shape, dtype=jnp.bfloat16):
    """Magnitudes differ between rows and between blocks, so that a wrong scale changes the result."""
    rng = np.random.default_rng(seed)
    rows, blocks = (
        rng.uniform(0.3, 3, (*shape[:-1], 1)),
        rng.uniform(0.3, 3, (*shape[:-2], 1, -(-shape[-1] // 128))),
    )
    return (
        sample_normal(seed, *shape, dtype=np.float32) * rows * blocks.repeat(128, -1)[..., : shape[-1]]
    ).astype(dtype)


def list_blocks(shape, block):
    sizes = [n or size for n, size in zip(block, shape, strict=True)]
    for index in itertools.product(*(range(-(-size // n)) for n, size in zip(sizes, shape, strict=True))):
        yield index, tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, sizes, strict=True))


def quantize_with_reference(x, block):
    """Return the `Quantized` array and its dequantized values."""
    values, scales = reference.quantize(x, block)
    return jf.Quantized(values, scales, block), reference.dequantize(values, scales, block)


@pytest.mark.parametrize(
    ("shape", "block", "options"),
    [
        ((130, 300), (1, 128), {}),
        ((2, 3, 43), (1, 1, 128), {"power_of_two": True}),
        ((2, 200, 264), (1, 128, 128), {}),
        ((256, 128), (128, 128), {"power_of_two": True}),
        ((2, 9, 3, 16), (1, None, 1, None), {"dtype": E5M2}),
        ((50, 70), (16, 32), {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_quantize(shape, block, options, dtype):
    x = sample_uneven_scales(0, *shape, dtype=dtype)
    x[next(list_blocks(shape, block))[1]] = 0
    quantize = functools.partial(jf.quantize, block=block, **options)
    quantized = run_kernels(quantize, x) if block[-1] == 128 else jax.jit(quantize)(x)
    assert quantized.scale.dtype == (jnp.float8_e8m0fnu if options.get("power_of_two") else np.float32)
    dequantized, x, scales = (
        np.asarray(jf.dequantize(quantized)),
        x.astype(np.float32),
        np.asarray(quantized.scale, np.float32),
    )
    limits = jnp.finfo(options.get("dtype", E4M3))
    for index, block_slice in list_blocks(shape, block):
        min_scale = np.abs(x[block_slice]).max() / float(limits.max)
        assert not min_scale or 0.9999 * min_scale <= scales[index] <= min_scale * (
            2 if options.get("power_of_two") else 1.0001
        )
        half_ulp = (
            np.maximum(
                np.abs(x[block_slice]) * float(limits.eps), scales[index] * float(limits.smallest_subnormal)
            )
            / 2
        )
        assert (np.abs(dequantized[block_slice] - x[block_slice]) <= 1.001 * half_ulp).all()


def check_matmul(
    sizes, row_count, shape_k, shape_n, rhs_block, transpose_rhs=True, multiply=jf.grouped_matmul
):
    (lhs, dequantized_lhs), groups = (
        quantize_with_reference(sample_uneven_scales(0, row_count, shape_k), (1, 128)),
        reference.get_row_groups(sizes, row_count),
    )
    rhs, dequantized_rhs = quantize_with_reference(
        sample_uneven_scales(1, len(sizes), shape_n, shape_k), rhs_block
    )
    lhs.scale = np.where(groups[:, None] < 0, np.nan, lhs.scale)
    multiply = functools.partial(multiply, transpose_rhs=transpose_rhs)
    out = run_kernels(multiply, lhs, rhs if transpose_rhs else rhs.mT, np.array(sizes))
    exact = jit_on_cpu(reference.grouped_matmul)(dequantized_lhs, dequantized_rhs.swapaxes(1, 2), groups)
    assert_same(out, np.asarray(exact).astype(jnp.bfloat16))
    assert compute_relative_error(out, exact) < 2**-8
    assert not np.asarray(out)[groups < 0].any()


@pytest.mark.parametrize(
    ("rhs_block", "transpose_rhs"),
    [((1, 128, 128), True), ((1, 1, 128), True), ((1, 128, 128), False), ((1, None, None), True)],
)
def test_quantized_operands(rhs_block, transpose_rhs):
    check_matmul([101, 0, 30, 250], 390, 300, 267, rhs_block, transpose_rhs)


@needs_kernels
@pytest.mark.parametrize(
    "config",
    get_arch_spec(DEVICE).list_configs(GemmProblem((), 1, 1, 1, 1, fp8=True)),
    ids=lambda x: f"{x.block_m}x{x.cluster_size}",
)
def test_all_gemm_configs_multi_wave(config):
    multiply = functools.partial(run_gemm_config, config, fp8=True)
    check_matmul([2600, 0, 17, 530, 191], 3400, 896, 1096, (1, 128, 128), multiply=multiply)


@needs_kernels
def test_weight_gradient_of_many_empty_groups():
    """CTA 0 of a cluster passes each tile to CTA 1, and empty tiles let it run far ahead."""
    config = GemmConfig(128, cluster_size=2 if DEVICE.backend_name == "sm90" else 1)
    lhs, rhs = np.ones((128, 256), jnp.bfloat16), np.ones((128, 256, 256), jnp.bfloat16)
    sizes = np.zeros(128, int)
    sizes[70] = 128
    d_rhs = run_kernels(
        jax.grad(lambda rhs: run_gemm_config(config, lhs, rhs, sizes, fp8=True).astype(np.float32).sum()), rhs
    )
    np.testing.assert_array_equal(np.asarray(d_rhs, np.float32), sizes[:, None, None] * np.ones(rhs.shape))


def test_fp8_accumulation_error_at_large_k():
    (lhs, dequantized_lhs), (rhs, dequantized_rhs) = (
        quantize_with_reference(np.abs(sample_normal(seed, *shape, 16384)), block)
        for seed, shape, block in [(0, (8,), (1, 128)), (1, (1, 16), (1, 128, 128))]
    )
    out = run_kernels(
        functools.partial(jf.grouped_matmul, transpose_rhs=True, out_dtype=np.float32),
        lhs,
        rhs,
        np.array([8]),
    )
    assert compute_relative_error(out, dequantized_lhs.astype(np.float64) @ dequantized_rhs[0].T) < 1e-3


def test_masked_with_power_of_two_scales():
    lhs, rhs, counts = (
        sample_uneven_scales(0, 3, 70, 256),
        sample_uneven_scales(1, 3, 136, 256),
        np.array([70, 0, 8]),
    )
    lhs, rhs = (jf.quantize(x, (1, n, 128), power_of_two=True) for x, n in ((lhs, 1), (rhs, 128)))
    out = run_kernels(functools.partial(jf.masked_grouped_matmul, transpose_rhs=True), lhs, rhs, counts)
    exact = np.asarray(jf.dequantize(lhs)) @ np.asarray(jf.dequantize(rhs)).swapaxes(1, 2)
    assert_same(out, np.where(np.arange(70)[:, None] < counts[:, None, None], exact, 0).astype(jnp.bfloat16))


@pytest.mark.parametrize("transpose_rhs", [False, True])
def test_fp8_gradients_match_blockwise_reference(transpose_rhs):
    sizes, rows = np.array([301, 0, 30, 129]), 470
    groups, ends = reference.get_row_groups(sizes, rows), np.cumsum(sizes)
    lhs, rhs, cotangent = (
        sample_uneven_scales(0, rows, 200),
        sample_uneven_scales(1, 4, 200, 267),
        sample_uneven_scales(2, rows, 267),
    )

    def round_to_fp8(x, *block):
        return quantize_with_reference(x, block)[1]

    weights, run_reference = round_to_fp8(rhs, 1, 128, 128), jit_on_cpu(reference.grouped_matmul)
    d_rhs = np.zeros_like(weights)
    for group in np.flatnonzero(sizes):
        group_rows = slice(ends[group] - sizes[group], ends[group])
        d_rhs[group] = round_to_fp8(lhs[group_rows], 128, 1).T @ round_to_fp8(cotangent[group_rows], 128, 1)
    expected = (
        run_reference(round_to_fp8(lhs, 1, 128), weights, groups),
        run_reference(round_to_fp8(cotangent, 1, 128), weights.mT, groups),
        d_rhs,
    )

    lhs[groups < 0], cotangent[groups < 0] = np.nan, np.nan
    multiply = lambda lhs, rhs, sizes: jf.grouped_matmul(  # noqa: E731
        lhs, rhs.mT if transpose_rhs else rhs, sizes, transpose_rhs=transpose_rhs, fp8=True
    )
    results = run_kernels(make_vjp_function(multiply, 2), cotangent, lhs, rhs, sizes)
    # Far below FP8's own error of 4%. A tie may round either way, since the kernels multiply by 1 / scale.
    assert all(compute_relative_error(*pair) < 0.01 for pair in zip(results, expected, strict=True))
    assert not np.asarray(results[2][1]).any()


def test_blocks_of_zeros_give_zeros():
    zeros = [np.zeros(shape, jnp.bfloat16) for shape in [(470, 267), (470, 200), (4, 200, 267)]]
    assert_same(
        run_kernels(
            make_vjp_function(functools.partial(jf.grouped_matmul, fp8=True), 2),
            *zeros,
            np.array([301, 0, 30, 129]),
        ),
        zeros,
    )


def test_quantized_weights_pass_a_gradient_to_their_input():
    rhs, dequantized = quantize_with_reference(sample_uneven_scales(1, 2, 136, 256), (1, 128, 128))
    multiply = make_vjp_function(functools.partial(jf.grouped_matmul, transpose_rhs=True), 1)
    arguments = sample_normal(2, 90, 136), sample_normal(0, 90, 256)
    actual, exact = (
        multiply(*arguments, weights, np.array([50, 40]))
        for weights in (rhs, dequantized.astype(jnp.bfloat16))
    )
    assert all(compute_relative_error(*pair) < 0.05 for pair in zip(actual, exact, strict=True))


def test_quantized_under_vmap_and_scan():
    x = sample_uneven_scales(0, 3, 5, 200)
    quantized = jf.quantize(x, (1, 1, 128))
    assert_same(jf.dequantize(jax.vmap(lambda x: jf.quantize(x, (1, 128)))(x)), jf.dequantize(quantized))
    assert_same(jax.lax.map(jf.dequantize, quantized), jf.dequantize(quantized))


def test_implied_blocks_and_qwix_arrays():
    values, scale = jnp.full((4, 6), 2, E4M3), np.arange(8, dtype=np.float32).reshape(4, 2)
    assert_same(jf.dequantize(jf.Quantized(values, 0.5)), np.ones((4, 6), np.float32))
    assert_same(jf.dequantize(jf.Quantized(values, scale[:, :1])), 2 * scale[:, :1].repeat(6, 1))
    assert_same(
        jf.dequantize(types.SimpleNamespace(qvalue=values, scale=scale, zero_point=None)),
        2 * scale.repeat(3, 1),
    )


def test_invalid_arguments_raise():
    x, values = jnp.ones((4, 256)), jnp.ones((4, 256), E4M3)
    with pytest.raises(ValueError, match="Pass the block"):
        jf.Quantized(values, jnp.ones((4, 2)))
    with pytest.raises(TypeError, match="qvalue must be float8"):
        jf.Quantized(x, 1.0)
    with pytest.raises(ValueError, match="block must have"):
        jf.quantize(x, (128,))
    with pytest.raises(TypeError, match="quantize has no derivative"):
        jax.grad(lambda x: jf.dequantize(jf.quantize(x, (1, 128))).sum())(x)
    with pytest.raises(ValueError, match="lhs's blocks must span"):
        jf.grouped_matmul(jf.quantize(x, (1, 64)), jnp.ones((1, 256, 8)), [4])
    with pytest.raises(TypeError, match="Quantized operand has no gradient"):
        jax.grad(lambda s: jf.grouped_matmul(jf.Quantized(values, s), x.T[None], [4]).sum())(1.0)
