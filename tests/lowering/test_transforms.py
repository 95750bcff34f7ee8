"""Attention under JAX's transformations."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from tests.assertions import assert_same
from tests.harness import list_launches, make_attention_vjp, run_kernels
from tests.inputs import sample_normal, sample_qkv

causal = functools.partial(jf.attention, causal=True)


def make_loss(attend):
    return lambda *operands: (attend(*operands).astype(jnp.float32) ** 2).sum()


def stack_results(results):
    return jax.tree.map(lambda *xs: np.stack(xs), *results)


@pytest.mark.parametrize(
    "mapped", [axes for axes in itertools.product([0, None], repeat=4) if 0 in axes], ids=str
)
@pytest.mark.kernel_sweep(fallback_count=3)
def test_vmap_over_every_subset_of_operands(mapped):
    q, k, v = (x.reshape(3, 2, *x.shape[1:]) for x in sample_qkv(6, 70, 150))
    lengths = np.array([[150, 3], [90, 129], [0, 64]])
    operands = [x if axis == 0 else x[0] for x, axis in zip((q, k, v, lengths), mapped, strict=True)]
    cotangents = sample_normal(3, *q.shape[1:]), sample_normal(4, *q.shape[1:4])

    @jax.jit
    def run_example(q, k, v, lengths):
        attend = make_attention_vjp(lambda *xs: causal(*xs, kv_lengths=lengths, return_lse=True))
        return attend(q, k, v, *cotangents)

    examples = [
        [x if axis is None else x[i] for x, axis in zip(operands, mapped, strict=True)] for i in range(3)
    ]
    assert_same(
        run_kernels(jax.vmap(run_example, mapped), *operands),
        stack_results([run_example(*example) for example in examples]),
    )


def test_nested_vmap_on_inner_axes():
    q, k, v = sample_qkv(6, 70)
    queries, keys, values = q.reshape(3, 2, *q.shape[1:]), k[:3].swapaxes(0, 1), v[:2]
    nested = jax.vmap(jax.vmap(causal, (0, None, 0)), (0, 1, None))
    expected = stack_results(
        [stack_results([causal(queries[i, j], k[i], v[j]) for j in range(2)]) for i in range(3)]
    )
    assert_same(run_kernels(nested, queries, keys, values), expected)


def test_grad_of_vmap_sums_over_shared_keys():
    q, k, v = sample_qkv(3, 70)
    shared = run_kernels(jax.grad(make_loss(jax.vmap(causal, (0, None, None))), (0, 1, 2)), q, k[0], v[0])
    tiled = make_loss(lambda q, k, v: causal(q, *(jnp.stack([x] * 3) for x in (k, v))))
    assert_same(shared, run_kernels(jax.grad(tiled, (0, 1, 2)), q, k[0], v[0]))


def test_jacrev():
    q, k, v = sample_qkv(1, 3, head_count=2)

    def get_last_outputs(k):
        return causal(q, k, v)[0, -1, :, 0]

    rows = [jax.grad(lambda k, i=i: get_last_outputs(k)[i])(k) for i in range(2)]
    assert_same(run_kernels(jax.jacrev(get_last_outputs), k), np.stack(rows))


@pytest.mark.parametrize("used", [0, 1], ids=["out", "lse"])
def test_unused_result_has_zero_cotangent(used):
    q, k, v = sample_qkv()
    cotangents = [sample_normal(3, *q.shape), sample_normal(4, *q.shape[:3], dtype=np.float32)]
    attend = functools.partial(causal, return_lse=True)
    actual = run_kernels(
        lambda *xs: jax.vjp(lambda *xs: attend(*xs)[used], *xs)[1](cotangents[used]), q, k, v
    )
    cotangents[1 - used][...] = 0
    assert_same(actual, jax.vjp(attend, q, k, v)[1](tuple(cotangents)))


@pytest.mark.parametrize(
    ("policy", "forward_calls"), [(None, 2), (jf.save_attention, 1)], ids=["none", "saved"]
)
def test_scan_with_checkpoint_and_a_window_for_each_layer(policy, forward_calls):
    q, k, v = sample_qkv()
    windows = np.array([15, -1, 100])

    def layer(x, window):
        return causal(x, k, v, window=(window, 0)), None

    def run_unrolled(x):
        return functools.reduce(lambda x, window: layer(x, int(window))[0], windows, x)

    gradient = jax.grad(
        make_loss(lambda x: jax.lax.scan(jax.checkpoint(layer, policy=policy), x, windows)[0])
    )
    assert_same(run_kernels(gradient, q), jax.grad(make_loss(run_unrolled))(q), by_entry=False)
    assert str(jax.make_jaxpr(gradient)(q)).count("jax_flash_attention[") == forward_calls


def test_lengths_are_run_time_values():
    """Constant lengths select no other kernel, and one compiled program follows traced ones."""
    operands = sample_qkv()
    kernels = [
        [
            launch.kernel
            for launch in list_launches(functools.partial(jf.attention, kv_lengths=[n, 5]), *operands)
        ]
        for n in (9, 99)
    ]
    assert kernels[0] == kernels[1]
    attend = jax.jit(
        lambda lengths, q, k, v: jf.attention(0 * q, k, v, kv_lengths=lengths, return_lse=True)[1]
    )
    compiled = attend.lower(np.array([1, 1]), *operands).compile()
    for lengths in np.array([[9, 5], [99, 200]]):
        np.testing.assert_allclose(np.exp(compiled(lengths, *operands)[:, 0, 0]), lengths, rtol=1e-5)


@pytest.mark.parametrize("x64", [False, True])
def test_integer_dtypes_under_strict_promotion(x64):
    operands = sample_qkv()
    converters = [list, np.array, functools.partial(np.array, dtype=np.uint64)]
    converters += [functools.partial(jnp.array, dtype=dtype) for dtype in (int, jnp.uint32, jnp.uint8)]

    def gradient(lengths):
        attend = functools.partial(
            causal, q_lengths=lengths, kv_lengths=lengths, q_offset=lengths, window=(50, 0)
        )
        return jax.grad(make_loss(attend), (0, 1, 2))(*operands)

    expected = gradient(np.array([170, 60]))
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        for convert in converters:
            assert_same(gradient(convert([170, 60])), expected)


def test_uint32_length_saturates():
    operands = sample_qkv()
    assert_same(
        jf.attention(*operands, kv_lengths=jnp.full(2, 2**32 - 1, jnp.uint32)), jf.attention(*operands)
    )


def test_without_jit():
    operands = sample_qkv()
    with jax.disable_jit():
        eager = causal(*operands)
    assert_same(eager, run_kernels(causal, *operands))


def test_second_derivative_raises():
    q, k, v = sample_qkv()
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.grad(make_loss(jax.grad(make_loss(lambda q: causal(q, k, v)))))(q)
