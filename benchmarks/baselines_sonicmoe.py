"""The SonicMoE baselines, with the layouts that its own benchmarks use."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import torch

from benchmarks.implementation import Implementation, Inputs
from benchmarks.torch_runner import TorchImplementation, register_if_installed
from benchmarks.workload_types import Moe


@contextlib.contextmanager
def shorten_quack_autotuning() -> Iterator[None]:
    """Search only the tiles of SonicMoE's main branch, and time each for 25 ms instead of 500."""
    from quack.autotuner import Autotuner
    from quack.cache import async_compile

    prune_configs, bench = Autotuner.prune_configs, Autotuner._bench

    def is_searched(config: Any) -> bool:
        config = config.kwargs["config"]
        return config.tile_m != 192 and config.tile_n not in (208, 224)

    def bench_without_rotation(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._l2_cold_arg_sets = None  # selects triton.testing.do_bench, which clears the L2 cache instead
        return bench(self, *args, **kwargs)

    Autotuner.prune_configs = lambda self, kwargs: list(filter(is_searched, prune_configs(self, kwargs)))
    Autotuner._bench = bench_without_rotation
    try:
        yield
    finally:
        Autotuner.prune_configs, Autotuner._bench = prune_configs, bench
        if async_compile._shared_executor:  # A worker's os._exit would leave them running.
            async_compile._shared_executor.shutdown(cancel_futures=True)
            async_compile._shared_executor = None


@register_if_installed(Moe, "torch:sonicmoe", "sonicmoe")
def _(workload: Moe) -> Implementation:
    """The body of `moe_TC_softmax_topk_layer` after its router, with its interleaved, K-major weights."""
    from sonicmoe.enums import ActivationType
    from sonicmoe.functional import TC_topk_router_metadata_triton, _DownProjection, _UpProjection

    E, D, F, row_count = workload.experts, workload.dim, workload.hidden, workload.tokens * workload.top_k

    def arrange(x: Inputs) -> Inputs:
        w_in = x["w_in"].view(E, D, 2, F).permute(0, 3, 2, 1).reshape(E, 2 * F, D).contiguous()
        return x | {"w_in": w_in.permute(1, 2, 0), "w_out": x["w_out"].mT.contiguous().permute(1, 2, 0)}

    def run(x: Inputs) -> Any:
        sizes = (E, E + 1, row_count, row_count, row_count)
        counts, offsets, *indices = (torch.empty(size, dtype=torch.int32, device="cuda") for size in sizes)
        TC_topk_router_metadata_triton(x["ids"], E, counts, offsets, *indices)
        routing = (workload.top_k, *indices, None, False, ActivationType.SWIGLU)
        hidden = _UpProjection.apply(
            x["x"], x["w_in"], None, offsets, row_count, *routing, not workload.train, False
        )
        return _DownProjection.apply(
            *hidden, x["w_out"], None, x["gates"], offsets, workload.tokens, *routing
        )

    @jax.jit
    def restore(results: Inputs, x: Inputs) -> Inputs:
        if not workload.train:
            return results
        return results | {
            "w_in": results["w_in"].reshape(F, 2, D, E).T.reshape(E, D, 2 * F),
            "w_out": results["w_out"].T,
        }

    return TorchImplementation(
        run, arrange=arrange, restore=restore, first_call_context=shorten_quack_autotuning
    )
