"""Evaluates single elements of JAX's array primitives.

A lazy array is a function from an index to a scalar, so slicing and reshaping only transform indices.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_flash._scalar.ir import ELEMENTWISE

Equation = Any  # `core.JaxprEqn`, whose annotations lack the `shape` and `dtype` of its variables
Index = tuple[Any, ...]
LazyArray = Callable[[Index], jax.Array]

MAX_UNROLLED_TERMS = 64  # per reduction, contraction, concatenation or loop
_REDUCTIONS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_CUMULATIVE: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "cumsum": lax.add,
    "cumprod": lax.mul,
    "cummax": lax.max,
    "cummin": lax.min,
    "cumlogsumexp": jnp.logaddexp,
}
_ARG_REDUCTIONS = {"argmax": jnp.greater, "argmin": jnp.less}
_TOTAL_ORDER_COMPARISONS = {"eq_to": lax.eq, "lt_to": lax.lt, "le_to": lax.le}
IDENTITIES = {"copy", "copy_p", "pvary", "name", "reshard", "sharding_constraint", "mesh_cast"}


class Unsupported(Exception):
    """Raised for an operation that cannot be compiled. `location` is the source line that uses it."""

    def __init__(self, operation: str, location: str = "") -> None:
        super().__init__(operation)
        self.location = location


def bind(equation: Equation, *arguments: Any) -> list[Any]:
    """Bind the primitive of `equation` to scalar `arguments`."""
    options = {name: None if name.endswith("sharding") else value for name, value in equation.params.items()}
    results = equation.primitive.bind(*arguments, **equation.primitive.get_bind_params(options))
    return results if equation.primitive.multiple_results else [results]


def to_int32_index(value: Any) -> jax.Array:
    value = jnp.asarray(value)
    if value.dtype.itemsize >= 4 and value.dtype != np.int32:
        value = value.clip(0, np.asarray(2**31 - 1, value.dtype))
    return value.astype(np.int32)


def _clamp_index(index: Any, size: int) -> Any:
    return min(max(index, 0), size - 1) if isinstance(index, int) else index.clip(0, size - 1)


def _clamp_slice_start(start: Any, size: int, extent: int) -> jax.Array:
    return lax.clamp(np.int32(0), to_int32_index(start), np.int32(size - extent))


def _map_reshape_index(old: Sequence[int], new: Sequence[int], index: Index) -> Index:
    kept = [i for i, size in zip(index, new, strict=True) if size != 1]
    if [n for n in old if n != 1] == [n for n in new if n != 1]:
        return tuple(0 if size == 1 else kept.pop(0) for size in old)
    flat = to_int32_index(sum(i * math.prod(new[axis + 1 :]) for axis, i in enumerate(index)))
    strides = (np.int32(math.prod(old[axis + 1 :])) for axis in range(len(old)))
    return tuple(lax.rem(lax.div(flat, stride), np.int32(n)) for stride, n in zip(strides, old, strict=True))


def _concatenate(parts: Sequence[LazyArray], sizes: Sequence[int], axis: int, index: Index) -> jax.Array:
    result = None
    for part, end, size in zip(parts, itertools.accumulate(sizes), sizes, strict=True):
        part_index = index[axis] - (end - size)
        if isinstance(part_index, int) and not 0 <= part_index < size:
            continue
        value = part((*index[:axis], _clamp_index(part_index, size), *index[axis + 1 :]))
        result = value if result is None else jnp.where(part_index >= 0, value, result)
    assert result is not None
    return result


def stack(parts: Sequence[LazyArray], axis: int, index: Index) -> jax.Array:
    """Return one element of `parts` stacked along `axis`."""
    expanded = [functools.partial(lambda x, at: x(at[:axis] + at[axis + 1 :]), x) for x in parts]
    return _concatenate(expanded, [1] * len(parts), axis, index)


def _select_element(elements: Sequence[jax.Array], index: Any) -> jax.Array:
    return elements[index] if isinstance(index, int) else lax.select_n(to_int32_index(index), *elements)


def _pad(equation: Equation, x: LazyArray, padding: LazyArray, index: Index) -> jax.Array:
    shape = equation.invars[0].aval.shape
    if 0 in shape:
        return padding(())
    inside: Any = True
    source = []
    for i, size, (low, _, interior) in zip(index, shape, equation.params["padding_config"], strict=True):
        offset, stride = i - int(low), int(interior) + 1
        inside &= (offset >= 0) & (offset < size * stride) & (offset % stride == 0)
        source.append(_clamp_index(offset // stride, size))
    return jnp.where(inside, x(tuple(source)), padding(()))


def _accumulate(equation: Equation, x: LazyArray, index: Index) -> jax.Array:
    """Return one element of a cumulative reduction."""
    axis, is_reversed = equation.params["axis"], equation.params["reverse"]
    positions = list(range(equation.invars[0].aval.shape[axis]))
    step = index[axis]
    if is_reversed:
        positions, step = positions[::-1], len(positions) - 1 - step
    if isinstance(step, int):
        positions = positions[: step + 1]
    terms = (x((*index[:axis], i, *index[axis + 1 :])) for i in positions)
    return _select_element(list(itertools.accumulate(terms, _CUMULATIVE[equation.primitive.name])), step)


def _find_extremum(equation: Equation, x: LazyArray, index: Index) -> jax.Array:
    """Return one element of `argmax` or `argmin`: the index of the first NaN, or of the first extremum."""
    (axis,), dtype = equation.params["axes"], np.dtype(equation.params["index_dtype"])
    best, *rest = (x((*index[:axis], i, *index[axis:])) for i in range(equation.invars[0].aval.shape[axis]))
    best_index = jnp.zeros((), dtype)
    for i, value in enumerate(rest, 1):
        is_better = _ARG_REDUCTIONS[equation.primitive.name](value, best) | (
            jnp.isnan(value) & ~jnp.isnan(best)
        )
        best, best_index = jnp.where(is_better, value, best), jnp.where(is_better, dtype.type(i), best_index)
    return best_index


def _to_total_order_key(value: jax.Array) -> jax.Array:
    """Return an integer that orders floats as IEEE 754's totalOrder does, which `searchsorted` uses."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    bits = lax.bitcast_convert_type(value, np.dtype(f"int{8 * value.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _gather(equation: Equation, x: LazyArray, starts: LazyArray, index: Index) -> jax.Array:
    dimension_numbers, extents = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    operand = equation.invars[0].aval
    if dimension_numbers.operand_batching_dims:
        raise Unsupported("a batched gather")
    batch = tuple(i for axis, i in enumerate(index) if axis not in dimension_numbers.offset_dims)
    offsets = (index[axis] for axis in dimension_numbers.offset_dims)
    position = [
        0 if axis in dimension_numbers.collapsed_slice_dims else next(offsets) for axis in range(len(extents))
    ]
    inside: Any = True
    for entry, axis in enumerate(dimension_numbers.start_index_map):
        start = starts((*batch, entry))
        position[axis] += _clamp_slice_start(start, operand.shape[axis], extents[axis])
        inside &= (start >= 0) & (to_int32_index(start) <= operand.shape[axis] - extents[axis])
    if equation.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return x(tuple(position))
    return jnp.where(inside, x(tuple(position)), np.asarray(equation.params["fill_value"], operand.dtype))


