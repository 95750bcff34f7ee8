"""Compile, check and time one implementation on one workload."""

import functools
import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks.implementation import Implementation, Inputs
from benchmarks.roofline import compute_roofline_seconds
from benchmarks.workload_types import Workload, sample_normal

SAMPLE_SECONDS = 0.02


def count_input_sets(workload: Workload) -> int:
    """Short workloads run on several input sets per call, which hides dispatch and prevents L2 hits."""
    return max(1, min(16, round(1.5e-3 / compute_roofline_seconds(workload))))


def jit_input_maker(workload: Workload) -> Any:
    def make(key: jax.Array) -> Inputs:
        x = workload.make_inputs(key)
        if workload.train:
            x["cotangent"] = sample_normal(
                key, "cotangent", jax.eval_shape(workload.compute_reference, x).shape
            )
        return {
            n: a.astype(jnp.float16) if workload.float16 and a.dtype == jnp.bfloat16 else a
            for n, a in x.items()
        }

    return jax.jit(make)


def make_step(workload: Workload, run: Callable) -> Any:
    def forward_and_backward(x: Inputs) -> Inputs:
        out, pullback = jax.vjp(
            lambda trained: run(x | trained), {name: x[name] for name in workload.trained}
        )
        return {"out": out, **pullback(x["cotangent"].astype(out.dtype))[0]}

    return forward_and_backward if workload.train else lambda x: {"out": run(x)}


@jax.jit
def compute_relative_errors(actual: jax.Array, expected: jax.Array) -> jax.Array:
    """Return the error of the array and of its worst row, whose norm counts as at least the mean."""
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    error, size = ((actual - expected) ** 2).sum(-1), (expected**2).sum(-1)
    return jnp.sqrt(jnp.stack([error.sum() / size.sum(), (error / jnp.maximum(size, size.mean())).max()]))


class JaxRunner:
    def __init__(self, workload: Workload, implementation: Implementation, make: Callable) -> None:
        self.implementation, self.set_count = implementation, count_input_sets(workload)
        shapes = jax.eval_shape(lambda key: implementation.prepare(make(key)), jax.random.key(0))
        run_step = jax.jit(make_step(workload, implementation.run))
        with mock.patch.dict(os.environ, implementation.environment):
            lowered = jax.jit(lambda sets: [run_step(x) for x in sets]).lower([shapes] * self.set_count)
            self.compiled: Any = lowered.compile()  # where partitioned calls choose their kernels
        memory: Any = self.compiled.memory_analysis()
        self.workspace_bytes = memory.temp_size_in_bytes  # The input sets reuse it.
        if implementation.eager:
            self.compiled = lambda sets: list(map(make_step(workload, implementation.run), sets))

    def load(self, sets: list[Inputs]) -> Inputs:
        self.sets = [self.implementation.prepare(x) for x in sets]
        return self.compiled(self.sets)[0]

    def measure_seconds(self, call_count: int) -> float:
        start = time.perf_counter()
        for _ in range(call_count):
            result = self.compiled(self.sets)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / call_count / self.set_count


@functools.singledispatch
def make_runner(implementation: Implementation, workload: Workload, make_inputs: Callable) -> Any:
    return JaxRunner(workload, implementation, make_inputs)


def time_interleaved(runners: dict[str, Any], rounds: int = 5) -> dict[str, float]:
    """Return the median seconds per workload. Interleaving exposes all runners to the same clocks."""
    call_counts = {}
    for name, runner in runners.items():
        runner.measure_seconds(2)
        call_counts[name] = max(1, round(SAMPLE_SECONDS / (runner.measure_seconds(1) * runner.set_count)))
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            time.sleep(SAMPLE_SECONDS)
            samples[name].append(runner.measure_seconds(call_counts[name]))
    return {name: sorted(times)[rounds // 2] for name, times in samples.items()}
