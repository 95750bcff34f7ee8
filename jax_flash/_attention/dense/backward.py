"""Launches the kernels of `attention/backward`: preprocess, the main kernel, and on sm80 postprocess."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import jax
import numpy as np

from jax_flash._attention.configs import BackwardKernelConfig
from jax_flash._attention.dense.block_mask import launch_block_mask
from jax_flash._attention.dense.tile_table import KEYS, QUERIES, TileTableBuilder
from jax_flash._attention.heuristics import get_arch_spec
from jax_flash._attention.heuristics.backward import select_backward_config
from jax_flash._attention.mods.array_gradients import ArrayGradients
from jax_flash._attention.mods.codegen import KernelMods
from jax_flash._attention.options import GradientRequest, Inputs, Options, Outputs
from jax_flash._attention.problem import Problem
from jax_flash._core.promotion import get_promotion_length
from jax_flash._cuda.device import Device
from jax_flash._cuda.kernel import Constant
from jax_flash._cuda.launch import LaunchSequence
from jax_flash._cuda.parameters import (
    Parameter,
    make_batch_strides,
    make_batched_parameters,
    make_sequence_tensor_map,
)

_CONSUMER_WARP_COUNT = 8


def launch_backward(
    device: Device,
    options: Options,
    request: GradientRequest,
    inputs: Inputs[jax.Array],
    residuals: Sequence[jax.Array],
) -> list[jax.Array]:
    """Return the gradients in the order of `inputs`. `residuals` is the flat `Outputs` and the cotangents."""
    max_terms = {}
    if _uses_fixed_point_accum(options, request):
        measuring_pass = _BackwardPass(device, options, request, inputs, residuals, {})
        measuring_pass.call()
        max_terms = measuring_pass.array_gradients.get_max_terms()
    backward_pass = _BackwardPass(device, options, request, inputs, residuals, max_terms)
    dq, dk, dv, d_sinks_by_tile = backward_pass.call()
    d_sinks = [d_sinks_by_tile.sum((-3, -1))[..., None, :]] if request.sinks else []
    return [dq, dk, dv, *d_sinks, *backward_pass.array_gradients.get_gradients()]


def _uses_fixed_point_accum(options: Options, request: GradientRequest) -> bool:
    return options.deterministic and bool(request.arrays)


class _BackwardPass:
    """The launches of one backward pass. `max_terms` is that of `ArrayGradients`."""

    def __init__(
        self,
        device: Device,
        options: Options,
        request: GradientRequest,
        inputs: Inputs[jax.Array],
        residuals: Sequence[jax.Array],
        max_terms: Mapping[int, jax.Array],
    ) -> None:
        self.options, self.request = options, request
        self.problem = problem = Problem.from_operands(options, inputs, *residuals)
        self.config = options.backward_config or select_backward_config(
            problem.get_representative_problem(), device
        )
        self.tile_shape = shape = self.config.kernels.tile_shape
        self.split_count = problem.gqa_group_size // self.config.heads_per_split

        self.sequence = sequence = LaunchSequence(device, *inputs.flatten(), *residuals)
        self.inputs, rest = Inputs.unflatten(options, sequence.operands)
        self.outputs, (self.d_out, *self.d_lse) = Outputs.unflatten(options, rest)
        builder = TileTableBuilder(
            sequence, problem, inputs.mask_bounds, (shape.block_queries, shape.block_keys)
        )
        self.query_tiles, self.key_tiles = builder.build_tile_table(QUERIES), builder.build_tile_table(KEYS)
        self.dq_tile_count = problem.batch_size * problem.head_count * self.query_tiles.tile_count
        self._allocate_buffers(builder.dq_accum_tile_count)

        self.mods = KernelMods(problem, options, self.inputs.arrays)
        self.array_gradients = ArrayGradients(
            sequence,
            self.mods,
            request.arrays,
            use_fixed_point=_uses_fixed_point_accum(options, request),
            max_terms=max_terms,
            stages_bias=shape.stages_bias,
            padded_lengths=(self.query_tiles.padded_row_count, self.key_tiles.padded_row_count),
        )
        self.has_postprocess = builder.dq_accum_tile_count > 0 and get_arch_spec(device).needs_dq_postprocess
        if self.has_postprocess:
            sequence.fill(self.dq_accum, 0)
        block_mask = launch_block_mask(
            sequence,
            self.mods,
            self.key_tiles,
            block_size=shape.block_queries,
            heads_per_tile=self.config.heads_per_split,
        )

        # All launches take these.
        self.constants: dict[str, Constant] = {
            **asdict(shape),
            **self.mods.constants,
            "element": problem.dtype,
            "head_dim": problem.head_dim,
            "value_dim": problem.value_dim,
        }
        self.parameters: dict[str, Parameter] = {
            "dq": self.dq,
            "dq_accum": self.dq_accum,
            "statistics": self.statistics,
            "counters": self.counters,
            "head_count": problem.head_count,
            "query_tile_count": self.query_tiles.tile_count,
            "dq_accum_tile_count": builder.dq_accum_tile_count,
            "dq_writers": sequence.allocate((self.dq_tile_count if options.mods.mask else 1, 4), np.int32),
            **block_mask,
            **make_batched_parameters(problem.batch_shape, scale=self.inputs.scale),
        }

    def call(self) -> list[jax.Array]:
        """Return dq, dk, dv, and each query tile's term of the sinks' gradient."""
        self._launch_preprocess()
        for index, kernel in enumerate(self.config.kernels.launches):
            self._launch_main_kernel(kernel, self.dq_tile_count + index * self.counters_per_launch)
        if self.has_postprocess:
            self._launch_postprocess()
        return self.sequence.call(self.dq, self.dk, self.dv, self.d_sinks)

    def _allocate_buffers(self, dq_accum_tile_count: int) -> None:
        problem, shape, allocate = self.problem, self.tile_shape, self.sequence.allocate
        self.dq, self.dk, self.dv = (
            allocate((*problem.batch_shape, *x.shape[-3:]), x.dtype) for x in self.inputs[:3]
        )
        dq_tiles = *problem.batch_shape, problem.head_count, self.query_tiles.tile_count
        statistics_per_row = 3 if self.options.mods.score else 2
        self.statistics = allocate((*dq_tiles, statistics_per_row, shape.block_queries), np.float32)
        self.d_sinks = allocate(dq_tiles if self.request.sinks else (1,), np.float32)
        dq_shape = (
            problem.batch_size,
            problem.head_count,
            dq_accum_tile_count,
            shape.block_queries,
            shape.dq_columns,
        )
        self.dq_accum = allocate(dq_shape if dq_accum_tile_count else (1,), np.float32)
        dkv_tile_count = problem.batch_size * problem.kv_head_count * self.key_tiles.tile_count
        dkv_shape = dkv_tile_count, shape.block_keys, shape.dkv_columns
        self.dkv_accum = allocate(dkv_shape if self.split_count > 1 else (1,), np.float32)
        # There is one semaphore per dQ tile. Each main launch adds its tile counter and dK/dV semaphores.
        self.counters_per_launch = 1 + (dkv_tile_count * _CONSUMER_WARP_COUNT if self.split_count > 1 else 0)
        launch_count = len(self.config.kernels.launches)
        self.counters = allocate((self.dq_tile_count + launch_count * self.counters_per_launch,), np.int32)

    def _launch_preprocess(self) -> None:
        rows = {**self.outputs._asdict(), "d_out": self.d_out, "d_lse": next(iter(self.d_lse), None)}
        self.sequence.launch(
            "attention_backward_prepare",
            "attention/backward/preprocess.cuh",
            constants={
                **self.constants,
                "has_lse_cotangent": bool(self.d_lse),
                "has_sink_gradient": self.request.sinks,
            },
            parameters={
                **self.parameters,
                **self.query_tiles.parameters,
                **make_batched_parameters(self.problem.batch_shape, **rows, sinks=self.inputs.sinks),
                "d_sinks": self.d_sinks,
                "counter_count": self.counters.size,
            },
            cta_count=self.dq_tile_count,
        )

    def _launch_main_kernel(self, kernel: BackwardKernelConfig, first_counter: int) -> None:
        problem, config, shape, device = self.problem, self.config, self.tile_shape, self.sequence.device
        (q, k, v), d_out, derivative = self.inputs[:3], self.d_out, self.request.derivative
        batch_head_count = problem.batch_size * problem.kv_head_count * self.split_count
        relative_terms = self.options.mods.hoist_score_terms(derivative).relative_terms.outputs
        gradient_names = (["dq", "dk"] if kernel.computes_dq_dk else []) + (
            ["dv"] if kernel.computes_dv else []
        )
        self.sequence.launch(
            "_".join(["attention_backward", *gradient_names]),
            f"attention/backward/{device.backend_name}.cuh",
            constants={
                **self.constants,
                "has_dq_accum": self.has_postprocess,
                "uses_relative_table": bool(relative_terms) and config.kernels.fits_relative_table,
                "promotion_length": get_promotion_length(
                    problem.q_length * config.heads_per_split, problem.dtype
                ),
                "uses_fixed_point_accum": self.array_gradients.use_fixed_point,
                "bias_element": problem.bias_element,
                **asdict(kernel),
            },
            parameters={
                "q": make_sequence_tensor_map(q, box_heads=1, box_tokens=shape.block_queries),
                "d_out": make_sequence_tensor_map(d_out, box_heads=1, box_tokens=shape.block_queries),
                "k": make_sequence_tensor_map(k, box_heads=1, box_tokens=shape.block_keys),
                "v": make_sequence_tensor_map(v, box_heads=1, box_tokens=shape.block_keys),
                **(self.mods.make_bias_parameters() if shape.stages_bias else {}),
                **self.parameters,
                **self.key_tiles.parameters,
                "dk": self.dk,
                "dv": self.dv,
                "dkv_accum": self.dkv_accum,
                "kv_head_count": problem.kv_head_count,
                "bias_gradient_shape": self.array_gradients.bias_gradient_shape,
                **make_batch_strides(problem.batch_shape, q=q, k=k, v=v, d_out=d_out),
                "split_count": self.split_count,
                "heads_per_split": config.heads_per_split,
                "batch_head_count": batch_head_count,
                "batch_heads_per_section": config.batch_heads_per_section,
                "heads_outermost": int(config.heads_outermost),
                "is_deterministic": int(self.options.deterministic),
                **self.mods.parameters,
                **self.array_gradients.make_parameters(),
                "tile_counter_index": first_counter,
                "dkv_semaphore_index": first_counter + 1,
            },
            cta_count=min(batch_head_count * self.key_tiles.tile_count, device.sm_count),
            tile=(shape.block_queries, shape.block_keys),
            generated=self.mods.generate_derivative_source(derivative, self.array_gradients.tiled_array),
        )

    def _launch_postprocess(self) -> None:
        self.sequence.launch(
            "attention_backward_postprocess",
            "attention/backward/postprocess.cuh",
            constants=self.constants,
            parameters=self.parameters | self.query_tiles.parameters,
            cta_count=self.dq_tile_count,
        )
