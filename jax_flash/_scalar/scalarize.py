"""Retraces a user's function so that it operates only on scalars, and reads arrays one element at a time.

Calls are inlined, loops are unrolled, and conditionals become selects, so the result is straight-line code.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from jax_flash._scalar import lazy_array
from jax_flash._scalar.lazy_array import Equation, Index, LazyArray, Unsupported

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}

read_p = core.Primitive("jax_flash_read")
read_p.def_abstract_eval(lambda *_, array, dtype: jax.core.ShapedArray((), dtype))


def _split_closed_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def get_inner_jaxpr(equation: Equation) -> tuple[core.Jaxpr, Sequence[Any]] | None:
    """Return the jaxpr that a call equation runs and its constants, or None for other equations."""
    if equation.primitive.name not in _CALLS:
        return None
    return _split_closed_jaxpr(equation.params.get("jaxpr", equation.params.get("call_jaxpr")))


def read(array: int, dtype: np.dtype, *index: Any) -> jax.Array:
    return read_p.bind(*map(lazy_array.to_int32_index, index), array=array, dtype=np.dtype(dtype))


def _is_defined_by_jax(jaxpr: Any) -> bool:
    return f"{Path(jax.__file__).parent}/" in jaxpr.debug_info.func_src_info


@dataclass(frozen=True)
class Inliner:
    capture: Callable[[Any], int]  # Returns the index of a captured array.
    # The user's call of the JAX function that is being inlined. Errors name it, because JAX caches that
    # function's equations with the source lines of its first caller.
    library_call: Equation = None

    def inline(self, jaxpr: Any, constants: Sequence[Any], arguments: Sequence[LazyArray]) -> list[LazyArray]:
        """Return the results of `jaxpr` as lazy arrays."""
        values: dict[Any, LazyArray] = dict(zip(jaxpr.invars, arguments, strict=True))
        values |= {
            x: self._capture_array(value, x.aval.dtype)
            for x, value in zip(jaxpr.constvars, constants, strict=True)
        }

        def get_lazy_array(x: Any) -> LazyArray:
            if not isinstance(x, core.Literal):
                return values[x]
            aval: Any = x.aval
            if aval.shape:
                return self._capture_array(x.val, aval.dtype)
            return lambda _: jnp.asarray(np.asarray(x.val).astype(aval.dtype))

        for equation in jaxpr.eqns:
            inputs = [get_lazy_array(x) for x in equation.invars]
            results = self._call_with_location(equation, self._inline_equation, inputs)
            values |= zip(equation.outvars, results, strict=True)
        return [get_lazy_array(x) for x in jaxpr.outvars]

    def _capture_array(self, value: Any, dtype: np.dtype) -> LazyArray:
        return lazy_array.memoize_elements(lambda index: read(self.capture(value), dtype, *index))

    def _call_with_location(self, equation: Equation, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(equation, *arguments)`, and add the user's source line to its errors."""
        try:
            return function(equation, *arguments)
        except Unsupported as error:
            if error.location:
                raise
            operation = self.library_call.params["name"] if self.library_call else str(error)
            location = source_info_util.summarize((self.library_call or equation).source_info)
            raise Unsupported(operation, location) from None

    def _inline_equation(self, equation: Equation, inputs: Sequence[LazyArray]) -> list[LazyArray]:
        name = equation.primitive.name
        if inner := get_inner_jaxpr(equation):
            on_scalars = not any(x.aval.shape for x in (*equation.invars, *equation.outvars))
            if on_scalars and not inner[1] and name.startswith("custom_"):
                # The call is not inlined, so that its custom rule gives its derivative.
                results = lazy_array.bind(equation, *(x(()) for x in inputs))
                return [lazy_array.make_lazy_scalar(y) for y in results]
            enters_library = name == "jit" and not self.library_call and _is_defined_by_jax(inner[0])
            return (replace(self, library_call=equation) if enters_library else self).inline(*inner, inputs)
        match name:
            case "cond":
                return self._inline_branches(equation, inputs[0](()), inputs[1:])
            case "scan":
                return self._unroll_scan(equation, inputs)
            # In JAX 0.12, `searchsorted` is one. Float results would need their custom derivative rule.
            case "call_hi_primitive" if all(x.aval.dtype.kind in "biu" for x in equation.outvars):
                expand = functools.partial(equation.primitive.to_lojax, **equation.params)
                expanded = jax.make_jaxpr(expand)(*(x.aval for x in equation.invars))
                return self.inline(expanded.jaxpr, expanded.consts, inputs)
            case "while":
                raise Unsupported("a loop with a traced trip count")
            case "split" | "unstack":
                return [
                    functools.partial(lazy_array.read_split_element, equation, inputs[0], n)
                    for n in range(len(equation.outvars))
                ]
        if len(equation.outvars) != 1:
            raise Unsupported(name)
        evaluate = functools.partial(self._call_with_location, equation, lazy_array.evaluate_element, inputs)
        return [lazy_array.memoize_elements(evaluate)]

    def _inline_branches(
        self, equation: Equation, selector: jax.Array, operands: Sequence[LazyArray]
    ) -> list[LazyArray]:
        """Evaluate every branch, and select the results of the one at `selector`."""

        def guard_gradient(branch_index: int, operand: LazyArray, index: Index) -> jax.Array:
            """Zero the gradient from a branch that is not taken, where it may be NaN."""
            value = operand(index)
            if not jnp.issubdtype(value.dtype, jnp.floating):
                return value
            return jnp.where(selector == branch_index, value, lax.stop_gradient(value))

        def select_result(cases: Sequence[LazyArray], index: Index) -> jax.Array:
            return lax.select_n(selector, *(case(index) for case in cases))

        branch_results = [
            self.inline(
                *_split_closed_jaxpr(branch),
                [lazy_array.memoize_elements(functools.partial(guard_gradient, n, x)) for x in operands],
            )
            for n, branch in enumerate(equation.params["branches"])
        ]
        return [
            lazy_array.memoize_elements(functools.partial(select_result, cases))
            for cases in zip(*branch_results, strict=True)
        ]

    def _unroll_scan(self, equation: Equation, inputs: Sequence[LazyArray]) -> list[LazyArray]:
        """Unroll a `scan`, whose operands are constants, the carry and the scanned arrays, in that order."""
        length, order = equation.params["length"], -1 if equation.params["reverse"] else 1
        if length > lazy_array.MAX_UNROLLED_TERMS:
            raise Unsupported(f"a loop of {length} iterations")
        body, constants = _split_closed_jaxpr(equation.params["jaxpr"])

        def count_unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            """The parameters that give these counts differ between JAX versions, but the ranks do not."""
            return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))

        carry_count = count_unscanned(equation.outvars, body.outvars)
        carry_end = count_unscanned(equation.invars, body.invars)
        invariants, carry = (
            inputs[: carry_end - carry_count],
            list(inputs[carry_end - carry_count : carry_end]),
        )
        step_outputs = []
        for step in range(length)[::order]:
            slices = [functools.partial(lambda x, i, at: x((i, *at)), x, step) for x in inputs[carry_end:]]
            results = self.inline(body, constants, [*invariants, *carry, *slices])
            carry = [
                lazy_array.materialize(x, variable.aval.shape)
                for x, variable in zip(results[:carry_count], equation.outvars, strict=False)
            ]
            step_outputs.append(results[carry_count:])
        return carry + [
            functools.partial(lazy_array.stack, [outputs[n] for outputs in step_outputs[::order]], 0)
            for n in range(len(equation.outvars) - carry_count)
        ]
