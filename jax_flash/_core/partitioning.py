"""Runs an operation on each device's shard of its operands, under Explicit and Auto meshes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jax_flash._core.jax_compat import ArrayMapping, SdyShardingRule, custom_partitioning, get_hlo_sharding
from jax_flash._core.operation import Function, Operation, Shaped
from jax_flash._core.sharding import get_mesh

Axes = tuple[str, ...]


@dataclass(frozen=True)
class _LabelledArray:
    labels: tuple[str, ...]
    shape: tuple[int, ...]


def _label_axes(
    operation: Operation, operands: Sequence[Shaped]
) -> tuple[list[_LabelledArray], list[_LabelledArray], list[str]]:
    """Return the labelled operands, the labelled results, and the shardable labels."""
    signature = operation.signature
    batch = [f"batch{axis}" for axis in range(len(signature.batch_shape(operands)))]

    def label_arrays(names: Sequence[Sequence[str]], arrays: Sequence[Shaped]) -> list[_LabelledArray]:
        return [_LabelledArray((*batch, *labels), x.shape) for labels, x in zip(names, arrays, strict=True)]

    results = label_arrays(signature.results, operation.infer_result_shapes(*operands))
    return label_arrays(signature.operands, operands), results, [*batch, *signature.shardable_axes]


def _as_axes(entry: str | Axes | None) -> Axes:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


class Partition:
    """How one call is sharded: the mesh axes of each label, taken from the first operand that shards it.

    An array with fewer indices than devices along a label, such as two KV heads on eight devices, stays
    replicated, and each device slices its own index. That and `psum` require `allows_collectives`.
    """

    def __init__(
        self,
        operation: Operation,
        mesh: AbstractMesh,
        operands: Sequence[Shaped],
        specs: Sequence[PartitionSpec],
        allows_collectives: bool = True,
    ) -> None:
        self._mesh = mesh
        allows_collectives &= operation.signature.allows_psum
        self._operands, self._results, shardable_axes = _label_axes(operation, operands)
        self._axes: dict[str, Axes] = {}
        for array, spec in zip(self._operands, specs, strict=True):
            for label, entry in zip(array.labels, spec, strict=False):
                taken = {axis for axes in self._axes.values() for axis in axes}
                axes = tuple(axis for axis in _as_axes(entry) if axis not in taken)
                while axes and not self._can_split(label, self._count_devices(axes), allows_collectives):
                    axes = axes[:-1]
                if axes and label in shardable_axes:
                    self._axes.setdefault(label, axes)
        self.operand_specs = tuple(map(self._make_spec, self._operands))
        self.result_specs = tuple(map(self._make_spec, self._results))

    def _count_devices(self, axes: Axes) -> int:
        return math.prod(self._mesh.shape[axis] for axis in axes)

    def _can_split(self, label: str, device_count: int, allows_collectives: bool) -> bool:
        def list_sizes(arrays: list[_LabelledArray]) -> list[int]:
            return [x.shape[x.labels.index(label)] if label in x.labels else 1 for x in arrays]

        operands, results = list_sizes(self._operands), list_sizes(self._results)
        uneven = [size for size in [n for n in operands if n != 1] + results if size % device_count]
        return max(operands) % device_count == 0 and all(
            allows_collectives and device_count % size == 0 for size in uneven
        )

    def _make_spec(self, array: _LabelledArray) -> PartitionSpec:
        splits = [self._axes.get(label, ()) for label in array.labels]
        pairs = zip(splits, array.shape, strict=True)
        return PartitionSpec(
            *(axes if axes and size % self._count_devices(axes) == 0 else None for axes, size in pairs)
        )

    def _list_shared_axes(self, array: _LabelledArray) -> list[tuple[int, jax.Array]]:
        """List the axes whose indices several devices share, each with this device's index."""
        splits = [(axis, self._axes.get(label, ())) for axis, label in enumerate(array.labels)]
        return [
            (axis, jax.lax.axis_index(axes) // (self._count_devices(axes) // array.shape[axis]))
            for axis, axes in splits
            if 1 < array.shape[axis] < self._count_devices(axes)
        ]

    def wrap_per_shard(self, function: Function) -> Function:
        def slice_shared_axes(x: jax.Array, array: _LabelledArray) -> jax.Array:
            for axis, entry in self._list_shared_axes(array):
                x = jax.lax.dynamic_slice_in_dim(x, entry, 1, axis)
            return x

        def combine(x: jax.Array, array: _LabelledArray, spec: PartitionSpec) -> jax.Array:
            for axis, entry in self._list_shared_axes(array):
                global_array = jnp.zeros((*x.shape[:axis], array.shape[axis], *x.shape[axis + 1 :]), x.dtype)
                x = jax.lax.dynamic_update_slice_in_dim(global_array, x, entry, axis)
            kept = {axis for entry in spec for axis in _as_axes(entry)}
            summed = tuple(axis for axes in self._axes.values() for axis in axes if axis not in kept)
            return jax.lax.psum(x, summed) if summed else x

        def run(*shards: jax.Array) -> tuple[jax.Array, ...]:
            results = function(*map(slice_shared_axes, shards, self._operands))
            return tuple(map(combine, results, self._results, self.result_specs))

        return run


def make_explicit_partition(operation: Operation, avals: Sequence[Any]) -> Partition:
    return Partition(operation, get_mesh(*avals), avals, [aval.sharding.spec for aval in avals])


def map_explicit_axes(operation: Operation, function: Function, *operands: jax.Array) -> Sequence[jax.Array]:
    avals = [jax.typeof(x) for x in operands]
    mesh, partition = get_mesh(*avals), make_explicit_partition(operation, avals)
    specs = partition.operand_specs
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            partition.wrap_per_shard(function),
            in_specs=specs,
            out_specs=partition.result_specs,
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )(*jax.reshard(operands, specs))


