"""Compiles CUDA C++ to a cubin with NVRTC and ptxas, which need neither a GPU nor the CUDA toolkit."""

import ctypes
import functools
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

INSTALL = "pip install 'jax_flash[cuda13]'"
# Earlier versions may silently overwrite registers that a wgmma is still reading.
_MIN_PTXAS_VERSION = (13, 3)
_NVRTC_OPTIONS = ("--std=c++20", "--device-as-default-execution-space", "--ftz=true")
_PTXAS_OPTIONS = ("--verbose",)


class CompileError(RuntimeError):
    """The compiler is missing or too old, or it rejected a kernel."""


def _call_nvrtc(function: str, *arguments: Any) -> Any:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, function)(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"{function} failed: {status.name}")
    return results[0] if len(results) == 1 else results


def _read_output(program: Any, kind: str) -> str:
    text = bytearray(_call_nvrtc(f"nvrtcGet{kind}Size", program))
    _call_nvrtc(f"nvrtcGet{kind}", program, text)
    return text.rstrip(b"\0").decode()


@dataclass(frozen=True)
class Toolchain:
    ptxas: str
    versions: str
    ptx_version: tuple[int, ...]  # the newest that `ptxas` accepts
    identity: str  # It changes whenever the same source might give another cubin.

    def compile_to_ptx(
        self, source: str, headers: Mapping[str, str], instruction_set: str, line_info: bool = False
    ) -> str:
        names, texts = ([item.encode() for item in items] for items in (headers, headers.values()))
        program = _call_nvrtc("nvrtcCreateProgram", source.encode(), b"kernel.cu", len(names), texts, names)
        options = [*_NVRTC_OPTIONS, f"-arch={instruction_set}", *(["-lineinfo"] if line_info else [])]
        try:
            _call_nvrtc("nvrtcCompileProgram", program, len(options), [option.encode() for option in options])
            # NVRTC prefixes the headers' names with the current directory, which is unrelated to them.
            return _read_output(program, "PTX").replace(f'"{os.path.join(os.getcwd(), "")}', '"')
        except CompileError as error:
            raise CompileError(f"{error}\n{_read_output(program, 'ProgramLog')}") from None
        finally:
            _call_nvrtc("nvrtcDestroyProgram", program)

    def assemble(self, ptx: str, arch: str) -> tuple[bytes, str]:
        """Return the cubin, and the report of ptxas on registers and spills."""
        # NVRTC declares its own PTX version, which may be newer than ptxas. No kernel needs it.
        ptx = re.sub(
            r"(?m)^\.version (\S+)",
            lambda match: ".version {}.{}".format(*min(_parse_version(match[1]), self.ptx_version)),
            ptx,
        )
        # The files are in memory: on a full disk, ptxas truncates its output and reports success.
        with open(os.memfd_create("ptx"), "wb") as source, open(os.memfd_create("cubin"), "rb") as cubin:
            source.write(ptx.encode())
            source.flush()
            descriptors = cubin.fileno(), source.fileno()
            paths = [f"/proc/self/fd/{descriptor}" for descriptor in descriptors]
            command = [self.ptxas, *_PTXAS_OPTIONS, f"-arch={arch}", "-o", *paths]
            run = subprocess.run(command, pass_fds=descriptors, capture_output=True, text=True)
            if run.returncode:
                raise CompileError(f"ptxas failed ({self.versions}):\n{run.stderr}")
            return cubin.read(), run.stderr


def check_ptxas_version(ptxas: str) -> str:
    banner = subprocess.run([ptxas, "--version"], capture_output=True, text=True, check=True).stdout
    version = re.findall(r"\bV(\d[\d.]*)", banner)[0]
    if _parse_version(version) < _MIN_PTXAS_VERSION:
        raise CompileError(
            f"{ptxas} is version {version}, which can silently corrupt wgmma results. "
            f"Run: pip install --upgrade 'nvidia-cuda-nvcc>={'.'.join(map(str, _MIN_PTXAS_VERSION))}'"
        )
    return version


def _parse_version(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")))


def _get_ptx_version(ptxas: str) -> tuple[int, ...]:
    versions = subprocess.run([ptxas, "--list-version"], capture_output=True, text=True, check=True).stdout
    return max(map(_parse_version, versions.split()))


@functools.cache
def find_toolchain() -> Toolchain:
    try:
        from cuda import pathfinder

        nvrtc_version = _call_nvrtc("nvrtcVersion")
        # NVRTC opens this library by name, and some of its wheels lack the search path that would find it.
        nvrtc_directory = Path(str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)).parent
        ctypes.CDLL(str(nvrtc_directory / "libnvrtc-builtins.so.{}.{}".format(*nvrtc_version)))
    except (ImportError, OSError, RuntimeError) as error:
        raise CompileError(f"jax_flash needs NVRTC to build its kernels. Run: {INSTALL}") from error
    ptxas = pathfinder.find_nvidia_binary_utility("ptxas")
    if not ptxas:
        raise CompileError(f"jax_flash needs ptxas to build its kernels. Run: {INSTALL}")
    versions = "NVRTC {}.{}, ptxas {}".format(*nvrtc_version, check_ptxas_version(ptxas))
    identity = versions, _NVRTC_OPTIONS, _PTXAS_OPTIONS
    return Toolchain(ptxas, versions, _get_ptx_version(ptxas), repr(identity))
