"""The gradient accumulators of the arrays that a score mod captures. `array_gradient.cuh` adds to them."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_flash._attention.mods.codegen import KernelMods
from jax_flash._cuda.launch import LaunchSequence
from jax_flash._cuda.parameters import Buffer, Parameter


class ArrayGradients:
    """Allocates and clears the accumulators of the arrays in `array_indices`.

    With `use_fixed_point`, the backward pass runs twice: once to measure each element's largest term, and
    once with those `max_terms`. Otherwise, the accumulator of a staged bias is in register order, and covers
    `padded_lengths`.
    """

    def __init__(
        self,
        sequence: LaunchSequence,
        mods: KernelMods,
        array_indices: Sequence[int],
        *,
        use_fixed_point: bool,
        max_terms: Mapping[int, jax.Array],
        stages_bias: bool,
        padded_lengths: tuple[int, int],
    ) -> None:
        self._sequence, self._mods, self._max_terms, self.use_fixed_point = (
            sequence,
            mods,
            max_terms,
            use_fixed_point,
        )
        self.tiled_array = (
            mods.mods.hoist_score_terms().bias_array if stages_bias and not use_fixed_point else None
        )
        q_length, kv_length = padded_lengths
        self._tile_counts = kv_length // 16, q_length // 8
        self.accumulators = {array_index: self._allocate(array_index) for array_index in array_indices}
        for buffer in self.accumulators.values():
            sequence.fill(buffer, 0)

    def _allocate(self, array_index: int) -> Buffer:
        shape = self._mods.get_gradient_shape(array_index)
        if array_index == self.tiled_array:
            return self._sequence.allocate((1, *shape[1:-2], *self._tile_counts, 32, 4), np.float32)
        if self.use_fixed_point:
            return self._sequence.allocate((*shape, 2) if self._max_terms else shape, np.int32)
        return self._sequence.allocate(shape, np.float32)

    @property
    def bias_gradient_shape(self) -> tuple[int, ...]:
        """The bias's batch size and head count, and its fragment counts along keys and queries."""
        leading = (1, 1) if self.tiled_array is None else self._mods.arrays[self.tiled_array].shape[-4:-2]
        return *leading, *self._tile_counts

    def make_parameters(self) -> dict[str, Parameter]:
        parameters: dict[str, Parameter] = {
            "vmap_size": math.prod(self._mods.vmap_shape),
            "is_measuring": int(not self._max_terms),
        }
        for array_index, accumulator in self.accumulators.items():
            max_terms = self._sequence.add_operand(self._max_terms[array_index]) if self._max_terms else None
            parameters |= {f"gradient{array_index}": accumulator, f"max_terms{array_index}": max_terms}
        return parameters

    def get_max_terms(self) -> dict[int, jax.Array]:
        """Return each element's largest term, after the measuring sequence has been called."""
        return {
            array_index: self._sequence.results[accumulator].view(np.float32)
            for array_index, accumulator in self.accumulators.items()
        }

    def get_gradients(self) -> list[jax.Array]:
        """Return the float32 gradients, after the sequence has been called."""
        return [
            self._decode_accumulator(n, self._sequence.results[accumulator]).sum(0)
            for n, accumulator in self.accumulators.items()
        ]

    def _decode_accumulator(self, array_index: int, accumulator: jax.Array) -> jax.Array:
        if array_index == self.tiled_array:
            problem = self._mods.problem
            return _unpermute_fragments(accumulator)[..., : problem.q_length, : problem.kv_length]
        if self._max_terms:
            return (
                _convert_word_pairs(accumulator)
                * 2.0**-32
                * jnp.maximum(self._max_terms[array_index], 2.0**-100)
            )
        return accumulator


def _convert_word_pairs(words: jax.Array) -> jax.Array:
    """Convert int64 values, stored as pairs of int32 because JAX may have x64 disabled, to float32."""
    low, high = jnp.unstack(words, axis=-1)
    return (high + (low < 0).astype(np.int32)).astype(np.float32) * 2.0**32 + low.astype(np.float32)


def _unpermute_fragments(tiled: jax.Array) -> jax.Array:
    """Convert `[..., keys / 16, queries / 8, 32, 4]`, in fragment order, to `[..., queries, keys]`."""
    *leading, key_tile_count, query_group_count, _, _ = tiled.shape
    parts = jnp.einsum(
        "...sgrlhp->...glpshr", tiled.reshape(*leading, key_tile_count, query_group_count, 8, 4, 2, 2)
    )
    return parts.reshape(*leading, 8 * query_group_count, 16 * key_tile_count)
