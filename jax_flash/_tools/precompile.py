"""Build a grid of kernels into a store, in parallel. It needs no GPU."""

import argparse
import functools
import itertools
import multiprocessing
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jax_flash._attention.options import MAX_HEAD_DIM
from jax_flash._cuda import cache
from jax_flash._cuda.device import Device, parse_capability
from jax_flash._cuda.kernel import Kernel
from jax_flash._tools import kernel_catalog

Item = TypeVar("Item")
Result = TypeVar("Result")

_PASSES = "forward", "backward", "paged", "latent", "grouped", "experts"
_DTYPES = "bfloat16", "float16", "float8_e4m3fn"
_NUMERIC_FEATURES: dict[str, Callable[[float], dict[str, Any]]] = {
    "softcap": lambda cap: {"softcap": cap},
    "dropout": lambda rate: {"dropout_rate": rate, "dropout_key": jax.random.key(0)},
}
_FEATURE_NAMES = ", ".join([*kernel_catalog.FEATURES, *(f"{name}=NUMBER" for name in _NUMERIC_FEATURES)])


def _parse_arch(text: str) -> Device:
    if (capability := parse_capability(text)) is None or capability < 80:
        raise argparse.ArgumentTypeError(f"{text!r} is not sm_80 or a later architecture")
    return Device(capability)


def _parse_head_dims(text: str) -> tuple[int, int]:
    head_dims = [int(part) for part in re.findall(r"\d+", text)]
    if not re.fullmatch(r"\d+(:\d+)?", text) or not all(1 <= size <= MAX_HEAD_DIM for size in head_dims):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like 128 or 192:128, with sizes up to {MAX_HEAD_DIM}"
        )
    return head_dims[0], head_dims[-1]


def parse_feature(text: str) -> kernel_catalog.FeatureOptions:
    """Parse feature names that are joined by `+`."""

    def parse_one(part: str) -> kernel_catalog.FeatureOptions:
        name, _, value = part.partition("=")
        if name in _NUMERIC_FEATURES and re.fullmatch(r"\d*\.?\d+", value):
            return lambda _: _NUMERIC_FEATURES[name](float(value))
        if part not in kernel_catalog.FEATURES:
            raise argparse.ArgumentTypeError(f"{part!r} is none of {_FEATURE_NAMES}")
        return kernel_catalog.FEATURES[part]

    parts = [parse_one(part) for part in text.split("+")]
    return lambda shape: functools.reduce(operator.or_, (part(shape) for part in parts))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_grid_axis(
        name: str, default: str, description: str, kind: Callable[[str], Any] = str, **keywords: Any
    ) -> None:
        values, text = [kind(word) for word in default.split()], f"{description} (default: {default})"
        parser.add_argument(name, nargs="+", type=kind, default=values, help=text, **keywords)

    parser.add_argument("store", type=Path, help="the directory to fill; point JAX_FLASH_STORE_DIR at it")
    add_grid_axis("--arch", "sm_90", "GPU architectures", _parse_arch)
    add_grid_axis(
        "--dtypes",
        "bfloat16",
        "FP8 means FP8 attention, KV caches and GEMMs, with bfloat16 for the other operands",
        choices=_DTYPES,
    )
    add_grid_axis("--head-sizes", "64 128", "head dimensions: D, or D:Dv as in 192:128", _parse_head_dims)
    add_grid_axis("--features", "plain", f"combinations of {_FEATURE_NAMES}, joined by +", parse_feature)
    add_grid_axis("--passes", "forward backward", "what to build", choices=_PASSES)
    add_grid_axis("--page-sizes", "16 64", "for the paged and latent passes", int)
    parser.add_argument("--jobs", type=int, help="processes (default: one for each core)")


def _list_kernel_groups(grid: argparse.Namespace) -> Iterator[Iterable[Kernel]]:
    for device, name in itertools.product(grid.arch, grid.dtypes):
        stored_dtype, fp8 = np.dtype(name), name.startswith("float8")
        dtype, passes = jnp.bfloat16 if fp8 else stored_dtype, set(grid.passes)
        for head_dims, options in itertools.product(grid.head_sizes, grid.features):
            if "forward" in passes:
                yield kernel_catalog.list_forward_kernels(device, head_dims, stored_dtype, options)
                yield kernel_catalog.list_split_kv_kernels(device, head_dims, stored_dtype, options)
            if "backward" in passes and not fp8:
                yield kernel_catalog.list_forward_kernels(device, head_dims, dtype, options, training=True)
                yield kernel_catalog.list_split_kv_kernels(device, head_dims, dtype, options, training=True)
                yield kernel_catalog.list_backward_kernels(device, head_dims, dtype, options)
            if "paged" in passes and options((1, 1, 1, 1)).keys() <= {"alibi_slopes", "sinks", "softcap"}:
                yield from (
                    kernel_catalog.list_paged_kernels(
                        device, head_dims, dtype, options, page_size, stored_dtype
                    )
                    for page_size in grid.page_sizes
                )
        if "latent" in passes:
            yield from (
                kernel_catalog.list_mla_kernels(device, dtype, page_size, stored_dtype)
                for page_size in grid.page_sizes
            )
        if "grouped" in passes or ("experts" in passes and fp8):
            yield kernel_catalog.list_gemm_kernels(device, dtype, fp8)
        if "experts" in passes and not fp8:
            yield kernel_catalog.list_moe_kernels(device, dtype)


def map_in_processes(
    function: Callable[[Item], Result], items: Sequence[Item], jobs: int | None = None
) -> Iterator[Result]:
    """Map `function` over `items` in worker processes, since NVRTC does not run in parallel in threads."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(function, items)


def _build_into(store: Path, kernel: Kernel) -> None:
    cache.write_entry(store, kernel.key, kernel.build().to_bytes())


def run(grid: argparse.Namespace) -> None:
    jax.config.update("jax_platforms", "cpu")  # Tracing needs no GPU, and must not allocate GPU memory.
    grid.store.mkdir(parents=True, exist_ok=True)
    kernels = dict.fromkeys(itertools.chain.from_iterable(_list_kernel_groups(grid)))
    missing = [kernel for kernel in kernels if cache.read_entry(grid.store, kernel.key) is None]
    built = map_in_processes(functools.partial(_build_into, grid.store), missing, grid.jobs)
    for _ in tqdm(built, total=len(missing), unit="kernel"):
        pass
    print(f"Built {len(missing)} of {len(kernels)} kernels; the rest were already in the store.")
    print(f"To use them: export JAX_FLASH_STORE_DIR={grid.store.resolve()}")
