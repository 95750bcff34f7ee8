"""The launch sequence of split-KV attention: `prepare_scheduler.cuh`, attention kernels, `combine.cuh`."""

import math
from dataclasses import replace

import numpy as np

from jax_flash._attention.dense import forward
from jax_flash._attention.heuristics.split_kv import SchedulerConfig
from jax_flash._attention.options import Outputs
from jax_flash._attention.split_kv.call import SplitKvCall
from jax_flash._core.shapes import ceil_div
from jax_flash._cuda.device import Feature
from jax_flash._cuda.kernel import Constant
from jax_flash._cuda.parameters import (
    Parameter,
)

_SEQUENCE_INFO_WORDS = 16  # sizeof(SequenceInfo) / 4
_FIXED_SPLIT_CAPACITY = 32  # the partial results per sequence, over all its tokens, with `deterministic`
_MAX_WORK_TILES_PER_WORKER = 6  # It bounds the partial-result workspace of prefill.
_OVERLAPPED_DECODE_WAVE_COUNT = 2
_COMBINE_WARP_COUNT, _COMBINE_CTAS_PER_SM = 8, 4
_MAX_ROW_WARPS_PER_SM = 4  # Up to this, the combine kernel reads several splits in parallel.
_BYTES_PER_NANOSECOND_PER_SM = 60  # memory throughput while few SMs read


