"""The PyTorch baselines. JAX users cannot call these, but they count as the best of any kind."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.baselines_jax import make_bf16_converter
from benchmarks.implementation import Implementation, Inputs, register_implementation, require
from benchmarks.torch_runner import TorchImplementation
from benchmarks.workload_types import Attention, Decode, GroupedGemm, Mla, Moe, get_dequantized


@register_implementation(Attention, "torch:fa3")
def _(workload: Attention) -> Implementation:
    """A build that has only the forward pass."""
    require(
        not (
            workload.train
            or workload.window
            or workload.alibi
            or workload.prefix
            or workload.relative_bias
            or workload.pair_bias
        )
    )
    import fa3_fwd_interface as fa3

    options = {"causal": workload.causal, "softcap": workload.softcap or 0.0}
    if not workload.documents:

        def run(x: Inputs) -> Any:
            scales = {f"{name}_descale": x[f"{name}_scale"][:, 0, :, 0] for name in "qkv" if workload.fp8}
            return fa3.flash_attn_func(x["q"], x["k"], x["v"], **scales, **options)

        return TorchImplementation(run, is_exact=not workload.sinks)
    bounds = workload.document_bounds
    longest = int(np.diff(bounds).max())

    def run_packed(x: Inputs) -> Any:
        qkv = (x[name].flatten(0, 1) for name in "qkv")
        return fa3.flash_attn_varlen_func(
            *qkv, x["bounds"], x["bounds"], longest, longest, **options
        ).view_as(x["q"])

    return TorchImplementation(run_packed, lambda x: x | {"bounds": jnp.asarray(bounds)})


@register_implementation(Attention, "torch:fa2")
def _(workload: Attention) -> Implementation:
    """PyTorch's flash backend, on `mma.sync`. It has one head dimension, so narrower values are padded."""
    require(
        not (
            workload.fp8
            or workload.documents
            or workload.window
            or workload.prefix
            or workload.softcap
            or workload.sinks
        )
    )
    require(not (workload.alibi or workload.relative_bias or workload.pair_bias))
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def run(x: Inputs) -> Any:
        q, k, v = (x[name].transpose(1, 2) for name in "qkv")
        width = v.shape[-1]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            wide = F.pad(v, (0, workload.dim - width)) if width < workload.dim else v
            out = F.scaled_dot_product_attention(q, k, wide, is_causal=workload.causal, enable_gqa=True)
        return out.transpose(1, 2)[..., :width]

    return TorchImplementation(run)


