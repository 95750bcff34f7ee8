"""Invalid arguments raise during tracing, with a message that names the argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf


def make_shapes(q=(2, 8, 4, 16), k=(2, 8, 2, 16), v=None, dtypes=("bfloat16",) * 3):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in zip((q, k, v or k), dtypes, strict=True)]


@pytest.mark.parametrize(
    ("operands", "error", "message"),
    [
        (make_shapes(q=(8, 4, 16)), ValueError, "must all be"),
        (make_shapes(q=(1, 2, 8, 4, 16), k=(1, 2, 8, 4, 16)), ValueError, "jax.vmap"),
        (make_shapes(q=(3, 8, 4, 16)), ValueError, "batch size"),
        (make_shapes(v=(2, 9, 2, 16)), ValueError, "k and v must agree"),
        (make_shapes(q=(2, 8, 4, 32)), ValueError, "same head dimension"),
        (make_shapes(q=(2, 8, 3, 16)), ValueError, "multiple"),
        (make_shapes(v=(2, 8, 2, 264)), ValueError, "from 1 to 256"),
        (make_shapes(k=(2, 2**30, 2, 16)), ValueError, "at most"),
        (make_shapes(dtypes=("bfloat16", "float16", "float16")), TypeError, "one dtype"),
        (make_shapes(dtypes=("int32",) * 3), TypeError, "int32"),
    ],
)
def test_invalid_operands_raise(operands, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(jf.attention, *operands)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": (1, 2, 3)}, ValueError, "window must be"),
        ({"window": (-2, 0)}, ValueError, "window bounds"),
        ({"window": 1.5}, TypeError, "window must hold integers"),
        ({"q_lengths": [1, 2, 3]}, ValueError, r"q_lengths must have shape \(2,\)"),
        ({"kv_lengths": np.ones(2)}, TypeError, "kv_lengths must hold integers"),
        ({"q_offset": [[0]]}, ValueError, "q_offset must have shape"),
        ({"causal": True, "kv_lengths": [1, 2]}, ValueError, "Pass q_lengths too, or q_offset"),
        ({"window": 3, "q_lengths": [1, 2]}, ValueError, "Pass kv_lengths too, or q_offset"),
        ({"causal": "yes"}, TypeError, "causal must be True or False"),
        ({"scale": [1.0, 2.0]}, TypeError, "scale must be a real scalar"),
    ],
)
def test_invalid_options_raise(options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda *xs: jf.attention(*xs, **options), *make_shapes())


def test_scale_gradient_raises_type_error():
    x = jnp.ones((8, 1, 8), jnp.bfloat16)
    with pytest.raises(TypeError, match="scale has no gradient"):
        jax.grad(lambda scale: jf.attention(x, x, x, scale=scale).sum())(1.0)


def test_unknown_option_names_the_function():
    x = jnp.ones((8, 1, 16))
    for name in "is_causal", "retained_bits":
        with pytest.raises(
            TypeError, match=f"varlen_attention.. got an unexpected keyword argument '{name}'"
        ):
            jf.varlen_attention(x, x, x, [0, 8], **{name: True})
    with pytest.raises(TypeError, match=r"ring_attention\(\) got an unexpected keyword argument 'is_causal'"):
        jf.ring_attention(x, x, x, "ring", is_causal=True)


@pytest.mark.parametrize("activation", [jax.nn.gelu, jax.nn.silu, jax.nn.leaky_relu])
def test_unary_activation_raises(activation):
    x, w_in, w_out = (jnp.ones(shape) for shape in [(2, 8), (1, 8, 16), (1, 8, 8)])
    with pytest.raises(TypeError, match=f"two arguments.*lambda gate, up: {activation.__name__}"):
        jf.moe(x, w_in, w_out, [[0], [0]], jnp.ones((2, 1)), activation=activation)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jf.attention(x, x, x),
        lambda x: jf.flax_attention_fn(x, x, x),
        lambda x: jf.grouped_matmul(x[:, 0], jnp.ones((1, 16, 8)), [3]),
        lambda x: jf.quantize(x[:, 0], (1, 128)),
    ],
)
def test_symbolic_shapes_raise(function):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2, 16"), np.float32)
    with pytest.raises(TypeError, match="does not support symbolic shapes"):
        jax.export.export(jax.jit(function))(x)
