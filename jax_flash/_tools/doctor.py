"""Check the GPU, the driver, JAX, the compiler and each operation, and say how to fix what fails."""

import functools
import importlib.metadata
import platform
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import get_backend

import jax_flash as jf
from jax_flash._cuda import cache, toolchain
from jax_flash._cuda.device import get_target_device, is_nvidia

_DRIVER_CONTROL = Path("/dev/nvidiactl")
_MIN_DRIVER_VERSION = 13000  # in the encoding of cuDriverGetVersion
_TOLERANCE = 0.02


def _check_versions() -> str:
    packages = (f"{name} {importlib.metadata.version(name)}" for name in ("jax_flash", "jax", "jaxlib"))
    return ", ".join([*packages, f"Python {platform.python_version()}"])


def _check_driver() -> str:
    if not _DRIVER_CONTROL.exists() and not is_nvidia(get_backend()):
        return "none"
    toolchain.find_toolchain()
    from cuda.bindings import driver

    version = driver.cuDriverGetVersion()[1]
    found = f"for CUDA {version // 1000}.{version % 1000 // 10}"
    if version < _MIN_DRIVER_VERSION:
        raise RuntimeError(
            f"it is {found}. Install NVIDIA's driver 580 or later: apt install nvidia-driver-580"
        )
    return found


def _check_gpu() -> str:
    if not is_nvidia(get_backend()):
        if _DRIVER_CONTROL.exists():
            raise RuntimeError(f"JAX does not use it. Unset JAX_PLATFORMS, and run: {toolchain.INSTALL}")
        return "none, so every call runs through XLA"
    device = get_target_device(get_backend())
    if device.capability < 80:
        raise RuntimeError(
            f"it is {device.arch}, so every call runs through XLA. The kernels need sm_80 or later."
        )
    kernels = f"{device.backend_name} kernels for sm_{device.capability}"
    return f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}, with the {kernels}"


def _check_compiler() -> str:
    try:
        return toolchain.find_toolchain().versions
    except jf.CompileError as error:
        if is_nvidia(get_backend()):
            raise
        return f"none, and none is needed without a GPU. {error}"


def _check_cache() -> str:
    directory, store = cache.get_cache_directory(), cache.get_store_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        if not store:
            raise RuntimeError(
                f"{error}, so every process compiles again. Run: export JAX_FLASH_CACHE_DIR=$(mktemp -d)"
            ) from None
    if store and not cache.list_entries(store):
        raise RuntimeError(f"the store has no kernels. Run: python -m jax_flash precompile {store}")
    summary = f"{directory}, at most {cache.get_max_bytes() // 2**20} MiB"
    return f"{summary}, after the store {store}" if store else summary


def _compare_with_reference(
    function: Callable[..., jax.Array], *shapes: tuple[int, ...], has_gradient: bool = False
) -> str:
    """Compare `function` in bfloat16 with the same function in float32 on the CPU."""

    @jax.jit
    def compute_results(*arrays: jax.Array) -> list[jax.Array]:
        if not has_gradient:
            return [function(*arrays)]
        out, pullback = jax.vjp(function, *arrays)
        return [out, *pullback(out)]

    random = np.random.default_rng(0)
    arrays = [(0.5 * random.standard_normal(shape)).astype(jnp.bfloat16) for shape in shapes]
    with warnings.catch_warnings(action="error", category=jf.SlowPathWarning):
        actual = compute_results(*arrays)
    expected = compute_results(*(jax.device_put(x.astype(np.float32), jax.devices("cpu")[0]) for x in arrays))
    pairs = ([np.asarray(x, np.float32) for x in pair] for pair in zip(actual, expected, strict=True))
    error = np.max([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs])
    if not error < _TOLERANCE:
        raise RuntimeError(
            f"its relative error is {error:.1%}. Run `python -m jax_flash cache --clear`, "
            "and report a bug if "
            "the error persists."
        )
    return f"within {error:.1%} of float32"


def _list_checks() -> dict[str, Callable[[], str]]:
    table, lengths, offsets = np.arange(32).reshape(2, 16), np.array([250, 77]), np.array([0, 1, 60])
    sizes, ids = np.array([100, 0, 200]), np.arange(200).reshape(100, 2) % 3
    pages: dict[str, Any] = {"page_table": table, "kv_lengths": lengths, "cu_seqlens_q": offsets}
    partial, rows, weights = functools.partial, (300, 256), (3, 256, 256)
    return {
        "Versions": _check_versions,
        "Driver": _check_driver,
        "GPU": _check_gpu,
        "Compiler": _check_compiler,
        "Cache": _check_cache,
        "Attention": partial(
            _compare_with_reference,
            partial(jf.attention, causal=True),
            *[(2, 300, 2, 64)] * 3,
            has_gradient=True,
        ),
        "Paged attention": partial(
            _compare_with_reference, partial(jf.paged_attention, **pages), (60, 4, 64), *[(32, 16, 2, 64)] * 2
        ),
        "MLA": partial(
            _compare_with_reference,
            partial(jf.mla_attention, **pages, scale=0.1),
            (60, 4, 512),
            (60, 4, 64),
            (32, 16, 512),
            (32, 16, 64),
        ),
        "Grouped GEMM": partial(
            _compare_with_reference,
            partial(jf.grouped_matmul, group_sizes=sizes),
            rows,
            weights,
            has_gradient=True,
        ),
        "FP8 GEMM": partial(
            _compare_with_reference, partial(jf.grouped_matmul, group_sizes=sizes, fp8=True), rows, weights
        ),
        "MoE layer": partial(
            _compare_with_reference,
            partial(jf.moe, expert_ids=ids, gate_weights=np.ones((100, 2), np.float32)),
            (100, 256),
            weights,
            (3, 128, 256),
        ),
    }


def run(_: object) -> None:
    failure_count = 0
    for name, check in _list_checks().items():
        try:
            verdict, finding = "ok", check()
        except Exception as error:  # One failure must not hide the other checks.
            verdict, finding, failure_count = "FAILED", str(error), failure_count + 1
        print(f"{verdict:6} {name}: {finding}", flush=True)
    raise SystemExit(bool(failure_count))
