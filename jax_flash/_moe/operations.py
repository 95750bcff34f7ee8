"""The two operations of the MoE layer. Tokens are shardable, and each device routes its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_flash._core.operation import Operation, Shaped, Signature, check_kernel_support
from jax_flash._cuda.device import Device
from jax_flash._moe import fused, unfused
from jax_flash._moe.routing import MoeOperands, MoeOptions, is_routed

_OUT, _PREACTIVATIONS = "td", "tkg"


@dataclass(frozen=True)
class _MoeOperation(Operation):
    options: MoeOptions

    @property
    def _labels(self) -> MoeOperands:
        weights = ("egd", "edf") if self.options.transpose_weights else ("edg", "efd")
        return self.options.unflatten_operands(
            self.options.filter_present_operands(
                MoeOperands("td", *weights, "tk", "tk", "eg", "ed", "euv", "ewx")
            )
        )

    def get_fallback_reason(self, device: Device, *operands: Shaped) -> str | None:
        return None  # The GEMMs of the unfused layer report their own reasons.

    def _can_fuse(self, device: Device, x: jax.Array) -> bool:
        return not self.options.fp8 and check_kernel_support("jf.moe", device, x.dtype) is None

    def _broadcast_batch_axes(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """Broadcast all operands to the vmap shape, except the two weights, which the kernels broadcast."""
        batch = self.signature.batch_shape(operands)
        return [
            x if i in (1, 2) else jnp.broadcast_to(x, batch + x.shape[len(batch) :])
            for i, x in enumerate(operands)
        ]


@dataclass(frozen=True)
class MoeForward(_MoeOperation):
    name = "moe"
    keep_preactivations: bool

    @property
    def _result_count(self) -> int:
        return 2 if self.keep_preactivations else 1

    @property
    def signature(self) -> Signature:
        results = (_OUT, _PREACTIVATIONS)[: self._result_count]
        return Signature(tuple(self._labels.flatten()), results, shardable_axes="t")

    def infer_unbatched_shapes(self, *operands: Shaped) -> Sequence[jax.ShapeDtypeStruct]:
        x, w_in, _, ids, *_ = operands
        shapes = x.shape[-2:], (*ids.shape[-2:], w_in.shape[-2 if self.options.transpose_weights else -1])
        return [jax.ShapeDtypeStruct(shape, x.dtype) for shape in shapes[: self._result_count]]

    def run_fallback(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return unfused.compute_forward(self.options, self.options.unflatten_operands(operands))[
            : self._result_count
        ]

    def launch_kernels(self, device: Device, *operands: jax.Array) -> Sequence[jax.Array]:
        if not self._can_fuse(device, operands[0]):
            return self.run_batched_fallback(*operands)
        moe_operands = self.options.unflatten_operands(self._broadcast_batch_axes(operands))
        return fused.launch_forward(device, self.options, moe_operands, self.keep_preactivations)


@dataclass(frozen=True)
class MoeBackward(_MoeOperation):
    """Takes the operands, the pre-activations and the cotangent. Returns every gradient except the ids'."""

    name = "moe_backward"

    @property
    def signature(self) -> Signature:
        operands = *self._labels.flatten(), _PREACTIVATIONS, _OUT
        return Signature(
            operands, tuple(self._labels._replace(expert_ids=None).flatten()), shardable_axes="t"
        )

    def infer_unbatched_shapes(self, *operands: Shaped) -> Sequence[jax.ShapeDtypeStruct]:
        differentiable = self.options.unflatten_operands(operands)._replace(expert_ids=None).flatten()
        pairs = zip(differentiable, self.signature.results, strict=True)
        return [jax.ShapeDtypeStruct(x.shape[-len(labels) :], x.dtype) for x, labels in pairs]

    def run_fallback(self, *operands: jax.Array) -> Sequence[jax.Array]:
        moe_operands = self.options.unflatten_operands(operands)
        return _add_output_bias_gradients(
            unfused.compute_backward(self.options, moe_operands, *operands[-2:]), moe_operands, operands[-1]
        )

    def launch_kernels(self, device: Device, *operands: jax.Array) -> Sequence[jax.Array]:
        if not self._can_fuse(device, operands[0]):
            return self.run_batched_fallback(*operands)
        *arrays, preactivations, d_out = self._broadcast_batch_axes(operands)
        moe_operands = self.options.unflatten_operands(arrays)
        gradients = fused.launch_backward(device, self.options, moe_operands, preactivations, d_out)
        return _add_output_bias_gradients(gradients, moe_operands, d_out)


def _add_output_bias_gradients(
    gradients: MoeOperands, moe_operands: MoeOperands, d_out: jax.Array
) -> list[jax.Array]:
    """Add the gradients of `expert_weights @ b_out`, which is the term that `b_out` adds to the output."""
    if moe_operands.b_out is None:
        return gradients.flatten()

    def compute_bias_term(gate_weights: jax.Array, b_out: jax.Array) -> jax.Array:
        one_hot = jax.nn.one_hot(moe_operands.expert_ids, b_out.shape[-2], dtype=b_out.dtype)
        expert_weights = (jnp.where(is_routed(moe_operands), gate_weights, 0)[..., None] * one_hot).sum(-2)
        return jnp.matmul(expert_weights, b_out, precision=jax.lax.Precision.HIGHEST)

    d_out = jnp.where(is_routed(moe_operands).any(-1, keepdims=True), d_out, 0)  # Padding may hold anything.
    _, pullback = jax.vjp(compute_bias_term, moe_operands.gate_weights, moe_operands.b_out)
    d_gate_weights, d_b_out = pullback(d_out.astype(moe_operands.b_out.dtype))
    return gradients._replace(gate_weights=gradients.gate_weights + d_gate_weights, b_out=d_b_out).flatten()
