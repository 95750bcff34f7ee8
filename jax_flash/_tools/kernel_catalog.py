"""Lists the kernels that each kind of call may need, for any lengths and batch size."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_flash._attention.api import attention
from jax_flash._attention.configs import ForwardConfig
from jax_flash._attention.heuristics import get_arch_spec
from jax_flash._attention.operations import Accumulate, Forward
from jax_flash._attention.options import Inputs, Options, Outputs
from jax_flash._attention.paged.api import mla_attention, paged_attention
from jax_flash._attention.problem import Problem
from jax_flash._attention.varlen import varlen_attention
from jax_flash._core.operation import Operation
from jax_flash._core.shapes import ceil_div
from jax_flash._cuda.device import Device, Feature
from jax_flash._cuda.kernel import Kernel
from jax_flash._gemm.api import grouped_matmul
from jax_flash._gemm.heuristics import get_arch_spec as get_gemm_arch_spec
from jax_flash._gemm.operations import GroupedMatmul, WeightGradient
from jax_flash._gemm.problem import GemmConfig, GemmProblem
from jax_flash._moe.api import moe
from jax_flash._moe.operations import MoeBackward, MoeForward
from jax_flash._quantization.api import quantize
from jax_flash._tools.call_sites import CallSite, find_call_sites

Array = jax.ShapeDtypeStruct
# Maps the shape of the scores, `[B, H, T, S]`, to keyword arguments of `attention`.
FeatureOptions = Callable[[tuple[int, ...]], dict[str, Any]]

# One contraction length on each side of every threshold of `get_promotion_length`.
_LENGTHS = 4096, 2**16 + 128
# Batch sizes, KV head counts and KV lengths that select cluster decode, and then each variant of stream-K.
_DECODE_CASES = [(1, 64, 520), *((batch_size, 1, length) for batch_size in (1, 256) for length in _LENGTHS)]

FEATURES: dict[str, FeatureOptions] = {
    "plain": lambda _: {},
    "segments": lambda shape: {"segment_ids": tuple(jnp.zeros((shape[0], n), np.int32) for n in shape[2:])},
    "mask": lambda shape: {"mask": jnp.ones((shape[0], 1, *shape[2:]), bool)},
    "bias": lambda shape: {"bias": jnp.zeros((1, *shape[1:]), jnp.bfloat16)},
    "alibi": lambda shape: {"alibi_slopes": jnp.ones(shape[1], np.float32)},
    "sinks": lambda shape: {"sinks": jnp.zeros(shape[1], np.float32)},
}


def list_kernels(device: Device, function: Callable[..., Any], *arguments: Any) -> Iterator[Kernel]:
    """List the kernels of one call of `function`."""
    return _list_site_kernels(device, *find_call_sites(function, *arguments))


def _list_site_kernels(device: Device, *sites: CallSite) -> Iterator[Kernel]:
    for site in sites:
        sequences, others = site.list_launches(device)
        yield from (launch.kernel for sequence in sequences for launch in sequence.launches)
        yield from _list_site_kernels(device, *others)


def _make_vjp_function(function: Callable[..., Any]) -> Callable[..., Any]:
    def run_both_passes(*arrays: jax.Array) -> Any:
        results, pullback = jax.vjp(function, *arrays)
        return pullback(results)

    return run_both_passes


def _make_attention_call(
    head_dims: Sequence[int],
    dtype: DTypeLike,
    feature: FeatureOptions,
    q_length: int,
    kv_length: int,
    return_lse: bool = False,
    grid: tuple[int, int] = (2, 2),
) -> tuple[Any, ...]:
    """`grid` is the batch size and the KV head count."""
    batch_size, kv_head_count = grid
    score_shape = batch_size, 4 * kv_head_count, q_length, kv_length

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
        return attention(q, k, v, causal=True, return_lse=return_lse, **feature(score_shape))

    q = Array((batch_size, q_length, 4 * kv_head_count, head_dims[0]), dtype)
    return attend, q, *(Array((batch_size, kv_length, kv_head_count, dim), dtype) for dim in head_dims)


def _find_forward_site(
    attend: Callable[..., Any], *arrays: Array, training: bool
) -> tuple[CallSite, Options]:
    site = find_call_sites(_make_vjp_function(attend) if training else attend, *arrays)[0]
    assert isinstance(site.operation, Forward)
    return site, site.operation.options


def list_forward_kernels(
    device: Device,
    head_dims: Sequence[int],
    dtype: DTypeLike,
    feature: FeatureOptions,
    packed_head_counts: Sequence[int] = (1, 4),
    training: bool = False,
) -> Iterator[Kernel]:
    """List every tiling, for each of `packed_head_counts`. `head_dims` is (D, Dv)."""
    for kv_length in _LENGTHS:
        site, options = _find_forward_site(
            *_make_attention_call(head_dims, dtype, feature, 2048, kv_length), training=training
        )
        problem = Problem.from_operands(options, Inputs.unflatten(options, site.shapes)[0])
        if problem.is_fp8 and not device.has(Feature.FP8_MMA):
            problem = replace(problem, dtype=np.dtype(jnp.bfloat16))
        for tiling, count in itertools.product(
            get_arch_spec(device).list_tilings(problem), packed_head_counts
        ):
            operation = Forward(replace(options, forward_config=ForwardConfig(tiling, count, 1)))
            yield from _list_site_kernels(device, replace(site, operation=operation))


def list_split_kv_kernels(
    device: Device,
    head_dims: Sequence[int],
    dtype: DTypeLike,
    feature: FeatureOptions,
    training: bool = False,
) -> Iterator[Kernel]:
    """List the split-KV kernels that dense attention uses for few queries and many keys."""
    prefill_cases = [(q_length, 2, 2, length) for q_length in (32, 256) for length in _LENGTHS]
    for q_length, batch_size, kv_head_count, kv_length in [(1, *x) for x in _DECODE_CASES] + prefill_cases:
        grid = batch_size, kv_head_count
        call = _make_attention_call(head_dims, dtype, feature, q_length, kv_length, grid=grid)
        yield from _list_site_kernels(device, _find_forward_site(*call, training=training)[0])


def list_backward_kernels(
    device: Device, head_dims: Sequence[int], dtype: DTypeLike, feature: FeatureOptions
) -> Iterator[Kernel]:
    """The cotangent of `lse` affects only the first launch, and a single KV block only the later ones."""
    for q_length, (return_lse, kv_length) in itertools.product(
        (2048, _LENGTHS[1]), [(False, 2048), (True, 16)]
    ):
        attend, *arrays = _make_attention_call(head_dims, dtype, feature, q_length, kv_length, return_lse)
        yield from _list_site_kernels(device, find_call_sites(_make_vjp_function(attend), *arrays)[-1])


def list_compensated_kernels(device: Device, head_dim: int, dtype: DTypeLike) -> Iterator[Kernel]:
    """List the forward kernels with `compensates_pv`, which learned ALiBi slopes under a soft cap need."""

    def attend(q: jax.Array, slopes: jax.Array) -> jax.Array:
        return attention(q, q, q, softcap=2.0, alibi_slopes=slopes)

    arrays = Array((2, 4096, 8, head_dim), dtype), Array((8,), np.float32)
    return _list_site_kernels(device, find_call_sites(_make_vjp_function(attend), *arrays)[0])


def list_bias_gradient_kernels(
    device: Device, head_dim: int, dtype: DTypeLike, deterministic: bool
) -> Iterator[Kernel]:
    arrays = Array((2, 4096, 8, head_dim), dtype), Array((1, 8, 4096, 4096), dtype)
    return _list_site_kernels(
        device,
        find_call_sites(
            _make_vjp_function(lambda q, bias: attention(q, q, q, bias=bias, deterministic=deterministic)),
            *arrays,
        )[-1],
    )


def list_varlen_kernels(device: Device, head_dim: int, dtype: DTypeLike) -> Iterator[Kernel]:
    def attend(q: jax.Array) -> jax.Array:
        return varlen_attention(q, q, q, jnp.zeros(9, np.int32), causal=True)

    has_gradient = np.dtype(dtype).itemsize > 1
    return _list_site_kernels(
        device,
        *find_call_sites(
            _make_vjp_function(attend) if has_gradient else attend, Array((16384, 8, head_dim), dtype)
        ),
    )


def list_ring_kernels(
    device: Device, head_dims: Sequence[int], dtype: DTypeLike, feature: FeatureOptions
) -> Iterator[Kernel]:
    for kv_length, training in itertools.product(_LENGTHS, (False, True)):
        site, options = _find_forward_site(
            *_make_attention_call(head_dims, dtype, feature, 2048, kv_length), training=training
        )
        accumulate = Accumulate(options)
        outputs = Outputs.unflatten(options, site.results)[0].select(accumulate.state_options)
        state = (Array(x.shape, np.float32) for x in outputs.flatten())
        yield from _list_site_kernels(device, CallSite(accumulate, (*site.shapes, *state), None))


def _list_serving_kernels(device: Device, page_size: int, attend: Callable[..., Any]) -> Iterator[Kernel]:
    """Trace `attend(rows, kv_head_count, table, lengths, offsets)` for decode, prefill and mixed batches."""

    def call(q_length: int | None, kv_head_count: int, table: jax.Array, offsets: jax.Array) -> Any:
        rows = (len(table), q_length) if q_length else (8 * len(table),)
        return attend(rows, kv_head_count, table, offsets[1:], None if q_length else offsets)

    for (batch_size, kv_head_count, kv_length), q_length in itertools.product(
        _DECODE_CASES, (1, 2, 4, 1024, None)
    ):
        if kv_head_count == 1 or q_length == 1:
            shapes = (batch_size, ceil_div(kv_length, page_size)), (batch_size + 1,)
            function = functools.partial(call, q_length, kv_head_count)
            yield from list_kernels(device, function, *(Array(shape, np.int32) for shape in shapes))


def list_paged_kernels(
    device: Device,
    head_dims: Sequence[int],
    dtype: DTypeLike,
    feature: FeatureOptions,
    page_size: int,
    cache_dtype: DTypeLike | None = None,
) -> Iterator[Kernel]:
    def attend(
        rows: tuple[int, ...], kv_head_count: int, table: jax.Array, lengths: Any, offsets: Any
    ) -> Any:
        k, v = (jnp.zeros((64, page_size, kv_head_count, dim), cache_dtype or dtype) for dim in head_dims)
        q = jnp.zeros((*rows, 4 * kv_head_count, head_dims[0]), dtype)
        return paged_attention(
            q, k, v, table, lengths, cu_seqlens_q=offsets, **feature((1, q.shape[-2], 1, 1))
        )

    return _list_serving_kernels(device, page_size, attend)


def list_mla_kernels(
    device: Device, dtype: DTypeLike, page_size: int, cache_dtype: DTypeLike | None = None
) -> Iterator[Kernel]:
    def attend(rows: tuple[int, ...], _: int, table: jax.Array, lengths: Any, offsets: Any) -> Any:
        q, cache = jnp.zeros((*rows, 16, 512), dtype), jnp.zeros((64, page_size, 512), cache_dtype or dtype)
        return mla_attention(
            q, q[..., :64], cache, cache[..., :64], table, lengths, cu_seqlens_q=offsets, scale=0.1
        )

    return _list_serving_kernels(device, page_size, attend)


def _set_gemm_config(operation: Operation, config: GemmConfig) -> Operation:
    match operation:
        case GroupedMatmul() | WeightGradient():
            return replace(operation, config=config)
        case MoeForward() | MoeBackward():
            return replace(operation, options=replace(operation.options, config=config))
    return operation


def _list_kernels_per_config(
    device: Device, function: Callable[..., Any], make_arguments: Callable[[int], Sequence[Array]]
) -> Iterator[Kernel]:
    """List the kernels of `function` for every GEMM config. `make_arguments` takes a contraction length."""
    configs = get_gemm_arch_spec(device).list_configs(GemmProblem((), 1, 1, 1, 1))  # This one allows all.
    for length in _LENGTHS:
        for site, config in itertools.product(find_call_sites(function, *make_arguments(length)), configs):
            yield from _list_site_kernels(
                device, replace(site, operation=_set_gemm_config(site.operation, config))
            )


def list_gemm_kernels(
    device: Device, dtype: DTypeLike, fp8: bool = False, out_dtype: DTypeLike | None = None
) -> Iterator[Kernel]:
    """List the GEMM and its gradients, for both layouts of rhs. With `fp8`, also for quantized weights."""

    def run_gemms(lhs: jax.Array, rhs: jax.Array, group_sizes: jax.Array) -> None:
        for transpose_rhs in False, True:
            options: dict[str, Any] = {
                "group_sizes": group_sizes,
                "transpose_rhs": transpose_rhs,
                "out_dtype": out_dtype,
            }
            _make_vjp_function(functools.partial(grouped_matmul, fp8=fp8, **options))(lhs, rhs)
        _make_vjp_function(
            functools.partial(grouped_matmul, group_ids=group_sizes.repeat(len(lhs) // 4), fp8=fp8)
        )(lhs, rhs)
        for rows in (1, 128) if fp8 else ():
            grouped_matmul(lhs, quantize(rhs, (1, rows, 128)), **options)

    return _list_kernels_per_config(
        device, run_gemms, lambda n: (Array((n, n), dtype), Array((4, n, n), dtype), Array((4,), np.int32))
    )


def list_moe_kernels(device: Device, dtype: DTypeLike, activation: Any = "silu") -> Iterator[Kernel]:
    def run_layer(x: jax.Array, w_in: jax.Array, w_out: jax.Array) -> jax.Array:
        ids = jnp.zeros((len(x), 2), np.int32)
        return moe(x, w_in, w_out, ids, jnp.ones(ids.shape), activation=activation)

    return _list_kernels_per_config(
        device,
        lambda *arrays: (run_layer(*arrays), _make_vjp_function(run_layer)(*arrays)),
        lambda n: [Array(shape, dtype) for shape in ((n, n), (4, n, 2 * n), (4, n, n))],
    )
