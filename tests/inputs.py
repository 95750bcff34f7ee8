"""Random inputs. `DISTRIBUTIONS` resemble trained models, on which a naive backward pass is inaccurate."""

import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

DISTRIBUTIONS = "zero-mean", "mean", "uniform", "sink"


def sample_normal(seed: int, *shape: int, dtype: DTypeLike = jnp.bfloat16) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def sample_qkv(
    batch_size: int = 2,
    q_length: int = 200,
    kv_length: int | None = None,
    head_count: int = 4,
    kv_head_count: int = 2,
    head_dim: int = 64,
    value_dim: int | None = None,
    dtype: DTypeLike = jnp.bfloat16,
) -> list[np.ndarray]:
    kv_shape = q_length if kv_length is None else kv_length, kv_head_count
    shapes = (q_length, head_count, head_dim), (*kv_shape, head_dim), (*kv_shape, value_dim or head_dim)
    return [sample_normal(seed, batch_size, *shape, dtype=dtype) for seed, shape in enumerate(shapes)]


def sample_attention_inputs(
    distribution: str,
    q_length: int,
    kv_length: int,
    head_count: int,
    head_dim: int,
    dtype: DTypeLike = jnp.bfloat16,
    rng: int | np.random.Generator = 0,
) -> list[np.ndarray]:
    """Return q, k and v for a batch of one. `rng` is a seed or a generator.

    "mean" has k of mean 4 and v of mean 1. "uniform" draws all three from [1, 2]. "sink" has a first key
    whose logit is 10 above the rest.
    """
    rng = np.random.default_rng(rng)
    shapes = [(1, length, head_count, head_dim) for length in (q_length, kv_length, kv_length)]
    q, k, v = (rng.uniform(1, 2, x) if distribution == "uniform" else rng.standard_normal(x) for x in shapes)
    if distribution == "mean":
        k, v = k + 4, v + 1
    if distribution == "sink":
        q[..., 0], k[..., 0], k[:, 0] = 4, 0, 0
        k[:, 0, :, 0] = 10 * head_dim**0.5 / 4
    return [x.astype(dtype) for x in (q, k, v)]
