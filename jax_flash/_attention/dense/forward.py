"""Launches the dense forward kernels of `attention/forward`, and builds what split-KV shares with them."""

from dataclasses import asdict

import jax
import numpy as np

from jax_flash._attention.configs import SUBTILE_ROWS, ForwardTiling
from jax_flash._attention.dense.block_mask import launch_block_mask
from jax_flash._attention.dense.tile_table import KEYS, QUERIES, TileTableBuilder
from jax_flash._attention.heuristics import get_arch_spec
from jax_flash._attention.heuristics.forward import QueryGrid, reserve_merge_registers, select_forward_config
from jax_flash._attention.mods.codegen import KernelMods
from jax_flash._attention.options import Inputs, Options, Outputs, get_output_dtype
from jax_flash._attention.problem import Problem
from jax_flash._cuda.device import Device, Feature
from jax_flash._cuda.kernel import Constant
from jax_flash._cuda.launch import LaunchSequence
from jax_flash._cuda.parameters import (
    Buffer,
    Parameter,
    make_batch_strides,
    make_batched_parameters,
    make_matrix_tensor_map,
    make_sequence_tensor_map,
)

_TRANSPOSE_BLOCK_KEYS = 128  # the keys per CTA of transpose_values.cuh


def make_output_constants(problem: Problem, options: Options) -> dict[str, Constant]:
    """Return the constants of every kernel that writes `Outputs`."""
    return {
        "operand": problem.dtype,
        "value_dim": problem.value_dim,
        "has_sinks": options.has_sinks,
        "has_score_mod": bool(options.mods.score),
        "training": options.training,
        "compensates_pv": options.compensates_pv,
    }


def allocate_outputs(
    sequence: LaunchSequence, options: Options, row_shape: tuple[int, ...], value_dim: int, dtype: np.dtype
) -> Outputs:
    out, lse = (*row_shape, value_dim), row_shape
    buffers = Outputs((out, dtype), (lse, np.float32), (lse, np.float32), (out, np.int8)).select(options)
    return Outputs(*(buffer and sequence.allocate(*buffer) for buffer in buffers))


def make_output_parameters(outputs: Outputs, prefix: str = "") -> dict[str, Parameter]:
    return {prefix + name: x for name, x in outputs._asdict().items() if x is not None}


def call_sequence(sequence: LaunchSequence, outputs: Outputs) -> Outputs:
    """Emit the custom call, and return the arrays of the buffers in `outputs`."""
    sequence.call()
    return jax.tree.map(sequence.results.get, outputs)


