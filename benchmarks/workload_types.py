"""The workload types. Each defines its inputs, its useful FLOPs and bytes, and its reference result."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.implementation import Inputs
from tests import reference

_REFERENCE_ROW_COUNT = 128  # The attention reference processes this many queries at a time.


def sample_normal(
    key: jax.Array, name: str, shape: tuple[int, ...], std: float = 1.0, dtype: Any = jnp.bfloat16
) -> jax.Array:
    key = jax.random.fold_in(key, sum(name.encode()))
    return (jax.random.normal(key, shape) * std).astype(dtype)


def sample_lognormal_lengths(rng: np.random.Generator, mean: int, count: int, max_length: int) -> np.ndarray:
    return np.clip(rng.lognormal(np.log(mean) - 0.5, 1.0, count), 8, max_length).astype(np.int32)


def quantize_inputs(x: Inputs, blocks: dict[str, Any]) -> Inputs:
    """Replace each named input by FP8 values, and add its `<name>_scale`."""
    for name, block in blocks.items():
        x[name], x[f"{name}_scale"] = reference.quantize(x[name], block)
    return x


def get_dequantized(x: Inputs, name: str) -> jax.Array:
    values, scales = x[name], x.get(f"{name}_scale")
    if scales is None:
        return values.astype(np.float32)
    return reference.dequantize(values, scales, get_scale_block(values, scales))


def get_scale_block(values: jax.Array, scales: jax.Array) -> list[int]:
    return [size // count for size, count in zip(values.shape, scales.shape, strict=True)]


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    name: str
    train: bool = False  # forward and backward, instead of forward alone
    fp8: bool = False
    float16: bool = False  # in place of bfloat16
    seed: int = 0

    @property
    def trained(self) -> tuple[str, ...]:
        """The inputs that get gradients."""
        return ()

    @property
    def tolerance(self) -> float:
        return 6e-2 if self.fp8 else 1.5e-2

    @property
    @abstractmethod
    def flops(self) -> float:
        """The FLOPs on unmasked scores, or on rows that belong to a group."""

    @property
    @abstractmethod
    def bytes(self) -> float:
        """The minimum memory traffic."""

    @property
    @abstractmethod
    def shape_label(self) -> str:
        """The sizes, in the notation of the manual."""

    @abstractmethod
    def make_inputs(self, key: jax.Array) -> Inputs: ...

    @abstractmethod
    def compute_reference(self, x: Inputs) -> jax.Array: ...


@dataclass(frozen=True, kw_only=True)
class Attention(Workload):
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    dim: int
    v_dim: int | None = None
    causal: bool = False
    window: int | None = None  # keys to the left of the query
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    documents: int = 0  # mean length of the documents packed into each row
    prefix: bool = False  # prefix-LM, written as a mask_mod
    relative_bias: bool = False  # a learned table indexed by distance, written as a score_mod
    pair_bias: bool = False  # a learned [1, H, T, T] bias

    @cached_property
    def segment_ids(self) -> np.ndarray:
        rng = np.random.default_rng(self.seed)
        count = self.tokens // 8
        rows = [sample_lognormal_lengths(rng, self.documents, count, self.tokens) for _ in range(self.batch)]
        return np.stack([np.repeat(np.arange(count, dtype=np.int32), r)[: self.tokens] for r in rows])

    @cached_property
    def document_bounds(self) -> np.ndarray:
        """Among the tokens of all rows."""
        ids = self.segment_ids.astype(np.int64) + np.arange(self.batch)[:, None] * self.tokens
        return np.append(np.flatnonzero(np.diff(ids.ravel(), prepend=-1)), ids.size).astype(np.int32)

    @cached_property
    def key_range(self) -> tuple[np.ndarray, np.ndarray]:
        """[start, end) of the keys that each query attends to, both [B, T]."""
        i = np.broadcast_to(np.arange(self.tokens), (self.batch, self.tokens))
        start, end = np.zeros_like(i), i + 1 if self.causal else np.full_like(i, self.tokens)
        if self.window is not None:
            start = np.maximum(i - self.window, 0)
        if self.documents:
            start = np.maximum(start, [np.searchsorted(row, row) for row in self.segment_ids])
        if self.prefix:
            end = np.maximum(i + 1, self.prefix_lengths[:, None])
        return start.astype(np.int32), end.astype(np.int32)

    @cached_property
    def prefix_lengths(self) -> np.ndarray:
        return np.random.default_rng(self.seed).integers(1, self.tokens // 3, self.batch, np.int32)

    @property
    def trained(self) -> tuple[str, ...]:
        learned = {"sinks": self.sinks, "table": self.relative_bias, "bias": self.pair_bias}
        return ("q", "k", "v", *(name for name, used in learned.items() if used))

    @property
    def flops(self) -> float:
        start, end = self.key_range
        d, dv = self.dim, self.v_dim or self.dim
        return (
            2.0 * (end - start).sum(dtype=np.int64) * self.heads * (4 * d + 3 * dv if self.train else d + dv)
        )

    @property
    def bytes(self) -> float:
        row = (self.heads + self.kv_heads) * (self.dim + (self.v_dim or self.dim))
        return self.batch * self.tokens * row * (1.25 if self.fp8 else 2) * (3 if self.train else 1)

    @property
    def shape_label(self) -> str:
        dims = f"{self.dim}/{self.v_dim}" if self.v_dim else self.dim
        mask = (
            f"window {self.window + 1}"
            if self.window
            else "causal"
            if self.causal
            else "prefix"
            if self.prefix
            else "full"
        )
        return f"B={self.batch} T={self.tokens} H={self.heads}:{self.kv_heads} D={dims}, {mask}"

    def make_inputs(self, key: jax.Array) -> Inputs:
        B, T, H = self.batch, self.tokens, self.heads
        x = {
            "q": sample_normal(key, "q", (B, T, H, self.dim), 1.5),
            "k": sample_normal(key, "k", (B, T, self.kv_heads, self.dim), 1.5),
            "v": sample_normal(key, "v", (B, T, self.kv_heads, self.v_dim or self.dim)),
        }
        if self.sinks:
            x["sinks"] = 3 + sample_normal(key, "sinks", (H,), dtype=jnp.float32)
        if self.alibi:
            x["slopes"] = 2 ** (-8 * jnp.arange(1, H + 1) / H)
        if self.documents:
            x["segment_ids"] = jnp.asarray(self.segment_ids)
        if self.prefix:
            x["prefix"] = jnp.asarray(self.prefix_lengths)
        if self.relative_bias:
            x["table"] = sample_normal(key, "table", (H, 257), dtype=jnp.float32)
        if self.pair_bias:
            x["bias"] = sample_normal(key, "bias", (1, H, T, T))
        return quantize_inputs(x, dict.fromkeys("qkv", (1, None, 1, None))) if self.fp8 else x

    def get_options(self, x: Inputs) -> Inputs:
        """Return the keyword arguments for both `reference.attention` and `jax_flash.attention`."""
        options = {"causal": self.causal, "softcap": self.softcap, "alibi_slopes": x.get("slopes")}
        options |= {name: x.get(name) for name in ("sinks", "segment_ids", "bias")}
        if self.window is not None:
            options["window"] = (self.window, 0)
        if self.prefix:
            options["mask_mod"] = lambda b, h, i, j: (j <= i) | (j < x["prefix"][b])
        if self.relative_bias:
            options["score_mod"] = lambda s, b, h, i, j: s + x["table"][h, jnp.clip(j - i, -128, 128) + 128]
        return {name: value for name, value in options.items() if value is not None}

    def compute_reference(self, x: Inputs) -> jax.Array:
        q, k, v = (get_dequantized(x, name) for name in "qkv")
        options = self.get_options(x)
        attend = jax.checkpoint(
            lambda rows: reference.attention(q, k, v, options, rows=rows)[0].swapaxes(0, 1)
        )
        padded_rows = np.arange(self.tokens + -self.tokens % _REFERENCE_ROW_COUNT).clip(max=self.tokens - 1)
        out = jax.lax.map(attend, padded_rows.reshape(-1, _REFERENCE_ROW_COUNT))
        return out.reshape(-1, *out.shape[2:])[: self.tokens].swapaxes(0, 1)


@dataclass(frozen=True, kw_only=True)
class Decode(Workload):
    """Attention over a paged KV cache whose pages are in random order."""

    batch: int
    context: int  # keys per sequence, or their mean when ragged
    heads: int
    kv_heads: int
    dim: int
    page: int = 64
    queries: int = 1
    ragged: bool = False
    prefill: int = 0  # If nonzero, the query count of sequence 0. The others have `queries`.

    @cached_property
    def lengths(self) -> np.ndarray:
        if not self.ragged:
            return np.full(self.batch, self.context, np.int32)
        lengths = sample_lognormal_lengths(
            np.random.default_rng(self.seed), self.context, self.batch, 8 * self.context
        )
        lengths[0] += self.prefill
        return lengths

    @cached_property
    def page_table(self) -> np.ndarray:
        counts = -(-self.lengths // self.page)
        order = np.random.default_rng(self.seed).permutation(counts.sum())
        table = np.zeros((self.batch, -(-counts.max() // 64) * 64), np.int32)
        table[np.arange(table.shape[1]) < counts[:, None]] = order
        return table

    @property
    def query_counts(self) -> np.ndarray:
        return np.array([self.prefill or self.queries] + [self.queries] * (self.batch - 1))

    @property
    def score_count(self) -> float:
        n = self.query_counts
        return float((n * self.lengths - n * (n - 1) // 2).sum()) * self.heads

    @property
    def flops(self) -> float:
        return 4 * self.score_count * self.dim

    @property
    def bytes(self) -> float:
        cache = 2.0 * self.lengths.sum() * self.kv_heads * (1 if self.fp8 else 2)
        return (cache + 4 * self.query_counts.sum() * self.heads) * self.dim

    @property
    def shape_label(self) -> str:
        q_length = f"{self.prefill}, then {self.queries}" if self.prefill else self.queries
        context = f"mean {self.context}" if self.ragged else self.context
        heads = f"H={self.heads}:{self.kv_heads} D={self.dim}"
        return f"B={self.batch} T={q_length} S={context} {heads}, page {self.page}"

    def get_page_inputs(self) -> Inputs:
        return {"page_table": jnp.asarray(self.page_table), "lengths": jnp.asarray(self.lengths)}

    def make_inputs(self, key: jax.Array) -> Inputs:
        rows = (int(self.query_counts.sum()),) if self.prefill else (self.batch, self.queries)
        cache_shape = (int(self.page_table.max()) + 1, self.page, self.kv_heads, self.dim)
        x = {"q": sample_normal(key, "q", (*rows, self.heads, self.dim), 2.0), **self.get_page_inputs()}
        x |= {name: sample_normal(key, name, cache_shape) for name in "kv"}
        if self.prefill:
            x["cu_seqlens"] = jnp.asarray(np.cumsum([0, *self.query_counts]), jnp.int32)
        return quantize_inputs(x, dict.fromkeys("kv", (None, None, 1, None))) if self.fp8 else x

    def run_prefill_and_decode(self, attend: Callable, x: Inputs) -> jax.Array:
        """Run a mixed batch as one prefill and one decode; `attend(q, page_table, lengths)`."""
        q, table, lengths, n = x["q"], x["page_table"], x["lengths"], self.prefill
        if not n:
            return attend(q, table, lengths)
        first, rest = attend(q[None, :n], table[:1], lengths[:1]), attend(q[n:, None], table[1:], lengths[1:])
        return jnp.concatenate([first[0], rest[:, 0]])

    def compute_reference(self, x: Inputs) -> jax.Array:
        k, v = get_dequantized(x, "k"), get_dequantized(x, "v")

        def attend(q: jax.Array, page_table: jax.Array, lengths: jax.Array) -> jax.Array:
            return reference.paged_attention(q, k, v, page_table, lengths, self.dim**-0.5)

        return self.run_prefill_and_decode(attend, x)


@dataclass(frozen=True, kw_only=True)
class Mla(Decode):
    """DeepSeek's multi-head latent attention, with the up-projections absorbed."""

    kv_heads: int = 1
    dim: int = 512
    rope_dim: int = 64
    scale: float = 192**-0.5

    @property
    def flops(self) -> float:
        return 2 * self.score_count * (2 * self.dim + self.rope_dim)

    @property
    def bytes(self) -> float:
        queries = self.query_counts.sum() * self.heads * (2 * self.dim + self.rope_dim)
        return 2.0 * (self.lengths.sum() * (self.dim + self.rope_dim) + queries)

    def make_inputs(self, key: jax.Array) -> Inputs:
        rows, cache_shape = (
            (self.batch, self.queries, self.heads),
            (int(self.page_table.max()) + 1, self.page),
        )
        shapes: dict[str, tuple[int, ...]] = {"q_latent": (*rows, self.dim), "q_rope": (*rows, self.rope_dim)}
        shapes |= {"latent": (*cache_shape, self.dim), "rope": (*cache_shape, self.rope_dim)}
        return {
            name: sample_normal(key, name, shape) for name, shape in shapes.items()
        } | self.get_page_inputs()

    def get_arguments(self, x: Inputs) -> list[jax.Array]:
        return [x[name] for name in ("q_latent", "q_rope", "latent", "rope", "page_table", "lengths")]

    def compute_reference(self, x: Inputs) -> jax.Array:
        q, k = (jnp.concatenate([x[f"{prefix}latent"], x[f"{prefix}rope"]], -1) for prefix in ("q_", ""))
        caches = k[:, :, None], x["latent"][:, :, None]
        return reference.paged_attention(q, *caches, x["page_table"], x["lengths"], self.scale)


