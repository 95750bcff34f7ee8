"""The baselines that JAX users can call, each with its best formulation of the workload."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import MagicMock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from benchmarks.implementation import Implementation, Inputs, register_implementation, require
from benchmarks.workload_types import Attention, Decode, GroupedGemm, Mla, Moe, Workload, get_dequantized

BF16 = jnp.bfloat16


def load_tokamax() -> Any:
    sys.modules.setdefault("xprof.cli.tools", MagicMock())  # a large import that only its profiler uses
    import tokamax
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    return tokamax


def make_dense_bias(workload: Attention, x: Inputs) -> Any:
    i, j = jnp.ogrid[: workload.tokens, : workload.tokens]
    if workload.relative_bias:
        return x["table"][:, jnp.clip(j - i, -128, 128) + 128][None].astype(BF16)
    return x.get("bias")


def make_constant_adder(workload: Attention) -> Callable:
    """The function adds key ranges and ALiBi's dense bias, which a model would build once."""

    def prepare(x: Inputs) -> Inputs:
        i, j = jnp.ogrid[: workload.tokens, : workload.tokens]
        alibi = (
            {"bias": (-x["slopes"][:, None, None] * jnp.abs(i - j))[None].astype(BF16)}
            if workload.alibi
            else {}
        )
        return x | alibi | dict(zip(("start", "end"), map(jnp.asarray, workload.key_range), strict=False))

    return prepare


@register_implementation(Attention, "cudnn")
def _(workload: Attention) -> Implementation:
    require(not workload.softcap and not workload.fp8)

    def run(x: Inputs) -> Any:
        j = jnp.arange(workload.tokens)
        mask = (j >= x["start"][:, None, :, None]) & (j < x["end"][:, None, :, None])
        return cudnn.dot_product_attention(
            x["q"],
            x["k"],
            x["v"],
            make_dense_bias(workload, x),
            mask if workload.documents or workload.prefix else None,
            scale=workload.dim**-0.5,
            mask_type=cudnn.MaskType.CAUSAL if workload.causal else cudnn.MaskType.NO_MASK,
            sliding_window_length=workload.window and workload.window + 1,
        )

    return Implementation(run, make_constant_adder(workload), is_exact=not workload.sinks)


@register_implementation(Attention, "cudnn-packed")
def _(workload: Attention) -> Implementation:
    require(workload.documents)
    counts = [np.bincount(row) for row in workload.segment_ids]
    max_count = max(map(len, counts))

    def pad_rows(rows: list[np.ndarray], n: int) -> jax.Array:
        return jnp.asarray([np.pad(r, (0, n - len(r)), constant_values=-1) for r in rows], jnp.int32)

    def prepare(x: Inputs) -> Inputs:
        return x | {
            "counts": pad_rows(counts, max_count),
            "offsets": pad_rows([np.cumsum(c) - c for c in counts], max_count + 1),
        }

    def run(x: Inputs) -> Any:
        return cudnn.dot_product_attention(
            x["q"],
            x["k"],
            x["v"],
            None,
            None,
            x["counts"],
            x["counts"],
            x["offsets"],
            x["offsets"],
            scale=workload.dim**-0.5,
            mask_type=cudnn.MaskType.PADDING_CAUSAL,
        )

    return Implementation(run, prepare)


@register_implementation(Attention, "fa3-jax")
def _(workload: Attention) -> Implementation:
    require(
        workload.dim == 128
        and not (
            workload.softcap
            or workload.fp8
            or workload.alibi
            or workload.prefix
            or workload.relative_bias
            or workload.pair_bias
        )
    )
    import flash_attn3_jax as fa3

    options = {
        "is_causal": workload.causal,
        "window_size": (-1, -1) if workload.window is None else (workload.window, 0),
    }
    if not workload.documents:
        return Implementation(
            lambda x: fa3.flash_mha(x["q"], x["k"], x["v"], **options), is_exact=not workload.sinks
        )
    bounds = workload.document_bounds
    longest = int(np.diff(bounds).max())

    def run(x: Inputs) -> Any:
        qkv = (x[name].reshape(-1, *x[name].shape[2:]) for name in "qkv")
        out = fa3.flash_mha_varlen(*qkv, x["bounds"], max_seqlen_q=longest, max_seqlen_k=longest, **options)
        return out.reshape(x["q"].shape)

    return Implementation(run, lambda x: x | {"bounds": jnp.asarray(bounds)})


