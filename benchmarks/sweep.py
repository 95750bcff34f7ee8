"""Shapes that no cost model was fitted to: `python -m benchmarks.run --workloads benchmarks.sweep`."""

from typing import Any

from benchmarks.workload_types import Attention, Decode, GroupedGemm, Mla, Moe
from benchmarks.workloads import with_training


def _format_name(
    kind: str, batch: int, length: int, heads: int, kv_heads: int, dim: int, options: dict
) -> str:
    suffix = "".join(f"-{name}" if value is True else f"-{name}{value}" for name, value in options.items())
    return f"{kind}/{batch}x{length}x{heads}:{kv_heads}x{dim}{suffix}"


def make_attention(batch: int, tokens: int, heads: int, kv_heads: int, dim: int, **options: Any) -> Attention:
    name = _format_name("attention", batch, tokens, heads, kv_heads, dim, options)
    return Attention(
        name=name, batch=batch, tokens=tokens, heads=heads, kv_heads=kv_heads, dim=dim, **options
    )


def make_decode(batch: int, context: int, heads: int, kv_heads: int, dim: int, **options: Any) -> Decode:
    name = _format_name("decode", batch, context, heads, kv_heads, dim, options)
    return Decode(name=name, batch=batch, context=context, heads=heads, kv_heads=kv_heads, dim=dim, **options)


WORKLOADS = with_training(
    make_attention(256, 128, 12, 12, 64),
    make_attention(64, 198, 16, 16, 64),
    make_attention(2, 640, 8, 8, 128, causal=True),
    make_attention(3, 3000, 28, 4, 128, causal=True),
    make_attention(1, 4096, 32, 1, 128, causal=True),
    make_attention(1, 24576, 4, 2, 128, causal=True),
    make_attention(6, 1500, 20, 20, 80),
    make_attention(2, 5000, 24, 8, 96, causal=True, window=511),
    make_attention(4, 1536, 8, 1, 256, causal=True),
    make_attention(8, 4096, 8, 8, 32),
    make_attention(1, 128, 32, 8, 128, causal=True),
    make_attention(1, 131072, 2, 1, 128, causal=True),
    make_attention(4, 2000, 16, 16, 128, causal=True, float16=True),
    make_attention(32, 300, 8, 8, 16),
    make_attention(8, 1100, 48, 3, 48, causal=True),
    make_attention(128, 256, 16, 2, 112, causal=True),
    make_attention(2, 2500, 10, 2, 160, causal=True),
    make_attention(16, 577, 6, 6, 256),
    make_attention(1, 40000, 8, 2, 128, causal=True, documents=3000),
    make_attention(3, 5000, 24, 8, 96, causal=True, documents=150),
    make_attention(2, 3000, 12, 12, 80, relative_bias=True),
    make_attention(40, 1000, 8, 8, 64, pair_bias=True),
    GroupedGemm(name="gemm/4x500x1024x1024", groups=4, m=2000, k=1024, n=1024),
    GroupedGemm(name="gemm/32x750x2880x5760", groups=32, m=24000, k=2880, n=5760),
    GroupedGemm(name="gemm/512x80x2048x1024", groups=512, m=40960, k=2048, n=1024),
    GroupedGemm(name="gemm/64x470x1536x2560-skewed", groups=64, m=30080, k=1536, n=2560, evenness=0.3),
    GroupedGemm(name="gemm/16x400x5120x1280-float16", groups=16, m=6400, k=5120, n=1280, float16=True),
    Moe(name="moe/300x2of4", tokens=300, experts=4, top_k=2, dim=512, hidden=1024),
    Moe(name="moe/4096x10of512-skewed", tokens=4096, experts=512, top_k=10, dim=1024, hidden=256, skew=1.5),
    Moe(name="moe/1000x2of8", tokens=1000, experts=8, top_k=2, dim=1024, hidden=3584),
    Moe(name="moe/8192x6of64", tokens=8192, experts=64, top_k=6, dim=2048, hidden=1408),
)
WORKLOADS += [
    make_decode(1, 6000, 28, 4, 128, page=16),
    make_decode(2000, 100, 32, 8, 128, page=16, ragged=True),
    make_decode(24, 9000, 16, 1, 128, ragged=True),
    make_decode(48, 2000, 32, 32, 96, page=1, ragged=True),
    make_decode(32, 4000, 16, 8, 256, ragged=True),
    make_decode(8, 16000, 12, 12, 64, page=256, ragged=True),
    make_decode(256, 700, 40, 8, 128, page=32, ragged=True),
    make_decode(3, 300, 32, 4, 128, page=4),
    make_decode(1, 65536, 32, 8, 128, queries=48),
    make_decode(100, 1500, 32, 8, 128, prefill=256, ragged=True),
    Mla(name="decode/48x3000x128-latent-ragged", batch=48, context=3000, heads=128, ragged=True),
]
