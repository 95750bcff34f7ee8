"""The custom VJP of the MoE layer. Its only residuals are the inputs and the pre-activations."""

import functools
from dataclasses import replace
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jax_flash._core.primitive import bind_operation
from jax_flash._core.sharding import shard_like
from jax_flash._gemm.autodiff import reject_quantized_gradients
from jax_flash._gemm.operations import dequantize_operand
from jax_flash._moe.operations import MoeBackward, MoeForward
from jax_flash._moe.routing import MoeOperands, MoeOptions

_WEIGHTS = "w_in", "w_out"


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def apply_moe_vjp(options: MoeOptions, operands: MoeOperands) -> jax.Array:
    return bind_operation(MoeForward(options, keep_preactivations=False), *operands.flatten())[0]


def _list_quantized_weights(operands: MoeOperands) -> list[str]:
    return [name for name in _WEIGHTS if getattr(operands, f"{name}_scales") is not None]


def _moe_fwd(options: MoeOptions, primals: MoeOperands) -> tuple[jax.Array, Any]:
    for name in _list_quantized_weights(primals):
        reject_quantized_gradients(getattr(primals, name), getattr(primals, f"{name}_scales"))
    operands = options.unflatten_operands([primal.value for primal in primals.flatten()])
    out, preactivations = bind_operation(MoeForward(options, keep_preactivations=True), *operands.flatten())
    return out, (operands, preactivations)


def _moe_bwd(
    options: MoeOptions, residuals: tuple[MoeOperands, jax.Array], d_out: Any
) -> tuple[MoeOperands | None]:
    operands, preactivations = residuals
    if isinstance(d_out, SymbolicZero):
        return (None,)
    frozen = _list_quantized_weights(operands)
    for name in frozen:
        block_rows = options.scale_rows[_WEIGHTS.index(name)]
        values = dequantize_operand(
            getattr(operands, name), getattr(operands, f"{name}_scales"), block_rows, operands.x.dtype
        )
        operands = operands._replace(**{name: values, f"{name}_scales": None})
    options = replace(options, is_present=tuple(x is not None for x in operands), scale_rows=(0, 0))
    results = iter(bind_operation(MoeBackward(options), *operands.flatten(), preactivations, d_out))
    gradients = MoeOperands(
        *(None if x is None else shard_like(next(results), x) for x in operands._replace(expert_ids=None))
    )
    return (gradients._replace(**dict.fromkeys(frozen)),)


apply_moe_vjp.defvjp(_moe_fwd, _moe_bwd, symbolic_zeros=True)
