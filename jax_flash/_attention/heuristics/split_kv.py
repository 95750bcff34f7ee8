"""Selects the tiles of the split-KV kernels: decode, prefill and MLA."""

from dataclasses import dataclass, replace

import numpy as np

from jax_flash._attention.configs import SUBTILE_ROWS, ForwardTiling
from jax_flash._attention.heuristics import get_arch_spec
from jax_flash._attention.problem import Problem, get_swizzled_row_bytes, list_divisors
from jax_flash._core.promotion import get_promotion_length
from jax_flash._core.shapes import ceil_div
from jax_flash._cuda.device import Device, Feature

_DECODE_ROW_COUNT = 16  # the M of one `mma.sync`
_MAX_DECODE_WARPS_PER_SM = 8  # at 255 registers per thread
_SATURATING_BYTES_PER_SM = 128 * 1024  # This much buffered K and V saturates memory bandwidth.
_DECODE_OVERHEAD_BYTES = 24 * 1024  # A partition's prologue and epilogue cost as much as reading this.
_DECODE_RESERVED_BYTES, _STMATRIX_BYTES_PER_WARP = 1024, 512

_MAX_CLUSTER_SIZE, _MAX_CLUSTER_WARP_COUNT, _MAX_CLUSTER_CTAS_PER_SM = 8, 4, 1.8
_BYTES_PER_NANOSECOND_PER_SM = 24  # one SM's part of the memory bandwidth
_MAX_BYTES_PER_NANOSECOND_PER_CTA = 40  # what a CTA reads while memory is not saturated
_CLUSTER_SLOWDOWN = 1.05  # relative to stream-K, when both saturate memory
_STREAM_K_OVERHEAD_NANOSECONDS = 7000  # the launches before and after the decode kernel

_GATHER_REGISTER_COUNT = 24  # what each consumer thread gives up to producers that use `cp.async`
_CP_ASYNC_SLOWDOWN, _PAGED_TMA_SLOWDOWN = 1.5, 1.1  # relative to the dense forward kernel
_PREFILL_OVERHEAD_BLOCKS = 4
_SUFFICIENT_SUBTILE_ROWS = 60  # From this many used rows on, more packed heads beat a fuller subtile.

_MLA_OVERHEAD_KEYS = 320
_MAX_MLA_DECODE_ROWS = 512

_MIN_SPLIT_KEYS = 2048  # the shortest dense tile that gains from splitting


@dataclass(frozen=True)
class SchedulerConfig:
    """How one split-KV kernel divides its sequences. scheduler_metadata.cuh defines the terms."""

    packed_head_count: int
    tile_row_count: int
    block_keys: int
    worker_count: int  # warps for the decode kernel, and CTAs for the others
    overhead_key_count: int  # the cost of a work tile's prologue and epilogue
    nanoseconds_per_key: float = 0.0  # for one prefill tile
    max_decode_q_length: int = 1
    workers_per_cta: int = 1


def _get_decode_head_count(problem: Problem) -> int:
    return max(count for count in list_divisors(problem.gqa_group_size) if count <= _DECODE_ROW_COUNT)


def _get_max_key_count(problem: Problem) -> int:
    return min(problem.diagonals.max_diagonal - problem.diagonals.min_diagonal + 1, problem.kv_length)


def is_decode_shape(problem: Problem) -> bool:
    return problem.q_length * _get_decode_head_count(problem) <= _DECODE_ROW_COUNT


def is_mla_decode_shape(problem: Problem) -> bool:
    return problem.q_length * problem.head_count <= _MAX_MLA_DECODE_ROWS


def should_split_kv(problem: Problem, device: Device) -> bool:
    """Return whether the dense kernel's tiles would be mostly empty, or would leave most SMs idle."""
    key_count = _get_max_key_count(problem)
    if is_decode_shape(problem):
        return key_count > _MIN_SPLIT_KEYS // 4
    tiles_per_kv_head = ceil_div(problem.q_length * problem.gqa_group_size, 2 * SUBTILE_ROWS)
    tile_count = problem.batch_size * problem.kv_head_count * tiles_per_kv_head
    return key_count >= max(_MIN_SPLIT_KEYS, 4 * problem.q_length) and 2 * tile_count <= device.sm_count


