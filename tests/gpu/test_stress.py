"""Every kernel under contention, with other SM counts, and with separately allocated buffers."""

import contextlib
import dataclasses
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_flash._core import primitive
from jax_flash._cuda import toolchain
from jax_flash._tools.call_sites import find_call_sites
from tests.assertions import assert_same
from tests.harness import DEVICE, needs_gpu, needs_kernels
from tests.operation_cases import CASE_NAMES, corrupt_arguments, make_case

pytestmark = needs_kernels
each_case = pytest.mark.parametrize("name", [name for name in CASE_NAMES if name != "append"])
THREAD_COUNT = 4

# Occupies an SM for `cycle_count` cycles, and leaves NaN in its shared memory.
CONTENDING_KERNEL = """extern "C" __global__ void contend(unsigned cycle_count) {
  __shared__ volatile int words[12 * 1024];
  for (const unsigned start = clock(); unsigned(clock()) - start < cycle_count;)
    for (int i = threadIdx.x; i < 12 * 1024; i += blockDim.x) words[i] = -1;
}
"""


@contextlib.contextmanager
def run_contending_stream():
    from cuda.bindings import driver

    def call_driver(name, *arguments):
        status, *results = getattr(driver, name)(*arguments)
        assert status == driver.CUresult.CUDA_SUCCESS, (name, status)
        return results[0] if results else None

    def launch_repeatedly():
        tools = toolchain.find_toolchain()
        cubin, _ = tools.assemble(tools.compile_to_ptx(CONTENDING_KERNEL, {}, "compute_80"), DEVICE.arch)
        call_driver("cuCtxSetCurrent", call_driver("cuDevicePrimaryCtxRetain", call_driver("cuDeviceGet", 0)))
        kernel = call_driver("cuModuleGetFunction", call_driver("cuModuleLoadData", cubin), b"contend")
        stream, rng = call_driver("cuStreamCreate", 1), np.random.default_rng(0)
        started.set()
        while not done.is_set():
            for cta_count, cycles in rng.integers(1, [2 * DEVICE.sm_count, 100_000], (20, 2), np.int32):
                argument = np.array([cycles], np.uint32)
                pointers = np.array([argument.ctypes.data], np.uint64)
                shape = int(cta_count), 1, 1, 1024, 1, 1, 0
                call_driver("cuLaunchKernel", kernel, *shape, stream, pointers.ctypes.data, 0)
            call_driver("cuStreamSynchronize", stream)

    started, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(launch_repeatedly)
        future.add_done_callback(lambda _: started.set())
        started.wait()
        try:
            yield
        finally:
            done.set()
        future.result()


@needs_gpu
@each_case
def test_determinism_under_concurrent_streams(request, name):
    case = make_case(name)
    arguments, repeats = jax.device_put((case.floats, case.integers)), request.config.getoption("repeats")
    first = jax.jit(case)(*arguments)

    def differs(x, y):
        x, y = x.astype(np.float32), y.astype(np.float32)
        return ~(abs(x - y).max() <= (0 if case.is_deterministic else 2**-7 * abs(y).max()))

    @jax.jit
    def add_differences(count, arguments, first):
        results = jax.lax.optimization_barrier(case(*arguments))  # Otherwise XLA omits their rounding.
        return count + jnp.stack(list(map(differs, results, first))).sum()

    def count_differences(_):
        rounds = range(repeats // THREAD_COUNT)
        return int(functools.reduce(lambda n, _: add_differences(n, arguments, first), rounds, jnp.int32(0)))

    assert add_differences(jnp.int32(0), arguments, first) == 0
    with run_contending_stream(), ThreadPoolExecutor(THREAD_COUNT) as executor:
        assert list(executor.map(count_differences, range(THREAD_COUNT))) == [0] * THREAD_COUNT


@each_case
def test_results_independent_of_sm_count(patch, name):
    """With too high a count, not all CTAs are resident at once, as when other kernels occupy some SMs."""
    case = make_case(name)
    if name.startswith(("dense", "mods", "masked")):
        case.floats = [x.repeat(20, 0) if len(x) > 1 and x.ndim > 2 else x for x in case.floats]
        case.integers = [x.repeat(20, 0) if x.ndim else x for x in case.integers]

    def compute_results():
        """Round to bfloat16: other tiles round `out` differently, which also changes float32 gradients."""
        return [x.astype(jnp.bfloat16) for x in jax.jit(case)(case.floats, case.integers)]

    expected = compute_results()
    for sm_count in 1024, 2:
        jax.clear_caches()
        device = dataclasses.replace(DEVICE, sm_count=sm_count)
        patch(primitive, "DEVICE_SELECTORS", dict.fromkeys(primitive.DEVICE_SELECTORS, lambda _, x=device: x))
        assert_same(compute_results(), expected, by_entry=False)


@needs_gpu
@each_case
@pytest.mark.no_buffer_poisoning
def test_kernels_with_separate_allocations(request, name):
    """Outside `jit`, every result and workspace is an array. `make sanitize` runs this."""
    case = make_case(name)
    if name == "moe":  # Nothing writes or reads the pre-activations of an invalid expert id.
        case.integers[0] %= len(case.floats[1])
    valid = case.floats, case.integers
    for site in find_call_sites(case, *valid):
        compute_operands = jax.jit(site.operands)

        def make_operands(*arguments, compute_operands=compute_operands):
            """Copy through the host, because initcheck reports a copy of an XLA constant as uninitialized."""
            return jax.device_put(jax.device_get(compute_operands(*arguments)))

        for seed in range(request.config.getoption("invalid_cases")):
            operands = make_operands(*jax.tree.leaves(corrupt_arguments(case, np.random.default_rng(seed))))
            jax.block_until_ready(site.operation.launch_kernels(DEVICE, *operands))
        operands = make_operands(*jax.tree.leaves(valid))
        results = zip(
            site.operation.launch_kernels(DEVICE, *operands),
            primitive.bind_operation(site.operation, *operands),
            strict=True,
        )
        assert_same(
            *zip(*(pair for pair in results if jnp.issubdtype(pair[0].dtype, jnp.floating)), strict=True)
        )
