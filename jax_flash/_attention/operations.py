"""The operations of dense attention: forward, forward with a merge into a running state, and backward."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jax_flash._attention import fallback
from jax_flash._attention.dense.backward import launch_backward
from jax_flash._attention.dense.forward import launch_forward
from jax_flash._attention.heuristics.split_kv import should_split_kv
from jax_flash._attention.mask_bounds import has_unmasked_scores
from jax_flash._attention.merge import merge_outputs
from jax_flash._attention.options import (
    MAX_HEAD_DIM,
    Element,
    GradientRequest,
    Inputs,
    Options,
    Outputs,
    get_output_dtype,
)
from jax_flash._attention.problem import Problem
from jax_flash._attention.split_kv.launch import launch_split_kv_attention
from jax_flash._core.operation import Function, Operation, Shaped, Signature, check_kernel_support
from jax_flash._core.shapes import pad_for_tma, pad_to_multiple
from jax_flash._cuda.device import Device

_OUT, _LSE = "bthe", "bth"
_OUTPUT_LABELS = Outputs(_OUT, _LSE, _LSE, _OUT)


def _pad_head_dims(inputs: Inputs) -> Inputs:
    return inputs._replace(q=pad_for_tma(inputs.q), k=pad_for_tma(inputs.k), v=pad_for_tma(inputs.v))


def _pad_out(outputs: Outputs) -> Outputs:
    return outputs.map_out(lambda x: pad_to_multiple(x, 8, -1))


@dataclass(frozen=True)
class _Attention(Operation):
    options: Options

    @property
    def _labels(self) -> Inputs:
        return Inputs("bthd", "bshd", "bshe", "bc", "bh", "bh", "bh", self.options.mods.array_labels)

    @property
    def _output_labels(self) -> tuple[str, ...]:
        return tuple(_OUTPUT_LABELS.select(self.options).flatten())

    @property
    def _shardable_axes(self) -> str:
        return "h" if self.options.is_varlen else "bh"

    def get_fallback_reason(self, device: Device, *operands: Shaped) -> str | None:
        if (head_dim := max(x.shape[-1] for x in operands[:3])) > MAX_HEAD_DIM:
            return f"Attention runs head dimension {head_dim} through XLA. Kernels support {MAX_HEAD_DIM}."
        return check_kernel_support("jf.attention", device, operands[0].dtype)


@dataclass(frozen=True)
class Forward(_Attention):
    name = "attention"

    @property
    def signature(self) -> Signature:
        return Signature(tuple(self._labels.flatten()), self._output_labels, self._shardable_axes)

    def infer_unbatched_shapes(self, *operands: Shaped) -> Sequence[jax.ShapeDtypeStruct]:
        inputs = Inputs.unflatten(self.options, operands)[0]
        rows = inputs.q.shape[-4:-1]
        out = jax.ShapeDtypeStruct((*rows, inputs.v.shape[-1]), get_output_dtype(inputs.q.dtype))
        lse = jax.ShapeDtypeStruct(rows, inputs.scale.dtype)
        return Outputs(out, lse, lse, jax.ShapeDtypeStruct(out.shape, np.int8)).select(self.options).flatten()

    def run_fallback(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return fallback.compute_forward(self.options, Inputs.unflatten(self.options, operands)[0]).flatten()

    def launch_kernels(self, device: Device, *operands: jax.Array) -> Sequence[jax.Array]:
        inputs = Inputs.unflatten(self.options, operands)[0]
        may_split = not (self.options.compensates_pv or self.options.is_varlen)
        if may_split and should_split_kv(Problem.from_operands(self.options, inputs), device):
            return launch_split_kv_attention(device, self.options, inputs).flatten()
        outputs = launch_forward(device, self.options, _pad_head_dims(inputs))
        return outputs.map_out(lambda x: x[..., : inputs.v.shape[-1]]).flatten()


@dataclass(frozen=True)
class Accumulate(_Attention):
    """Merges attention into a state: unrounded `Outputs` over other keys, in `scale`'s dtype."""

    name = "attention_accumulate"

    @property
    def state_options(self) -> Options:
        """The options that describe the merged `Outputs`, whose `out` needs no residual."""
        return replace(self.options, training=False)

    @property
    def signature(self) -> Signature:
        state = tuple(_OUTPUT_LABELS.select(self.state_options).flatten())
        return Signature((*self._labels.flatten(), *state), state, self._shardable_axes)

    def infer_unbatched_shapes(self, *operands: Shaped) -> Sequence[jax.ShapeDtypeStruct]:
        state = zip(Inputs.unflatten(self.options, operands)[1], self.signature.results, strict=True)
        return [jax.ShapeDtypeStruct(x.shape[-len(labels) :], x.dtype) for x, labels in state]

    def _merge_with_state(
        self, compute_attention: Function, inputs: Inputs, state: Sequence[jax.Array]
    ) -> Sequence[jax.Array]:
        def merge(previous: Outputs) -> Outputs:
            outputs = Outputs.unflatten(self.options, compute_attention(*inputs.flatten()))[0]
            return merge_outputs([previous, outputs]).select(self.state_options)

        previous = Outputs.unflatten(self.state_options, state)[0]
        return jax.lax.cond(
            has_unmasked_scores(inputs.mask_bounds), merge, lambda previous: previous, previous
        ).flatten()

    def run_fallback(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return self._merge_with_state(
            Forward(self.options).run_fallback, *Inputs.unflatten(self.options, operands)
        )

    def launch_kernels(self, device: Device, *operands: jax.Array) -> Sequence[jax.Array]:
        inputs, state = Inputs.unflatten(self.options, operands)
        state = [
            jnp.broadcast_to(x, y.shape)
            for x, y in zip(state, self.infer_result_shapes(*operands), strict=True)
        ]
        if inputs.v.shape[-1] > 128:  # The kernel has no free registers for the merge.
            return self._merge_with_state(
                functools.partial(Forward(self.options).launch_kernels, device), inputs, state
            )
        previous = _pad_out(Outputs.unflatten(self.state_options, state)[0])
        outputs = launch_forward(device, self.options, _pad_head_dims(inputs), previous)
        return outputs.map_out(lambda x: x[..., : inputs.v.shape[-1]]).flatten()


@dataclass(frozen=True)
class Backward(_Attention):
    """Takes the forward pass's operands and results, followed by the cotangents."""

    name = "attention_backward"
    request: GradientRequest

    def _list_differentiable(self, inputs: Inputs[Element]) -> list[Element]:
        """List the inputs that get a gradient, in the order of the results."""
        sinks = [inputs.sinks] if self.request.sinks else []
        return [*inputs[:3], *sinks, *(inputs.arrays[n] for n in self.request.arrays)]

    @property
    def signature(self) -> Signature:
        cotangents = (_OUT, _LSE) if self.request.has_lse_cotangent else (_OUT,)
        return Signature(
            (*self._labels.flatten(), *self._output_labels, *cotangents),
            tuple(self._list_differentiable(self._labels)),
            self._shardable_axes,
        )

    def infer_unbatched_shapes(self, *operands: Shaped) -> Sequence[jax.ShapeDtypeStruct]:
        inputs, vmap_rank = Inputs.unflatten(self.options, operands)[0], len(operands[0].shape) - 4
        differentiable = enumerate(self._list_differentiable(inputs))
        return [
            jax.ShapeDtypeStruct(x.shape[vmap_rank:], x.dtype if n < 3 else inputs.scale.dtype)
            for n, x in differentiable
        ]

    def run_fallback(self, *operands: jax.Array) -> Sequence[jax.Array]:
        inputs, rest = Inputs.unflatten(self.options, operands)
        return fallback.compute_backward(self.options, self.request, inputs, *rest)

    def launch_kernels(self, device: Device, *operands: jax.Array) -> Sequence[jax.Array]:
        inputs, rest = Inputs.unflatten(self.options, operands)
        outputs, (d_out, *d_lse) = Outputs.unflatten(self.options, rest)
        residuals = *_pad_out(outputs).flatten(), pad_for_tma(d_out), *d_lse
        gradients = launch_backward(device, self.options, self.request, _pad_head_dims(inputs), residuals)
        return [*(g[..., : x.shape[-1]] for g, x in zip(gradients, inputs[:3], strict=False)), *gradients[3:]]