@dataclass(frozen=True, kw_only=True)
class GroupedGemm(Workload):
    """Rows sorted by group, in uneven groups with no padding. FP8 weights are stored [G, N, K]."""

    groups: int
    m: int
    k: int
    n: int
    capacity: int = 0  # masked layout: lhs is [G, capacity, K] and only the first rows of each count
    evenness: float = 8.0  # of the groups' sizes: the concentration of a Dirichlet distribution

    trained = ("lhs", "rhs")
    tolerance = 1.5e-2

    @cached_property
    def sizes(self) -> np.ndarray:
        rng = np.random.default_rng(self.seed)
        sizes = rng.multinomial(self.m, rng.dirichlet(np.full(self.groups, self.evenness)))
        return np.minimum(sizes, self.capacity or self.m).astype(np.int32)

    @property
    def flops(self) -> float:
        return (6.0 if self.train else 2.0) * self.sizes.sum() * self.k * self.n

    @property
    def bytes(self) -> float:
        operands = (self.m + np.count_nonzero(self.sizes) * self.n) * self.k * (1.0 if self.fp8 else 2.0)
        return (operands + 2 * self.m * self.n) * (3 if self.train else 1)

    @property
    def shape_label(self) -> str:
        return f"G={self.groups} M={self.m} K={self.k} N={self.n}"

    def make_inputs(self, key: jax.Array) -> Inputs:
        rows = (self.groups, self.capacity) if self.capacity else (self.m,)
        weights = (self.groups, self.n, self.k) if self.fp8 else (self.groups, self.k, self.n)
        x = {
            "lhs": sample_normal(key, "lhs", (*rows, self.k)),
            "rhs": sample_normal(key, "rhs", weights, self.k**-0.5),
        }
        x["sizes"] = jnp.asarray(self.sizes)
        return quantize_inputs(x, {"lhs": (1,) * len(rows) + (128,), "rhs": (1, 128, 128)}) if self.fp8 else x

    def compute_reference(self, x: Inputs) -> jax.Array:
        lhs, rhs = get_dequantized(x, "lhs"), get_dequantized(x, "rhs")
        rhs = rhs.mT if self.fp8 else rhs
        if not self.capacity:
            return reference.grouped_matmul(lhs, rhs, reference.get_row_groups(self.sizes, self.m))
        valid = jnp.arange(self.capacity)[:, None] < x["sizes"][:, None, None]
        return jnp.where(valid, lhs @ rhs, 0)


