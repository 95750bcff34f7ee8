"""The kernels whose compilation is checked: every kernel type, over a grid of shapes, dtypes and features."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_flash as jf
from jax_flash._cuda.device import Device
from jax_flash._cuda.kernel import Kernel
from jax_flash._tools import kernel_catalog
from jax_flash._tools.precompile import parse_feature

BF16, E4M3 = jnp.bfloat16, jnp.float8_e4m3fn
USUAL_HEAD_DIMS = [(64, 64), (128, 128), (256, 256)]
HEAD_DIMS = [
    *((d, d) for d in (8, 32, 64, 72, 80, 96, 128, 160, 192, 256)),
    *[(192, 128), (8, 256), (256, 8), (64, 128), (128, 32), (256, 128)],
]
NO_FEATURES = parse_feature("plain")
VARIANTS = [*map(parse_feature, ("segments+sinks", "softcap=50", "alibi", "bias", "mask", "dropout=0.1"))]
PAGED_VARIANTS: list[kernel_catalog.FeatureOptions] = [
    lambda _: {"rope": jf.Rope()},
    lambda _: {"rope": jf.Rope(interleaved=True)},
    lambda _: {"deterministic": True},
    lambda _: {"mask_mod": jf.mods.chunked(512)},
    parse_feature("softcap=50+sinks"),
]


def _list_dense_groups(device: Device) -> Iterator[Iterable[Kernel]]:
    calls = [(dims, BF16, NO_FEATURES) for dims in HEAD_DIMS]
    calls += [(dims, jnp.float16, lambda _: {"scale": -1}) for dims in USUAL_HEAD_DIMS]
    for dims, dtype, options in *calls, *itertools.product(USUAL_HEAD_DIMS, [BF16], VARIANTS):
        for training in False, True:
            yield kernel_catalog.list_forward_kernels(
                device, dims, dtype, options, packed_head_counts=[1], training=training
            )
        yield kernel_catalog.list_backward_kernels(device, dims, dtype, options)
        if dims in USUAL_HEAD_DIMS[:2]:
            yield kernel_catalog.list_ring_kernels(device, dims, dtype, options)
    for dims in USUAL_HEAD_DIMS:
        yield kernel_catalog.list_forward_kernels(device, dims, E4M3, NO_FEATURES, packed_head_counts=[1])
        yield kernel_catalog.list_split_kv_kernels(device, dims, BF16, NO_FEATURES)
        yield kernel_catalog.list_split_kv_kernels(device, dims, BF16, parse_feature("bias"), training=True)
        yield from (kernel_catalog.list_varlen_kernels(device, dims[0], dtype) for dtype in (BF16, E4M3))
        yield kernel_catalog.list_compensated_kernels(device, dims[0], BF16)
    for head_dim, deterministic in itertools.product((32, 64, 128), (False, True)):
        yield kernel_catalog.list_bias_gradient_kernels(device, head_dim, BF16, deterministic)


def _list_paged_groups(device: Device) -> Iterator[Iterable[Kernel]]:
    for page_size, cache_dtype in (1, BF16), (16, BF16), (64, BF16), (16, E4M3), (16, jnp.float8_e5m2):
        yield from (
            kernel_catalog.list_paged_kernels(device, dims, BF16, NO_FEATURES, page_size, cache_dtype)
            for dims in USUAL_HEAD_DIMS
        )
        yield kernel_catalog.list_mla_kernels(device, BF16, page_size, cache_dtype)
    for dims, options in itertools.product(USUAL_HEAD_DIMS, PAGED_VARIANTS):
        yield kernel_catalog.list_paged_kernels(device, dims, BF16, options, 16)


def _list_gemm_groups(device: Device) -> Iterator[Iterable[Kernel]]:
    yield from (kernel_catalog.list_gemm_kernels(device, BF16, quantizes) for quantizes in (False, True))
    yield kernel_catalog.list_gemm_kernels(device, jnp.float16, out_dtype=np.float32)
    yield from (kernel_catalog.list_moe_kernels(device, BF16, activation) for activation in ("silu", "gelu"))
    quantize = functools.partial(jf.quantize, block=(1, 128), power_of_two=True)
    yield kernel_catalog.list_kernels(device, quantize, jax.ShapeDtypeStruct((512, 256), BF16))


def _list_trapping_kernels(device: Device) -> list[Kernel]:
    with mock.patch.dict(os.environ, JAX_FLASH_TRAP_ON_STALL="1"):
        return list(kernel_catalog.list_varlen_kernels(device, 32, BF16))


def list_all_kernels(device: Device) -> list[Kernel]:
    """List the kernels in a fixed order, with repetitions, so that a position identifies a launch."""
    groups = itertools.chain(
        _list_dense_groups(device), _list_paged_groups(device), _list_gemm_groups(device)
    )
    return [*itertools.chain.from_iterable(groups), *_list_trapping_kernels(device)]
