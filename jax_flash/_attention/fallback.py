"""The XLA fallback of attention, which loops over sequences and blocks.

Memory is linear in the lengths, and fully masked blocks are skipped. Internally, queries are
`[kv head, token, head in group, dim]` and keys are `[kv head, token, dim]`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_flash._attention.mask_bounds import KEY_BEGIN, QUERY_BEGIN, is_unmasked
from jax_flash._attention.merge import make_outputs, merge_outputs
from jax_flash._attention.options import (
    GradientRequest,
    Inputs,
    Options,
    Outputs,
    broadcast_to_heads,
    get_output_dtype,
)
from jax_flash._core.shapes import ceil_div, partition_rows
from jax_flash._scalar.ir import clamp_indices

_MAX_BLOCK_SIZE, _MIN_BLOCK_SIZE = 256, 16
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class _ScoreBlock(NamedTuple):
    block_index: jax.Array  # the index of its KV block
    coordinates: dict[str, jax.Array]  # the inputs of mods
    unmasked: jax.Array
    scores: jax.Array  # scaled, before any mod
    dropout_weights: Any


class _BlockPartition:
    """The queries or keys of a batch row, in blocks. Each sequence starts a block and is zero-padded."""

    def __init__(self, begin: jax.Array, lengths: jax.Array, token_count: int) -> None:
        # Use the fewest equal blocks that cover a typical sequence.
        typical = min(max(ceil_div(token_count, len(begin)), _MIN_BLOCK_SIZE), token_count)
        self.token_count, self.size = token_count, ceil_div(typical, ceil_div(typical, _MAX_BLOCK_SIZE))
        self.blocks = partition_rows(begin, begin + lengths, token_count, self.size)
        index = self.blocks.begin[:, None] + jnp.arange(self.size, dtype=jnp.int32)[None]
        self.index = jnp.where(index < self.blocks.end[:, None], index, token_count)

    def split(self, x: jax.Array, kv_head_count: int) -> jax.Array:
        blocks = x.at[self.index].get(mode="fill", fill_value=0)
        return blocks.reshape(*self.index.shape, kv_head_count, -1, x.shape[-1]).swapaxes(1, 2)

    def join(self, blocks: jax.Array, fill: float = 0) -> jax.Array:
        rows = blocks.swapaxes(1, 2).reshape(*self.index.shape, -1, blocks.shape[-1])
        return (
            jnp.full_like(rows, fill, shape=(self.token_count, *rows.shape[2:]))
            .at[self.index]
            .set(rows, mode="drop")
        )


class _BatchRow:
    """One batch row, partitioned into blocks."""

    def __init__(self, options: Options, inputs: Inputs, b: jax.Array) -> None:
        self.mods, self.arrays, self.b = options.mods, inputs.arrays, b
        (_, token_count, head_count, _), (_, kv_length, self.kv_head_count, _) = (
            inputs.q.shape,
            inputs.k.shape,
        )
        self.gqa_group_size = head_count // self.kv_head_count
        scale = broadcast_to_heads(inputs.scale[b % len(inputs.scale)], head_count)
        self.scale = scale.reshape(self.kv_head_count, 1, self.gqa_group_size, 1)
        mask_bounds = (
            inputs.mask_bounds
            if options.is_varlen
            else jnp.pad(inputs.mask_bounds[b % len(inputs.mask_bounds)], (0, 4))[None]
        )
        self.sequence_bounds = mask_bounds[:, :4]
        self.q_partition = _BlockPartition(mask_bounds[:, QUERY_BEGIN], mask_bounds[:, 0], token_count)
        self.k_partition = _BlockPartition(mask_bounds[:, KEY_BEGIN], mask_bounds[:, 1], kv_length)
        self.queries = self.split_query_blocks(inputs.q)
        self.keys, self.values = (self._split(self.k_partition, x).squeeze(3) for x in (inputs.k, inputs.v))
        self.query_block_indices = jnp.arange(len(self.queries), dtype=jnp.int32)

    def _split(self, partition: _BlockPartition, x: jax.Array) -> jax.Array:
        return partition.split(x[self.b % len(x)].astype(self.scale.dtype), self.kv_head_count)

    def split_query_blocks(self, x: jax.Array) -> jax.Array:
        return self._split(self.q_partition, x)

    def fold_kv_blocks(
        self, block_index: jax.Array, process_block: Callable[[_ScoreBlock, Any], Any], state: Any
    ) -> Any:
        height, width, sequence = (
            self.q_partition.size,
            self.k_partition.size,
            self.q_partition.blocks.group[block_index],
        )
        mask_bounds, first = (
            self.sequence_bounds[sequence],
            (block_index - self.q_partition.blocks.group_block_ranges[0][sequence]) * height,
        )

        def make_iota(axis: int, size: int) -> jax.Array:
            return lax.broadcasted_iota(jnp.int32, [size if a == axis else 1 for a in range(4)], axis)

        def visit(column: jax.Array, state: Any) -> Any:
            i, j = first + make_iota(1, height), column * width + make_iota(3, width)
            heads = make_iota(0, self.kv_head_count) * self.gqa_group_size + make_iota(2, self.gqa_group_size)
            coordinates, unmasked = (
                {"b": self.b + sequence, "h": heads, "i": i, "j": j},
                is_unmasked(mask_bounds, i, j),
            )
            key_block_index = self.k_partition.blocks.group_block_ranges[0][sequence] + column

            def compute(state: Any) -> Any:
                scores = self.scale * _einsum(
                    "htgd,hsd->htgs", self.queries[block_index], self.keys[key_block_index]
                )
                dropout_weights: Any = 1
                if dropout := self.mods.dropout:
                    is_kept = dropout.program(self.arrays, **coordinates)[0]
                    dropout_weights = is_kept.astype(scores.dtype) / (1 - self.mods.dropout_rate)
                return process_block(
                    _ScoreBlock(key_block_index, coordinates, unmasked, scores, dropout_weights), state
                )

            if not self.mods.mask:
                return compute(state)
            unmasked = jnp.where(self.mods.mask.program(self.arrays, **coordinates)[0], unmasked, False)
            return lax.cond(unmasked.any(), compute, lambda state: state, state)

        q_length, kv_length, min_diagonal, max_diagonal = mask_bounds
        end = jnp.minimum(first + height, q_length)
        begin = jnp.maximum(first + min_diagonal, 0)
        end = jnp.where(first < end, jnp.minimum(end + max_diagonal, kv_length), 0)
        return lax.fori_loop(begin // width, ceil_div(end, width), visit, state)


def _replace_negative_infinity(x: jax.Array) -> jax.Array:
    return jnp.where(x == -jnp.inf, 0, x)


def _compute_query_block(row: _BatchRow, block_index: jax.Array) -> tuple[jax.Array, ...]:
    """Return a block of queries' output, row maximum, and logarithm of the row sum."""

    def process_block(block: _ScoreBlock, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (row_max, row_sum, out), score = state, row.mods.score
        scores = score.program(row.arrays, s=block.scores, **block.coordinates)[0] if score else block.scores
        scores = jnp.where(block.unmasked, jnp.broadcast_to(scores, block.scores.shape), -jnp.inf)
        new_row_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
        p, rescale = (jnp.exp(x - _replace_negative_infinity(new_row_max)) for x in (scores, row_max))
        out = rescale * out + _einsum(
            "htgs,hse->htge", p * block.dropout_weights, row.values[block.block_index]
        )
        return new_row_max, rescale * row_sum + p.sum(-1, keepdims=True), out

    zero = jnp.zeros_like(row.queries[0, ..., :1])
    row_max, row_sum, out = row.fold_kv_blocks(
        block_index, process_block, (zero - jnp.inf, zero, zero.repeat(row.values.shape[-1], -1))
    )
    return jnp.where(row_sum == 0, 0, out / jnp.where(row_sum == 0, 1, row_sum)), row_max, jnp.log(row_sum)


def compute_batch_row(options: Options, inputs: Inputs, b: jax.Array) -> Outputs:
    """Return the results of batch row `b`. An input with batch size 1 is broadcast."""
    (q, k, v), accumulator_dtype = inputs[:3], inputs.scale.dtype
    if q.size and k.size:
        row = _BatchRow(options, inputs, b)
        blocks = lax.map(functools.partial(_compute_query_block, row), row.query_block_indices)
        out, row_max, log_sum = map(row.q_partition.join, blocks, (0, -jnp.inf, 0))
        value_scale = broadcast_to_heads(inputs.value_scale[b % len(inputs.value_scale)], q.shape[2])
        out *= value_scale[None, :, None].astype(accumulator_dtype)
    else:
        out, row_max, log_sum = (
            jnp.full_like(q, fill, accumulator_dtype, (*q.shape[1:3], n))
            for fill, n in ((0, v.shape[3]), (-jnp.inf, 1), (0, 1))
        )
    outputs = make_outputs(out, row_max[..., 0], log_sum[..., 0])
    if options.has_sinks:
        outputs = merge_outputs([outputs, Outputs(jnp.zeros_like(out), inputs.sinks)])
    return outputs.round_out(options, get_output_dtype(q.dtype)).select(options)


def compute_forward(options: Options, inputs: Inputs) -> Outputs:
    return lax.map(
        functools.partial(compute_batch_row, options, inputs), jnp.arange(len(inputs.q), dtype=jnp.int32)
    )


def _differentiate_query_block(
    row: _BatchRow,
    request: GradientRequest,
    residuals: Sequence[Any],
    accumulators: Any,
    block_index: jax.Array,
) -> tuple[Any, jax.Array]:
    """Add a query block's terms to `accumulators` (dk, dv and the arrays' gradients). Return its dq."""
    statistics, delta, d_out = jax.tree.map(lambda x: x[block_index], residuals)

    def process_block(block: _ScoreBlock, state: Any) -> Any:
        (dq, (dk, dv, d_arrays)), derivative = state, request.derivative
        outputs = (
            derivative.program(row.arrays, s=block.scores, **block.coordinates)
            if derivative
            else [block.scores, jnp.ones_like(block.scores)]
        )
        outputs = [jnp.broadcast_to(x, block.scores.shape) for x in outputs]
        p = jnp.where(block.unmasked, jnp.exp(statistics.subtract_lse(outputs[0])), 0)
        d_modified_scores = p * (
            _einsum("htge,hse->htgs", d_out, row.values[block.block_index]) * block.dropout_weights - delta
        )

        def apply_chain_rule(
            output_index: int,
        ) -> jax.Array:  # A mod's result for a masked score has no effect.
            return jnp.where(p == 0, 0, d_modified_scores * outputs[output_index])

        d_arrays = dict(d_arrays)
        for site in derivative.sites if derivative else ():
            index, terms = (
                clamp_indices(d_arrays[site.array], [outputs[i] for i in site.index]),
                apply_chain_rule(site.derivative_index),
            )
            d_arrays[site.array] = d_arrays[site.array].at[index].add(terms if index else terms.sum())
        d_scores = row.scale * apply_chain_rule(1)
        dq += _einsum("htgs,hsd->htgd", d_scores, row.keys[block.block_index])
        dk = dk.at[block.block_index].add(_einsum("htgs,htgd->hsd", d_scores, row.queries[block_index]))
        return dq, (
            dk,
            dv.at[block.block_index].add(_einsum("htgs,htge->hse", p * block.dropout_weights, d_out)),
            d_arrays,
        )

    return row.fold_kv_blocks(block_index, process_block, (jnp.zeros_like(row.queries[0]), accumulators))[
        ::-1
    ]


def compute_row_statistics(
    is_in_sequence: jax.Array, outputs: Outputs, d_out: jax.Array, *d_lse: jax.Array
) -> tuple[Outputs, jax.Array]:
    """Return a finite LSE without `out`, and `delta`, which is 0 unless a token `is_in_sequence`."""
    lse = outputs.lse
    delta = (outputs.restore_out().out * d_out.astype(lse.dtype)).sum(-1) - sum(d_lse)
    statistics = Outputs(None, _replace_negative_infinity(lse), outputs.lse_residual)
    return statistics, jnp.where(is_in_sequence[..., None] & (lse != -jnp.inf), delta, 0)


def compute_sink_gradient(sinks: jax.Array, statistics: Outputs, delta: jax.Array) -> jax.Array:
    return -(jnp.exp(statistics.subtract_lse(sinks[:, None])) * delta).sum((0, 1))[None]


def compute_backward(
    options: Options, request: GradientRequest, inputs: Inputs, *rest: jax.Array
) -> list[jax.Array]:
    (q, k, v), accumulator_dtype = inputs[:3], inputs.scale.dtype
    outputs, (d_out, *d_lse) = Outputs.unflatten(options, rest)
    token, mask_bounds = jnp.arange(q.shape[1], dtype=jnp.int32)[None], inputs.mask_bounds
    if options.is_varlen:
        is_in_sequence = (mask_bounds[0, QUERY_BEGIN] <= token) & (token < mask_bounds[-1, QUERY_BEGIN])
    else:
        is_in_sequence = token < mask_bounds[:, :1]
    statistics, delta = compute_row_statistics(is_in_sequence, outputs, d_out, *d_lse)
    d_sinks = [compute_sink_gradient(inputs.sinks, statistics, delta)] if request.sinks else []
    d_arrays = {n: jnp.zeros_like(inputs.arrays[n], accumulator_dtype) for n in request.arrays}

    def differentiate_batch_row(d_arrays: Any, b: jax.Array) -> tuple[Any, list[jax.Array]]:
        row = _BatchRow(options, inputs, b)
        residuals = [
            *jax.tree.map(lambda x: row.split_query_blocks(x[..., None]), [statistics, delta]),
            row.split_query_blocks(d_out),
        ]
        accumulators = jnp.zeros_like(row.keys), jnp.zeros_like(row.values), d_arrays
        (dk, dv, d_arrays), dq = lax.scan(
            functools.partial(_differentiate_query_block, row, request, residuals),
            accumulators,
            row.query_block_indices,
        )
        return d_arrays, [
            x.astype(q.dtype) for x in (row.q_partition.join(dq), *map(row.k_partition.join, (dk, dv)))
        ]

    gradients = [jnp.zeros_like(x) for x in (q, k, v)]
    if q.size and k.size:
        d_arrays, gradients = lax.scan(differentiate_batch_row, d_arrays, jnp.arange(len(q), dtype=jnp.int32))
    return [*gradients, *d_sinks, *(d_arrays[n] for n in request.arrays)]
