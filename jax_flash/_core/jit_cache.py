"""Caches the trace of each public call by signature, and runs an eager call as one jitted program.

Preparing a call's arguments op by op would take milliseconds, also under `grad` and `vmap`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jax_flash._core.validation import is_traced, require_static_shapes

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_StaticOption = int | float | str | np.dtype | type

# The keyword arguments whose values change from one step to the next.
_POSITION_OPTIONS = "q_offset", "q_lengths", "kv_lengths", "query_seq_lengths", "key_value_seq_lengths"


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _call_jitted(
    function: Callable[..., Any], tree: Any, static_options: Sequence[Any], arrays: Sequence[Any]
) -> Any:
    leaves = [x if option is None else option[1] for option, x in zip(static_options, arrays, strict=True)]
    args, kwargs = jax.tree.unflatten(tree, leaves)
    return function(*args, **kwargs)


def _is_opaque(x: object) -> bool:
    """A mod may be a pytree, such as `jax.tree_util.Partial`, whose leaves omit what it closes over."""
    return isinstance(x, list) or callable(x)


def _move_position_to_device(value: Any) -> Any:
    """Return host integers as a device array, so that new values reuse the compiled program.

    The scalar 0 stays static, since it selects top-left alignment, which the heuristics use. So do invalid
    values and those beyond int32, which need the validation on the host.
    """
    if value is None or is_traced(value):
        return value
    array = np.asarray(value)
    is_int32 = array.dtype.kind in "iu" and np.array_equal(array, array.astype(np.int32))
    return jax.device_put(array.astype(np.int32)) if is_int32 and (array.ndim or array) else value


def jit_with_static_options(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Jit the calls whose arguments are all device arrays or hashable scalars.

    Other calls run `function` directly, because lists and mods may change between calls.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        names = [name for name in _POSITION_OPTIONS if name in kwargs]
        if names and not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, kwargs))):
            kwargs.update({name: _move_position_to_device(kwargs[name]) for name in names})
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=_is_opaque)
        require_static_shapes(function.__name__, *leaves)
        if not all(isinstance(x, jax.Array | _StaticOption) for x in leaves):
            return function(*args, **kwargs)
        # The key includes each type, since 1, 1.0 and True compare equal.
        static_options = tuple(None if isinstance(x, jax.Array) else (type(x), x) for x in leaves)
        return _call_jitted(
            function, tree, static_options, [x if isinstance(x, jax.Array) else None for x in leaves]
        )

    return call
