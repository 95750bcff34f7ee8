"""Helpers that keep ordinary JAX code valid under `shard_map` and Explicit meshes."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def get_mesh(*avals: Any) -> AbstractMesh:
    meshes = jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def match_varying_axes(*arrays: jax.Array) -> list[jax.Array]:
    """Inside `shard_map`, mark all `arrays` as varying along every axis that any of them varies along.

    The transpose of this cast sums the gradients of replicated arrays.
    """
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - axes)) for axes in varying]
    return [
        jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, missing, strict=True)
    ]


def replicate_array(x: jax.Array) -> jax.Array:
    """Replicate a small index array, which an Explicit mesh cannot scan or scatter while it is sharded."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.reshard(x, NamedSharding(mesh, PartitionSpec())) if mesh.explicit_axes else x


def unshard_axis(x: jax.Array, axis: int) -> jax.Array:
    """Replicate `x` along `axis`, since an Explicit mesh rejects operations along a sharded axis."""
    sharding = jax.typeof(x).sharding
    spec = (None if n == axis % x.ndim else entry for n, entry in enumerate(sharding.spec))
    return jax.reshard(x, sharding.update(spec=PartitionSpec(*spec))) if sharding.mesh.explicit_axes else x


def match_row_sharding(target: jax.Array, rows: jax.Array) -> jax.Array:
    """Shard `rows` like the last axes of `target`, as a scatter under an Explicit mesh requires."""
    sharding = jax.typeof(target).sharding
    spec = PartitionSpec(None, *sharding.spec[1 - rows.ndim :])
    return jax.reshard(rows, sharding.update(spec=spec)) if sharding.mesh.explicit_axes else rows


def get_axis_size(axis_name: Any) -> int:
    try:
        return jax.lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name must name an axis of an enclosing shard_map or pmap, but is {axis_name!r}."
        ) from None


def shard_like(cotangent: jax.Array, primal: jax.Array) -> jax.Array:
    """Shard `cotangent` like `primal`, as an Explicit mesh requires."""
    sharding = jax.typeof(primal).sharding
    return jax.reshard(cotangent, sharding) if sharding.mesh.explicit_axes else cotangent
