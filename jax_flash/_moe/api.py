"""The public `moe`, and the validation of its arguments."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_flash._core.jit_cache import jit_with_static_options
from jax_flash._core.shapes import pad_to_multiple
from jax_flash._core.sharding import get_axis_size, match_varying_axes
from jax_flash._core.validation import require_float, validate_and_clamp, validate_bool
from jax_flash._gemm.api import MAX_ROWS, get_block_scales
from jax_flash._gemm.problem import GemmConfig
from jax_flash._moe.activation import Activation, compile_activation
from jax_flash._moe.autodiff import apply_moe_vjp
from jax_flash._moe.expert_parallel import run_expert_parallel
from jax_flash._moe.routing import MoeOperands, MoeOptions
from jax_flash._quantization.quantized import SCALE_BLOCK_SIZE, Operand, Quantized, as_operand


def _validate_operands(operands: MoeOperands, transposed: bool, fp8: bool) -> None:
    layouts = ("[E, 2F, D]", "[E, D, F]") if transposed else ("[E, D, 2F]", "[E, F, D]")
    if (operands.x.ndim, operands.w_in.ndim, operands.w_out.ndim, operands.gate_weights.ndim) != (2, 3, 3, 2):
        raise ValueError(
            f"x must be [T, D], w_in {layouts[0]}, w_out {layouts[1]} and gate_weights [T, top_k], but got "
            f"{operands.x.shape}, {operands.w_in.shape}, {operands.w_out.shape} "
            f"and {operands.gate_weights.shape}."
        )
    (token_count, dim), expert_count = operands.x.shape, operands.w_out.shape[0]
    hidden_dim = operands.w_out.shape[2 if transposed else 1]
    order = slice(None, None, -1 if transposed else 1)
    expected = {
        "w_out": (layouts[1], (expert_count, *(hidden_dim, dim)[order])),
        "w_in": (layouts[0], (expert_count, *(dim, 2 * hidden_dim)[order])),
        "gate_weights": ("[T, top_k]", (token_count, operands.gate_weights.shape[1])),
        "b_in": ("[E, 2F]", (expert_count, 2 * hidden_dim)),
        "b_out": ("[E, D]", (expert_count, dim)),
    }
    require_float("x", operands.x.dtype)
    for name, (layout, shape) in expected.items():
        array = getattr(operands, name)
        if array is not None and array.shape != shape:
            raise ValueError(f"{name} must be {layout}, which here is {shape}, but is {array.shape}.")
        if isinstance(array, jax.Array):
            require_float(name, array.dtype)
    if expert_count == 0:
        raise ValueError(f"w_out must hold at least one expert on axis 0, but is {operands.w_out.shape}.")
    if operands.gate_weights.size > MAX_ROWS:
        raise ValueError(
            f"gate_weights can have at most {MAX_ROWS} entries, but is {operands.gate_weights.shape}."
        )
    if not fp8 and not operands.x.dtype == operands.w_in.dtype == operands.w_out.dtype:
        raise TypeError(
            f"x, w_in and w_out must have one dtype, but have {[x.dtype.name for x in operands[:3]]}."
        )
    for name in ("x", "w_in", "w_out") if fp8 else ():
        if getattr(getattr(operands, name), "dtype", None) == np.float64:
            raise TypeError(
                f"{name} has dtype float64, which is not supported with fp8=True or Quantized weights. "
                f"Cast {name} to bfloat16, float16 or float32."
            )


def _pad_operands(operands: MoeOperands, transposed: bool) -> MoeOperands:
    """Pad D and F to multiples of 8, as the fused kernels require. Aligned operands are not copied."""

    def pad_gate_and_up(x: jax.Array, axis: int) -> jax.Array:
        if x.shape[axis] % 16 == 0:
            return x
        # The activation may be undefined at zero, so the padding repeats a column. Zeros in w_out cancel it.
        return jnp.concatenate(
            [pad_to_multiple(half, 8, axis, mode="edge") for half in jnp.split(x, 2, axis)], axis
        )

    return operands._replace(
        x=pad_to_multiple(operands.x, 8, -1),
        w_in=pad_to_multiple(pad_gate_and_up(operands.w_in, -2 if transposed else -1), 8, -2, -1),
        w_out=pad_to_multiple(operands.w_out, 8, -2, -1),
        b_in=None if operands.b_in is None else pad_gate_and_up(operands.b_in, -1),
        b_out=None if operands.b_out is None else pad_to_multiple(operands.b_out, 8, -1),
    )


def _unpack_quantized_weights(operands: MoeOperands, transposed: bool) -> tuple[MoeOperands, tuple[int, int]]:
    """Separate the weights from their scales, and make them K-major as the FP8 GEMM requires."""

    def unpack(name: str, weights: Any) -> tuple[jax.Array, jax.Array | None, int]:
        weights = weights if transposed else weights.mT
        if not isinstance(weights, Quantized):
            return weights, None, 0
        return weights.qvalue, *get_block_scales(name, weights, SCALE_BLOCK_SIZE, 1)

    w_in, in_scales, in_rows = unpack("w_in", operands.w_in)
    w_out, out_scales, out_rows = unpack("w_out", operands.w_out)
    operands = operands._replace(w_in=w_in, w_out=w_out, w_in_scales=in_scales, w_out_scales=out_scales)
    return operands, (in_rows, out_rows)


@jit_with_static_options
def moe(
    x: ArrayLike,
    w_in: Operand,
    w_out: Operand,
    expert_ids: ArrayLike,
    gate_weights: ArrayLike,
    *,
    b_in: ArrayLike | None = None,
    b_out: ArrayLike | None = None,
    activation: str | Activation = "silu",
    fp8: bool = False,
    axis_name: Hashable = None,
    transpose_weights: bool = False,
) -> jax.Array:
    """Compute a gated mixture-of-experts (MoE) layer, from the router's top-k to the combined output.

    Each token's output is the sum over its experts `e` of
    `gate_weight * ((activation(gate) * up) @ w_out[e] + b_out[e])`, where `gate, up = x @ w_in[e] + b_in[e]`.
    No token is dropped, and results are bitwise deterministic.

    Args:
        x: `[T, D]`.
        w_in: `[E, D, 2F]`: the gate's columns, then the up projection's. `Quantized` implies `fp8`.
        w_out: `[E, F, D]`. `Quantized` implies `fp8`.
        expert_ids: `[T, top_k]`. An id outside `[0, E)` contributes nothing.
        gate_weights: `[T, top_k]`.
        b_in: `[E, 2F]`.
        b_out: `[E, D]`.
        activation: "silu", "gelu" in the tanh form that `jax.nn.gelu` defaults to, or an elementwise
            `f(gate, up)` in `jax.numpy`, which replaces `activation(gate) * up`.
        fp8: Run every GEMM in FP8, as in `grouped_matmul`.
        axis_name: For expert parallelism inside `shard_map` or `pmap`: the axis whose devices each hold some
            tokens and a consecutive range of the experts. `expert_ids` are global.
        transpose_weights: The weights are `[E, 2F, D]` and `[E, D, F]`. `Quantized` ones are read in place
            only in this layout.

    Returns:
        `[T, D]` in x's dtype.

    Examples:
        >>> x, w_in, w_out = (jnp.ones(s, jnp.bfloat16) for s in [(5, 64), (4, 64, 256), (4, 128, 64)])
        >>> gate_weights, expert_ids = jax.lax.top_k(jnp.ones((5, 4)), 2)
        >>> moe(x, w_in, w_out, expert_ids, gate_weights).shape
        (5, 64)
    """
    biases = (None if bias is None else jnp.asarray(bias) for bias in (b_in, b_out))
    operands = MoeOperands(
        jnp.asarray(x), as_operand(w_in), as_operand(w_out), None, jnp.asarray(gate_weights), *biases
    )
    transposed = validate_bool("transpose_weights", transpose_weights)
    return run_moe(operands, expert_ids, activation, fp8, axis_name, transposed)


def run_moe(
    operands: MoeOperands,
    expert_ids: ArrayLike,
    activation: str | Activation = "silu",
    fp8: bool = False,
    axis_name: Hashable = None,
    transposed: bool = False,
    config: GemmConfig | None = None,
) -> jax.Array:
    """Validate the arguments of `moe`, and run it. `config` is that of `MoeOptions`."""
    quantized = isinstance(operands.w_in, Quantized) or isinstance(operands.w_out, Quantized)
    fp8 = validate_bool("fp8", fp8) or quantized
    _validate_operands(operands, transposed, fp8)

    expert_count, dim = operands.w_in.shape[0], operands.x.shape[1]
    accumulator_dtype = np.float64 if operands.x.dtype == np.float64 else np.float32
    device_count = 1 if axis_name is None else get_axis_size(axis_name)
    ids = validate_and_clamp(
        "expert_ids", expert_ids, -1, device_count * expert_count, operands.gate_weights.shape
    )
    float_operands = {name: getattr(operands, name) for name in ("gate_weights", "b_in", "b_out")}
    operands = operands._replace(
        expert_ids=ids, **jax.tree.map(lambda x: x.astype(accumulator_dtype), float_operands)
    )
    scale_rows = 0, 0
    if quantized:
        (operands, scale_rows), transposed = _unpack_quantized_weights(operands, transposed), True
    elif not fp8:
        operands = _pad_operands(operands, transposed)
    options = MoeOptions(
        compile_activation(activation, np.dtype(accumulator_dtype)),
        transposed,
        fp8,
        tuple(x is not None for x in operands),
        scale_rows,
        config,
    )

    def run_local(local_operands: MoeOperands) -> jax.Array:
        local_operands = local_operands._replace(
            expert_ids=jnp.where(local_operands.expert_ids < 0, expert_count, local_operands.expert_ids)
        )
        return apply_moe_vjp(
            options, options.unflatten_operands(match_varying_axes(*local_operands.flatten()))
        )

    if axis_name is None:
        return run_local(operands)[:, :dim]
    operands = options.unflatten_operands(
        match_varying_axes(*operands.flatten(), jax.lax.axis_index(axis_name))
    )

    def run_rows(rows: jax.Array, ids: jax.Array) -> jax.Array:
        ones = jnp.ones((len(rows), 1), accumulator_dtype)
        return run_local(operands._replace(x=rows, expert_ids=ids[:, None], gate_weights=ones))

    out = run_expert_parallel(
        run_rows, operands.x, operands.expert_ids, operands.gate_weights, expert_count, axis_name
    )
    return out[:, :dim]
