"""What takes more than one process: `jax.distributed`, and JAX's persistent compilation cache."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_flash as jf
from tests.assertions import assert_same
from tests.harness import needs_gpu
from tests.inputs import sample_normal, sample_qkv

WORKER_SCRIPT = """import jax
options = dict(coordinator_bind_address={address!r}, cluster_detection_method="deactivate")
jax.distributed.initialize({address!r}, 2, {rank}, **options)
import {module} as tests
tests.run_distributed_worker()
"""


def start_process(script, **variables):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"} | variables
    environment.setdefault("JAX_FLASH_ARCH", "sm_90")
    return subprocess.Popen([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2])


def run_distributed_worker():
    """Compare sharded attention, ring attention and expert parallelism with one device, in both passes."""
    on_gpu = jax.default_backend() == "gpu"
    dtype, length = (jnp.bfloat16, 512) if on_gpu else (np.float32, 32)
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,))
    operands, ids = (
        sample_qkv(4, length, head_dim=8, dtype=dtype),
        np.random.default_rng(0).integers(0, 3, (16, 2)),
    )
    experts = [
        sample_normal(n, *shape, dtype=dtype)
        for n, shape in enumerate([(16, 8), (4, 8, 16), (4, 8, 8), (16, 2)])
    ]

    def compare(function, unsharded, arrays, spec, collective=None):
        def jit_both_passes(f):
            return jax.jit(lambda *xs: (out := f(*xs), jax.vjp(f, *xs)[1](out)))

        sharded = [
            jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__) for x in arrays
        ]
        compiled = jit_both_passes(function).lower(*sharded).compile()
        assert ('custom_call_target="jax_flash"' in compiled.as_text()) == on_gpu
        assert collective is None or collective in compiled.as_text()
        results = compiled(*sharded), jit_both_passes(unsharded)(*arrays)
        for actual, expected in zip(*map(jax.tree.leaves, results), strict=True):
            assert not actual.is_fully_addressable
            for shard in actual.addressable_shards:
                actual_shard, expected_shard = (
                    np.asarray(x, np.float64) for x in (shard.data, expected[shard.index])
                )
                assert np.linalg.norm(actual_shard - expected_shard) <= (
                    2**-7 if on_gpu else 1e-5
                ) * np.linalg.norm(expected_shard)

    def shard_function(function, spec):
        return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)

    def causal(*xs):
        return jf.attention(*xs, causal=True)

    compare(causal, causal, operands, P("x"))
    ring = shard_function(lambda *xs: jf.ring_attention(*xs, "x", causal=True), P(None, "x"))
    compare(ring, causal, operands, P(None, "x"), "collective-permute")
    parallel_moe = shard_function(lambda *xs: jf.moe(*xs, axis_name="x"), P("x"))
    compare(
        lambda *xs: parallel_moe(*xs[:3], ids, xs[3]),
        lambda *xs: jf.moe(*xs[:3], ids, xs[3]),
        experts,
        P("x"),
        "all-to-all",
    )


def make_nccl_variables(rank):
    """Two ranks can share one GPU if NCCL takes them for two hosts, and connects them by loopback sockets."""
    disabled = {
        "NCCL_P2P_DISABLE": "1",
        "NCCL_SHM_DISABLE": "1",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
    }
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    placement = {"JAX_PLATFORMS": "cuda,cpu", "CUDA_VISIBLE_DEVICES": gpu}
    return disabled | placement | {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo"}


@pytest.mark.parametrize("transport", ["gloo", pytest.param("nccl", marks=needs_gpu)])
def test_two_processes_on_loopback(transport):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
    processes = [
        start_process(
            WORKER_SCRIPT.format(address=address, rank=rank, module=__name__),
            **(make_nccl_variables(rank) if transport == "nccl" else {}),
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def attend_with_persistent_cache(directory, factor):
    """`factor` is the only difference between calls, and only the partitioner's callback receives it."""
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    operands = sample_qkv(2, 16, head_dim=8, dtype=np.float32)
    sharded = jax.device_put(operands, NamedSharding(jax.make_mesh((2,), ("x",), (AxisType.Auto,)), P("x")))
    actual = jax.jit(lambda *xs: jf.attention(*xs, score_mod=lambda s, *_: s * factor))(*sharded)
    assert_same(actual, jax.nn.dot_product_attention(*operands, scale=factor * 8**-0.5))


def test_persistent_cache_key_includes_score_mod(tmp_path):
    entries = []
    for factor in 2.0, 3.0, 2.0:
        call = f"attend_with_persistent_cache({str(tmp_path)!r}, {factor})"
        assert start_process(f"import {__name__} as tests; tests.{call}").wait(120) == 0
        entries.append(len(list(tmp_path.glob("jit__lambda*-cache"))))
    assert entries == [1, 2, 2]
