"""Traces functions of scalars to `ScalarProgram`s, and derives their derivatives."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jax_flash._core.validation import FLOAT_NAMES
from jax_flash._scalar import lazy_array, scalarize
from jax_flash._scalar.ir import ELEMENTWISE, Instruction, ScalarProgram
from jax_flash._scalar.lazy_array import MAX_UNROLLED_TERMS, Unsupported
from jax_flash._scalar.scalarize import read_p

_RESHAPES = "broadcast_in_dim", "reduce_sum", "reshape"  # Derivative rules apply these even to scalars.
_DETAILS = {"integer_pow": "y", "round": "rounding_method", "read": "array"}


class Captures:
    """The arrays that a set of functions capture, in the order of their indices."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.labels: list[Sequence[str]] = []
        self._indices: dict[tuple[int, str | None], tuple[int, Any]] = {}

    def add(self, array: Any, labels: str | None = None) -> int:
        """Return the index of `array`. `labels` are as in `Signature`; without them, it is never sharded."""
        key, index = (id(array), labels), len(self.arrays)
        if key not in self._indices:
            self._indices[key] = index, array  # The reference keeps the id in `key` unique.
            self.labels.append(labels or tuple(f"array{index}_{axis}" for axis in range(array.ndim)))
            # Only masked scores can read an empty array, so any value will do.
            self.arrays.append(array if array.size else np.zeros([n or 1 for n in array.shape], array.dtype))
        return self._indices[key][0]

    def make_reader(self, array: Any, labels: str) -> Callable[..., jax.Array]:
        """Return a function that reads one element. Its indices are local to the shard, and are clamped."""
        return lambda *index: scalarize.read(self.add(array, labels), array.dtype, *index)

    def inline_function(
        self, name: str, function: Callable[..., Any], dtypes: Sequence[Any]
    ) -> Callable[..., jax.Array]:
        """Return a version of the user's `function` that can be called while tracing a `ScalarFunction`."""
        if not callable(function):
            raise TypeError(f"{name} must be a function, but is {function!r}.")
        with jax.disable_jit(False):  # The lambda bypasses JAX's cache, which would miss changed captures.
            traced = jax.make_jaxpr(lambda *xs: function(*xs))(*(jax.ShapeDtypeStruct((), d) for d in dtypes))
        if [x.shape for x in traced.out_avals] != [()]:
            raise ValueError(f"{name} must return one scalar, but returns {traced.out_avals}.")

        def call(*arguments: jax.Array) -> jax.Array:
            scalars = [lazy_array.make_lazy_scalar(x) for x in arguments]
            try:
                return scalarize.Inliner(self.add).inline(traced.jaxpr, traced.consts, scalars)[0](())
            except Unsupported as error:
                raise ValueError(_format_unsupported_message(name, error)) from None

        return call


def _format_unsupported_message(name: str, error: Unsupported) -> str:
    location = f" at {error.location}" if error.location else ""
    return (
        f"{name} uses `{error}`{location}, which cannot be compiled into a kernel. "
        "It can use elementwise operations on booleans, integers of at least 8 bits and floats of at least "
        f"16 bits, conditionals, and loops and reductions of up to {MAX_UNROLLED_TERMS} steps, and can index "
        "the arrays that it captures. Compute anything else before the call."
    )


def _is_supported_dtype(dtype: Any) -> bool:
    """FP8 and integers below a byte have no arithmetic in `scalar_math.cuh`."""
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype.name in FLOAT_NAMES)


def _make_negative_zero(dtype: np.dtype) -> Instruction:
    """Return the constant -0.0, which is the identity of floating-point addition."""
    return Instruction("constant", (), np.dtype(dtype), np.asarray(-0.0).astype(dtype).tobytes())


def _flatten(traced: core.ClosedJaxpr, inputs: Mapping[str, Any]) -> ScalarProgram:
    indices: dict[Instruction, int] = {}

    def emit(op: str, arguments: Sequence[int], dtype: Any, detail: Any = None) -> int:
        if not _is_supported_dtype(dtype):
            raise Unsupported(f"{op} on {dtype}")
        return indices.setdefault(Instruction(op, tuple(arguments), np.dtype(dtype), detail), len(indices))

    def emit_constant(value: Any, aval: Any) -> int:
        if aval.shape:
            raise Unsupported("an array inside a function with a custom derivative")
        return emit("constant", (), aval.dtype, np.asarray(value).astype(aval.dtype).tobytes())

    def emit_multiply_add(a: int, b: int, c: int, dtype: Any) -> int:
        return emit("add", (emit("mul", (a, b), dtype), c), dtype)

    def emit_polynomial(x: int, coefficients: Sequence[int], dtype: Any) -> int:
        return functools.reduce(
            lambda total, c: emit_multiply_add(total, x, c, dtype), reversed(coefficients)
        )

    def walk(jaxpr: Any, constants: Sequence[Any], arguments: Sequence[int]) -> list[int]:
        values: dict[Any, int] = dict(zip(jaxpr.invars, arguments, strict=True))
        values |= {
            x: emit_constant(value, x.aval) for x, value in zip(jaxpr.constvars, constants, strict=True)
        }

        def get_index(x: Any) -> int:
            return emit_constant(x.val, x.aval) if isinstance(x, core.Literal) else values[x]

        for equation in jaxpr.eqns:
            operands, aval = [get_index(x) for x in equation.invars], equation.outvars[0].aval
            op = {"add_any": "add", read_p.name: "read"}.get(equation.primitive.name, equation.primitive.name)
            if inner := scalarize.get_inner_jaxpr(equation):
                results = walk(*inner, operands)
            elif not aval.shape and op in (*lazy_array.IDENTITIES, "stop_gradient", *_RESHAPES):
                results = operands
            elif op == "add" and operands[1] == indices.get(_make_negative_zero(aval.dtype)):
                results = operands[:1]
            elif not aval.shape and op == "fmuladd":
                results = [emit_multiply_add(operands[0], operands[1], operands[2], aval.dtype)]
            elif not aval.shape and op == "polynomial":
                results = [emit_polynomial(operands[0], operands[1:], aval.dtype)]
            elif not aval.shape and (op in ELEMENTWISE or op == "read"):
                detail = int(equation.params[_DETAILS[op]]) if op in _DETAILS else None
                results = [
                    emit(op, operands, aval.dtype, np.dtype(aval.dtype) if "convert" in op else detail)
                ]
            else:
                raise Unsupported(op)
            values |= zip(equation.outvars, results, strict=True)
        return [get_index(x) for x in jaxpr.outvars]

    arguments = [emit("input", (), np.dtype(dtype), name) for name, dtype in inputs.items()]
    outputs = walk(traced.jaxpr, traced.consts, arguments)
    return ScalarProgram(tuple(indices), tuple(outputs)).prune_to_outputs(range(len(outputs)))


