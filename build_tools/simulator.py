"""Builds the PTX simulator in `csrc/simulator`, and makes it run the kernels of calls on the CPU."""

import contextlib
import ctypes
import fcntl
import functools
import os
import subprocess
from collections.abc import Iterator
from contextvars import ContextVar
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import jax

from jax_flash._core import primitive
from jax_flash._cuda.device import Device, parse_capability
from jax_flash._cuda.launch import CUSTOM_CALL

ARCH_VARIABLE, SEED_VARIABLE = "JAX_FLASH_SIMULATE", "JAX_FLASH_SIMULATOR_SEED"
ROOT = Path(__file__).parents[1]
# With few SMs, small shapes give each persistent CTA several work tiles.
SM_COUNT = 4

_device: ContextVar[Device | None] = ContextVar("simulated_device")


@functools.cache
def load_library() -> ctypes.CDLL:
    """Build what is out of date, and register the simulator as the custom call's CPU target."""
    directory = ROOT / "build" / "simulator"
    directory.mkdir(parents=True, exist_ok=True)
    headers = jax.ffi.include_dir(), distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    variables = f"BUILD_DIRECTORY={directory}", "INCLUDE_FLAGS=" + " ".join(f"-isystem{x}" for x in headers)
    with open(directory / "lock", "w") as lock:  # pytest's workers all start at once
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(
            ["make", "-s", f"-j{os.cpu_count()}", "-C", ROOT / "csrc/simulator", *variables], check=True
        )
    library = ctypes.CDLL(str(directory / "libsimulator.so"))
    library.configure_simulator.argtypes = ctypes.c_uint64, ctypes.c_uint32
    library.list_executed_lines.restype = ctypes.c_char_p
    library.configure_simulator(int(os.environ.get(SEED_VARIABLE, "0")), SM_COUNT)
    jax.ffi.register_ffi_target(CUSTOM_CALL, jax.ffi.pycapsule(library.jax_flash_simulate), platform="cpu")
    return library


def parse_device(arch: str) -> Device:
    if (capability := parse_capability(arch)) is None or capability < 80:
        raise ValueError(f"{ARCH_VARIABLE} must be sm_80 or a later architecture, but is {arch!r}.")
    return Device(capability, SM_COUNT, is_virtual=True)


def get_device() -> Device | None:
    """Return the simulated GPU, or None if calls on the CPU use the XLA fallback."""
    arch = os.environ.get(ARCH_VARIABLE)
    return _device.get(parse_device(arch) if arch else None)


@contextlib.contextmanager
def override_device(device: Device | None) -> Iterator[None]:
    """Lower calls for another simulated GPU, or with None for the XLA fallback. JAX's caches are kept."""
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


def _select_device(_: Any) -> Device | None:
    if device := get_device():
        load_library()
    return device


def install() -> None:
    """Call it before the first use of jax_flash."""
    primitive.DEVICE_SELECTORS["cpu"] = _select_device


def save_executed_lines(directory: Path) -> None:
    """Write a "header:line" for each line of kernel source that this process has simulated."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{os.getpid()}.txt").write_bytes(load_library().list_executed_lines())