def _dot(equation: Equation, inputs: Sequence[LazyArray], index: Index) -> jax.Array:
    """Return one element of a `dot_general`, whose axes are the batch axes and each operand's free axes."""
    contracted, batch = equation.params["dimension_numbers"]
    shapes, dtype = [x.aval.shape for x in equation.invars], equation.outvars[0].aval.dtype
    contracted_sizes = [shapes[0][axis] for axis in contracted[0]]
    if not 0 < math.prod(contracted_sizes) <= MAX_UNROLLED_TERMS:
        raise Unsupported(f"a contraction over {math.prod(contracted_sizes)} entries")
    accumulator_dtype = np.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype

    def term(contracted_index: Index) -> jax.Array:
        free, factors = iter(index[len(batch[0]) :]), []
        for x, shape, batch_axes, contracted_axes in zip(inputs, shapes, batch, contracted, strict=True):
            fixed = dict(zip(batch_axes, index, strict=False)) | dict(
                zip(contracted_axes, contracted_index, strict=True)
            )
            factors.append(x(tuple(fixed[a] if a in fixed else next(free) for a in range(len(shape)))))
        return factors[0].astype(accumulator_dtype) * factors[1].astype(accumulator_dtype)

    return functools.reduce(jnp.add, map(term, np.ndindex(*contracted_sizes))).astype(dtype)


def read_split_element(equation: Equation, x: LazyArray, result_index: int, index: Index) -> jax.Array:
    """Return one element of one result of `split` or `unstack`."""
    axis = equation.params["axis"]
    if equation.primitive.name == "unstack":
        return x((*index[:axis], result_index, *index[axis:]))
    start = int(sum(equation.params["sizes"][:result_index]))
    return x((*index[:axis], start + index[axis], *index[axis + 1 :]))


