"""The public `grouped_matmul` and `masked_grouped_matmul`, and the validation of their arguments."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_flash._core.jit_cache import jit_with_static_options
from jax_flash._core.sharding import match_varying_axes, replicate_array
from jax_flash._core.validation import require_float, validate_and_clamp, validate_bool
from jax_flash._gemm import group_ranges as ranges
from jax_flash._gemm.autodiff import apply_matmul_vjp
from jax_flash._gemm.fill_nan import poison_gradient, poison_rows
from jax_flash._gemm.operations import GroupedMatmul
from jax_flash._gemm.problem import GemmConfig
from jax_flash._quantization.quantized import SCALE_BLOCK_SIZE, Operand, Quantized, as_operand

MAX_ROWS = 2**30 - 1


def get_block_scales(name: str, x: Quantized, *block_rows: int) -> tuple[jax.Array, int]:
    """Return scales for blocks of 128 along the last axis, and the first of `block_rows` that fits `x`."""
    if x.qvalue.dtype != jnp.float8_e4m3fn:
        raise TypeError(f"{name} must hold float8_e4m3fn, but holds {x.qvalue.dtype}.")
    for rows in block_rows:
        if x.is_constant_over(block := (*(1,) * (x.ndim - 2), rows, SCALE_BLOCK_SIZE)):
            return x.expand_scales(block), rows
    raise ValueError(
        f"{name}'s blocks must span the contracted axis, or a multiple of {SCALE_BLOCK_SIZE}, "
        f"but span {x.block[-1]}."
    )


def _check_shapes(
    lhs: jax.Array | Quantized, rhs: jax.Array | Quantized, transpose_rhs: bool, lhs_axes: str
) -> None:
    rhs_k_axis = 2 if transpose_rhs else 1
    if lhs.ndim != lhs_axes.count(",") + 1 or rhs.ndim != 3 or lhs.shape[-1] != rhs.shape[rhs_k_axis]:
        raise ValueError(
            f"lhs must be {lhs_axes} and rhs {'[G, N, K]' if transpose_rhs else '[G, K, N]'} with "
            f"transpose_rhs={transpose_rhs}, but they are {lhs.shape} and {rhs.shape}."
        )
    if lhs.shape[-2] > MAX_ROWS:
        raise ValueError(f"lhs can have at most {MAX_ROWS} rows, but is {lhs.shape}.")


def run_grouped_matmul(
    lhs: Any,
    rhs: Any,
    group_ranges: jax.Array,
    transpose_rhs: bool,
    out_dtype: DTypeLike | None,
    fp8: bool,
    expected_row_count: int | None = None,
    config: GemmConfig | None = None,
) -> jax.Array:
    """Run the GEMM on validated shapes. If `lhs` has a batch axis, each batch element is one group."""
    lhs_scales, rhs_scales, rhs_scale_rows = [], [], 0
    dtype = np.dtype(out_dtype or (jnp.bfloat16 if isinstance(lhs, Quantized) else lhs.dtype))
    if isinstance(lhs, Quantized):
        lhs, lhs_scales = lhs.qvalue, [get_block_scales("lhs", lhs, 1)[0]]
    else:
        require_float("lhs", lhs.dtype)
    if isinstance(rhs, Quantized):
        rhs, transpose_rhs = rhs if transpose_rhs else rhs.mT, True
        scales, rhs_scale_rows = get_block_scales("rhs", rhs, SCALE_BLOCK_SIZE, 1)
        rhs, rhs_scales = rhs.qvalue, [scales]
    else:
        require_float("rhs", rhs.dtype)
    fp8 = fp8 or bool(lhs_scales or rhs_scales)
    require_float("out_dtype", dtype)
    if not fp8 and lhs.dtype != rhs.dtype:
        raise TypeError(f"lhs and rhs must have the same dtype, but have {lhs.dtype} and {rhs.dtype}.")
    if np.float64 in (lhs.dtype, rhs.dtype, dtype) and (fp8 or lhs.dtype != np.float64):
        raise TypeError(
            "float64 requires that lhs and rhs are both float64, without FP8, but lhs, rhs and out_dtype "
            f"are {lhs.dtype}, {rhs.dtype} and {dtype}, with fp8={fp8}."
        )

    # An axis with scales is shardable only if it has no incomplete scale block.
    is_shardable = {
        "k": not (lhs_scales or rhs_scales) or lhs.shape[-1] % SCALE_BLOCK_SIZE == 0,
        "n": rhs.shape[-2] % max(rhs_scale_rows, 1) == 0,
    }
    shardable_axes = "".join(label for label in "kn" if is_shardable[label])
    operation = GroupedMatmul(
        transpose_rhs,
        dtype,
        fp8,
        bool(lhs_scales),
        rhs_scale_rows,
        expected_row_count,
        shardable_axes,
        config,
    )
    rhs, *rhs_scales = (x[:, None] if lhs.ndim == 3 else x for x in (rhs, *rhs_scales))
    return apply_matmul_vjp(operation, *match_varying_axes(lhs, rhs, group_ranges, *lhs_scales, *rhs_scales))


@jit_with_static_options
def grouped_matmul(
    lhs: Operand,
    rhs: Operand,
    group_sizes: ArrayLike | None = None,
    *,
    group_ids: ArrayLike | None = None,
    group_offset: ArrayLike | None = None,
    transpose_rhs: bool = False,
    out_dtype: DTypeLike | None = None,
    fp8: bool = False,
) -> jax.Array:
    """Multiply each group of rows of `lhs` by its own matrix of `rhs`. Rows in no group give zeros.

    Args:
        lhs: `[M, K]`. If either operand is `Quantized`, the GEMM runs in FP8, as with `fp8=True`.
        rhs: `[G, K, N]`, or `[G, N, K]` with `transpose_rhs`.
        group_sizes: `[G]`. The groups are contiguous from row 0, and are truncated at M.
        group_ids: `[M]`, instead of sizes. Each group's rows must be adjacent, and a negative id is padding.
            Rows that are separated from their group's first rows give NaN, as does its weight gradient.
        group_offset: `rhs` holds only the groups from this index on, out of all that the sizes or ids name.
        transpose_rhs: See `rhs`.
        out_dtype: By default that of `lhs`, or bfloat16 if it is `Quantized`. Accumulation is in float32.
        fp8: Quantize the operands of this GEMM and of both gradients: activations in blocks of 1 x 128, and
            weights in blocks of 128 x 128.

    Returns:
        `[M, N]`.

    Examples:
        >>> lhs, rhs = jnp.ones((100, 64), jnp.bfloat16), jnp.ones((3, 64, 32), jnp.bfloat16)
        >>> grouped_matmul(lhs, rhs, jnp.array([10, 0, 90])).shape
        (100, 32)
    """
    lhs_operand, rhs_operand = as_operand(lhs), as_operand(rhs)
    _check_shapes(lhs_operand, rhs_operand, validate_bool("transpose_rhs", transpose_rhs), "[M, K]")
    row_count, group_count = lhs_operand.shape[0], rhs_operand.shape[0]
    if (group_sizes is None) == (group_ids is None):
        raise ValueError("Pass either group_sizes or group_ids.")

    def validate_offset(max_offset: int) -> jax.Array:
        return validate_and_clamp(
            "group_offset", 0 if group_offset is None else group_offset, 0, max_offset, (), (1,)
        ).reshape(())

    if group_ids is None:
        global_group_count = (
            group_count if group_offset is None else max(jnp.size(jnp.asarray(group_sizes)), group_count)
        )
        sizes = replicate_array(
            validate_and_clamp("group_sizes", group_sizes, 0, row_count, (global_group_count,))
        )
        group_ranges = ranges.make_ranges_from_sizes(
            sizes, validate_offset(global_group_count - group_count), group_count, row_count
        )
        return run_grouped_matmul(
            lhs_operand, rhs_operand, group_ranges, transpose_rhs, out_dtype, validate_bool("fp8", fp8)
        )

    ids = replicate_array(
        validate_and_clamp("group_ids", group_ids, -1, 2**31 - 1, (row_count,))
    ) - validate_offset(2**31 - 1)
    group_ranges = ranges.make_ranges_from_ids(ids, group_count)
    stray_rows, split_groups = ranges.find_stray_rows(ids, group_ranges)
    lhs_operand, rhs_operand = (
        x if isinstance(x, Quantized) else poison_gradient(*match_varying_axes(x, flags))
        for x, flags in ((lhs_operand, stray_rows), (rhs_operand, split_groups))
    )
    return poison_rows(
        run_grouped_matmul(
            lhs_operand, rhs_operand, group_ranges, transpose_rhs, out_dtype, validate_bool("fp8", fp8)
        ),
        stray_rows,
    )


@jit_with_static_options
def masked_grouped_matmul(
    lhs: Operand,
    rhs: Operand,
    row_counts: ArrayLike,
    *,
    expected_rows: int | None = None,
    transpose_rhs: bool = False,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """Compute `grouped_matmul` for groups of equal capacity, of which only the first rows are valid.

    Args:
        lhs: `[G, capacity, K]`. Rows from `row_counts[g]` on are never read.
        rhs: `[G, K, N]`, or `[G, N, K]` with `transpose_rhs`.
        row_counts: `[G]`.
        expected_rows: A typical row count, which affects only the tile selection.
        transpose_rhs: See `rhs`.
        out_dtype: By default that of `lhs`, or bfloat16 if it is `Quantized`.

    Returns:
        `[G, capacity, N]`, with zeros in the rows from `row_counts[g]` on.

    Examples:
        >>> lhs, rhs = jnp.ones((3, 16, 64), jnp.bfloat16), jnp.ones((3, 64, 32), jnp.bfloat16)
        >>> masked_grouped_matmul(lhs, rhs, jnp.array([16, 0, 5])).shape
        (3, 16, 32)
    """
    lhs_operand, rhs_operand = as_operand(lhs), as_operand(rhs)
    _check_shapes(lhs_operand, rhs_operand, validate_bool("transpose_rhs", transpose_rhs), "[G, capacity, K]")
    group_count, capacity, _ = lhs_operand.shape
    if rhs_operand.shape[0] != group_count:
        raise ValueError(
            f"lhs and rhs must have the same number of groups, "
            f"but are {lhs_operand.shape} and {rhs_operand.shape}."
        )
    if expected_rows is not None and not (isinstance(expected_rows, int | np.integer) and expected_rows >= 0):
        raise TypeError(f"expected_rows must be a count known while tracing, but is {expected_rows!r}.")
    group_ranges = ranges.make_ranges_from_counts(
        validate_and_clamp("row_counts", row_counts, 0, capacity, (group_count,)), capacity
    )
    expected_row_count = max(capacity // 2 if expected_rows is None else int(expected_rows), 1)
    return run_grouped_matmul(
        lhs_operand, rhs_operand, group_ranges, transpose_rhs, out_dtype, False, expected_row_count
    )