def make_tokamax_attention(backend: str, workload: Attention) -> Implementation:
    require(not workload.fp8)
    load_tokamax()
    from tokamax._src.ops.attention import api, base

    def run(x: Inputs) -> Any:
        mask = base.Mask(is_causal=workload.causal)
        if workload.window is not None:
            mask = base.Mask(causal_mask=base.CausalMask(window_size=workload.window + 1))
        if workload.documents:
            mask = base.Mask(is_causal=True, k_start=x["start"][:, None])
        if workload.prefix:
            mask = base.Mask(k_end=x["end"][:, None])
        attend = api.IMPLEMENTATIONS[backend]
        return attend(
            x["q"],
            x["k"],
            x["v"],
            bias=make_dense_bias(workload, x),
            mask=mask,
            logits_soft_cap=workload.softcap,
        )

    return Implementation(run, make_constant_adder(workload), is_exact=not workload.sinks)


register_implementation(Attention, "tokamax-mosaic")(partial(make_tokamax_attention, "mosaic_gpu"))
register_implementation(Attention, "tokamax-triton")(partial(make_tokamax_attention, "triton"))


def make_dequantizer(*names: str) -> Callable:
    """A baseline without FP8 support gets the same values, stored in bfloat16."""
    return lambda x: x | {name: get_dequantized(x, name).astype(BF16) for name in names}


def make_fa3_decode(split_count: int, workload: Decode) -> Implementation:
    require(workload.dim == 128)
    import flash_attn3_jax as fa3

    def run(x: Inputs) -> Any:
        def attend(q: jax.Array, table: jax.Array, lengths: jax.Array) -> jax.Array:
            return fa3.flash_mha_with_kvcache(
                q,
                x["k"],
                x["v"],
                cache_seqlens=lengths,
                page_table=table,
                is_causal=True,
                num_splits=split_count if q.shape[1] < 64 else 1,
            )

        return workload.run_prefill_and_decode(attend, x)

    return Implementation(run, make_dequantizer("k", "v"))


for split_count in (1, 4, 16):
    register_implementation(Decode, f"fa3-jax-split{split_count}")(partial(make_fa3_decode, split_count))