@dataclass(frozen=True, kw_only=True)
class Moe(Workload):
    """A whole SwiGLU mixture-of-experts layer, from router choices to combined output."""

    tokens: int
    experts: int
    top_k: int
    dim: int
    hidden: int
    skew: float = 0.3  # how far the router's logits differ between experts

    trained = ("x", "w_in", "w_out", "gates")

    @cached_property
    def expert_ids(self) -> np.ndarray:
        rng = np.random.default_rng(self.seed)
        logits = rng.gumbel(size=(self.tokens, self.experts)) + rng.normal(0, self.skew, self.experts)
        return np.argsort(-logits)[:, : self.top_k].astype(np.int32)

    @property
    def flops(self) -> float:
        return (18.0 if self.train else 6.0) * self.tokens * self.top_k * self.dim * self.hidden

    @property
    def bytes(self) -> float:
        weights = 3 * len(np.unique(self.expert_ids)) * self.hidden
        return 2.0 * (weights + 2 * self.tokens) * self.dim * (3 if self.train else 1)

    @property
    def shape_label(self) -> str:
        return f"T={self.tokens} top {self.top_k} of E={self.experts} D={self.dim} F={self.hidden}"

    def make_inputs(self, key: jax.Array) -> Inputs:
        E, D, F = self.experts, self.dim, self.hidden
        return {
            "x": sample_normal(key, "x", (self.tokens, D)),
            "w_in": sample_normal(key, "w_in", (E, D, 2 * F), D**-0.5),
            "w_out": sample_normal(key, "w_out", (E, F, D), F**-0.5),
            "ids": jnp.asarray(self.expert_ids),
            "gates": jax.nn.softmax(sample_normal(key, "gates", self.expert_ids.shape, dtype=jnp.float32)),
        }

    def get_arguments(self, x: Inputs) -> list[jax.Array]:
        return [x[name] for name in ("x", "w_in", "w_out", "ids", "gates")]

    def compute_reference(self, x: Inputs) -> jax.Array:
        return reference.moe(
            x["x"].astype(np.float32), x["w_in"], x["w_out"], x["gates"], None, None, x["ids"]
        )
