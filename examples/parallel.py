"""How the training example uses a mesh. Without one, each function is the single-device call.

The batch is sharded over `data` and `expert`, and each sequence over `context`. Heads and hidden units are
sharded over `tensor`, and experts over `expert`. Only ring attention and the expert dispatch need
`shard_map`. The compiler partitions the rest, attention included.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_flash as jf

AXES = "data", "tensor", "context", "expert"
BATCH = "data", "expert"
WEIGHTS = {
    **dict.fromkeys(("query", "key", "value", "gate_and_up"), P(None, "tensor")),
    **dict.fromkeys(("out", "down"), P("tensor")),
    **dict.fromkeys(("w_in", "w_out"), P("expert")),
}


def get_axis_size(axis: str) -> int:
    """Return 0 without a mesh."""
    return jax.sharding.get_abstract_mesh().shape.get(axis, 0)


@contextlib.contextmanager
def shard_model(model: nnx.Module, sizes: Sequence[int] | None) -> Iterator[None]:
    """Shards the model's weights, and afterwards brings them back to one device."""
    if sizes is None:
        yield
        return

    def shard(path: tuple[Any, ...], weight: jax.Array) -> jax.Array:
        names = [getattr(entry, "key", None) for entry in path]
        return jax.device_put(weight, next((WEIGHTS[name] for name in names if name in WEIGHTS), P()))

    with jax.set_mesh(
        jax.make_mesh(sizes, AXES, (AxisType.Auto,) * 4, devices=jax.devices()[: math.prod(sizes)])
    ):
        nnx.update(model, jax.tree.map_with_path(shard, nnx.state(model)))
        yield
    nnx.update(model, jax.device_put(jax.device_get(nnx.state(model))))


def to_ring_order(x: jax.Array) -> jax.Array:
    """Permute `[B, T, ...]` into the zigzag order of ring attention."""
    return jf.zigzag(x, get_axis_size("context")) if get_axis_size("context") > 1 else x


def from_ring_order(x: jax.Array) -> jax.Array:
    return jf.unzigzag(x, get_axis_size("context")) if get_axis_size("context") > 1 else x


def shard_tokens(x: jax.Array) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, P(BATCH, "context")) if get_axis_size("data") else x


def attend(q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    if get_axis_size("context") <= 1:
        return jf.attention(q, k, v, causal=True, segment_ids=segment_ids)

    def ring(q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array | None) -> jax.Array:
        return jf.ring_attention(q, k, v, "context", layout="zigzag", causal=True, segment_ids=ids)

    head_spec = P(BATCH, "context", "tensor")
    return jax.shard_map(
        ring, in_specs=(head_spec, head_spec, head_spec, P(BATCH, "context")), out_specs=head_spec
    )(q, k, v, segment_ids)


def moe(
    x: jax.Array, w_in: jax.Array, w_out: jax.Array, ids: jax.Array, weights: jax.Array, fp8: bool
) -> jax.Array:
    """`jf.moe` on `[B, T, ...]`."""
    axis_name = "expert" if get_axis_size("expert") > 1 else None

    def layer(
        x: jax.Array, w_in: jax.Array, w_out: jax.Array, ids: jax.Array, weights: jax.Array
    ) -> jax.Array:
        rows, ids, weights = (y.reshape(-1, y.shape[-1]) for y in (x, ids, weights))
        return jf.moe(rows, w_in, w_out, ids, weights, fp8=fp8, axis_name=axis_name).reshape(x.shape)

    if not get_axis_size("expert"):
        return layer(x, w_in, w_out, ids, weights)
    token_spec = P(BATCH, ("context", "tensor"))
    specs = token_spec, P("expert"), P("expert"), token_spec, token_spec
    return jax.shard_map(layer, in_specs=specs, out_specs=token_spec)(x, w_in, w_out, ids, weights)
