"""The other ways in which users reach the same kernels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jax_flash as jf
from benchmarks import jax_flash_implementations
from benchmarks.implementation import REGISTRY, Implementation, Inputs, register_implementation, require
from benchmarks.workload_types import Attention, GroupedGemm


def has_no_mods(workload: Attention) -> bool:
    return not (
        workload.fp8
        or workload.softcap
        or workload.sinks
        or workload.alibi
        or workload.documents
        or workload.prefix
        or workload.relative_bias
    )


@register_implementation(Attention, "jax_flash-varlen")
def make_varlen(workload: Attention) -> Implementation:
    require(workload.documents)

    def run(x: Inputs) -> Any:
        q, k, v = (x[name].reshape(-1, *x[name].shape[2:]) for name in "qkv")
        return jf.varlen_attention(q, k, v, x["bounds"], causal=workload.causal).reshape(x["q"].shape)

    return Implementation(run, lambda x: x | {"bounds": jnp.asarray(workload.document_bounds)})


@register_implementation(Attention, "jax_flash-drop-in")
def make_nn_drop_in(workload: Attention) -> Implementation:
    require(has_no_mods(workload) and not workload.v_dim)
    window = None if workload.window is None else (workload.window, 0)
    attend = partial(jf.dot_product_attention, is_causal=workload.causal, local_window_size=window)
    return Implementation(lambda x: attend(x["q"], x["k"], x["v"], x.get("bias")))


@register_implementation(Attention, "jax_flash-flax")
def make_flax_drop_in(workload: Attention) -> Implementation:
    """Flax has no `causal`, and passes a dense mask."""
    require(has_no_mods(workload) and workload.window is None)

    def add_mask(x: Inputs) -> Inputs:
        return x | ({"mask": jnp.tri(workload.tokens, dtype=bool)[None, None]} if workload.causal else {})

    return Implementation(
        lambda x: jf.flax_attention_fn(x["q"], x["k"], x["v"], x.get("bias"), x.get("mask")), add_mask
    )


@register_implementation(Attention, "jax_flash-vmap")
def make_vmap(workload: Attention) -> Implementation:
    require(has_no_mods(workload) and not workload.pair_bias)
    return Implementation(jax.vmap(jax_flash_implementations.make_attention(workload).run))


@register_implementation(GroupedGemm, "jax_flash-drop-in")
def make_lax_drop_in(workload: GroupedGemm) -> Implementation:
    require(not workload.fp8 and not workload.capacity)
    return Implementation(lambda x: jf.ragged_dot(x["lhs"], x["rhs"], x["sizes"]))


def wrap_in_shard_map(make: Callable[[Any], Implementation], workload: Any) -> Implementation:
    mesh = jax.make_mesh((1,), ("device",), (jax.sharding.AxisType.Auto,))
    return Implementation(jax.shard_map(make(workload).run, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()))


def make_eager(make: Callable[[Any], Implementation], workload: Any) -> Implementation:
    return replace(make(workload), eager=True)


for workload_type, implementations in REGISTRY.items():
    for name, wrap in ("shard_map", wrap_in_shard_map), ("eager", make_eager):
        register_implementation(workload_type, f"jax_flash-{name}")(
            partial(wrap, implementations["jax_flash"])
        )