def make_pallas_decode(split_count: int, workload: Decode) -> Implementation:
    require(workload.queries == 1 and not workload.prefill)
    from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

    def prepare(x: Inputs) -> Inputs:
        return x | {name: get_dequantized(x, name).astype(BF16).transpose(2, 0, 1, 3) for name in "kv"}

    def run(x: Inputs) -> Any:
        q = (x["q"][:, 0].astype(jnp.float32) * workload.dim**-0.5).astype(BF16)
        tuning = {
            "k_splits": split_count,
            "pages_per_compute_block": max(1, 64 // workload.page),
            "num_warps": 4,
        }
        return paged_attention(q, x["k"], x["v"], x["page_table"], x["lengths"], **tuning)[:, None]

    return Implementation(run, prepare)


for split_count in (4, 16):
    register_implementation(Decode, f"pallas-split{split_count}")(partial(make_pallas_decode, split_count))


@register_implementation(Decode, "cudnn")
def _(workload: Decode) -> Implementation:
    require(workload.queries == 1 and not workload.prefill and not workload.ragged)

    def run(x: Inputs) -> Any:
        table, ones = x["page_table"][:, None, :, None], jnp.ones_like(x["lengths"])
        options = {"scale": workload.dim**-0.5, "mask_type": cudnn.MaskType.PADDING}
        return cudnn.paged_attention(x["q"], x["k"], x["v"], ones, x["lengths"], table, table, **options)

    return Implementation(run, make_dequantizer("k", "v"))


@register_implementation(Mla, "xla")
def _(workload: Mla) -> Implementation:
    def run(x: Inputs) -> Any:
        latent, rope = (
            x[name][x["page_table"]].reshape(workload.batch, -1, x[name].shape[-1])
            for name in ("latent", "rope")
        )
        dot = partial(jnp.einsum, "bthd,bsd->bths", preferred_element_type=jnp.float32)
        scores = (dot(x["q_latent"], latent) + dot(x["q_rope"], rope)) * workload.scale
        last = x["lengths"][:, None] - workload.queries + jnp.arange(workload.queries)
        p = jax.nn.softmax(scores, where=jnp.arange(latent.shape[1]) <= last[:, :, None, None])
        return jnp.einsum("bths,bsd->bthd", p.astype(BF16), latent)

    return Implementation(run)


def make_pallas_ragged_dot(block_m: int) -> Callable:
    """JAX's own Hopper kernels, with chosen tiles and joined into one differentiable function."""
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot
    from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

    tuning: dict[str, Any] = {"block_n": 128, "block_k": 64, "max_concurrent_steps": 5, "grid_block_n": 2}

    def multiply(a: jax.Array, b: jax.Array, transpose_rhs: bool = False, **sizes: Any) -> jax.Array:
        wide: dict[str, Any] = {"grid_block_n": 4} if b.shape[1 if transpose_rhs else 2] % 512 == 0 else {}
        return ragged_dot(a, b, transpose_rhs=transpose_rhs, block_m=block_m, **sizes, **tuning | wide)

    def backward(saved: Any, g: jax.Array) -> Any:
        a, b, sizes = saved
        db = transposed_ragged_dot(a, g, group_sizes=sizes, block_m=128, **tuning)
        return multiply(g, b, group_sizes=sizes, transpose_rhs=True), db, None

    dot = jax.custom_vjp(lambda a, b, sizes: multiply(a, b, group_sizes=sizes))
    dot.defvjp(lambda *operands: (dot(*operands), operands), backward)
    return dot


def select_ragged_dot(name: str, workload: Workload, groups: int, rows: Any, width: int) -> Callable:
    if name == "tokamax-mosaic":
        return partial(load_tokamax().ragged_dot, implementation="mosaic")
    if name == "pallas-mosaic":
        return make_pallas_ragged_dot(128 if rows > 64 * groups else 64)
    require(
        groups * rows * width < 6e8 and not workload.train
    )  # by default XLA copies the rows once per group
    return jax.lax.ragged_dot


def make_bf16_converter(workload: Workload) -> Callable:
    return lambda x: (
        x | {"lhs": get_dequantized(x, "lhs").astype(BF16), "rhs": get_dequantized(x, "rhs").astype(BF16).mT}
        if workload.fp8
        else x
    )


def make_gemm(name: str, workload: GroupedGemm) -> Implementation:
    require(not workload.capacity)
    dot = select_ragged_dot(name, workload, workload.groups, workload.m, workload.k)
    return Implementation(lambda x: dot(x["lhs"], x["rhs"], x["sizes"]), make_bf16_converter(workload))


def make_moe(name: str, workload: Moe) -> Implementation:
    dot = select_ragged_dot(name, workload, workload.experts, workload.tokens * workload.top_k, workload.dim)

    @jax.custom_vjp
    def permute(rows: Any, order: jax.Array, inverse: jax.Array) -> jax.Array:
        """Its VJP is a gather, where XLA would use a scatter-add."""
        return rows[order]

    permute.defvjp(
        lambda rows, order, inverse: (rows[order], inverse), lambda inverse, g: (g[inverse], None, None)
    )

    def run(x: Inputs) -> Any:
        ids = x["ids"].ravel()
        order = jnp.argsort(ids)
        inverse, sizes = jnp.argsort(order), jnp.bincount(ids, length=workload.experts)
        rows = permute(jnp.repeat(x["x"], workload.top_k, 0), order, inverse)
        gate, up = jnp.split(dot(rows, x["w_in"], sizes), 2, -1)
        rows = permute(dot(jax.nn.silu(gate) * up, x["w_out"], sizes), inverse, order)
        return (rows.reshape(workload.tokens, workload.top_k, -1) * x["gates"][..., None]).sum(1).astype(BF16)

    return Implementation(run)


for name in ("xla", "pallas-mosaic", "tokamax-mosaic"):
    register_implementation(GroupedGemm, name)(partial(make_gemm, name))
    register_implementation(Moe, name)(partial(make_moe, name))


@register_implementation(GroupedGemm, "xla-batched")
def _(workload: GroupedGemm) -> Implementation:
    require(workload.capacity)

    def run(x: Inputs) -> Any:
        return jnp.where(
            jnp.arange(workload.capacity)[:, None] < x["sizes"][:, None, None], x["lhs"] @ x["rhs"], 0
        )

    return Implementation(run, make_bf16_converter(workload))


@register_implementation(GroupedGemm, "limit:dense")
def _(workload: GroupedGemm) -> Implementation:
    """An upper limit, not a baseline: one dense cuBLAS GEMM with the same FLOPs."""
    require(not workload.fp8 and workload.m > 4096)
    return Implementation(lambda x: x["lhs"] @ x["rhs"], lambda x: x | {"rhs": x["rhs"][0]}, is_exact=False)
