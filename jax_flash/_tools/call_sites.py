"""Finds the library's operations in a function, without running it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from jax_flash._core.operation import Operation
from jax_flash._cuda.device import Device
from jax_flash._cuda.launch import LaunchSequence, record_launches

# Computes intermediate values from the function's flat arguments. Under `jit`, unused ones are not computed.
ComputeValues = Callable[..., Sequence[jax.Array]]


@dataclass(frozen=True)
class CallSite:
    operation: Operation
    shapes: tuple[jax.ShapeDtypeStruct, ...]  # of its operands
    operands: ComputeValues | None  # None inside `shard_map`, where only shards exist

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        return self.operation.infer_result_shapes(*self.shapes)

    def get_fallback_reason(self, device: Device) -> str | None:
        if not all(x.size for x in (*self.shapes, *self.results)):
            return "It runs through XLA, since an array is empty."
        return self.operation.get_fallback_reason(device, *self.shapes)

    def list_launches(self, device: Device) -> tuple[list[LaunchSequence], list["CallSite"]]:
        """Return the launch sequences, without compiling them, and the nested operations."""
        with record_launches() as sequences:
            traced = jax.make_jaxpr(lambda *xs: self.operation.launch_kernels(device, *xs))(*self.shapes)
        return sequences, list(_walk_jaxpr(traced, self.operands))


def find_call_sites(function: Callable[..., Any], *arguments: Any) -> list[CallSite]:
    """Return the call sites in order. A loop body appears once, with the operands of its first iteration."""
    return list(_walk_jaxpr(jax.make_jaxpr(lambda *xs: function(*xs))(*arguments), lambda *flat: flat))


def _evaluate_prefix(
    jaxpr: Any, consts: Any, count: int, variables: Any, inputs: ComputeValues, *flat: Any
) -> Sequence[jax.Array]:
    """Return the values of `variables` after the first `count` equations of `jaxpr`."""
    info = jaxpr.debug_info.with_unknown_names()
    prefix = Jaxpr(jaxpr.constvars, jaxpr.invars, variables, jaxpr.eqns[:count], jaxpr.effects, info)
    arguments = zip(inputs(*flat)[-len(jaxpr.invars) :], jaxpr.invars, strict=False)
    return jaxpr_as_fun(ClosedJaxpr(prefix, consts))(
        *(x[0] if jax.typeof(x).ndim > variable.aval.ndim else x for x, variable in arguments)
    )


def _forwards_operands(eqn: Any, inner: Any) -> bool:
    """Return whether `inner` receives the last operands of `eqn` unchanged, or their rows as in `scan`."""
    pairs = zip(reversed(eqn.invars), reversed(inner.invars), strict=False)
    is_local = eqn.primitive.name == "shard_map"
    return not is_local and all(
        variable.aval.shape in (x.aval.shape, x.aval.shape[1:]) for x, variable in pairs
    )


def _walk_jaxpr(closed: Any, inputs: ComputeValues | None) -> Iterator[CallSite]:
    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    for count, eqn in enumerate(jaxpr.eqns):
        if eqn.primitive.name == "custom_lin":  # JAX would raise only during lowering.
            raise TypeError("f applies forward-mode differentiation to a function with only a reverse mode.")
        operands = inputs and functools.partial(_evaluate_prefix, jaxpr, consts, count, eqn.invars, inputs)
        if isinstance(operation := eqn.params.get("operation"), Operation):
            yield CallSite(
                operation,
                tuple(jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars),
                operands,
            )
        for inner in jax.tree.leaves([x for name, x in eqn.params.items() if name != "cond_jaxpr"]):
            if isinstance(inner, Jaxpr | ClosedJaxpr):
                yield from _walk_jaxpr(
                    inner, operands if _forwards_operands(eqn, getattr(inner, "jaxpr", inner)) else None
                )
