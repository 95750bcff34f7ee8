"""The XLA fallback of paged attention, which gathers the pages of one sequence at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_flash._attention.fallback import compute_batch_row
from jax_flash._attention.mask_bounds import truncate_kv_length
from jax_flash._attention.options import Inputs, Options
from jax_flash._attention.split_kv.page_metadata import PageMetadata

MakeKv = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


def compute_paged_attention(
    options: Options, inputs: Inputs, page_metadata: PageMetadata, is_varlen: bool, make_kv: MakeKv
) -> tuple[jax.Array, ...]:
    """`make_kv` converts one sequence's rows of the two caches to its keys and values."""
    (_, q_length, head_count, _), (_, page_count, page_size, _, value_dim) = inputs.q.shape, inputs.v.shape
    sequences = jnp.arange(len(page_metadata.page_table), dtype=jnp.int32)

    def compute_sequence(b: jax.Array, q: jax.Array) -> list[jax.Array]:
        sequence_q_length, kv_length, min_diagonal, max_diagonal = mask_bounds = truncate_kv_length(
            inputs.mask_bounds[b % len(inputs.mask_bounds)], page_metadata.kv_lengths[b]
        )
        ids = page_metadata.page_table[b].repeat(page_size)
        key = jnp.arange(len(ids), dtype=jnp.int32)
        is_read = (
            (key >= min_diagonal)
            & (key < jnp.minimum(sequence_q_length + max_diagonal, kv_length))
            & (sequence_q_length > 0)
        )
        k, v = make_kv(
            *(
                jnp.where(
                    is_read[:, None, None],
                    cache[page_metadata.layer[0], ids, key % page_size].astype(inputs.scale.dtype),
                    0,
                )
                for cache in inputs[1:3]
            )
        )
        has_invalid_page = (is_read & ((ids < 0) | (ids >= page_count) | (page_metadata.layer[0] < 0))).any()
        results = compute_batch_row(
            options, inputs._replace(q=q[None], k=k[None], v=v[None], mask_bounds=mask_bounds[None]), b
        )
        return [jnp.where(has_invalid_page, jnp.nan, x) for x in results[:2]]

    def write_sequence(results: list[jax.Array], b: jax.Array) -> tuple[list[jax.Array], None]:
        index = page_metadata.query_starts[b] + jnp.arange(q_length, dtype=jnp.int32)
        sequence_results = compute_sequence(b, inputs.q[0, index])
        index = jnp.where(index - page_metadata.query_starts[b] < inputs.mask_bounds[b, 0], index, q_length)
        return [
            result.at[0, index].set(x, mode="drop")
            for result, x in zip(results, sequence_results, strict=True)
        ], None

    rows = len(inputs.q), q_length, head_count
    empty_results = [
        jnp.zeros_like(inputs.q, shape=(*rows, value_dim)),
        jnp.full_like(inputs.q, -jnp.inf, inputs.scale.dtype, rows),
    ]
    if not (inputs.q.size and sequences.size):
        return tuple(empty_results)
    return tuple(
        lax.scan(write_sequence, empty_results, sequences)[0]
        if is_varlen
        else lax.map(lambda x: compute_sequence(*x), (sequences, inputs.q))
    )
