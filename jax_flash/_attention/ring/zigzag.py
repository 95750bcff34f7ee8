"""The token order that balances causal ring attention over the devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_flash._core.sharding import unshard_axis


def _permute_chunks(x: ArrayLike, devices: int, axis: int, inverse: bool) -> jax.Array:
    x = jnp.asarray(x)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis must be from {-x.ndim} to {x.ndim - 1}, but is {axis}.")
    if not isinstance(devices, int | np.integer) or devices < 1 or x.shape[axis] % (2 * devices):
        raise ValueError(
            f"2 * devices must be positive and divide axis {axis} of {x.shape}, but devices is {devices!r}."
        )
    order = np.stack([np.arange(devices), 2 * devices - 1 - np.arange(devices)], 1).ravel()
    sharding = jax.typeof(x).sharding
    chunks = jnp.split(unshard_axis(x, axis), 2 * devices, axis)
    result = jnp.concatenate([chunks[n] for n in (np.argsort(order) if inverse else order)], axis)
    return jax.reshard(result, sharding) if sharding.mesh.explicit_axes else result


def zigzag(x: ArrayLike, devices: int, axis: int = 1) -> jax.Array:
    """Split `axis` into `2 * devices` chunks, and order them so that device `d` gets the d-th from each end.

    Examples:
        >>> zigzag(jnp.arange(8), 2, axis=0).tolist()
        [0, 1, 6, 7, 2, 3, 4, 5]
    """
    return _permute_chunks(x, devices, axis, inverse=False)


def unzigzag(x: ArrayLike, devices: int, axis: int = 1) -> jax.Array:
    """Undo `zigzag`.

    Examples:
        >>> unzigzag(jnp.array([0, 1, 6, 7, 2, 3, 4, 5]), 2, axis=0).tolist()
        [0, 1, 2, 3, 4, 5, 6, 7]
    """
    return _permute_chunks(x, devices, axis, inverse=True)
