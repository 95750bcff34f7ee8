"""Every use of a private or experimental JAX API, so that a JAX release can break only this module."""

from typing import Any

import jax
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive

__all__ = [
    "ArrayMapping",
    "SdyShardingRule",
    "custom_partitioning",
    "get_hlo_sharding",
    "require_devices_during_lowering",
    "set_xla_metadata",
]


def require_devices_during_lowering(primitive: Primitive) -> None:
    """Make JAX assign concrete devices before it lowers `primitive`, as custom partitioning needs."""
    prim_requires_devices_during_lowering.add(primitive)


def get_hlo_sharding(operand: jax.ShapeDtypeStruct) -> Any:
    """Return XLA's `HloSharding` of `operand`."""
    return operand.sharding._to_xla_hlo_sharding(operand.ndim)
