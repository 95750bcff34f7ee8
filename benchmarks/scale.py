"""Time and workspace at a usual size and at ten times that: `python -m benchmarks.scale`."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from benchmarks import interfaces, timing
from benchmarks import jax_flash_implementations as implementations
from benchmarks.implementation import Implementation
from benchmarks.roofline import compute_roofline_seconds
from benchmarks.workload_types import Attention, Decode, GroupedGemm, Moe, Workload

LONG: dict[str, Any] = {
    "batch": 1,
    "tokens": 100_000,
    "kv_heads": 1,
    "dim": 128,
    "causal": True,
    "train": True,
}
PAGED: dict[str, Any] = {"heads": 32, "kv_heads": 8, "dim": 128, "page": 16}

# Each job has a workload, its implementation, and the names of the sizes that are scaled.
JOBS: list[tuple[Workload, Callable[[Any], Implementation], tuple[str, ...]]] = [
    (Attention(name="causal", heads=1, **LONG), implementations.make_attention, ("tokens",)),
    (Attention(name="window", heads=4, window=1023, **LONG), implementations.make_attention, ("tokens",)),
    (Attention(name="segments", heads=4, documents=6, **LONG), implementations.make_attention, ("tokens",)),
    (Attention(name="varlen", heads=4, documents=6, **LONG), interfaces.make_varlen, ("tokens",)),
    (
        Decode(name="long decode", batch=1, context=100_000, **PAGED),
        implementations.make_decode,
        ("context",),
    ),
    (Decode(name="wide decode", batch=1000, context=100, **PAGED), implementations.make_decode, ("batch",)),
    (
        GroupedGemm(name="groups", groups=410, m=100_000, k=512, n=512, train=True),
        implementations.make_gemm,
        ("groups", "m"),
    ),
    (
        Moe(name="experts", tokens=1000, experts=410, top_k=8, dim=512, hidden=256, train=True),
        implementations.make_moe,
        ("experts", "tokens"),
    ),
]


def prepare(
    workload: Workload, make_implementation: Callable[[Any], Implementation]
) -> tuple[Any, timing.JaxRunner]:
    make = timing.jit_input_maker(workload)
    return make.lower(jax.random.key(0)).compile(), timing.JaxRunner(
        workload, make_implementation(workload), make
    )


def main() -> None:
    jobs = [
        (replace(workload, **{name: factor * getattr(workload, name) for name in sizes}), make_implementation)
        for workload, make_implementation, sizes in JOBS
        for factor in (1, 10)
    ]
    prepared = [prepare(*job) for job in jobs]
    print(f"{'':12} {'sequences':>10} {'roofline, ms':>12} {'time, ms':>10} {'workspace, MB':>14}")
    for (workload, _), (make, runner) in zip(jobs, prepared, strict=True):
        jax.block_until_ready(runner.load([make(jax.random.key(n)) for n in range(runner.set_count)]))
        time.sleep(timing.SAMPLE_SECONDS)
        roofline = compute_roofline_seconds(workload, jax.devices()[0].device_kind)
        seconds = runner.measure_seconds(max(round(0.05 / runner.set_count / roofline), 1))
        runner.sets.clear()
        count = (
            len(workload.document_bounds) - 1
            if isinstance(workload, Attention) and workload.documents
            else ""
        )
        times = f"{1e3 * roofline:12.3f} {1e3 * seconds:10.3f}"
        print(f"{workload.name:12} {count:10} {times} {runner.workspace_bytes / 1e6:14.1f}")


if __name__ == "__main__":
    main()
