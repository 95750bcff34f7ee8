"""Compiles the gated activation to one scalar program that gives its value and both partial derivatives."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_flash._cuda.kernel import GeneratedCode
from jax_flash._scalar import codegen
from jax_flash._scalar.ir import ScalarProgram
from jax_flash._scalar.tracing import Captures, ScalarFunction

Activation = Callable[[jax.Array, jax.Array], jax.Array]

_NAMED_ACTIVATIONS: dict[str, Activation] = {
    "silu": lambda gate, up: gate * jax.nn.sigmoid(gate) * up,
    # This is the tanh form, written with a sigmoid because the hardware's tanh is too coarse near -1.
    "gelu": lambda gate, up: gate * jax.nn.sigmoid(gate * (1.5957691216 + 0.0713548163 * gate * gate)) * up,
}

_FUNCTION = """INLINE Activation evaluate_activation(float gate, float up) {{
{body}  return {{{outputs}}};
}}
"""


def _is_unary(function: Callable[..., Any]) -> bool:
    """Return True for a function like `jax.nn.gelu`, whose second parameter must not receive `up`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in without a signature
        return False
    positional = [x for x in parameters if x.kind not in (x.KEYWORD_ONLY, x.VAR_KEYWORD)]
    required = [x for x in positional if x.default is x.empty]
    return len(required) == 1 and not any(x.kind == x.VAR_POSITIONAL for x in positional)


def compile_activation(activation: Any, dtype: np.dtype) -> ScalarProgram:
    if isinstance(activation, str) and activation not in _NAMED_ACTIVATIONS:
        raise ValueError(
            f"activation must be a function or one of {', '.join(_NAMED_ACTIVATIONS)}, but is {activation!r}."
        )
    if callable(activation) and _is_unary(activation):
        name = getattr(activation, "__name__", "activation")
        raise TypeError(
            f"activation must take two arguments, (gate, up), but {name} takes one. "
            f"Pass `lambda gate, up: {name}(gate) * up`, or one of the names {', '.join(_NAMED_ACTIVATIONS)}."
        )
    captures = Captures()
    inlined = captures.inline_function(
        "activation",
        _NAMED_ACTIVATIONS[activation] if isinstance(activation, str) else activation,
        [dtype] * 2,
    )
    function = ScalarFunction.from_callable(
        "activation", lambda gate, up: inlined(gate, up).astype(dtype), gate=dtype, up=dtype
    )
    if captures.arrays:
        raise ValueError("activation cannot close over arrays. Give its constants as Python numbers.")
    return function.trace_gradient()


def generate_activation_source(activation: ScalarProgram) -> GeneratedCode:
    """Define the function that `gemm/activation.cuh` declares."""
    body, outputs = codegen.emit_statements(activation, read=lambda *_: "")
    return GeneratedCode(_FUNCTION.format(body=body, outputs=", ".join(outputs)))
