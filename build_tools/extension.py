"""The C++ extension: one XLA FFI handler, built by the host compiler alone."""

from importlib.metadata import distribution
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension


def ffi_extension() -> Pybind11Extension:
    """The handler reaches the driver by `dlopen`, so it needs CUDA's `cuda.h` but none of its libraries."""
    headers = {"jaxlib": "jaxlib/include", "nvidia-cuda-runtime": "nvidia/cu13/include"}
    sources = Path("csrc/ffi")
    return Pybind11Extension(
        "jax_flash._ffi",
        sorted(map(str, sources.glob("*.cc"))),
        depends=sorted(map(str, sources.glob("*.h"))),
        extra_compile_args=[f"-isystem{distribution(n).locate_file(path)}" for n, path in headers.items()],
        libraries=["dl"],
        cxx_std=17,
    )
