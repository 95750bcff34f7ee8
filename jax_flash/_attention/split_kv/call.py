"""The operands and results of one split-KV call, and the parameters that its kernels share."""

import math
from dataclasses import replace

import jax

from jax_flash._attention.dense import forward
from jax_flash._attention.heuristics.split_kv import SchedulerConfig
from jax_flash._attention.mods.codegen import KernelMods
from jax_flash._attention.options import Inputs, Options
from jax_flash._attention.problem import Problem
from jax_flash._attention.split_kv.page_metadata import PageMetadata
from jax_flash._core.shapes import ceil_div
from jax_flash._cuda.device import Device
from jax_flash._cuda.kernel import Constant
from jax_flash._cuda.launch import LaunchSequence
from jax_flash._cuda.parameters import (
    Parameter,
    make_batch_strides,
    make_batched_parameters,
)


def _make_paged_problem(
    options: Options, inputs: Inputs[jax.Array], page_metadata: PageMetadata[jax.Array] | None
) -> Problem:
    problem = Problem.from_operands(options, inputs, *page_metadata or ())
    if page_metadata is None:
        return problem
    if math.prod(inputs.k.shape[:-2]) >= 2**31 or math.prod(inputs.v.shape[:-2]) >= 2**31:
        raise ValueError(
            f"A KV cache must hold fewer than 2^31 tokens over all layers, but k_pages is {inputs.k.shape}."
        )
    sequence_count, page_count = page_metadata.page_table.shape[-2:]
    batch_shape = *problem.batch_shape[:-1], sequence_count
    return replace(problem, batch_shape=batch_shape, kv_length=page_count * problem.kv_length)


def compute_fast_divisor(page_size: int) -> dict[str, Parameter]:
    """Return the parameters of `get_page_index` in paged_kv.cuh, which is exact for keys below 2^29."""
    shift = (page_size - 1).bit_length()
    return {"page_reciprocal": ceil_div(2 ** (30 + shift), page_size), "page_shift": shift}


class SplitKvCall:
    """`others` are further operands. Without `page_metadata`, k and v are dense arrays."""

    def __init__(
        self,
        device: Device,
        options: Options,
        inputs: Inputs[jax.Array],
        page_metadata: PageMetadata[jax.Array] | None,
        *others: jax.Array,
        is_varlen: bool,
    ) -> None:
        self.options, self.is_varlen = options, is_varlen
        self.problem = problem = _make_paged_problem(options, inputs, page_metadata)
        self.is_batch_invariant = options.deterministic and page_metadata is not None
        self.sequence = LaunchSequence(device, *inputs.flatten(), *page_metadata or (), *others)
        self.inputs, rest = Inputs.unflatten(options, self.sequence.operands)
        self.pages, self.others = PageMetadata(*rest[:4]) if page_metadata else None, rest[4:]
        self.mods = KernelMods(problem, options, self.inputs.arrays)

        batch_row_count = 1 if is_varlen else problem.batch_shape[-1]
        row_shape = *problem.batch_shape[:-1], batch_row_count, problem.q_length, problem.head_count
        self.outputs = forward.allocate_outputs(
            self.sequence, options, row_shape, problem.value_dim, problem.dtype
        )
        self.output_constants = forward.make_output_constants(problem, options)
        self.output_parameters: dict[str, Parameter] = {
            **forward.make_output_parameters(self.outputs),
            "head_count": problem.head_count,
            **make_batched_parameters(problem.batch_shape, sinks=self.inputs.sinks),
        }

    def make_sequence_parameters(self) -> dict[str, Parameter]:
        """Return the parameters that locate each sequence in the operands."""
        problem, pages, (q, k, v, mask_bounds) = self.problem, self.pages, self.inputs[:4]
        vmap_rank = len(problem.batch_shape) - 1
        tokens_per_cache = math.prod(k.shape[vmap_rank:-2]) if pages else k.shape[-3]
        tokens_per_layer = math.prod(k.shape[-4:-2]) if pages else 0
        per_sequence = {name: getattr(pages, name, None) for name in ("kv_lengths", "query_starts", "layer")}
        if pages:  # A cache's first axis is its layers, and all sequences share it.
            k, v = (replace(x, shape=(*x.shape[:vmap_rank], 1)) for x in (k, v))
        return {
            **make_batched_parameters(problem.batch_shape, mask_bounds=mask_bounds, **per_sequence),
            **make_batch_strides(problem.batch_shape, q=q, out=self.outputs.out, k=k, v=v),
            "q_length": problem.q_length,
            "sequence_count": problem.batch_shape[-1],
            "cache_token_count": tokens_per_cache,
            "tokens_per_layer": tokens_per_layer,
        }

    def launch_attention(
        self,
        name: str,
        header: str,
        config: SchedulerConfig,
        constants: dict[str, Constant],
        parameters: dict[str, Parameter],
        cta_count: int,
        cluster_size: int = 1,
    ) -> None:
        """Launch a decode, prefill or MLA kernel, adding the constants and parameters that they share."""
        problem, pages, k, v = self.problem, self.pages, self.inputs.k, self.inputs.v
        self.sequence.launch(
            name,
            header,
            constants={
                **self.output_constants,
                "promotion_length": problem.promotion_length,
                **self.mods.constants,
                **constants,
                "block_keys": config.block_keys,
            },
            parameters={
                "k": k,
                "v": v,
                **forward.make_scale_parameters(problem, self.inputs),
                **make_batched_parameters(
                    problem.batch_shape, page_table=pages.page_table if pages else None
                ),
                "max_page_count": pages.page_table.shape[-1] if pages else 1,
                "page_count": k.shape[-4],
                "page_size": k.shape[-3],
                **compute_fast_divisor(k.shape[-3]),
                "kv_head_count": problem.kv_head_count,
                "gqa_group_size": problem.gqa_group_size,
                **self.output_parameters,
                **self.mods.parameters,
                **parameters,
            },
            cta_count=cta_count,
            cluster_size=cluster_size,
            tile=(ceil_div(config.tile_row_count, config.packed_head_count), config.block_keys),
            generated=self.mods.generate_source(),
            has_manual_pdl_wait=True,
        )
