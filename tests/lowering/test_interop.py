"""The drop-ins for `jax.nn` and `jax.lax`, against the originals."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_flash as jf
from tests.assertions import assert_accurate, assert_same
from tests.harness import ON_GPU, jit_on_cpu, make_vjp_function, run_kernels
from tests.inputs import sample_normal, sample_qkv

B, T, S, H = 2, 70, 150, 4


def check_drop_in(drop_in, original, cotangent, *operands):
    """Compare both passes. `original` gives the exact result in float32, and the error bound in 16 bits."""
    actual = run_kernels(make_vjp_function(drop_in, len(operands)), cotangent, *operands)
    run_reference = jit_on_cpu(make_vjp_function(original, len(operands)))
    exact, low_precision = (
        run_reference(cotangent, *(x.astype(np.float32) for x in operands)),
        run_reference(cotangent, *operands),
    )
    for index, results in enumerate(zip(actual, exact, low_precision, strict=True)):
        assert results[0].dtype == results[2].dtype
        assert_accurate(f"result {index}", *results)


@pytest.mark.parametrize(
    ("drop_in", "original"),
    [(jf.dot_product_attention, jax.nn.dot_product_attention), (jf.ragged_dot, jax.lax.ragged_dot)],
)
def test_signatures(drop_in, original):
    parameters, original_parameters = (
        [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]
        for f in (drop_in, original)
    )
    assert (
        parameters[: len(original_parameters)] == original_parameters
    )  # Older JAX versions lack the last parameters.


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.2},
        {"local_window_size": 20},
        {"local_window_size": (2**31 - 1000, 7), "is_causal": True},
        {"local_window_size": (-1, 30)},
        {"query_seq_lengths": np.array([T, 9], np.int32), "is_causal": True},
        {"key_value_seq_lengths": np.array([1, 99], np.int32), "implementation": "xla"},
        {"mask": np.arange(S) % 3 > 0, "bias": np.arange(H * S).reshape(H, 1, S) % 4},
    ],
    ids=lambda options: "+".join(options),
)
def test_attention_options(options):
    operands = sample_qkv(B, T, S, H)
    functions = (
        functools.partial(f, **options) for f in (jf.dot_product_attention, jax.nn.dot_product_attention)
    )
    check_drop_in(*functions, operands[0], *operands)


def test_attention_without_a_batch_and_with_a_learned_bias():
    operands = [x[0] for x in sample_qkv(1, T, S, H)]
    check_drop_in(
        jf.dot_product_attention, jax.nn.dot_product_attention, operands[0], *operands, sample_normal(5, T, S)
    )


def test_residual_has_input_dtype_and_no_gradient():
    operands = sample_qkv(B, T, S, H)
    drop_in, original = (
        lambda *xs, f=f: f(*xs, is_causal=True, return_residual=True)[1]
        for f in (jf.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_same(run_kernels(drop_in, *operands), jit_on_cpu(original)(*operands))
    assert not jax.grad(lambda q: drop_in(q, *operands[1:]).sum())(operands[0]).any()


@pytest.mark.parametrize(
    "options", [{"local_window_size": (-5, 2)}, {"local_window_size": (-1, 9), "is_causal": True}]
)
def test_fully_masked_row_is_zero(options):
    assert not run_kernels(
        functools.partial(jf.dot_product_attention, **options), *sample_qkv(B, T, S, H)
    ).any()


@pytest.mark.filterwarnings("ignore:.*head dimension 320:jax_flash.SlowPathWarning")
def test_large_head_dim_fallback_matches_reference():
    operands = sample_qkv(1, 20, head_dim=320)
    assert_same(jf.dot_product_attention(*operands), jit_on_cpu(jax.nn.dot_product_attention)(*operands))


@pytest.mark.parametrize(
    "options", [{}, {"precision": "highest", "preferred_element_type": np.float32}], ids=str
)
def test_ragged_dot(options):
    sizes = np.array([90, 0, 1, 150], np.int32)
    functions = (
        functools.partial(f, group_sizes=sizes, **options) for f in (jf.ragged_dot, jax.lax.ragged_dot)
    )
    check_drop_in(
        *functions, sample_normal(0, 260, 43), sample_normal(1, 260, 72), sample_normal(2, 4, 72, 43)
    )


def test_ragged_dot_promotes_as_jax_does():
    operands = (
        sample_normal(0, 20, 8),
        sample_normal(1, 2, 8, 8, dtype=np.float32),
        np.array([5, 15], np.int32),
    )
    assert_same(*(jit_on_cpu(f)(*operands) for f in (jf.ragged_dot, jax.lax.ragged_dot)))


def test_ragged_dot_algorithm_presets():
    operands = sample_normal(0, 64, 16), sample_normal(1, 2, 16, 16), np.array([30, 34], np.int32)
    expected = run_kernels(jf.ragged_dot, *operands)
    for precision in "BF16_BF16_F32", jax.lax.DotAlgorithmPreset.BF16_BF16_F32:
        actual = run_kernels(functools.partial(jf.ragged_dot, precision=precision), *operands)
        np.testing.assert_array_equal(actual, expected)
    with pytest.warns(jf.SlowPathWarning, match="DotAlgorithm"):
        jax.eval_shape(functools.partial(jf.ragged_dot, precision="F16_F16_F32"), *operands)


def test_ragged_dot_integer_fallback():
    operands = np.arange(24).reshape(6, 4), np.arange(24).reshape(2, 4, 3), np.array([2, 4], np.int32)
    with pytest.warns(jf.SlowPathWarning, match="jax.lax.ragged_dot"):
        np.testing.assert_array_equal(
            jit_on_cpu(jf.ragged_dot)(*operands), jit_on_cpu(jax.lax.ragged_dot)(*operands)
        )


def test_ragged_dot_respects_out_sharding():
    lhs, rhs, sizes = sample_normal(0, 64, 16), sample_normal(1, 2, 16, 16), np.array([30, 34], np.int32)
    with jax.set_mesh(jax.make_mesh((1 if ON_GPU else 4,), ("x",), (AxisType.Explicit,))):
        out = jf.ragged_dot(jnp.asarray(lhs), jnp.asarray(rhs), sizes, out_sharding=P("x", None))
    assert out.sharding.spec == P("x", None)
    assert_same(out, jit_on_cpu(jax.lax.ragged_dot)(lhs, rhs, sizes))
