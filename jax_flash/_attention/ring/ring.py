"""The forward and backward passes of ring attention, in which K and V rotate around the devices.

A device's tokens are one chunk of the sequence, or two in the zigzag layout. Each pair of a query chunk and a
key chunk is an ordinary call of attention's primitives, whose mask bounds and origin give its position.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_flash._attention.autodiff import Passes
from jax_flash._attention.fallback import compute_row_statistics, compute_sink_gradient
from jax_flash._attention.mask_bounds import StaticDiagonalBounds, has_unmasked_scores
from jax_flash._attention.mods.compose import KEY_IDS, ORIGIN, QUERY_IDS
from jax_flash._attention.operations import Accumulate, Backward
from jax_flash._attention.options import GradientRequest, Inputs, Options, Outputs
from jax_flash._core.primitive import bind_operation
from jax_flash._core.sharding import match_varying_axes

Step = int | jax.Array  # It is traced, except in the first and the last step.


class Chunk(NamedTuple):
    """Arrays of shape `[B, tokens, ...]`, and their segment ids if there are any."""

    local_index: int  # among the chunks of its device
    arrays: Sequence[jax.Array]
    ids: Sequence[jax.Array]


class ChunkPair(NamedTuple):
    query: Chunk
    key: Chunk
    options: Options
    inputs: Inputs
    is_never_masked: bool  # Every device is known to have unmasked scores in this pair.


@dataclass(frozen=True)
class Ring(Passes):
    """The mask bounds of the inputs are those of the global sequence."""

    axis_name: Hashable
    device_count: int
    chunk_count: int  # per device
    chunk_lengths: tuple[int, int]  # of a query chunk and a key chunk
    static_bounds: StaticDiagonalBounds | None

    def forward(self, inputs: Inputs) -> Sequence[jax.Array]:
        def visit(step: Step, keys: list[Chunk], accumulators: list[Any]) -> list[Any]:
            for pair in self._list_chunk_pairs(inputs, step, queries, keys):
                row = pair.query.local_index
                accumulators[row] = list(
                    bind_operation(Accumulate(pair.options), *pair.inputs.flatten(), *accumulators[row])
                )
            return accumulators

        queries = self._split(inputs, QUERY_IDS, inputs.q)
        q, accumulator_dtype = queries[0].arrays[0], inputs.scale.dtype
        out = jnp.zeros_like(q, accumulator_dtype, (*q.shape[:3], inputs.v.shape[3]))
        initial_lse = inputs.sinks[None] if self.options.has_sinks else -jnp.inf
        lse = jnp.zeros_like(q, accumulator_dtype, q.shape[:3]) + initial_lse
        state = Outputs(out, lse, jnp.zeros_like(lse)).select(self.options).flatten()
        keys = self._split(inputs, KEY_IDS, inputs.k, inputs.v)
        accumulators = self._run_ring_steps(keys, visit, [state] * self.chunk_count)
        return Outputs(*_concatenate_chunks(accumulators)).round_out(self.options, q.dtype).flatten()

    def backward(
        self, request: GradientRequest, inputs: Inputs, *residuals: jax.Array
    ) -> Sequence[jax.Array]:
        accumulator_dtype = inputs.scale.dtype

        def add(pair: ChunkPair, accumulators: list[jax.Array], _: Any) -> Any:
            backward = Backward(pair.options, replace(request, sinks=False))
            dq, dk, dv, *d_captured = bind_operation(backward, *pair.inputs.flatten(), *pair.query.arrays[1:])
            return _accumulate_arrays(accumulators, [dq, *d_captured]), [dk, dv]

        def visit(step: Step, keys: list[Chunk], accumulators: Any) -> Any:
            # dk and dv rotate one step behind K and V, so their transfer overlaps this step's kernels.
            dq, dkv, d_arrays = accumulators
            dkv = self._permute_ring(dkv, 0 if _is_first(step) else 1)
            for pair in self._list_chunk_pairs(inputs, step, queries, keys):
                row, column = pair.query.local_index, pair.key.local_index
                operands = [dq[row], *d_arrays], [jnp.zeros_like(x) for x in pair.key.arrays]
                if pair.is_never_masked:  # `lax.cond` would make the host wait for the GPU.
                    added = add(pair, *operands)
                else:
                    unmasked = has_unmasked_scores(pair.inputs.mask_bounds)
                    added = lax.cond(unmasked, functools.partial(add, pair), lambda *x: x, *operands)
                (dq[row], *d_arrays), local = added
                dkv[column] = _accumulate_arrays(dkv[column], local)
            return dq, dkv, d_arrays

        queries = self._split(inputs, QUERY_IDS, inputs.q, *residuals)
        keys = self._split(inputs, KEY_IDS, inputs.k, inputs.v)
        summed = (
            [x.arrays[0] for x in queries],
            [x.arrays for x in keys],
            [inputs.arrays[n] for n in request.arrays],
        )
        dq, dkv, d_arrays = self._run_ring_steps(
            keys, visit, jax.tree.map(lambda x: jnp.zeros_like(x, accumulator_dtype), summed)
        )
        dk, dv = self._permute_ring(
            [x.astype(inputs.k.dtype) for x in _concatenate_chunks(dkv)], 1 - self._step_count
        )
        d_sinks = [self._compute_sink_gradient(inputs, residuals)] if request.sinks else []
        return [jnp.concatenate(dq, 1), dk, dv, *d_sinks, *d_arrays]

    def _compute_sink_gradient(self, inputs: Inputs, residuals: Sequence[jax.Array]) -> jax.Array:
        size, device = self.chunk_lengths[0], lax.axis_index(self.axis_name)
        tokens = [
            self._get_chunk_index(device, n) * size + jnp.arange(size, dtype=np.int32)
            for n in range(self.chunk_count)
        ]
        is_in_sequence = jnp.concatenate(tokens)[None] < inputs.mask_bounds[:, :1]
        outputs, cotangents = Outputs.unflatten(self.options, residuals)
        return compute_sink_gradient(
            inputs.sinks, *compute_row_statistics(is_in_sequence, outputs, *cotangents)
        )

    def _get_chunk_index(self, owner: Any, index: int) -> Any:
        """Return the global index of chunk `index` of the device `owner`."""
        return 2 * self.device_count - 1 - owner % self.device_count if index else owner % self.device_count

    @functools.cached_property
    def _may_be_unmasked(self) -> np.ndarray:
        """A boolean array, indexed by step, device, query chunk and key chunk."""
        step, device = np.ogrid[: self.device_count, : self.device_count]
        mask_bounds, (q_length, kv_length) = (
            self.static_bounds or StaticDiagonalBounds(-(2**31), 2**31),
            self.chunk_lengths,
        )
        unmasked = np.zeros((self.device_count, self.device_count, self.chunk_count, self.chunk_count), bool)
        for row, column in np.ndindex(self.chunk_count, self.chunk_count):
            diagonal = (
                self._get_chunk_index(device - step, column) * kv_length
                - self._get_chunk_index(device, row) * q_length
            )
            unmasked[..., row, column] = (mask_bounds.min_diagonal < diagonal + kv_length) & (
                mask_bounds.max_diagonal > diagonal - q_length
            )
        return unmasked

    @property
    def _step_count(self) -> int:
        """The number of ring steps. A sliding window may mask all keys of the later ones."""
        return int(np.flatnonzero(self._may_be_unmasked.any((1, 2, 3))).max(initial=0)) + 1

    def _split(self, inputs: Inputs, label: str, *arrays: jax.Array) -> list[Chunk]:
        ids = [
            x
            for x, local in zip(inputs.arrays, self.options.mods.array_labels, strict=True)
            if local == label
        ]
        parts, id_parts = ([jnp.split(x, self.chunk_count, 1) for x in group] for group in (arrays, ids))
        return [Chunk(n, [x[n] for x in parts], [x[n] for x in id_parts]) for n in range(self.chunk_count)]

    def _permute_ring(self, arrays: Any, distance: int) -> Any:
        pairs = [(device, (device + distance) % self.device_count) for device in range(self.device_count)]
        return lax.ppermute(arrays, self.axis_name, pairs) if distance % self.device_count else arrays

    def _run_ring_steps(
        self, keys: list[Chunk], visit: Callable[[Step, list[Chunk], Any], Any], accumulators: Any
    ) -> Any:
        """Run `visit` at each step. The next keys depend on no result, so their transfer overlaps it."""

        def make_chunks(arrays: Any) -> list[Chunk]:
            return [Chunk(n, *local) for n, local in enumerate(arrays)]

        def run_step(step: Step, state: Any) -> Any:
            return self._permute_ring(state[0], 1), visit(step, make_chunks(state[0]), state[1])

        if self._step_count == 1:
            return visit(0, keys, accumulators)
        first = run_step(0, ([(key.arrays, key.ids) for key in keys], accumulators))
        arrays, accumulators = (
            lax.fori_loop(1, self._step_count - 1, run_step, first) if self._step_count > 2 else first
        )
        return visit(self._step_count - 1, make_chunks(arrays), accumulators)

    def _list_chunk_pairs(
        self, inputs: Inputs, step: Step, queries: list[Chunk], keys: list[Chunk]
    ) -> Iterator[ChunkPair]:
        """List the pairs that may have unmasked scores on some device."""
        steps, global_bounds = (
            step if isinstance(step, int) else slice(1, self._step_count - 1),
            self.options.diagonals,
        )
        for query, key in itertools.product(queries, keys):
            may_be_unmasked = self._may_be_unmasked[steps, :, query.local_index, key.local_index]
            # The heuristics get the diagonal bounds if the pair is on the diagonal, or the window is narrow.
            on_diagonal = _is_first(step) and query.local_index == key.local_index
            is_partially_masked = (
                on_diagonal or global_bounds.max_diagonal - global_bounds.min_diagonal < self.chunk_lengths[1]
            )
            typical_bounds = (
                global_bounds
                if is_partially_masked
                else StaticDiagonalBounds(-self.chunk_lengths[0], self.chunk_lengths[1])
            )
            options = replace(self.options, diagonals=typical_bounds, has_sinks=False)
            if may_be_unmasked.any():
                is_never_masked = bool(self.static_bounds and may_be_unmasked.all())
                yield ChunkPair(
                    query, key, options, self._make_chunk_inputs(inputs, step, query, key), is_never_masked
                )

    def _make_chunk_inputs(self, inputs: Inputs, step: Step, query: Chunk, key: Chunk) -> Inputs:
        (q_length, kv_length), device = self.chunk_lengths, lax.axis_index(self.axis_name)
        row = self._get_chunk_index(device, query.local_index) * q_length
        column = self._get_chunk_index((device - step).astype(np.int32), key.local_index) * kv_length
        rows, columns, *diagonals = jnp.unstack(inputs.mask_bounds, axis=1)
        lengths = (rows - row).clip(0, q_length), (columns - column).clip(0, kv_length)
        mask_bounds = jnp.stack(
            [*lengths, *((x + row - column).clip(-q_length, kv_length) for x in diagonals)], 1
        )
        local = {ORIGIN: [jnp.stack([row, column])], QUERY_IDS: query.ids, KEY_IDS: key.ids}
        labelled = zip(inputs.arrays, self.options.mods.array_labels, strict=True)
        arrays = [local[label][0] if label in local else x for x, label in labelled]
        pair = inputs._replace(
            q=query.arrays[0], k=key.arrays[0], v=key.arrays[1], mask_bounds=mask_bounds, arrays=arrays
        )
        return Inputs.unflatten(self.options, match_varying_axes(*pair.flatten()))[0]


def _is_first(step: Step) -> bool:
    return isinstance(step, int) and step == 0


def _accumulate_arrays(accumulators: Sequence[jax.Array], terms: Sequence[jax.Array]) -> list[jax.Array]:
    return [total + x.astype(total.dtype) for total, x in zip(accumulators, terms, strict=True)]


def _concatenate_chunks(chunks: Sequence[Sequence[jax.Array]]) -> list[jax.Array]:
    return [jnp.concatenate(parts, 1) for parts in zip(*chunks, strict=True)]