def _make_sharding_rule(operation: Operation, operands: Sequence[Shaped]) -> SdyShardingRule:
    inputs, outputs, shardable_axes = _label_axes(operation, operands)
    widest: dict[str, int] = {}
    for array in inputs + outputs:
        for label, size in zip(array.labels, array.shape, strict=True):
            widest[label] = max(size, widest.get(label, 0))
    # A broadcast axis gets its own factor.
    factors = [
        [
            label if size == widest[label] or size > 1 else f"{label}_of{index}"
            for label, size in zip(x.labels, x.shape, strict=True)
        ]
        for index, x in enumerate(inputs + outputs)
    ]
    mappings = tuple(ArrayMapping(*labels) for labels in factors)
    replicated_factors = tuple(
        dict.fromkeys(factor for labels in factors for factor in labels if factor not in shardable_axes)
    )
    return SdyShardingRule(
        mappings[: len(inputs)], mappings[len(inputs) :], need_replication_factors=replicated_factors
    )


def _decode_partition_spec(mesh: Mesh, operand: jax.ShapeDtypeStruct) -> PartitionSpec:
    """Return the complete mesh axes of a sharding that XLA proposes. JAX's decoder fails on partial axes."""
    sharding = get_hlo_sharding(operand)
    if not sharding.is_tiled():
        return PartitionSpec()
    tiles = np.unravel_index(
        np.argsort(sharding.tile_assignment_devices()), sharding.tile_assignment_dimensions()
    )
    spec = []
    for tile in tiles[: operand.ndim]:
        steps = {
            name: np.diff(tile.reshape(mesh.axis_sizes), axis=i) for i, name in enumerate(mesh.axis_names)
        }
        strides = {name: step.min() for name, step in steps.items() if step.size and step.min() > 0}
        spec.append(tuple(sorted(strides, key=lambda name: -strides[name])) or None)
    return PartitionSpec(*spec)


def partition_auto_axes(
    operation: Operation, function: Function, *operands: jax.Array
) -> Sequence[jax.Array]:
    avals = [jax.typeof(x) for x in operands]
    outer = get_mesh(*avals)

    def partition(mesh: Mesh, shapes: Sequence[jax.ShapeDtypeStruct], _: Any) -> tuple[Any, ...]:
        devices = np.array(sorted(shapes[0].sharding.device_set, key=lambda device: device.id))
        if outer.manual_axes:  # The shardings then span only the Auto axes.
            sizes = [outer.shape[axis] for axis in outer.auto_axes]
            mesh = Mesh(devices[: math.prod(sizes)].reshape(sizes), outer.auto_axes)
        elif mesh.empty:
            mesh = Mesh(devices, ("devices",))
        specs = [_decode_partition_spec(mesh, shape) for shape in shapes]
        split = Partition(
            operation, mesh.abstract_mesh, shapes, specs, allows_collectives=not outer.manual_axes
        )

        def run_on_shards(*shards: jax.Array) -> Sequence[jax.Array]:
            global_mesh = mesh.abstract_mesh if outer.empty else outer
            with jax.sharding.use_abstract_mesh(
                global_mesh.update_axis_types(dict.fromkeys(global_mesh.axis_names, AxisType.Manual))
            ):
                return split.wrap_per_shard(function)(*shards)

        results, inputs = (
            [NamedSharding(mesh, s) for s in specs] for specs in (split.result_specs, split.operand_specs)
        )
        return mesh, run_on_shards, tuple(results), tuple(inputs)

    partitioned = custom_partitioning(lambda *arrays: tuple(function(*arrays)))
    partitioned.def_partition(
        partition, decode_shardings=False, sharding_rule=_make_sharding_rule(operation, avals)
    )
    return partitioned(*operands)
