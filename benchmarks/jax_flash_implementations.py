"""jax_flash, called as a user calls it, with default settings."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax_flash as jf
from benchmarks.implementation import REGISTRY, Implementation, Inputs, register_implementation, require
from benchmarks.workload_types import Attention, Decode, GroupedGemm, Mla, Moe, get_scale_block


@register_implementation(Attention, "jax_flash")
def make_attention(workload: Attention) -> Implementation:
    return Implementation(
        lambda x: jf.attention(*(get_operand(x, name) for name in "qkv"), **workload.get_options(x))
    )


def get_operand(x: Inputs, name: str) -> Any:
    values, scale = x[name], x.get(f"{name}_scale")
    if scale is None:
        return values
    return jf.Quantized(values, scale, get_scale_block(values, scale))


@register_implementation(Decode, "jax_flash")
def make_decode(workload: Decode) -> Implementation:
    def run(x: Inputs) -> Any:
        caches = get_operand(x, "k"), get_operand(x, "v")
        return jf.paged_attention(
            x["q"], *caches, x["page_table"], x["lengths"], cu_seqlens_q=x.get("cu_seqlens")
        )

    return Implementation(run)


@register_implementation(Mla, "jax_flash")
def make_mla(workload: Mla) -> Implementation:
    return Implementation(lambda x: jf.mla_attention(*workload.get_arguments(x), scale=workload.scale))


@register_implementation(GroupedGemm, "jax_flash")
def make_gemm(workload: GroupedGemm) -> Implementation:
    matmul: Any = jf.masked_grouped_matmul if workload.capacity else jf.grouped_matmul
    return Implementation(
        lambda x: matmul(get_operand(x, "lhs"), get_operand(x, "rhs"), x["sizes"], transpose_rhs=workload.fp8)
    )


@register_implementation(GroupedGemm, "jax_flash-fp8")
def make_fp8_gemm(workload: GroupedGemm) -> Implementation:
    """Quantization is part of the timed call. The results have FP8's error, so only the tests check them."""
    require(not workload.fp8 and workload.m > 1024 * workload.groups)
    return Implementation(
        lambda x: jf.grouped_matmul(x["lhs"], x["rhs"], x["sizes"], fp8=True), is_exact=False
    )


@register_implementation(Moe, "jax_flash")
def make_moe(workload: Moe) -> Implementation:
    return Implementation(lambda x: jf.moe(*workload.get_arguments(x)))


def override_arch(arch: str, make: Callable[[Any], Implementation], workload: Any) -> Implementation:
    return replace(make(workload), environment={"JAX_FLASH_ACT_AS": arch})


# The kernels of other GPUs, on this one.
for workload_type, implementations in REGISTRY.items():
    for arch in "sm_80", "sm_89":
        register_implementation(workload_type, f"jax_flash-{arch}")(
            partial(override_arch, arch, implementations["jax_flash"])
        )
