"""The benchmark's rows: layers of published models at the sizes people run them."""

from dataclasses import replace
from typing import Any

from benchmarks.workload_types import Attention, Decode, GroupedGemm, Mla, Moe, Workload


def with_training(*rows: Workload) -> list[Workload]:
    """Return each row twice: the forward pass alone, and both passes."""
    return [
        replace(w, name=f"{w.name}/{mode}", train=mode == "train") for w in rows for mode in ("fwd", "train")
    ]


LLAMA: dict[str, Any] = {"heads": 32, "kv_heads": 8, "dim": 128}
GPT_OSS: dict[str, Any] = {"heads": 64, "kv_heads": 8, "dim": 64, "causal": True, "sinks": True}
QWEN_EXPERTS: dict[str, Any] = {"experts": 128, "top_k": 8, "dim": 2048, "hidden": 768}

# fmt: off
WORKLOADS = [
    *with_training(
        Attention(name="dense/dit-8k", batch=2, tokens=8192, heads=16, kv_heads=16, dim=128),
        Attention(name="dense/llama-8k", batch=2, tokens=8192, causal=True, **LLAMA),
        Attention(name="dense/llama-2k", batch=8, tokens=2048, causal=True, **LLAMA),
        Attention(name="dense/gpt2-1k", batch=32, tokens=1024, heads=12, kv_heads=12, dim=64, causal=True),
        Attention(name="dense/gemma-8k", batch=2, tokens=8192, heads=8, kv_heads=4, dim=256, causal=True),
        Attention(name="dense/deepseek-4k", batch=2, tokens=4096, heads=32, kv_heads=32, dim=192, v_dim=128, causal=True),
        Attention(name="dense/siglip-729", batch=64, tokens=729, heads=16, kv_heads=16, dim=72),
        Attention(name="variant/packed", batch=2, tokens=8192, causal=True, documents=700, **LLAMA),
        Attention(name="variant/packed-d64", batch=4, tokens=8192, heads=16, kv_heads=16, dim=64, causal=True, documents=300),
        Attention(name="variant/window-1k", batch=1, tokens=16384, causal=True, window=1023, **LLAMA),
        Attention(name="variant/gemma2", batch=2, tokens=8192, heads=16, kv_heads=8, dim=256, causal=True, window=4095, softcap=50.0),
        Attention(name="variant/gpt-oss-local", batch=2, tokens=8192, window=127, **GPT_OSS),
        Attention(name="variant/gpt-oss-full", batch=1, tokens=8192, **GPT_OSS),
        Attention(name="variant/alibi", batch=4, tokens=4096, heads=16, kv_heads=16, dim=128, causal=True, alibi=True),
        Attention(name="variant/prefix-lm", batch=4, tokens=4096, prefix=True, **LLAMA),
        Attention(name="variant/relative-bias", batch=8, tokens=2048, heads=16, kv_heads=16, dim=64, relative_bias=True),
        Attention(name="variant/pair-bias", batch=384, tokens=384, heads=4, kv_heads=4, dim=32, pair_bias=True),
    ),
    Attention(name="dense/fp8-d128/fwd", batch=2, tokens=8192, heads=16, kv_heads=16, dim=128, causal=True, fp8=True),
    Attention(name="dense/fp8-d256/fwd", batch=2, tokens=8192, heads=8, kv_heads=8, dim=256, fp8=True),

    Decode(name="decode/b64-4k", batch=64, context=4096, **LLAMA),
    Decode(name="decode/ragged-page16", batch=128, context=1500, ragged=True, page=16, **LLAMA),
    Decode(name="decode/b1-128k", batch=1, context=131072, page=256, **LLAMA),
    Decode(name="decode/b4-2k", batch=4, context=2048, page=16, **LLAMA),
    Decode(name="decode/d64-ragged", batch=64, context=4096, ragged=True, heads=64, kv_heads=8, dim=64),
    Decode(name="decode/speculative", batch=32, context=4096, ragged=True, queries=4, **LLAMA),
    Decode(name="decode/fp8-cache", batch=64, context=4096, fp8=True, **LLAMA),
    Decode(name="decode/mixed", batch=64, context=3000, ragged=True, prefill=2048, **LLAMA),
    Mla(name="decode/mla-h128", batch=64, context=4096, heads=128, queries=2),
    Mla(name="decode/mla-h16", batch=128, context=4096, heads=16),

    *with_training(
        GroupedGemm(name="gemm/mixtral", groups=8, m=16384, k=4096, n=14336),
        GroupedGemm(name="gemm/qwen-up", groups=128, m=65536, k=2048, n=1536),
        GroupedGemm(name="gemm/qwen-down", groups=128, m=65536, k=768, n=2048),
        GroupedGemm(name="gemm/deepseek", groups=16, m=32768, k=7168, n=4096),
    ),
    GroupedGemm(name="gemm/decode/fwd", groups=128, m=512, k=2048, n=1536),
    GroupedGemm(name="fp8/contiguous-up", groups=4, m=32768, k=7168, n=4096, fp8=True),
    GroupedGemm(name="fp8/contiguous-down", groups=8, m=32768, k=2048, n=7168, fp8=True),
    GroupedGemm(name="fp8/many-groups", groups=128, m=65536, k=2048, n=1536, fp8=True),
    GroupedGemm(name="fp8/masked", groups=4, m=1024, capacity=512, k=7168, n=4096, fp8=True),
    GroupedGemm(name="fp8/masked-decode", groups=32, m=1024, capacity=128, k=7168, n=4096, fp8=True),

    *with_training(Moe(name="moe/qwen", tokens=16384, **QWEN_EXPERTS)),
    Moe(name="moe/qwen-decode/fwd", tokens=64, **QWEN_EXPERTS),
]
# fmt: on
