"""The target GPU: its size, and the hardware features that its kernels use."""

import enum
import os
import re
from dataclasses import dataclass
from typing import Any

from jax.extend.backend import get_backend

ARCH_VARIABLE, ACT_AS_VARIABLE = "JAX_FLASH_ARCH", "JAX_FLASH_ACT_AS"

# The maximum shared memory of one CTA, by compute capability.
_SMEM_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_DEFAULT_SMEM_KIB = 99


class Feature(enum.Flag):
    """Hardware features beyond sm_80. Kernels receive each as a constant, such as `kHasTma`."""

    TMA = enum.auto()
    CLUSTERS = enum.auto()  # thread block clusters and distributed shared memory
    PDL = enum.auto()  # programmatic dependent launch
    STMATRIX = enum.auto()
    VECTOR_REDUCTION = enum.auto()  # red.global.add.v4.f32
    WGMMA = enum.auto()
    FP8_MMA = enum.auto()


@dataclass(frozen=True)
class Device:
    capability: int  # 90 for sm_90
    sm_count: int = 132  # The default is an H100 SXM's. Results are correct for any value.
    physical_capability: int | None = None  # that of the GPU, if `capability` overrides it
    is_virtual: bool = False  # Kernels are compiled only to PTX, with line information.

    def has(self, feature: Feature) -> bool:
        """Return whether kernels for this device use `feature`."""
        if self.capability == 90:
            return True
        # Other GPUs run kernels for compute_80 or compute_89. On sm_100, ptxas emulates FP8 `mma.sync`.
        return feature is Feature.FP8_MMA and (self.capability == 89 or self.capability >= 120)

    @property
    def backend_name(self) -> str:
        """The kernel generation: "sm90" uses wgmma, and "sm80" uses `mma.sync`."""
        return "sm90" if self.has(Feature.WGMMA) else "sm80"

    @property
    def smem_bytes(self) -> int:
        return 1024 * _SMEM_KIB.get(self.capability, _DEFAULT_SMEM_KIB)

    def get_ctas_per_sm(self, cta_smem_bytes: int) -> int:
        """Return the occupancy limit from shared memory. The driver reserves 1 KiB for each CTA."""
        cta_kib = -(-cta_smem_bytes // 1024)
        return (self.smem_bytes // 1024 + 1) // (cta_kib + 1)

    @property
    def instruction_set(self) -> str:
        """The oldest PTX target that has all instructions of this device's kernels."""
        if self.has(Feature.WGMMA):
            return "compute_90a"
        return "compute_89" if self.capability >= 89 else "compute_80"

    @property
    def arch(self) -> str:
        """The target of ptxas. As with nvcc, a `compute_` architecture means PTX."""
        if self.is_virtual:
            return self.instruction_set
        return "sm_90a" if self.has(Feature.WGMMA) else f"sm_{self.physical_capability or self.capability}"

    def override_target_arch(self, capability: int) -> "Device":
        """Return a device that runs the kernels of another compute capability on this GPU."""
        if capability == self.capability:
            return self
        target = Device(capability, self.sm_count, self.capability, self.is_virtual)
        is_too_new = target.has(Feature.WGMMA) or min(capability, 89) > self.capability
        if is_too_new or target.smem_bytes > self.smem_bytes:
            raise ValueError(
                f"{ACT_AS_VARIABLE} is sm_{capability}, whose kernels need instructions or shared memory "
                f"that sm_{self.capability} lacks. Unset it, or name an older GPU."
            )
        return target


def parse_capability(arch: str) -> int | None:
    """Return 90 for "sm_90", or None if `arch` is not an architecture name."""
    return int(match[1]) if (match := re.fullmatch(r"sm_(\d+)a?", arch)) else None


def _read_capability_variable(variable: str) -> int:
    value = os.environ.get(variable)
    if (capability := parse_capability(value or "")) is not None:
        return capability
    when = "To lower for CUDA without a GPU, " if variable == ARCH_VARIABLE else ""
    raise ValueError(f"{when}{variable} must name an architecture, such as sm_80; it is {value!r}.")


def is_nvidia(backend: Any) -> bool:
    return backend is not None and backend.platform == "gpu" and "rocm" not in backend.platform_version


def has_target(backend: Any) -> bool:
    return is_nvidia(backend) or ARCH_VARIABLE in os.environ


def get_target_device(backend: Any) -> Device:
    """Return the GPU that a program is lowered for, given the program's `backend`.

    An exported program's backend is None. Its target is then JAX_FLASH_ARCH, or else the local GPU.
    """
    if not is_nvidia(backend) and ARCH_VARIABLE not in os.environ:
        backend = get_backend()
    if is_nvidia(backend):
        gpu = (backend.local_devices() or backend.devices())[
            0
        ]  # A compile-only topology has no local devices.
        device = Device(int(gpu.compute_capability.replace(".", "")), gpu.core_count)
    else:
        device = Device(_read_capability_variable(ARCH_VARIABLE))
    return (
        device.override_target_arch(_read_capability_variable(ACT_AS_VARIABLE))
        if os.environ.get(ACT_AS_VARIABLE)
        else device
    )