def _trace(
    name: str, function: Callable[..., Any], inputs: Mapping[str, Any]
) -> tuple[core.ClosedJaxpr, ScalarProgram]:
    with jax.disable_jit(False), jax.numpy_dtype_promotion("standard"):
        traced = jax.make_jaxpr(lambda *xs: function(*xs))(
            *(jax.ShapeDtypeStruct((), d) for d in inputs.values())
        )

    try:
        return traced, _flatten(traced, inputs)
    except Unsupported as error:
        raise ValueError(_format_unsupported_message(name, error)) from None


@dataclass(frozen=True)
class ReadSite:
    """One read of a captured array. The last two fields index the outputs of the `Derivative`'s program."""

    array: int
    derivative_index: int
    index: tuple[int, ...]


@dataclass(frozen=True)
class Derivative:
    """`program` returns the value, its derivative by the first input, and then the outputs of the sites."""

    program: ScalarProgram
    sites: tuple[ReadSite, ...]

    @property
    def arrays(self) -> list[int]:
        return sorted({site.array for site in self.sites})

    def is_linear_in(self, first_input: str) -> bool:
        return not self.program.prune_to_outputs([1]).uses(first_input)


@dataclass(frozen=True)
class ScalarFunction:
    """A traced function with one scalar result."""

    program: ScalarProgram
    name: str = field(compare=False)
    inputs: Mapping[str, Any] = field(compare=False, repr=False)
    jaxpr: core.ClosedJaxpr = field(compare=False, repr=False)

    @classmethod
    def from_callable(cls, name: str, function: Callable[..., jax.Array], **inputs: Any) -> "ScalarFunction":
        jaxpr, program = _trace(name, function, inputs)
        return cls(program, name, inputs, jaxpr)

    def trace_gradient(self) -> ScalarProgram:
        """Return a program for the value, and its derivative by each input."""

        def linearized(*inputs: jax.Array) -> list[jax.Array]:
            value, derivatives = jax.value_and_grad(lambda xs: core.jaxpr_as_fun(self.jaxpr)(*xs)[0])(inputs)
            return [value, *derivatives]

        return _trace(f"The derivative of {self.name}", linearized, self.inputs)[1]

    def trace_derivative(self, arrays: Sequence[int]) -> Derivative:
        """Return the derivatives by the first input, and by each read of the captured `arrays`."""
        reads = [x for x in self.jaxpr.eqns if x.primitive is read_p and x.params["array"] in arrays]

        def evaluate_perturbed(
            first: jax.Array, perturbations: Sequence[jax.Array], *rest: jax.Array
        ) -> tuple[jax.Array, list[Any]]:
            jaxpr = self.jaxpr.jaxpr
            values: dict[Any, Any] = dict(zip(jaxpr.constvars, self.jaxpr.consts, strict=True))
            values |= zip(jaxpr.invars, (first, *rest), strict=True)
            indices: list[Any] = []
            for equation in jaxpr.eqns:
                operands = [x.val if isinstance(x, core.Literal) else values[x] for x in equation.invars]
                results = lazy_array.bind(equation, *operands)
                if any(equation is read for read in reads):
                    results = [results[0] + perturbations[len(indices)].astype(results[0].dtype)]
                    indices.append([jnp.asarray(i) for i in operands])
                values |= zip(equation.outvars, results, strict=True)
            (result,) = jaxpr.outvars
            return jnp.asarray(result.val if isinstance(result, core.Literal) else values[result]), indices

        def linearized(first: jax.Array, *rest: jax.Array) -> list[jax.Array]:
            perturbations = [np.asarray(-0.0, first.dtype)] * len(reads)
            differentiate = jax.value_and_grad(evaluate_perturbed, (0, 1), has_aux=True)
            (value, indices), (derivative, derivatives) = differentiate(first, perturbations, *rest)
            site_outputs = (
                x
                for site_derivative, index in zip(derivatives, indices, strict=True)
                for x in (site_derivative, *index)
            )
            return [value, derivative, *site_outputs]

        sites, output = [], 2
        for read in reads:
            end = output + 1 + len(read.invars)
            sites.append(ReadSite(read.params["array"], output, tuple(range(output + 1, end))))
            output = end
        return Derivative(_trace(f"The derivative of {self.name}", linearized, self.inputs)[1], tuple(sites))
