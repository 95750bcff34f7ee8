import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several workers share one GPU
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import dataclasses
import itertools
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest

from build_tools import simulator
from jax_flash._cuda.launch import LaunchSequence

simulator.install()
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
if jax.default_backend() != "gpu":
    os.environ.setdefault("JAX_FLASH_ARCH", "sm_90")
    jax.config.update("jax_disable_most_optimizations", True)  # most programs run once, on small arrays
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--random-cases", type=int, default=4, help="for each test in test_random.py")
    parser.addoption("--invalid-cases", type=int, default=4, help="for each call that `make sanitize` runs")
    parser.addoption("--repeats", type=int, default=40, help="of each call in test_stress.py")


def pytest_collection_modifyitems(items):
    """On the XLA fallback, keep only `fallback_count` evenly spaced cases of each `kernel_sweep`."""
    if jax.default_backend() == "gpu" or simulator.get_device():
        return
    sweeps = [item for item in items if item.get_closest_marker("kernel_sweep")]
    for _, group in itertools.groupby(sweeps, lambda item: item.function):
        cases = list(group)
        count = cases[0].get_closest_marker("kernel_sweep").kwargs["fallback_count"]
        kept = np.linspace(len(cases) - 1, 0, count).round()
        for index, case in enumerate(cases):
            if index not in kept:
                case.add_marker(pytest.mark.skip(reason="differs from other cases only in the kernels"))


@pytest.fixture(autouse=True)
def poison_buffers(request, monkeypatch):
    """Every result and workspace starts as all ones: NaN as a float, and -1 as a counter."""
    allocate = LaunchSequence.allocate

    def allocate_poisoned(sequence, *arguments):
        buffer = allocate(sequence, *arguments)
        sequence.fill(buffer, 0xFF)
        return buffer

    if not request.node.get_closest_marker("no_buffer_poisoning"):
        monkeypatch.setattr(LaunchSequence, "allocate", allocate_poisoned)


@pytest.fixture(autouse=True)
def override_sm_count(request):
    """Apply the marker `sm_count`, which only the simulator can obey."""
    marker, device = request.node.get_closest_marker("sm_count"), simulator.get_device()
    if not (marker and device):
        yield
        return
    jax.clear_caches()
    with simulator.override_device(dataclasses.replace(device, sm_count=marker.args[0])):
        yield
    jax.clear_caches()


def pytest_sessionfinish():
    if (directory := os.environ.get("JAX_FLASH_COVERAGE_DIR")) and simulator.get_device():
        simulator.save_executed_lines(Path(directory))


@pytest.fixture
def patch(monkeypatch):
    """Changes how calls are lowered, for one test."""
    jax.clear_caches()
    yield monkeypatch.setattr
    jax.clear_caches()
