"""The custom VJP of attention, and the `jax.checkpoint` policy for its residuals."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jax_flash._attention.operations import Backward, Forward
from jax_flash._attention.options import GradientRequest, Inputs, Options
from jax_flash._core.primitive import bind_operation
from jax_flash._core.sharding import shard_like

_CHECKPOINT_NAME = "jax_flash_attention"

save_attention = jax.checkpoint_policies.save_only_these_names(_CHECKPOINT_NAME)
"""A policy for `jax.checkpoint` that saves attention's outputs, so that its forward pass runs only once."""

jax.tree_util.register_static(GradientRequest)


@dataclass(frozen=True)
class Passes:
    """The forward and the backward pass, each as one primitive."""

    options: Options

    def forward(self, inputs: Inputs) -> Sequence[jax.Array]:
        return bind_operation(Forward(self.options), *inputs.flatten())

    def backward(
        self, request: GradientRequest, inputs: Inputs, *residuals: jax.Array
    ) -> Sequence[jax.Array]:
        """`residuals` is the flattened `Outputs`, followed by the cotangents of `out` and `lse`."""
        return bind_operation(Backward(self.options, request), *inputs.flatten(), *residuals)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def apply_attention_vjp(passes: Passes, inputs: Inputs) -> tuple[jax.Array, ...]:
    return tuple(passes.forward(inputs)[:2])


def _configure_training(passes: Passes, request: GradientRequest, inputs: Inputs) -> Passes:
    """Return `passes` with the options that keep `delta = rowsum(d_out * out)` accurate.

    An error in `delta` shifts all score gradients of a row equally. Keys with a non-zero mean and a dominant
    key amplify it, so a 16-bit `out` is saved with a residual and normalized by its rounded probabilities.

    The rounding noise of those probabilities still accumulates in an element of a captured array that many
    keys read. That is small compared with the unfused computation's error, unless a nonlinear mod such as a
    soft cap flattens the scores. In that case, `compensates_pv` removes it.
    """
    if inputs.q.dtype.itemsize != 2:
        return passes
    compensates_pv = bool(request.derivative and request.arrays and not request.derivative.is_linear_in("s"))
    return replace(passes, options=replace(passes.options, training=True, compensates_pv=compensates_pv))


def _attention_fwd(passes: Passes, primals: Inputs) -> tuple[Any, Any]:
    options = passes.options
    if primals.q.value.dtype.itemsize == 1:
        raise TypeError("Attention in FP8 has no gradient. To train, pass bfloat16 or float16.")
    if primals.scale.perturbed:
        raise TypeError("scale has no gradient. To learn a temperature, multiply q by it and pass scale=1.")
    inputs = Inputs.unflatten(options, [primal.value for primal in primals.flatten()])[0]
    differentiable = [
        n for n, x in enumerate(primals.arrays) if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating)
    ]
    score = options.mods.score
    request = GradientRequest(
        sinks=options.has_sinks and primals.sinks.perturbed,
        derivative=score.trace_derivative(differentiable) if score else None,
    )
    outputs = [
        checkpoint_name(x, _CHECKPOINT_NAME)
        for x in _configure_training(passes, request, inputs).forward(inputs)
    ]
    return tuple(outputs[:2]), (request, inputs, outputs)


def _attention_bwd(passes: Passes, residuals: tuple[Any, ...], cotangents: tuple[Any, Any]) -> tuple[Inputs]:
    (request, inputs, outputs), (d_out, d_lse) = residuals, cotangents
    nonzero_cotangents = [jnp.zeros_like(outputs[0]) if isinstance(d_out, SymbolicZero) else d_out]
    nonzero_cotangents += [] if isinstance(d_lse, SymbolicZero) else [d_lse]
    request = replace(request, has_lse_cotangent=len(nonzero_cotangents) == 2)
    results = iter(
        _configure_training(passes, request, inputs).backward(request, inputs, *outputs, *nonzero_cotangents)
    )

    def pop_gradient(x: jax.Array, is_requested: bool = True) -> jax.Array | None:
        return shard_like(next(results).astype(x.dtype), x) if is_requested else None

    dq, dk, dv, d_sinks = *map(pop_gradient, inputs[:3]), pop_gradient(inputs.sinks, request.sinks)
    d_arrays = [pop_gradient(x, n in request.arrays) for n, x in enumerate(inputs.arrays)]
    return (Inputs(dq, dk, dv, None, None, None, d_sinks, d_arrays),)


apply_attention_vjp.defvjp(_attention_fwd, _attention_bwd, symbolic_zeros=True)
