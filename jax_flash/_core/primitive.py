"""Makes JAX primitives of an `Operation`.

`bind_operation` binds an outer primitive, which has the batching rule. Its lowering partitions the call, and
binds a local primitive on each device's shard. That lowers to the kernels, or to the XLA fallback.
"""

import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding

from jax_flash._core import jax_compat, partitioning, sharding
from jax_flash._core.operation import Function, Operation
from jax_flash._cuda import kernel
from jax_flash._cuda.device import ACT_AS_VARIABLE, Device, get_target_device

_PACKAGE = Path(__file__).parents[1]

# The platforms that run kernels. Each maps a program's backend to its GPU, or to None for the XLA fallback.
DEVICE_SELECTORS: dict[str, Callable[[Any], Device | None]] = {"cuda": get_target_device}

# Source locations then name the user's line. This also keeps stack frames out of what the partitioner lowers:
# XLA before JAX 0.11 confuses them with the main program's, and can loop forever.
source_info_util.register_exclusion(str(_PACKAGE))


class SlowPathWarning(UserWarning):
    """A call on a GPU runs on the XLA fallback, because no kernel supports it."""


def bind_operation(operation: Operation, *operands: jax.Array) -> Sequence[jax.Array]:
    primitives = _get_primitives(operation.name)
    outer = primitives.on_devices if _has_auto_axes(operands) else primitives.abstract
    return outer.bind(*operands, operation=operation)


def bind_local_operation(operation: Operation, *operands: jax.Array) -> Sequence[jax.Array]:
    """Bind `operation` from inside another operation, on operands that are already one device's shard."""
    return _get_primitives(operation.name).local.bind(*operands, operation=operation)


def _has_auto_axes(operands: Sequence[jax.Array]) -> bool:
    mesh = sharding.get_mesh(*map(jax.typeof, operands))
    return mesh.empty or bool(mesh.auto_axes)


@functools.cache
def _hash_library() -> str:
    python_sources = b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))
    return hashlib.sha256(python_sources + kernel.hash_sources().encode()).hexdigest()[:32]


def _partition_operation(*operands: jax.Array, operation: Operation) -> Sequence[jax.Array]:
    if sharding.get_mesh(*map(jax.typeof, operands)).explicit_axes:
        return partitioning.map_explicit_axes(
            operation, functools.partial(bind_operation, operation), *operands
        )
    local = functools.partial(bind_local_operation, operation)
    if not _has_auto_axes(operands):
        return local(*operands)
    # JAX's compilation cache cannot see what the partitioner will call, so the program must identify it.
    callee = _hash_library(), os.environ.get(ACT_AS_VARIABLE), operation
    with jax_compat.set_xla_metadata(jax_flash=hashlib.sha256(repr(callee).encode()).hexdigest()):
        return partitioning.partition_auto_axes(operation, local, *operands)


def _lower_fallback(*operands: jax.Array, operation: Operation) -> Sequence[jax.Array]:
    return operation.run_batched_fallback(*operands)


def _lower_to_kernels(
    platform: str, ctx: mlir.LoweringRuleContext, *values: Any, operation: Operation
) -> Any:
    device = DEVICE_SELECTORS[platform](ctx.module_context.backend)
    avals: Sequence[Any] = ctx.avals_in
    if device and all(aval.size for aval in (*avals, *ctx.avals_out)):
        reason = operation.get_fallback_reason(device, *avals)
        if reason is None:
            return mlir.lower_fun(functools.partial(operation.launch_kernels, device))(ctx, *values)
        if platform == "cuda":
            warnings.warn(reason, SlowPathWarning, stacklevel=1)
    return mlir.lower_fun(_lower_fallback)(ctx, *values, operation=operation)


def _abstract_eval(*avals: Any, operation: Operation) -> list[Any]:
    mesh, specs = (
        sharding.get_mesh(*avals),
        partitioning.make_explicit_partition(operation, avals).result_specs,
    )
    return [
        avals[0].update(
            shape=result.shape, dtype=result.dtype, weak_type=False, sharding=NamedSharding(mesh, spec)
        )
        for result, spec in zip(operation.infer_result_shapes(*avals), specs, strict=True)
    ]


def _apply_batching_rule(
    bind: Function, operands: Sequence[jax.Array], axes: Sequence[int | None], *, operation: Operation
) -> Any:
    """Add a vmap axis to the same launch. An unmapped operand gets size 1 along it, and is not copied."""
    pairs = zip(operands, axes, strict=True)
    results = bind(operation, *(x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs))
    return results, [0] * len(results)


def _reject_jvp(*_: Any, operation: Operation) -> Any:
    raise NotImplementedError(operation.no_derivative_message)


def _make_eager_impl(primitive: Primitive) -> Callable[..., Any]:
    jitted = jax.jit(primitive.bind, static_argnames="operation")

    def run(*operands: jax.Array, operation: Operation) -> Any:
        with jax.disable_jit(False):
            return jitted(*operands, operation=operation)

    return run


@dataclass(frozen=True)
class _Primitives:
    local: Primitive
    # There are two outer primitives because custom partitioning needs concrete devices during lowering, and
    # requesting those rules out abstract meshes.
    on_devices: Primitive
    abstract: Primitive


@functools.cache
def _get_primitives(name: str) -> _Primitives:
    local, on_devices, abstract = (Primitive(f"jax_flash_{name}{suffix}") for suffix in ("_local", "", ""))
    for primitive in local, on_devices, abstract:
        primitive.multiple_results = True
        primitive.def_abstract_eval(_abstract_eval)
    mlir.register_lowering(local, mlir.lower_fun(_lower_fallback))
    for platform in DEVICE_SELECTORS:
        mlir.register_lowering(local, functools.partial(_lower_to_kernels, platform), platform=platform)
    batching.primitive_batchers[local] = functools.partial(_apply_batching_rule, bind_local_operation)
    for outer in on_devices, abstract:
        outer.def_impl(_make_eager_impl(outer))
        mlir.register_lowering(outer, mlir.lower_fun(_partition_operation))
        batching.primitive_batchers[outer] = functools.partial(_apply_batching_rule, bind_operation)
        ad.primitive_jvps[outer] = _reject_jvp
    jax_compat.require_devices_during_lowering(on_devices)
    return _Primitives(local, on_devices, abstract)
