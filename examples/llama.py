"""A small Llama-style language model in Flax NNX, with the attention function as a parameter."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import parallel
from flax import nnx

Attend = Callable[..., jax.Array]  # causal attention on q, k and v, within the documents in `segment_ids`
SEPARATOR = 0  # the byte that starts a document


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    dtype: str = "bfloat16"
    experts: int = 0  # with any, each token takes `top_k` of them, of `hidden / top_k` each
    top_k: int = 2
    fp8: bool = False
    plain_experts: bool = False  # on JAX alone, to compare
    packed: bool = True  # no attention between documents
    vocabulary: int = 256
    rope_theta: float = 10_000.0

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


def rotate(x: jax.Array, positions: jax.Array, frequencies: jax.Array) -> jax.Array:
    """Rotary position embedding of `[..., T, H, D]`."""
    angles = jnp.expand_dims(jnp.outer(positions, frequencies), (*range(x.ndim - 3), -2))
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, config: Config, attend: Attend, rngs: nnx.Rngs) -> None:
        linear = partial(nnx.LinearGeneral, use_bias=False, dtype=config.dtype, rngs=rngs)
        self.query = linear(config.width, (config.heads, config.head_dim))
        self.key = linear(config.width, (config.kv_heads, config.head_dim))
        self.value = linear(config.width, (config.kv_heads, config.head_dim))
        self.out = linear((config.heads, config.head_dim), config.width, axis=(-2, -1))
        self.attend, self.theta = attend, config.rope_theta

    def __call__(self, x: jax.Array, positions: jax.Array, documents: jax.Array | None) -> jax.Array:
        dim = self.query.out_features[-1]
        frequencies = self.theta ** (-jnp.arange(0, dim, 2) / dim)
        q, k = (rotate(project(x), positions, frequencies) for project in (self.query, self.key))
        return self.out(self.attend(q, k, self.value(x), segment_ids=documents))


class FeedForward(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        linear = partial(nnx.Linear, use_bias=False, dtype=config.dtype, rngs=rngs)
        self.gate_and_up = linear(config.width, 2 * config.hidden)
        self.down = linear(config.hidden, config.width)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, float]:
        gate, up = jnp.split(self.gate_and_up(x), 2, axis=-1)
        return self.down(jax.nn.silu(gate) * up), 0.0


def run_ragged_dot_moe(
    x: jax.Array, w_in: jax.Array, w_out: jax.Array, ids: jax.Array, weights: jax.Array
) -> jax.Array:
    order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(w_in))
    rows = x.reshape(-1, x.shape[-1])[order // ids.shape[-1]]
    gate, up = jnp.split(jax.lax.ragged_dot(rows, w_in, sizes), 2, axis=-1)
    rows = jax.lax.ragged_dot(jax.nn.silu(gate) * up, w_out, sizes)[jnp.argsort(order)]
    return (rows.reshape(*ids.shape, -1) * weights[..., None]).sum(-2).astype(x.dtype)


class MoeLayer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        initializer, hidden = nnx.initializers.lecun_normal(batch_axis=0), config.hidden // config.top_k
        self.router = nnx.Linear(config.width, config.experts, use_bias=False, rngs=rngs)
        self.w_in = nnx.Param(initializer(rngs.params(), (config.experts, config.width, 2 * hidden)))
        self.w_out = nnx.Param(initializer(rngs.params(), (config.experts, hidden, config.width)))
        self.config = config

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Also return the load-balancing loss, which is 1 when the experts are used evenly."""
        probabilities = jax.nn.softmax(self.router(x))
        weights, ids = jax.lax.top_k(probabilities, self.config.top_k)
        w_in, w_out = (w[...].astype(x.dtype) for w in (self.w_in, self.w_out))
        moe = run_ragged_dot_moe if self.config.plain_experts else partial(parallel.moe, fp8=self.config.fp8)
        out = moe(x, w_in, w_out, ids, weights / weights.sum(-1, keepdims=True))
        load = jax.nn.one_hot(ids, self.config.experts).mean((0, 1, 2))
        return out, self.config.experts * (load * probabilities.mean((0, 1))).sum()


class Block(nnx.Module):
    def __init__(self, config: Config, attend: Attend, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(config.width, dtype=config.dtype, rngs=rngs)
        self.attention = Attention(config, attend, rngs)
        self.feed_forward_norm = nnx.RMSNorm(config.width, dtype=config.dtype, rngs=rngs)
        self.feed_forward = MoeLayer(config, rngs) if config.experts else FeedForward(config, rngs)

    def __call__(
        self, x: jax.Array, positions: jax.Array, documents: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | float]:
        x += self.attention(self.attention_norm(x), positions, documents)
        update, imbalance = self.feed_forward(self.feed_forward_norm(x))
        return x + update, imbalance


class Llama(nnx.Module):
    def __init__(self, config: Config, attend: Attend, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(
            config.vocabulary, config.width, embedding_init=nnx.initializers.normal(1.0), rngs=rngs
        )
        self.blocks = nnx.List(Block(config, attend, rngs) for _ in range(config.layers))
        self.norm = nnx.RMSNorm(config.width, dtype=config.dtype, rngs=rngs)
        self.unembed = nnx.Linear(
            config.width, config.vocabulary, use_bias=False, dtype=config.dtype, rngs=rngs
        )
        self.dtype, self.packed = config.dtype, config.packed

    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the logits and the load-balancing loss."""
        documents = parallel.to_ring_order((tokens == SEPARATOR).cumsum(1)) if self.packed else None
        positions = parallel.to_ring_order(jnp.arange(tokens.shape[1])[None])[0]
        x, imbalance = self.embed(parallel.to_ring_order(tokens)).astype(self.dtype), jnp.zeros(())
        for block in self.blocks:
            x, block_imbalance = block(parallel.shard_tokens(x), positions, documents)
            imbalance += block_imbalance / len(self.blocks)
        return parallel.from_ring_order(self.unembed(self.norm(x))).astype(jnp.float32), imbalance
