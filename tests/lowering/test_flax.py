"""`flax_attention_fn` in Flax's modules, against their own attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_flash as jf
from tests.assertions import compute_relative_error
from tests.harness import jit_on_cpu, run_kernels
from tests.inputs import sample_normal
from tests.lowering.test_interop import check_drop_in

BATCH, T, WIDTH = (2, 3), 70, 128
X = sample_normal(0, *BATCH, T, WIDTH)
PADDING = np.arange(T) < np.array([T, 30])[:, None, None]


def assert_close(actual, expected):
    """Both results are in bfloat16, and have passed through several matmuls."""
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert x.dtype == y.dtype and compute_relative_error(x, y) < 0.02


@pytest.mark.parametrize(
    "original", [nnx.dot_product_attention, linen.dot_product_attention], ids=["nnx", "linen"]
)
@pytest.mark.parametrize("broadcast_dropout", [True, False])
def test_flax_mask_bias_and_dropout_match_reference(original, broadcast_dropout):
    q, k, v = (sample_normal(seed, *BATCH, T, 2, 64) for seed in range(3))
    options = {
        "mask": PADDING[..., None, None, :].astype(np.float32) * 3,
        "dropout_rng": np.array([1, 2], np.uint32),
        "dropout_rate": 0.25,
        "broadcast_dropout": broadcast_dropout,
    }
    functions = (functools.partial(f, **options) for f in (jf.flax_attention_fn, original))
    check_drop_in(*functions, q, q, k, v, sample_normal(4, 1, 1, 2, T, T))


def make_nnx_module(attention_fn, **options):
    rngs = nnx.Rngs(0)
    return nnx.MultiHeadAttention(
        2, WIDTH, dtype=jnp.bfloat16, attention_fn=attention_fn, rngs=rngs, **options
    )


def test_nnx_gradients_match_default_attention():
    def step(attention_fn, x):
        module = make_nnx_module(attention_fn, decode=False, dropout_rate=0.1, deterministic=False)
        mask = nnx.make_causal_mask(x[..., 0])
        return jax.vjp(lambda x: nnx.clone(module)(x, mask=mask), x)[1](x), module(x, mask=mask)

    assert_close(
        run_kernels(functools.partial(step, jf.flax_attention_fn), X),
        jit_on_cpu(functools.partial(step, nnx.dot_product_attention))(X),
    )


def test_linen_gradients_match_default_attention():
    def step(attention_fn, x):
        module = linen.MultiHeadDotProductAttention(
            2, dtype=jnp.bfloat16, dropout_rate=0.1, deterministic=False, attention_fn=attention_fn
        )
        rngs, mask = (
            {"dropout": jax.random.key(1)},
            linen.make_attention_mask(jnp.ones_like(x[..., 0]), PADDING),
        )
        weights = module.init(rngs | {"params": jax.random.key(0)}, x)
        out, pullback = jax.vjp(lambda x: module.apply(weights, x, mask=mask, rngs=rngs), x)
        return out, pullback(x)

    assert_close(
        run_kernels(functools.partial(step, jf.flax_attention_fn), X),
        jit_on_cpu(functools.partial(step, linen.dot_product_attention))(X),
    )


def test_nnx_decodes_from_its_cache():
    def decode(attention_fn, x):
        module = make_nnx_module(attention_fn, decode=True)
        module.init_cache(x.shape, jnp.bfloat16)
        return [module(x[:, n : n + 1]) for n in range(3)]

    assert_close(
        run_kernels(functools.partial(decode, jf.flax_attention_fn), X[0]),
        jit_on_cpu(functools.partial(decode, nnx.dot_product_attention))(X[0]),
    )


def test_linen_decodes_from_its_cache():
    def decode(attention_fn, x):
        module = linen.MultiHeadDotProductAttention(
            2, dtype=jnp.bfloat16, decode=True, attention_fn=attention_fn
        )
        state, outs = module.init(jax.random.key(0), x), []
        for n in range(3):
            out, cache = module.apply(state, x[:, n : n + 1], mutable="cache")
            state, outs = {**state, **cache}, [*outs, out]
        return outs

    assert_close(
        run_kernels(functools.partial(decode, jf.flax_attention_fn), X[0]),
        jit_on_cpu(functools.partial(decode, linen.dot_product_attention))(X[0]),
    )


def test_float32_stays_float32():
    operands = [sample_normal(seed, T, 2, 16, dtype=np.float32) for seed in range(3)]
    actual, expected = (jit_on_cpu(f)(*operands) for f in (jf.flax_attention_fn, nnx.dot_product_attention))
    assert actual.dtype == np.float32 and compute_relative_error(actual, expected) < 1e-5


def test_sow_weights_raises():
    with pytest.raises(ValueError, match="never forms the attention weights"):
        make_nnx_module(jf.flax_attention_fn, decode=False)(X, sow_weights=True)