def make_mainloop_constants(
    device: Device,
    problem: Problem,
    options: Options,
    tiling: ForwardTiling,
    packed_head_count: int,
    merges_state: bool,
) -> dict[str, Constant]:
    """Return the constants of the forward mainloops, for dense attention and for split-KV prefill."""
    tokens_per_tile = tiling.subtile_count * (SUBTILE_ROWS // packed_head_count)
    has_masked_warps = problem.has_mask or tokens_per_tile >= tiling.block_keys
    # Without the skip, the epilogue of a kernel with `merges_state` would spill.
    skips_masked_warps = has_masked_warps or merges_state
    return {
        **asdict(tiling),
        **make_output_constants(problem, options),
        "promotion_length": problem.promotion_length,
        "bias_element": problem.bias_element,
        "head_dim": problem.head_dim,
        "positive_scale": options.positive_scale,
        "merges_state": merges_state,
        "skips_masked_warps": skips_masked_warps and get_arch_spec(device).supports_skipping_masked_warps,
    }


def make_scale_parameters(problem: Problem, inputs: Inputs[Buffer]) -> dict[str, Parameter]:
    scales = {"scale": inputs.scale, "value_scale": inputs.value_scale}
    head_counts = {f"{name}_head_count": x.shape[-1] for name, x in scales.items()}
    return {**make_batched_parameters(problem.batch_shape, **scales), **head_counts}


def _prepare_value_operand(builder: TileTableBuilder, v: Buffer) -> dict[str, Parameter]:
    """Return the parameters for `v`. In FP8, this first launches its transposition."""
    problem, sequence, transposed_stride = builder.problem, builder.sequence, 0
    if problem.is_fp8:
        tiles = builder.build_tile_table(KEYS)
        transposed_stride = tiles.padded_row_count
        shape = *problem.batch_shape, problem.kv_head_count, problem.value_dim, transposed_stride
        transposed = sequence.allocate(shape, v.dtype)
        sequence.launch(
            "attention_transpose_values",
            "attention/forward/transpose_values.cuh",
            constants={
                "value_dim": problem.value_dim,
                "is_varlen": problem.varlen_sequence_count > 0,
            },
            parameters={
                "transposed": transposed,
                "kv_head_count": problem.kv_head_count,
                **make_batched_parameters(problem.batch_shape, v=v),
                **tiles.parameters,
            },
            cta_count=problem.batch_size * problem.kv_head_count * tiles.tile_count,
        )
        v, tensor_map = transposed, make_matrix_tensor_map(transposed, box_rows=problem.value_dim)
    else:
        tensor_map = make_sequence_tensor_map(v, box_heads=1, box_tokens=builder.sizes[KEYS])
    strides = make_batch_strides(problem.batch_shape, v=v)
    return {"v": tensor_map, "transposed_v_stride": transposed_stride, **strides}


def launch_forward(
    device: Device, options: Options, arrays: Inputs[jax.Array], state: Outputs | None = None
) -> Outputs:
    """Launch the forward pass. `state` may hold float32 results over other keys, to update in place."""
    state_arrays = state.flatten() if state else []
    if options.compensates_pv and not get_arch_spec(device).supports_compensated_pv:
        device = device.override_target_arch(80)
    # Upcasting once is several times faster than upcasting in every warp that reads a block.
    if not device.has(Feature.FP8_MMA):
        dtype = get_output_dtype(arrays.q.dtype)
        arrays = arrays._replace(q=arrays.q.astype(dtype), k=arrays.k.astype(dtype), v=arrays.v.astype(dtype))
    spec, problem = get_arch_spec(device), Problem.from_operands(options, arrays, *state_arrays)
    problem = reserve_merge_registers(problem, device) if state else problem
    config = options.forward_config or select_forward_config(problem.get_representative_problem(), device)
    tiling, packed_head_count = config.tiling, config.packed_head_count
    grid = QueryGrid(problem, tiling.subtile_count, packed_head_count)

    sequence = LaunchSequence(device, *arrays.flatten(), *state_arrays)
    inputs, state_buffers = Inputs.unflatten(options, sequence.operands)
    q, k, v = inputs[:3]
    keys_per_tile = _TRANSPOSE_BLOCK_KEYS if problem.is_fp8 else tiling.block_keys
    builder = TileTableBuilder(sequence, problem, arrays.mask_bounds, (grid.tokens_per_tile, keys_per_tile))
    tiles = builder.build_tile_table(QUERIES, tiling.subtile_count)
    work_tile_count = grid.batch_head_count * tiles.tile_count
    row_shape = (*problem.batch_shape, problem.q_length, problem.head_count)
    if state:
        outputs = Outputs(*map(sequence.alias_output, state_buffers))
    else:
        outputs = allocate_outputs(
            sequence, options, row_shape, problem.value_dim, get_output_dtype(problem.dtype)
        )
    cta_count = min(work_tile_count, device.sm_count) if spec.has_persistent_forward else work_tile_count
    tile_counter = sequence.allocate_tile_counter() if work_tile_count > cta_count else None

    mods = KernelMods(problem, options, inputs.arrays)
    block_mask = launch_block_mask(
        sequence, mods, tiles, block_size=tiling.block_keys, heads_per_tile=packed_head_count
    )
    values = _prepare_value_operand(builder, v)
    sequence.launch(
        "attention_forward",
        spec.get_forward_header(problem),
        constants={
            **make_mainloop_constants(device, problem, options, tiling, packed_head_count, bool(state)),
            **mods.constants,
        },
        parameters={
            "q": make_sequence_tensor_map(q, box_heads=packed_head_count, box_tokens=grid.tokens_per_subtile),
            "k": make_sequence_tensor_map(k, box_heads=1, box_tokens=tiling.block_keys),
            **values,
            **make_batch_strides(problem.batch_shape, q=q, k=k),
            **(mods.make_bias_parameters() if tiling.bias_stage_count else {}),
            **make_batched_parameters(problem.batch_shape, sinks=inputs.sinks),
            **make_scale_parameters(problem, inputs),
            **make_output_parameters(outputs),
            "tile_counter": tile_counter,
            **mods.parameters,
            **block_mask,
            **tiles.parameters,
            "head_count": problem.head_count,
            "kv_head_count": problem.kv_head_count,
            "gqa_group_size": problem.gqa_group_size,
            "packed_head_count": packed_head_count,
            "tokens_per_subtile": grid.tokens_per_subtile,
            "batch_head_count": grid.batch_head_count,
            "batch_heads_per_section": config.batch_heads_per_section,
        },
        cta_count=cta_count,
        tile=(grid.tokens_per_tile, tiling.block_keys),
        generated=mods.generate_source(),
    )
    return call_sequence(sequence, outputs)
