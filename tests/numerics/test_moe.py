"""The MoE layer and its gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from jax_flash._gemm.group_ranges import make_ranges_from_bounds
from jax_flash._gemm.heuristics import get_arch_spec
from jax_flash._gemm.problem import GemmProblem
from jax_flash._moe.api import run_moe
from jax_flash._moe.launch_routing import launch_routing
from jax_flash._moe.routing import MoeOperands
from tests import reference
from tests.assertions import assert_accurate, assert_same, compute_relative_error
from tests.harness import DEVICE, jit_on_cpu, make_vjp_function, needs_kernels, run_kernels
from tests.inputs import sample_normal

RESULT_NAMES = "out", "x", "w_in", "w_out", "gate_weights", "b_in", "b_out"


def make_arguments(token_count=150, expert_count=5, top_k=2, dim=136, hidden=72, dtype=jnp.bfloat16):
    """Return a cotangent, the trained arrays in the order of RESULT_NAMES, and the expert ids."""
    w_in, w_out = (
        sample_normal(2, expert_count, dim, 2 * hidden, dtype="float32"),
        sample_normal(3, expert_count, hidden, dim, dtype="float32"),
    )
    rng = np.random.default_rng(0)
    return [
        *(sample_normal(seed, token_count, dim, dtype=dtype) for seed in (0, 1)),
        (w_in / dim**0.5).astype(dtype),
        (w_out / hidden**0.5).astype(dtype),
        rng.uniform(0.1, 1, (token_count, top_k)).astype(np.float32),
        sample_normal(4, expert_count, 2 * hidden, dtype=dtype),
        sample_normal(5, expert_count, dim, dtype=dtype),
        rng.binomial(expert_count - 1, 0.4, (token_count, top_k)),  # skewed, and with repeats within a token
    ]


def run_layer(
    x, w_in, w_out, gate_weights, b_in, b_out, ids, biases=True, transpose_weights=False, **options
):
    weights = [w.mT if transpose_weights else w for w in (w_in, w_out)]
    options |= {"b_in": b_in, "b_out": b_out} if biases else {}
    return jf.moe(x, *weights, ids, gate_weights, transpose_weights=transpose_weights, **options)


def compute_expected(arrays, dtype, activation="silu", biases=True):
    def function(gate, up):
        return activation(gate, up) if callable(activation) else getattr(jax.nn, activation)(gate) * up

    def run_reference(*xs):
        return reference.moe(*xs[:4], xs[4] * biases, xs[5] * biases, xs[6], function)

    return jit_on_cpu(make_vjp_function(run_reference, 6))(
        *(x.astype(dtype) for x in arrays[:-1]), arrays[-1]
    )


def check_layer(arrays, layer=run_layer, **options):
    actual = run_kernels(make_vjp_function(functools.partial(layer, **options), 6), *arrays)
    options.pop("transpose_weights", None)
    exact, low_precision = (
        compute_expected(arrays, dtype, **options) for dtype in (np.float32, arrays[0].dtype)
    )
    for name, *results in zip(RESULT_NAMES, actual, exact, low_precision, strict=True):
        assert_accurate(name, *results)
    return actual


@pytest.mark.parametrize(
    "options", [{}, {"biases": False}, {"activation": "gelu"}, {"transpose_weights": True}], ids=str
)
def test_options(options):
    check_layer(make_arguments(), **options)


@pytest.mark.parametrize(
    "shape",
    [
        {"token_count": 1, "top_k": 16, "expert_count": 40},
        {"dim": 43, "hidden": 21, "top_k": 1},
        {"expert_count": 300, "dim": 16, "hidden": 8},
    ],
    ids=str,
)
def test_shapes(shape):
    check_layer(make_arguments(**shape))


def test_custom_activation():
    def gpt_oss(gate, up):
        gate = jnp.minimum(gate, 7.0)
        return gate * jax.nn.sigmoid(1.702 * gate) * (jnp.clip(up, -7.0, 7.0) + 1)

    check_layer(make_arguments(), activation=gpt_oss)


def test_float16():
    check_layer(make_arguments(dtype=jnp.float16))


@needs_kernels
@pytest.mark.parametrize(
    "config",
    get_arch_spec(DEVICE).list_configs(GemmProblem((), 1, 1, 1, 1, gather=True))[-2:],
    ids=lambda x: f"{x.block_m}x{x.cluster_size}",
)
def test_moe_large_block_m_multi_wave(config):
    def run_config(x, w_in, w_out, gate_weights, b_in, b_out, ids):
        return run_moe(MoeOperands(x, w_in, w_out, None, gate_weights, b_in, b_out), ids, config=config)

    check_layer(make_arguments(token_count=1500, top_k=4, dim=648, hidden=328), run_config)


def test_ids_out_of_range_contribute_nothing():
    arrays = make_arguments()
    arrays[-1][::3, 0], arrays[-1][::5, 1], arrays[-1][7] = -1, 5, 2**31 - 1
    is_invalid = (arrays[-1] < 0) | (arrays[-1] >= 5)
    clean = check_layer(arrays)
    arrays[4][is_invalid] = np.nan
    arrays[0][7] = arrays[1][7] = np.nan
    assert_same(run_kernels(make_vjp_function(run_layer, 6), *arrays), clean)
    assert not np.asarray(clean[0])[7].any() and not np.asarray(clean[4])[is_invalid].any()


def test_no_tokens():
    arrays = make_arguments(token_count=0)
    assert_same(jax.jit(make_vjp_function(run_layer, 6))(*arrays), [np.zeros_like(x) for x in arrays[:-1]])


def test_moe_is_deterministic_and_matches_inference():
    arrays, step = make_arguments(), jax.jit(make_vjp_function(run_layer, 6))
    first = step(*arrays)
    assert all(np.array_equal(x, y) for _ in range(3) for x, y in zip(first, step(*arrays), strict=True))
    assert_same(run_kernels(run_layer, *arrays[1:]), first[0])


def test_moe_residuals_are_inputs_and_preactivations():
    _, *trained, ids = make_arguments()
    pullback = jax.eval_shape(lambda *xs: jax.vjp(lambda *xs: run_layer(*xs, ids), *xs)[1], *trained)
    assert {x.shape for x in jax.tree.leaves(pullback)} - {x.shape for x in trained} == {(150, 2, 2 * 72)}


@pytest.mark.parametrize("fp8", [False, True])
def test_vmap_over_tokens(fp8):
    arrays, mapped = make_arguments(token_count=300), (0, 0, None, None, 0, None, None, 0)
    arrays = [x if axis is None else x.reshape(2, 150, -1) for x, axis in zip(arrays, mapped, strict=True)]
    run_example = jax.jit(make_vjp_function(functools.partial(run_layer, fp8=fp8), 6))
    examples = [
        run_example(*(x if axis is None else x[i] for x, axis in zip(arrays, mapped, strict=True)))
        for i in range(2)
    ]
    assert_same(
        run_kernels(jax.vmap(run_example, mapped), *arrays),
        [np.stack(pair) for pair in zip(*examples, strict=True)],
    )


def test_fp8_moe_gradient_error_bounds():
    arrays = make_arguments()
    actual = run_kernels(make_vjp_function(functools.partial(run_layer, fp8=True), 6), *arrays)
    errors = dict(
        zip(
            RESULT_NAMES,
            map(compute_relative_error, actual, compute_expected(arrays, np.float32)),
            strict=True,
        )
    )
    assert errors.pop("b_out") < 2**-8
    assert all(0.01 < error < 0.08 for error in errors.values()), errors  # Each GEMM adds about 4%.


@pytest.mark.parametrize("transpose_weights", [False, True])
def test_quantized_weights(transpose_weights):
    cotangent, x, w_in, w_out, *rest = make_arguments()
    weights = [jf.quantize(w, (1, 128, 128)) for w in (w_in, w_out)]
    actual = run_kernels(
        make_vjp_function(functools.partial(run_layer, transpose_weights=transpose_weights), 1),
        cotangent,
        x,
        *weights,
        *rest,
    )
    exact = compute_expected([cotangent, x, *map(jf.dequantize, weights), *rest], np.float32)
    assert all(compute_relative_error(*pair) < 0.06 for pair in zip(actual, exact, strict=False))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((2, 3, 8), np.float32)}, ValueError, r"x must be \[T, D\]"),
        ({"x": np.float32(1)}, ValueError, r"x must be \[T, D\]"),
        (
            {"w_in": np.ones((2, 8, 4), np.float32)},
            ValueError,
            r"w_in must be \[E, D, 2F\], which here is \(2, 8, 8\)",
        ),
        ({"b_out": np.ones(8, np.float32)}, ValueError, "b_out must be"),
        ({"expert_ids": np.zeros((3, 2), int)}, ValueError, "expert_ids must have shape"),
        ({"x": np.ones((3, 8), np.float16)}, TypeError, "one dtype"),
        ({"activation": "relu"}, ValueError, "one of silu, gelu"),
    ],
)
def test_invalid_arguments_raise(changes, error, message):
    shapes = {"x": (3, 8), "w_in": (2, 8, 8), "w_out": (2, 4, 8), "gate_weights": (3, 1)}
    valid = {name: np.ones(shape, np.float32) for name, shape in shapes.items()} | {
        "expert_ids": np.zeros((3, 1), int)
    }
    with pytest.raises(error, match=message):
        jf.moe(**valid | changes)


def test_padding_never_evaluates_the_activation_at_zero():
    """F is 12, which the kernels pad to 16, and the activation's derivative at zero is NaN."""
    x, w_in, w_out = (
        sample_normal(seed, *shape) for seed, shape in enumerate([(9, 16), (2, 16, 24), (2, 12, 16)])
    )
    ids, gates = np.arange(9)[:, None] % 2, np.ones((9, 1), np.float32)

    def activation(gate, up):
        return jnp.sign(gate) * jnp.sqrt(abs(gate)) * up

    actual = run_kernels(
        make_vjp_function(lambda *xs: jf.moe(*xs, ids, gates, activation=activation), 3), x, x, w_in, w_out
    )
    biases = np.zeros((2, 24)), np.zeros((2, 16))
    run_reference = jit_on_cpu(
        make_vjp_function(lambda *xs: reference.moe(*xs, gates, *biases, ids, activation), 3)
    )
    exact, low_precision = (
        run_reference(x, *(y.astype(dtype) for y in (x, w_in, w_out))) for dtype in (np.float32, x.dtype)
    )
    for results in zip(("out", "dx", "d_w_in", "d_w_out"), actual, exact, low_precision, strict=True):
        assert_accurate(*results)


@needs_kernels
@pytest.mark.parametrize(
    ("shape", "expert_count"), [((1, 1), 1), ((2, 700, 2), 5), ((2, 1700, 3), 1100), ((9, 2), 9000)], ids=str
)
def test_routing_is_a_stable_sort(shape, expert_count):
    ids = np.random.default_rng(0).integers(0, expert_count + 1, shape, np.int32)
    scatter_indices, gather_indices, ranges = jax.jit(lambda ids: launch_routing(DEVICE, ids, expert_count))(
        ids
    )
    ids = ids.reshape(-1, shape[-2] * shape[-1])
    expected = np.argsort(ids, kind="stable") + np.arange(0, ids.size, ids.shape[1])[:, None]
    np.testing.assert_array_equal(scatter_indices.ravel(), expected.ravel())
    np.testing.assert_array_equal(gather_indices.ravel(), expected.ravel() // shape[-1])
    bounds = np.searchsorted(np.sort(ids[-1]), np.arange(expert_count + 1))
    np.testing.assert_array_equal(
        ranges.reshape(-1, expert_count, 4)[-1], make_ranges_from_bounds(bounds, ids.shape[1])
    )
