"""The FlashInfer baselines, with the layouts that its own benchmarks use."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.implementation import Implementation, Inputs, require
from benchmarks.torch_runner import TorchImplementation, get_offsets, register_if_installed, to_indices
from benchmarks.workload_types import Decode, Mla

ALL_SEQUENCES = slice(None)
FP8_CACHE_SCALE = 0.0125  # about the per-head scales of the FP8 rows; FlashInfer takes one scale per tensor


def allocate_workspace() -> Any:
    return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


def get_page_lists(workload: Decode, sequences: slice = ALL_SEQUENCES) -> list[torch.Tensor]:
    """The page table in CSR form: offsets, page indices, and the length of each last page."""
    lengths, table = workload.lengths[sequences], workload.page_table[sequences]
    counts = -(-lengths // workload.page)
    pages = table[np.arange(table.shape[1]) < counts[:, None]]
    return [to_indices(array) for array in (get_offsets(counts), pages, (lengths - 1) % workload.page + 1)]


def make_paged_implementation(workload: Decode, attend: Callable) -> Implementation:
    """`attend(q, (k, v))` takes q as [tokens, heads, dim]. Per-head FP8 scales are applied untimed."""
    group = workload.heads // workload.kv_heads

    def arrange(x: Inputs) -> Inputs:
        q = x["q"].reshape(-1, workload.heads, workload.dim)
        if workload.fp8:
            q = (q * (x["k_scale"].flatten().repeat_interleave(group)[:, None] / FP8_CACHE_SCALE)).bfloat16()
        return x | {"q": q}

    def restore(results: Inputs, x: Inputs) -> Inputs:
        out = results["out"].reshape(x["q"].shape)
        return {
            "out": out * jnp.repeat(x["v_scale"].ravel(), group)[:, None] / FP8_CACHE_SCALE
            if workload.fp8
            else out
        }

    return TorchImplementation(
        lambda x: attend(x["q"], (x["k"], x["v"])), arrange=arrange, restore=restore, compiles=True
    )


def plan_flashinfer_decode(workload: Decode, sequences: slice = ALL_SEQUENCES) -> Callable:
    import flashinfer

    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        allocate_workspace(), "NHD", use_tensor_cores=True
    )
    dtypes = {
        "q_data_type": torch.bfloat16,
        "kv_data_type": torch.float8_e4m3fn if workload.fp8 else torch.bfloat16,
    }
    wrapper.plan(
        *get_page_lists(workload, sequences),
        workload.heads,
        workload.kv_heads,
        workload.dim,
        workload.page,
        q_len_per_req=workload.queries,
        **dtypes,
    )
    scales = {"k_scale": FP8_CACHE_SCALE, "v_scale": FP8_CACHE_SCALE} if workload.fp8 else {}
    return functools.partial(wrapper.run, **scales)


def plan_flashinfer_prefill(workload: Decode, sequences: slice = ALL_SEQUENCES) -> Callable:
    import flashinfer

    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(allocate_workspace(), "NHD", backend="fa3")
    lists = [to_indices(get_offsets(workload.query_counts[sequences])), *get_page_lists(workload, sequences)]
    wrapper.plan(
        *lists,
        workload.heads,
        workload.kv_heads,
        workload.dim,
        workload.page,
        causal=True,
        q_data_type=torch.bfloat16,
    )
    return wrapper.run


@register_if_installed(Decode, "torch:flashinfer", "flashinfer")
def _(workload: Decode) -> Implementation:
    """Tensor-core decode. A mixed batch is one prefill call and one decode call, as in vLLM."""
    if not workload.prefill:
        return make_paged_implementation(workload, plan_flashinfer_decode(workload))
    prefill, decode = (
        plan_flashinfer_prefill(workload, slice(1)),
        plan_flashinfer_decode(workload, slice(1, None)),
    )

    def attend(q: Any, cache: Any) -> Any:
        out = torch.empty_like(q)
        prefill(q[: workload.prefill], cache, out=out[: workload.prefill])
        decode(q[workload.prefill :], cache, out=out[workload.prefill :])
        return out

    return make_paged_implementation(workload, attend)


@register_if_installed(Decode, "torch:flashinfer-prefill", "flashinfer")
def _(workload: Decode) -> Implementation:
    """A mixed batch in one call of the Hopper prefill kernel."""
    require(workload.prefill)
    return make_paged_implementation(workload, plan_flashinfer_prefill(workload))


@register_if_installed(Decode, "torch:flashinfer-persistent", "flashinfer")
def _(workload: Decode) -> Implementation:
    """BatchAttention: one persistent kernel for any mix of query lengths."""
    require(workload.dim == 128 and not workload.fp8)
    import flashinfer

    wrapper = flashinfer.BatchAttention("NHD", "cuda")
    lists = [
        to_indices(get_offsets(workload.query_counts)),
        *get_page_lists(workload)[:2],
        to_indices(workload.lengths),
    ]
    wrapper.plan(
        *lists, workload.heads, workload.kv_heads, workload.dim, workload.dim, workload.page, causal=True
    )
    return make_paged_implementation(workload, lambda q, cache: wrapper.run(q, cache)[0])


@register_if_installed(Decode, "torch:flashinfer-xqa", "flashinfer")
def _(workload: Decode) -> Implementation:
    """TensorRT-LLM's XQA kernels. They do no load balancing, so only uniform rows run them."""
    require(not workload.ragged)
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    page = min(workload.page, 64)  # it has no 256-token pages
    parts = workload.page // page
    table = (
        workload.page_table[:, : workload.context // workload.page, None] * parts + np.arange(parts)
    ).reshape(workload.batch, -1)
    arguments = (
        allocate_workspace(),
        to_indices(table),
        to_indices(workload.lengths).view(torch.uint32),
        workload.context,
    )
    scale = FP8_CACHE_SCALE if workload.fp8 else 1.0

    def attend(q: Any, cache: Any) -> Any:
        cache = tuple(tensor.view(-1, page, workload.kv_heads, workload.dim) for tensor in cache)
        return xqa_batch_decode_with_kv_cache(
            q, cache, *arguments, bmm1_scale=scale * workload.dim**-0.5, bmm2_scale=scale
        )

    return make_paged_implementation(workload, attend)


@register_if_installed(Mla, "torch:flashinfer", "flashinfer")
def _(workload: Mla) -> Implementation:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata

    wrapper = BatchMLAPagedAttentionWrapper(allocate_workspace(), backend="fa3")
    lists = [
        to_indices(get_offsets(workload.query_counts)),
        *get_page_lists(workload)[:2],
        to_indices(workload.lengths),
    ]
    wrapper.plan(
        metadata=MLAPlanMetadata.csr(*lists),
        num_heads=workload.heads,
        head_dim_ckv=workload.dim,
        head_dim_kpe=workload.rope_dim,
        page_size=workload.page,
        causal=True,
        sm_scale=workload.scale,
        q_data_type=torch.bfloat16,
        kv_data_type=torch.bfloat16,
        query_layout="split",
        kv_cache_layout="split",
    )

    def run(x: Inputs) -> Any:
        query = (x["q_latent"].flatten(0, 1), x["q_rope"].flatten(0, 1))
        return wrapper.run(query=query, kv_cache=(x["latent"], x["rope"])).view_as(x["q_latent"])

    return TorchImplementation(run, compiles=True)