class Scheduler:
    """Allocates the workspace, and launches the kernel that writes the scheduler metadata.

    `decode` or `prefill` is None if no sequence can need that kernel.
    """

    def __init__(
        self, call: SplitKvCall, decode: SchedulerConfig | None, prefill: SchedulerConfig | None
    ) -> None:
        self.call, self.decode, self.prefill = call, decode, prefill
        self.problem, self.sequence, self.is_varlen = call.problem, call.sequence, call.is_varlen
        self.token_count = math.prod(call.outputs.out.shape[:-2])
        self.overlaps_prefill_and_decode = prefill is not None and self.sequence.device.has(Feature.PDL)
        self.wave_count = _OVERLAPPED_DECODE_WAVE_COUNT if self.overlaps_prefill_and_decode else 1
        self.fixed_split_capacity = _FIXED_SPLIT_CAPACITY if call.is_batch_invariant else 0

        problem, sequence = self.problem, self.sequence
        self.partial_token_count = max(self._count_partial_tokens(), 1)
        partial_outputs = forward.allocate_outputs(
            sequence,
            replace(call.options, training=False),
            (self.partial_token_count, problem.head_count),
            problem.value_dim,
            np.dtype(np.float32),
        )
        self.partial_parameters = forward.make_output_parameters(partial_outputs, "partial_")
        self.metadata_parameters: dict[str, Parameter] = {
            "sequence_infos": sequence.allocate((problem.batch_size, _SEQUENCE_INFO_WORDS), np.int32),
            "prefix_sums": sequence.allocate((3, problem.batch_size + 1), np.int32),
            "scheduler_state": sequence.allocate((4,), np.int32),
            "batch_size": problem.batch_size,
        }
        self._launch_prepare()

    def _count_head_groups(self, config: SchedulerConfig) -> int:
        """Return the work tiles that read the same keys: head groups, times query tiles for decode."""
        row_count = config.max_decode_q_length * config.packed_head_count
        tile_count = ceil_div(row_count, config.tile_row_count) if config is self.decode else 1
        return self.problem.head_count // config.packed_head_count * tile_count

    def _make_tile_parameters(self, config: SchedulerConfig) -> dict[str, Parameter]:
        return {
            "packed_head_count": config.packed_head_count,
            "tile_row_count": config.tile_row_count,
            "head_group_count": self._count_head_groups(config),
        }

    def _count_kv_partitions(self, config: SchedulerConfig) -> int:
        useful_count = self.problem.batch_size * (
            1 + ceil_div(self.problem.kv_length, config.overhead_key_count)
        )
        return (
            max(min(config.worker_count // self._count_head_groups(config), useful_count), 1)
            * self.wave_count
        )

    def _get_max_tile_count(self, config: SchedulerConfig) -> int:
        """Return an upper bound on the query tiles of one head group."""
        problem, head_count = self.problem, config.packed_head_count
        if self.is_varlen:
            return self.token_count * head_count // config.tile_row_count + min(
                problem.batch_size, self.token_count
            )
        return problem.batch_size * ceil_div(problem.q_length * head_count, config.tile_row_count)

    def _get_partial_tile_capacity(self, config: SchedulerConfig) -> int:
        if self.fixed_split_capacity:
            return 0
        max_split_count = ceil_div(2 * self.problem.kv_length, config.overhead_key_count)
        limit = _MAX_WORK_TILES_PER_WORKER * config.worker_count // self._count_head_groups(config)
        return min(limit, self._get_max_tile_count(config) * max_split_count)

    def _count_partial_tokens(self) -> int:
        problem, count = self.problem, 0
        if self.decode and self.fixed_split_capacity:
            count += self.fixed_split_capacity * min(problem.batch_size, self.token_count)
        elif self.decode:  # A partition can both start and end inside a sequence.
            q_length = min(self.decode.max_decode_q_length, problem.q_length)
            count += 2 * self._count_kv_partitions(self.decode) * q_length
        if config := self.prefill:
            row_count = min(config.tile_row_count, problem.q_length * config.packed_head_count)
            count += ceil_div(self._get_partial_tile_capacity(config) * row_count, config.packed_head_count)
        return count

    def _launch_prepare(self) -> None:
        problem, unused = self.problem, SchedulerConfig(self.problem.head_count, 1, 1, 1, 1)
        decode, prefill = self.decode or unused, self.prefill or unused
        # The sum of all costs must fit in 32 bits.
        log2_keys_per_unit = max(4, (problem.batch_size * problem.kv_length).bit_length() - 29)
        key_bytes = (problem.head_dim + problem.value_dim) * self.call.inputs.k.dtype.itemsize
        unit_bytes = 2**log2_keys_per_unit * self._count_head_groups(decode) * key_bytes
        unit_nanoseconds = unit_bytes / _BYTES_PER_NANOSECOND_PER_SM * (self.fixed_split_capacity or 1)
        self.sequence.launch(
            "split_kv_prepare",
            "attention/split_kv/prepare_scheduler.cuh",
            constants={
                "has_decode": bool(self.decode),
                "has_prefill": bool(self.prefill),
                "is_varlen": self.is_varlen,
                "fixed_split_capacity": self.fixed_split_capacity,
            },
            parameters={
                **self.metadata_parameters,
                **self.call.make_sequence_parameters(),
                "max_decode_q_length": decode.max_decode_q_length,
                "wave_count": self.wave_count,
                "partition_count": self._count_kv_partitions(decode),
                "log2_keys_per_cost_unit": log2_keys_per_unit,
                "overhead_cost": ceil_div(decode.overhead_key_count, 2**log2_keys_per_unit),
                **self._make_tile_parameters(prefill),
                "worker_count": prefill.worker_count,
                "overhead_key_count": prefill.overhead_key_count,
                "partial_tile_capacity": self._get_partial_tile_capacity(prefill),
                "prefill_nanoseconds_per_key": self._count_head_groups(prefill) * prefill.nanoseconds_per_key,
                "decode_nanoseconds_per_cost_unit": unit_nanoseconds
                if self.overlaps_prefill_and_decode
                else 0.0,
            },
            cta_count=1,
            has_manual_pdl_wait=True,
        )

    def _count_ctas(self, config: SchedulerConfig) -> int:
        if config is self.decode:
            max_work_count = self._count_kv_partitions(config)
        else:
            max_work_count = self._get_max_tile_count(config) + self._get_partial_tile_capacity(config)
        worker_count = min(config.worker_count, max_work_count * self._count_head_groups(config))
        return ceil_div(worker_count, config.workers_per_cta)

    def count_static_work(self, config: SchedulerConfig) -> int:
        """Return the decode kernel's `static_work_count`, which is 0 if only some of its CTAs can start."""
        return 0 if self.overlaps_prefill_and_decode else self._count_ctas(config) * config.workers_per_cta

    def launch_attention(
        self,
        name: str,
        header: str,
        config: SchedulerConfig,
        constants: dict[str, Constant],
        parameters: dict[str, Parameter],
    ) -> None:
        """Launch a kernel that processes the scheduled work. `config` is `self.decode` or `self.prefill`."""
        parameters = parameters | self.partial_parameters | self.metadata_parameters
        self.call.launch_attention(
            name,
            header,
            config,
            constants | {"is_single_launch": False},
            parameters | self._make_tile_parameters(config),
            cta_count=self._count_ctas(config),
        )

    def launch_combine(self) -> Outputs:
        """Launch the last kernel, emit the custom call, and return its results."""
        problem, sm_count = self.problem, self.sequence.device.sm_count
        row_count = min(self.token_count, self.partial_token_count) * problem.head_count
        row_warp_count = row_count * ceil_div(problem.value_dim, 128)
        # With few rows, each has many splits, so a warp reads fewer columns of several splits at once.
        has_few_rows = row_warp_count <= _MAX_ROW_WARPS_PER_SM * sm_count
        parallel_split_count = 8 if has_few_rows and not self.fixed_split_capacity else 1
        warp_count = max(parallel_split_count * row_warp_count, problem.batch_size)
        self.sequence.launch(
            "split_kv_combine",
            "attention/split_kv/combine.cuh",
            constants=self.call.output_constants | {"parallel_split_count": parallel_split_count},
            parameters={
                **self.call.output_parameters,
                **self.partial_parameters,
                **self.metadata_parameters,
                "q_length": problem.q_length,
                "varlen_token_count": self.token_count if self.is_varlen else 0,
                "sequence_count": problem.batch_shape[-1],
            },
            cta_count=min(ceil_div(warp_count, _COMBINE_WARP_COUNT), _COMBINE_CTAS_PER_SM * sm_count),
            has_manual_pdl_wait=True,
        )
        return forward.call_sequence(self.sequence, self.call.outputs)
