"""The FlashAttention-4 baselines, with the layouts that its own benchmarks use."""

from typing import Any

import numpy as np

from benchmarks.implementation import Implementation, Inputs, require
from benchmarks.torch_runner import TorchImplementation, get_offsets, register_if_installed, to_indices
from benchmarks.workload_types import Attention, Decode


def make_fa4_score_mod(workload: Attention) -> dict[str, Any]:
    """The keyword arguments for a row's additive bias. FA4 returns no gradient for `aux_tensors`."""
    import cutlass
    import cutlass.cute as cute

    slope_exponent = -8 / workload.heads

    @cute.jit
    def add_alibi(
        score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
    ) -> Any:
        slope = cute.math.exp2((h + 1).to(cutlass.Float32) * slope_exponent, fastmath=True)
        return score + slope * (kv_idx - q_idx).to(cutlass.Float32)

    @cute.jit
    def add_relative_bias(
        score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
    ) -> Any:
        distance = cutlass.min(cutlass.max(kv_idx[0] - q_idx[0], -128), 128)
        return score + aux_tensors[0][h[0], distance + 128]

    @cute.jit
    def add_pair_bias(
        score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
    ) -> Any:
        return score + aux_tensors[0][0, h[0], q_idx[0], kv_idx[0]].to(cutlass.Float32)

    @cute.jit
    def pass_gradient(
        gradient: Any, score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
    ) -> Any:
        return gradient

    score_mod = (
        add_alibi if workload.alibi else add_relative_bias if workload.relative_bias else add_pair_bias
    )
    return {"score_mod": score_mod, "score_mod_bwd": pass_gradient}


def make_fa4_prefix_mask(workload: Attention, block: int = 128) -> dict[str, Any]:
    """The keyword arguments for prefix-LM: a mask_mod and ready-made block lists for both passes."""
    import cutlass
    import cutlass.cute as cute
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch
    from flash_attn.cute.utils import scalar_to_ssa

    @cute.jit
    def is_unmasked(b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        return (kv_idx <= q_idx) | (kv_idx < scalar_to_ssa(aux_tensors[0][b[0]], cutlass.Int32))

    def list_blocks(partial: Any, full: Any) -> Any:
        lists = [(kind.sum(-1), np.argsort(~kind, -1, kind="stable")) for kind in (partial, full)]
        tensors = [to_indices(np.ascontiguousarray(array)) for pair in lists for array in pair]
        return BlockSparseTensorsTorch(*tensors, block_size=(block, block))

    ends, key_starts = (
        workload.key_range[1].reshape(workload.batch, 1, -1, block, 1),
        np.arange(0, workload.tokens, block),
    )
    full = ends.min(-2) >= key_starts + block
    partial = (ends.max(-2) > key_starts) & ~full
    return {
        "mask_mod": is_unmasked,
        "aux_tensors": [to_indices(workload.prefix_lengths)],
        "block_sparse_tensors": list_blocks(partial, full),
        "block_sparse_tensors_bwd": list_blocks(partial.mT, full.mT),
    }


@register_if_installed(Attention, "torch:fa4", "flash_attn")
def _(workload: Attention) -> Implementation:
    require(not workload.fp8)  # FP8 requires SM100
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    options: dict[str, Any] = {"causal": workload.causal, "softcap": workload.softcap or 0.0}
    if workload.window is not None:
        options["window_size"] = (workload.window, 0)
    if workload.alibi or workload.relative_bias or workload.pair_bias:
        options |= make_fa4_score_mod(workload)
    if workload.prefix:
        options |= make_fa4_prefix_mask(workload)
    if workload.documents:
        bounds = workload.document_bounds
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), to_indices(bounds))
        options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), int(np.diff(bounds).max()))

    def run(x: Inputs) -> Any:
        if workload.documents:
            return flash_attn_varlen_func(*(x[name].flatten(0, 1) for name in "qkv"), **options)[0].view_as(
                x["q"]
            )
        biases = [x[name].detach() for name in ("table", "bias") if name in x]
        bias = {"aux_tensors": biases} if biases else {}
        return flash_attn_func(x["q"], x["k"], x["v"], learnable_sink=x.get("sinks"), **bias, **options)[0]

    return TorchImplementation(
        run, is_exact=not (workload.train and (workload.relative_bias or workload.pair_bias)), compiles=True
    )


@register_if_installed(Decode, "torch:fa4", "flash_attn")
def _(workload: Decode) -> Implementation:
    """Paged, but without split-KV on SM90."""
    require(not workload.fp8)
    from flash_attn.cute import flash_attn_varlen_func

    options = {
        "page_table": to_indices(workload.page_table),
        "seqused_k": to_indices(workload.lengths),
        "causal": True,
    }
    options["max_seqlen_k"] = int(workload.lengths.max())
    if workload.prefill:
        options |= {
            "cu_seqlens_q": to_indices(get_offsets(workload.query_counts)),
            "max_seqlen_q": workload.prefill,
        }
    return TorchImplementation(
        lambda x: flash_attn_varlen_func(x["q"], x["k"], x["v"], **options)[0], compiles=True
    )