def select_decode_config(
    problem: Problem, device: Device, cache_dtype: np.dtype, converts_kv: bool
) -> SchedulerConfig:
    """Select the decode kernel's warp count and KV block size.

    Few warps with long blocks leave fewer splits to combine. More warps hide the latency of mods, and of
    the FP8 upcast or RoPE that `converts_kv` indicates.
    """
    is_memory_bound = not (converts_kv or problem.has_mods)
    key_bytes = get_swizzled_row_bytes(problem.head_dim) + get_swizzled_row_bytes(problem.value_dim)
    block_keys = 32 if key_bytes <= (512 if is_memory_bound else 256) else 16
    stage_bytes = 2 * block_keys * key_bytes
    warp_bytes = stage_bytes + (_STMATRIX_BYTES_PER_WARP if device.has(Feature.STMATRIX) else 0)
    warp_count = min((device.smem_bytes - _DECODE_RESERVED_BYTES) // warp_bytes, _MAX_DECODE_WARPS_PER_SM)
    if is_memory_bound:
        warp_count = min(warp_count, _SATURATING_BYTES_PER_SM // stage_bytes)
    head_count = _get_decode_head_count(problem)
    return SchedulerConfig(
        head_count,
        _DECODE_ROW_COUNT,
        block_keys,
        warp_count * device.sm_count,
        _DECODE_OVERHEAD_BYTES // ((problem.head_dim + problem.value_dim) * cache_dtype.itemsize),
        max_decode_q_length=_DECODE_ROW_COUNT // head_count,
        workers_per_cta=warp_count,
    )


def select_decode_cluster(problem: Problem, device: Device, converts_kv: bool) -> tuple[SchedulerConfig, int]:
    """Return the config and cluster size for cluster_decode.cuh. The size is 0 if stream-K may be faster.

    The size is fixed before the lengths are known. It has to be fast enough in the worst case, in which a
    sequence of the maximum length runs alone.
    """
    # Two CTAs fit in an SM, so that all clusters are resident however the SMs are grouped.
    config = select_decode_config(problem, device, problem.dtype, converts_kv=True)
    config = replace(
        config, workers_per_cta=min(ceil_div(config.workers_per_cta, 2), _MAX_CLUSTER_WARP_COUNT)
    )
    key_count, group_count = _get_max_key_count(problem), problem.head_count // config.packed_head_count
    cluster_count = problem.batch_size * group_count
    max_cta_count = int(_MAX_CLUSTER_CTAS_PER_SM * device.sm_count)
    if cluster_count > max_cta_count:  # Later waves would each pay the latency of a prologue and a merge.
        return config, 0
    max_size = min(
        _MAX_CLUSTER_SIZE if device.has(Feature.CLUSTERS) else 1,
        max_cta_count // cluster_count,
        ceil_div(key_count, config.block_keys * config.workers_per_cta),
    )
    size = 2 ** (max(max_size, 1).bit_length() - 1)

    # Mods and conversions make a warp latency-bound, which halves its bandwidth.
    cta_bandwidth = _MAX_BYTES_PER_NANOSECOND_PER_CTA / (2 if converts_kv or problem.has_mods else 1)
    cta_bytes = key_count * (problem.head_dim + problem.value_dim) * problem.dtype.itemsize / size
    memory_nanoseconds = group_count * size * cta_bytes / (_BYTES_PER_NANOSECOND_PER_SM * device.sm_count)
    delay = max(cta_bytes / cta_bandwidth, _CLUSTER_SLOWDOWN * memory_nanoseconds) - memory_nanoseconds
    needs_promotion = get_promotion_length(key_count // size, problem.dtype, training=problem.training) > 0
    return config, size if delay <= _STREAM_K_OVERHEAD_NANOSECONDS and not needs_promotion else 0


def select_prefill_config(
    problem: Problem, device: Device, uses_cp_async: bool
) -> tuple[SchedulerConfig, ForwardTiling]:
    """Select the prefill tile shape and GQA packing.

    The choice ignores batch size and sequence lengths, which keeps `deterministic=True` batch-invariant.
    `uses_cp_async` is True when pages cannot be loaded by TMA; the producer then needs more registers.
    """
    spec = get_arch_spec(device)
    problem = replace(
        problem,
        relative_term_count=0,
        dense_bias_dtype=None,
        has_heavy_mods=problem.has_mods,
        has_only_a_mask=False,
        reserved_register_count=_GATHER_REGISTER_COUNT if uses_cp_async else 0,
    )

    def estimate_nanoseconds_per_key(tiling: ForwardTiling) -> float:
        slowdown = _CP_ASYNC_SLOWDOWN if uses_cp_async else _PAGED_TMA_SLOWDOWN
        return spec.estimate_iteration_nanoseconds(problem, tiling) / tiling.block_keys * slowdown

    def count_used_rows(head_count: int) -> int:
        return SUBTILE_ROWS // head_count * head_count

    tiling = min(
        spec.list_prefill_tilings(problem, uses_cp_async),
        key=lambda x: estimate_nanoseconds_per_key(x) / x.subtile_count / spec.get_ctas_per_sm(problem, x),
    )
    head_count = max(
        (count for count in list_divisors(problem.gqa_group_size) if count <= SUBTILE_ROWS),
        key=lambda count: (min(count_used_rows(count), _SUFFICIENT_SUBTILE_ROWS), count),
    )
    config = SchedulerConfig(
        head_count,
        tiling.subtile_count * count_used_rows(head_count),
        tiling.block_keys,
        spec.get_ctas_per_sm(problem, tiling) * device.sm_count,
        _PREFILL_OVERHEAD_BLOCKS * tiling.block_keys,
        estimate_nanoseconds_per_key(tiling),
    )
    return config, tiling


def select_mla_config(problem: Problem, device: Device) -> SchedulerConfig:
    return SchedulerConfig(
        problem.head_count,
        *get_arch_spec(device).get_mla_tile_shape(problem),
        device.sm_count,
        _MLA_OVERHEAD_KEYS,
        max_decode_q_length=problem.q_length,
    )