def _map_source_index(equation: Equation, inputs: Sequence[LazyArray], index: Index) -> Index | None:
    """Return the first operand's index for a result `index`, or None unless the equation only moves data."""
    options, shape = equation.params, equation.outvars[0].aval.shape
    old = equation.invars[0].aval.shape if equation.invars else ()
    match equation.primitive.name:
        case name if name in IDENTITIES:
            return index
        case "squeeze" | "expand_dims":
            return _map_reshape_index(old, shape, index)
        case "reshape" if options.get("dimensions") is None:
            return _map_reshape_index(old, shape, index)
        case "broadcast_in_dim":
            axes = zip(options["broadcast_dimensions"], old, strict=True)
            return tuple(0 if n == 1 else index[axis] for axis, n in axes)
        case "transpose":
            return tuple(index[axis] for axis in np.argsort(options["permutation"]))
        case "rev":
            return tuple(shape[a] - 1 - i if a in options["dimensions"] else i for a, i in enumerate(index))
        case "slice":
            steps = zip(options["start_indices"], options["strides"] or [1] * len(index), index, strict=True)
            return tuple(start + stride * i for start, stride, i in steps)
        case "dynamic_slice":
            slices = zip(inputs[1:], old, shape, index, strict=True)
            return tuple(
                i if n == kept else _clamp_slice_start(start(()), n, kept) + i for start, n, kept, i in slices
            )
    return None


def evaluate_element(equation: Equation, inputs: Sequence[LazyArray], index: Index) -> jax.Array:
    """Return one element of the result of `equation`."""
    if (source := _map_source_index(equation, inputs, index)) is not None:
        return inputs[0](source)
    name, options = equation.primitive.name, equation.params
    shapes, shape = [x.aval.shape for x in equation.invars], equation.outvars[0].aval.shape
    match name:
        case "iota":
            return jnp.asarray(index[options["dimension"]]).astype(options["dtype"])
        case "concatenate" if len(inputs) <= MAX_UNROLLED_TERMS:
            axis = options["dimension"]
            return _concatenate(inputs, [part_shape[axis] for part_shape in shapes], axis, index)
        case "stack" if len(inputs) <= MAX_UNROLLED_TERMS:
            return stack(inputs, options["axis"], index)
        case "pad":
            return _pad(equation, inputs[0], inputs[1], index)
        case "gather":
            return _gather(equation, inputs[0], inputs[1], index)
        case "dot_general":
            return _dot(equation, inputs, index)
    if name in _REDUCTIONS and 0 < math.prod(shapes[0]) <= MAX_UNROLLED_TERMS * math.prod(shape):
        rest = iter(index)
        ranges = [range(n) if axis in options["axes"] else [next(rest)] for axis, n in enumerate(shapes[0])]
        return functools.reduce(_REDUCTIONS[name], map(inputs[0], itertools.product(*ranges)))
    if name in _CUMULATIVE and shape[options["axis"]] <= MAX_UNROLLED_TERMS:
        return _accumulate(equation, inputs[0], index)
    if name in _ARG_REDUCTIONS and shapes[0][options["axes"][0]] <= MAX_UNROLLED_TERMS:
        return _find_extremum(equation, inputs[0], index)
    if name not in (
        *ELEMENTWISE,
        *_TOTAL_ORDER_COMPARISONS,
        "stop_gradient",
        "add_any",
        "polynomial",
        "fmuladd",
    ):
        raise Unsupported(name)
    scalars = [
        x(tuple(0 if n == 1 else i for i, n in zip(index, s, strict=False)))
        for x, s in zip(inputs, shapes, strict=True)
    ]
    if name in _TOTAL_ORDER_COMPARISONS:
        return _TOTAL_ORDER_COMPARISONS[name](*map(_to_total_order_key, scalars))
    return bind(equation, *scalars)[0]


def make_lazy_scalar(scalar: jax.Array) -> LazyArray:
    return lambda _: scalar


def memoize_elements(x: LazyArray) -> LazyArray:
    """Return `x` with a cache, so that an element that is used twice is computed once."""
    memo: dict[Any, tuple[Index, jax.Array]] = {}

    def entry(index: Index) -> jax.Array:
        key = tuple(i if isinstance(i, int) else (id(i),) for i in index)
        if key not in memo:
            memo[key] = index, x(index)  # The reference keeps the ids in `key` unique.
        return memo[key][1]

    return entry


def materialize(x: LazyArray, shape: Sequence[int]) -> LazyArray:
    """Evaluate the elements of a small array now, so that reading one does not recurse into its operands."""
    if math.prod(shape) > MAX_UNROLLED_TERMS:
        return x
    elements = [x(index) for index in np.ndindex(*shape)]
    return lambda index: _select_element(
        elements, sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index))
    )
