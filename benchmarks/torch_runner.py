"""Runs and times a baseline that is called from PyTorch."""

import contextlib
import importlib.util
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.implementation import Implementation, Inputs, register_implementation, require
from benchmarks.timing import count_input_sets, make_runner
from benchmarks.workload_types import Workload


@dataclass(frozen=True)
class TorchImplementation(Implementation):
    """Only `run` is timed. Layout conversion, planning and autotuning are not."""

    arrange: Callable = dict  # Converts the PyTorch inputs to the library's layout.
    restore: Callable = lambda results, x: results  # Converts the JAX results to the reference's layout.
    has_autograd: bool = True  # If False, `run` returns a dictionary of the output and all gradients.
    compiles: bool = False  # The first call compiles, so workers make it in parallel, on zeros.
    first_call_context: Callable = contextlib.nullcontext


def register_if_installed(workload_type: type, name: str, package: str) -> Callable:
    """Like `register_implementation`, but every workload is unsupported if `package` is missing."""

    def register(make: Callable) -> Callable:
        def make_if_installed(workload: Workload) -> Implementation:
            require(importlib.util.find_spec(package))
            return make(workload)

        return register_implementation(workload_type, name)(make_if_installed)

    return register


def to_indices(values: Any) -> torch.Tensor:
    return torch.tensor(np.ascontiguousarray(values), dtype=torch.int32, device="cuda")


def get_offsets(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)])


@make_runner.register(TorchImplementation)
class TorchRunner:
    workspace_bytes = None

    def __init__(
        self, implementation: TorchImplementation, workload: Workload, make_inputs: Callable
    ) -> None:
        self.workload, self.implementation = workload, implementation
        self.set_count = count_input_sets(workload)
        if implementation.compiles:
            shapes = jax.eval_shape(lambda key: implementation.prepare(make_inputs(key)), jax.random.key(0))
            zeros = {
                name: torch.zeros(x.shape, dtype=getattr(torch, x.dtype.name), device="cuda")
                for name, x in shapes.items()
            }
            self._run_step(self._arrange(zeros))
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def _arrange(self, x: Inputs) -> Inputs:
        x = self.implementation.arrange(x)
        if self.workload.train and self.implementation.has_autograd:
            for name in self.workload.trained:
                x[name].requires_grad_()
        return x

    def _run_step(self, x: Inputs) -> Inputs:
        out, names = self.implementation.run(x), self.workload.trained
        if not self.implementation.has_autograd:
            return out
        if not self.workload.train:
            return {"out": out.detach()}
        gradients = torch.autograd.grad(
            out, [x[name] for name in names], x["cotangent"], materialize_grads=True
        )
        return {"out": out.detach(), **dict(zip(names, gradients, strict=True))}

    def load(self, sets: list[Inputs]) -> Inputs:
        prepared = jax.block_until_ready([self.implementation.prepare(x) for x in sets])
        tensors = [self._arrange({name: torch.from_dlpack(a) for name, a in x.items()}) for x in prepared]
        with self.implementation.first_call_context():
            results = {name: x.contiguous() for name, x in self._run_step(tensors[0]).items()}
        self.tensors, self.call = tensors, lambda: [self._run_step(x) for x in tensors]
        if not self.workload.train:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.call()
            self.call = graph.replay
        torch.cuda.synchronize()
        return self.implementation.restore({name: jnp.from_dlpack(x) for name, x in results.items()}, sets[0])

    def measure_seconds(self, call_count: int) -> float:
        start = time.perf_counter()
        for _ in range(call_count):
            self.call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / call_count / self.set_count
