"""Runs functions on the kernels or on the CPU, and inspects their launches."""

import functools

import jax
import jax.extend
import numpy as np
import pytest

from build_tools import simulator
from jax_flash._attention.api import attention
from jax_flash._attention.options import Inputs
from jax_flash._attention.problem import Problem
from jax_flash._cuda.device import get_target_device
from jax_flash._cuda.launch import CUSTOM_CALL
from jax_flash._gemm.api import run_grouped_matmul
from jax_flash._gemm.group_ranges import make_ranges_from_sizes
from jax_flash._tools.call_sites import find_call_sites

ON_GPU = jax.default_backend() == "gpu"
DEVICE = simulator.get_device() or get_target_device(jax.extend.backend.get_backend())
UNOPTIMIZED = {"xla_backend_optimization_level": 0}
CUDA_GRAPHS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,DYNAMIC_SLICE_FUSION",
    "xla_gpu_graph_min_graph_size": 1,
}
RUNS_KERNELS = ON_GPU or simulator.get_device() is not None
needs_kernels = pytest.mark.skipif(not RUNS_KERNELS, reason="needs a GPU or the simulator")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def run_kernels(function, *arguments):
    """Jit and call `function`. On a GPU or the simulator, also assert that it launches kernels."""
    lowered = jax.jit(function).lower(*arguments)
    assert not RUNS_KERNELS or f"custom_call @{CUSTOM_CALL}" in lowered.as_text()
    return lowered.compile()(*arguments)


def list_launches(function, *arguments):
    """Return the launches of a call on `DEVICE`. Nothing is compiled, so this also works without a GPU."""
    device = simulator.get_device() or DEVICE
    sites = find_call_sites(function, *arguments)
    return [
        launch for site in sites for sequence in site.list_launches(device)[0] for launch in sequence.launches
    ]


def list_constants(name, function, *arguments):
    """Return the value of the constant `name` in each kernel of a call that has it."""
    constants = (dict(launch.kernel.constants) for launch in list_launches(function, *arguments))
    return [kernel_constants[name] for kernel_constants in constants if name in kernel_constants]


def get_training_problem(q, k, v, **options):
    """Return the `Problem` of `jf.attention` in training, from which tests derive explicit configs."""
    site, _ = find_call_sites(
        make_vjp_function(functools.partial(attention, **options), 3),
        np.ones((*q.shape[:3], v.shape[3])),
        q,
        k,
        v,
    )
    return Problem.from_operands(
        site.operation.options, Inputs.unflatten(site.operation.options, site.shapes)[0]
    )


def run_gemm_config(config, lhs, rhs, group_sizes, transpose_rhs=False, fp8=False):
    """Run `jf.grouped_matmul` with the tiles of `config`."""
    ranges = make_ranges_from_sizes(jax.numpy.asarray(group_sizes), 0, len(group_sizes), lhs.shape[0])
    return run_grouped_matmul(lhs, rhs, ranges, transpose_rhs, None, fp8, config=config)


def make_vjp_function(function, gradient_count):
    """Return `(cotangent, *arguments) -> [result, *gradients]`, for the first `gradient_count` arguments."""

    def run_both_passes(cotangent, *arguments):
        out, pullback = jax.vjp(
            lambda *xs: function(*xs, *arguments[gradient_count:]), *arguments[:gradient_count]
        )
        return [out, *pullback(cotangent.astype(out.dtype))]

    return run_both_passes


def make_attention_vjp(attend):
    """Return a function that gives `out`, `lse` and the gradients by name. `attend` returns both."""

    def run_both_passes(q, k, v, d_out, d_lse, *rest):
        (out, lse), pullback = jax.vjp(lambda *operands: attend(*operands, *rest), q, k, v)
        gradients = pullback((d_out.astype(out.dtype), d_lse.astype(lse.dtype)))
        return dict(zip(("out", "lse", "dq", "dk", "dv"), (out, lse, *gradients), strict=True))

    return run_both_passes


def jit_on_cpu(function):
    """Jit `function` for a reference or the XLA fallback. They run once, so XLA's optimizations are off."""
    compiled = jax.jit(lambda *arguments: function(*arguments), compiler_options=UNOPTIMIZED)

    def call(*arguments):
        with simulator.override_device(None):
            return compiled(*jax.device_put(arguments, jax.devices("cpu")[0]))

    return call
