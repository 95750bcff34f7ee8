"""Launches the decode, prefill and MLA kernels of `attention/split_kv`."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_flash._attention.configs import SUBTILE_ROWS, ForwardTiling
from jax_flash._attention.dense.forward import call_sequence, make_mainloop_constants
from jax_flash._attention.heuristics import split_kv as heuristics
from jax_flash._attention.heuristics.split_kv import SchedulerConfig
from jax_flash._attention.options import Inputs, Options, Outputs
from jax_flash._attention.rope import Rope, compute_rope_frequencies
from jax_flash._attention.split_kv.call import SplitKvCall
from jax_flash._attention.split_kv.page_metadata import PageMetadata
from jax_flash._attention.split_kv.scheduler import Scheduler
from jax_flash._core.shapes import pad_for_tma, pad_to_multiple
from jax_flash._cuda.device import Device, Feature
from jax_flash._cuda.kernel import Constant
from jax_flash._cuda.parameters import Parameter, make_matrix_tensor_map, make_sequence_tensor_map

_MIN_TMA_BOX_KEYS = 8
_CP_ASYNC_PRODUCER_REGISTER_COUNT = 72


@dataclass(frozen=True)
class _KvLoadConfig:
    """How the kernels load K and V."""

    page_size: int | None  # None for dense keys
    cache_dtype: np.dtype
    rope: Rope | None
    rope_dim: int
    has_tma: bool

    @classmethod
    def from_inputs(
        cls, device: Device, inputs: Inputs[jax.Array], is_paged: bool, rope: Rope | None = None
    ) -> "_KvLoadConfig":
        page_size, rope_dim = inputs.k.shape[-3] if is_paged else None, inputs.k.shape[-1] if rope else 0
        return cls(page_size, inputs.k.dtype, rope, rope_dim, device.has(Feature.TMA))

    @property
    def converts_kv(self) -> bool:
        return self.cache_dtype.itemsize == 1 or self.rope is not None

    def get_tma_box_keys(self, max_keys: int) -> int:
        """Return the keys per TMA box, a divisor of `max_keys`, or 0 if K and V need `cp.async`."""
        keys = math.gcd(self.page_size or max_keys, max_keys)
        return keys if self.has_tma and not self.converts_kv and keys >= _MIN_TMA_BOX_KEYS else 0

    def make_constants(self, **others: Constant) -> dict[str, Constant]:
        return {
            "stored": self.cache_dtype,
            "paged": bool(self.page_size),
            "rope_dim": self.rope_dim,
            "interleaved": bool(self.rope and self.rope.interleaved),
            **others,
        }

    def make_parameters(self, **others: Parameter) -> dict[str, Parameter]:
        frequencies = compute_rope_frequencies(self.rope, self.rope_dim).tolist() if self.rope else [0]
        return {"rope_frequencies": tuple(frequencies), **others}


def _make_kv_tensor_maps(scheduler: Scheduler, box_keys: int) -> dict[str, Parameter]:
    caches = {"k_map": scheduler.call.inputs.k, "v_map": scheduler.call.inputs.v}
    return {
        name: make_sequence_tensor_map(x, box_heads=1, box_tokens=box_keys or 1) for name, x in caches.items()
    }


def _launch_prefill(
    scheduler: Scheduler,
    options: Options,
    kv_load: _KvLoadConfig,
    config: SchedulerConfig,
    tiling: ForwardTiling,
) -> None:
    device, head_count = scheduler.sequence.device, config.packed_head_count
    tokens_per_subtile, box_keys = (
        SUBTILE_ROWS // head_count,
        kv_load.get_tma_box_keys(tiling.block_keys // 2),
    )
    tma_register_count = 32 if tiling.warpgroup_count == 3 else 40
    scheduler.launch_attention(
        "split_kv_prefill",
        f"attention/split_kv/{device.backend_name}_prefill.cuh",
        config,
        kv_load.make_constants(
            tma_box_keys=box_keys,
            producer_register_count=tma_register_count if box_keys else _CP_ASYNC_PRODUCER_REGISTER_COUNT,
            **make_mainloop_constants(
                device, scheduler.problem, options, tiling, head_count, merges_state=False
            ),
        ),
        kv_load.make_parameters(
            q=make_sequence_tensor_map(
                scheduler.call.inputs.q, box_heads=head_count, box_tokens=tokens_per_subtile
            ),
            tokens_per_subtile=tokens_per_subtile,
            **_make_kv_tensor_maps(scheduler, box_keys),
        ),
    )


def _upcast_fp8_queries(inputs: Inputs[jax.Array]) -> Inputs[jax.Array]:
    """The kernels need 16-bit queries, and one scale for all heads of a GQA group."""
    if inputs.q.dtype.itemsize > 1:
        return inputs
    q, scale = inputs.q.astype(inputs.scale.dtype), inputs.scale
    if scale.shape[-1] > inputs.k.shape[-2]:
        q, scale = q * scale[..., None, :, None], jnp.ones_like(scale[..., :1])
    return inputs._replace(q=q.astype(jnp.bfloat16), scale=scale)


def _launch_cluster_decode(
    call: SplitKvCall, kv_load: _KvLoadConfig, config: SchedulerConfig, cluster_size: int
) -> Outputs:
    head_group_count = call.problem.head_count // config.packed_head_count
    call.launch_attention(
        "cluster_decode",
        "attention/split_kv/cluster_decode.cuh",
        config,
        kv_load.make_constants(
            head_dim=call.problem.head_dim,
            warp_count=config.workers_per_cta,
            is_single_launch=True,
            promotion_length=0,
        ),
        kv_load.make_parameters(
            q=call.inputs.q,
            cluster_size=cluster_size,
            packed_head_count=config.packed_head_count,
            head_group_count=head_group_count,
            **call.make_sequence_parameters(),
        ),
        cta_count=call.problem.batch_size * head_group_count * cluster_size,
        cluster_size=cluster_size,
    )
    return call_sequence(call.sequence, call.outputs)


def launch_split_kv_attention(
    device: Device,
    options: Options,
    inputs: Inputs[jax.Array],
    page_metadata: PageMetadata[jax.Array] | None = None,
    is_varlen: bool = False,
    rope: Rope | None = None,
) -> Outputs:
    """Launch decode, prefill or both. Without `page_metadata`, k and v are dense arrays."""
    kv_load = _KvLoadConfig.from_inputs(device, inputs, page_metadata is not None, rope)
    value_dim, inputs = inputs.v.shape[-1], _upcast_fp8_queries(inputs)
    q = pad_to_multiple(inputs.q, 16 // kv_load.cache_dtype.itemsize, -1)
    inputs = inputs._replace(q=q, k=pad_for_tma(inputs.k), v=pad_for_tma(inputs.v))
    call = SplitKvCall(device, options, inputs, page_metadata, is_varlen=is_varlen)
    problem, is_decode = call.problem, heuristics.is_decode_shape(call.problem)
    if is_decode and not is_varlen and not call.is_batch_invariant:
        config, cluster_size = heuristics.select_decode_cluster(problem, device, kv_load.converts_kv)
        if cluster_size:
            return _launch_cluster_decode(call, kv_load, config, cluster_size).map_out(
                lambda x: x[..., :value_dim]
            )
    decode = heuristics.select_decode_config(problem, device, kv_load.cache_dtype, kv_load.converts_kv)
    prefill, tiling = heuristics.select_prefill_config(problem, device, not kv_load.get_tma_box_keys(64))
    scheduler = Scheduler(call, decode if is_decode or is_varlen else None, None if is_decode else prefill)
    if scheduler.prefill:
        _launch_prefill(scheduler, options, kv_load, prefill, tiling)
    if scheduler.decode:
        scheduler.launch_attention(
            "split_kv_decode",
            "attention/split_kv/decode.cuh",
            decode,
            kv_load.make_constants(head_dim=problem.head_dim, warp_count=decode.workers_per_cta),
            kv_load.make_parameters(
                q=scheduler.call.inputs.q, static_work_count=scheduler.count_static_work(decode)
            ),
        )
    return scheduler.launch_combine().map_out(lambda x: x[..., :value_dim])


def launch_mla(
    device: Device,
    options: Options,
    inputs: Inputs[jax.Array],
    page_metadata: PageMetadata[jax.Array],
    is_varlen: bool,
    q_rope: jax.Array,
) -> Outputs:
    # One index addresses both parts of a query, so both need all vmap axes.
    row_shape = np.broadcast_shapes(inputs.q.shape[:-1], q_rope.shape[:-1])
    q, q_rope = (jnp.broadcast_to(x, (*row_shape, x.shape[-1])) for x in (inputs.q, q_rope))
    inputs, kv_load = inputs._replace(q=q), _KvLoadConfig.from_inputs(device, inputs, is_paged=True)
    call = SplitKvCall(device, options, inputs, page_metadata, q_rope, is_varlen=is_varlen)
    problem = call.problem
    config, box_keys = heuristics.select_mla_config(problem, device), kv_load.get_tma_box_keys(64)
    uses_stream_k = not is_varlen and heuristics.is_mla_decode_shape(problem)
    scheduler = Scheduler(call, config if uses_stream_k else None, None if uses_stream_k else config)
    q_map, q_rope_map = (
        make_matrix_tensor_map(x, box_rows=64) for x in (scheduler.call.inputs.q, *call.others)
    )
    scheduler.launch_attention(
        "split_kv_mla",
        f"attention/split_kv/{device.backend_name}_mla.cuh",
        config,
        kv_load.make_constants(
            mla_rope_dim=q_rope.shape[-1],
            tma_box_keys=box_keys,
            uses_stream_k=uses_stream_k,
            tile_rows=config.tile_row_count,
        ),
        kv_load.make_parameters(q=q_map, q_rope=q_rope_map, **_make_kv_tensor_maps(scheduler, box_keys)),
    )
    return scheduler.launch_combine()