@register_implementation(Attention, "torch:flex")
def _(workload: Attention) -> Implementation:
    require(workload.name.startswith("variant"))
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch._dynamo.config.recompile_limit = 64
    start, end = (torch.tensor(a, device="cuda") for a in workload.key_range)

    def mask_mod(b: Any, h: Any, i: Any, j: Any) -> Any:
        if workload.documents or workload.prefix:
            return (j >= start[b, i]) & (j < end[b, i])
        return (j <= i) & (j >= i - workload.window) if workload.window else j <= i

    masked = workload.causal or workload.prefix
    blocks = (
        create_block_mask(mask_mod, workload.batch, None, workload.tokens, workload.tokens, device="cuda")
        if masked
        else None
    )

    def run(x: Inputs) -> Any:
        def score_mod(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
            if workload.softcap:
                return workload.softcap * torch.tanh(s / workload.softcap)
            if workload.alibi:
                return s - x["slopes"][h] * (i - j)
            if workload.relative_bias:
                return s + x["table"][h, (j - i).clamp(-128, 128) + 128]
            return s + x["bias"][0, h, i, j] if workload.pair_bias else s

        qkv = [x[name].transpose(1, 2) for name in "qkv"]
        return flex_attention(*qkv, score_mod, blocks, enable_gqa=True).transpose(1, 2)

    return TorchImplementation(torch.compile(run, dynamic=False), compiles=True, is_exact=not workload.sinks)


def gather_pages(workload: Decode, x: Inputs, name: str) -> jax.Array:
    return (
        get_dequantized(x, name)
        .astype(jnp.bfloat16)[x["page_table"]]
        .reshape(workload.batch, -1, workload.kv_heads, x[name].shape[-1])
    )


@register_implementation(Decode, "torch:fa3-unpaged")
def _(workload: Decode) -> Implementation:
    """It reads a contiguous cache, and so does no page lookups."""
    require(not workload.fp8)
    import fa3_fwd_interface as fa3

    def run(x: Inputs) -> Any:
        packed = (
            {"cu_seqlens_q": x["cu_seqlens"], "max_seqlen_q": workload.prefill} if workload.prefill else {}
        )
        return fa3.flash_attn_with_kvcache(
            x["q"], x["k"], x["v"], cache_seqlens=x["lengths"], causal=True, **packed
        )

    return TorchImplementation(run, lambda x: x | {name: gather_pages(workload, x, name) for name in "kv"})


@register_implementation(Mla, "torch:fa3-unpaged")
def _(workload: Mla) -> Implementation:
    import fa3_fwd_interface as fa3

    def run(x: Inputs) -> Any:
        options = {"cache_seqlens": x["lengths"], "softmax_scale": workload.scale, "causal": True}
        return fa3.flash_attn_with_kvcache(x["q_rope"], x["rope"], x["latent"], qv=x["q_latent"], **options)

    return TorchImplementation(
        run,
        lambda x: x | {name: gather_pages(workload, x, name) for name in ("latent", "rope")},
    )


@register_implementation(GroupedGemm, "torch:cutlass")
def _(workload: GroupedGemm) -> Implementation:
    require(not workload.capacity)

    def prepare(x: Inputs) -> Inputs:
        return make_bf16_converter(workload)(x) | {"ends": jnp.cumsum(x["sizes"])}

    return TorchImplementation(lambda x: torch._grouped_mm(x["lhs"], x["rhs"], x["ends"]), prepare)


@register_implementation(GroupedGemm, "torch:cutlass-rowwise")
def _(workload: GroupedGemm) -> Implementation:
    """FP8 with one scale per row and column, which needs no rescaling inside the K loop."""
    require(workload.fp8 and not workload.capacity)

    def prepare(x: Inputs) -> Inputs:
        scales = {"rows": jnp.ones(workload.m), "columns": jnp.ones((workload.groups, workload.n))}
        return x | scales | {"ends": jnp.cumsum(x["sizes"])}

    def run(x: Inputs) -> Any:
        return torch._scaled_grouped_mm(
            x["lhs"], x["rhs"].mT, x["rows"], x["columns"], x["ends"], out_dtype=torch.bfloat16
        )

    return TorchImplementation(run, prepare, is_exact=False)


@register_implementation(GroupedGemm, "limit:dense-fp8")
def _(workload: GroupedGemm) -> Implementation:
    """An upper limit, not a baseline: one dense, block-scaled cuBLAS GEMM with the same FLOPs."""
    require(workload.fp8 and not workload.capacity)

    def prepare(x: Inputs) -> Inputs:
        return {"lhs": x["lhs"], "rhs": x["rhs"][0], "rows": x["lhs_scale"].T, "blocks": x["rhs_scale"][0]}

    def run(x: Inputs) -> Any:
        kinds = F.ScalingType
        return F.scaled_mm(
            x["lhs"], x["rhs"].T, x["rows"].T, kinds.BlockWise1x128, x["blocks"].T, kinds.BlockWise128x128
        )

    return TorchImplementation(run, prepare, is_exact=False)


@register_implementation(Moe, "torch:compiled")
def _(workload: Moe) -> Implementation:
    def run(x: Inputs) -> Any:
        ids, order = x["ids"].flatten().sort()
        ends = torch.searchsorted(
            ids, torch.arange(1, workload.experts + 1, device="cuda", dtype=ids.dtype), out_int32=True
        )
        gate, up = torch._grouped_mm(x["x"][order // workload.top_k], x["w_in"], ends).chunk(2, -1)
        rows = torch._grouped_mm(F.silu(gate) * up, x["w_out"], ends)[order.argsort()]
        return (rows.view(workload.tokens, workload.top_k, -1) * x["gates"][..., None]).sum(1).bfloat16()

    return TorchImplementation(torch.compile(run, dynamic=False), compiles=True)
