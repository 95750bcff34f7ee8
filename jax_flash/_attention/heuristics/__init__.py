"""Cost models that select the attention kernels' tiles and schedules from the shape of a call."""

from jax_flash._attention.heuristics.arch_spec import ArchSpec
from jax_flash._attention.heuristics.sm80 import Sm80Spec
from jax_flash._attention.heuristics.sm90 import Sm90Spec
from jax_flash._cuda.device import Device

_SPECS: dict[str, type[ArchSpec]] = {"sm80": Sm80Spec, "sm90": Sm90Spec}


def get_arch_spec(device: Device) -> ArchSpec:
    return _SPECS[device.backend_name](device)
