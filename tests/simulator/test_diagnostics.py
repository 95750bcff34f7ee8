"""The simulator reports each kind of fault, with the line of CUDA source that has it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_flash._cuda import kernel, toolchain
from jax_flash._cuda.device import Device
from jax_flash._tools.kernel_catalog import FEATURES, list_backward_kernels
from tests.simulator.launch_ptx import Pointer, TensorMap, run_ptx

SOURCE = """#include "arch/sm80/cp_async.cuh"
#include "arch/sm90/tma.cuh"
#include "arch/sm90/wgmma.cuh"
using namespace jax_flash;
struct SharedStorage {{ SharedTile<bfloat16, 64, 64> tile; Barrier barrier; int words[4]; }};
extern "C" __global__ void test_kernel(int* data) {{
  SharedStorage& smem = get_shared_storage<SharedStorage>();
  if (threadIdx.x == 0) smem.barrier.init(1);
  fence_barrier_init();
  Accumulator<64> sums{{}};
  const auto operand = smem.tile.get_k_major_operand();
  const auto multiply = [&]() INLINE_LAMBDA {{ issue_wgmma<64>(sums, operand, operand, false); }};
  {body}
}}
"""
FAULTY_LINE = f"kernel.cu:{SOURCE[: SOURCE.index('{body}')].count(chr(10)) + 1}"
START_LOAD = (
    "if (threadIdx.x == 0) smem.barrier.arrive_expect_tx(16), bulk_load(&smem.tile, data, 16, smem.barrier);"
)
DATA_POINTER = Pointer(0)


def run_cuda(body, arguments=(DATA_POINTER,), **grid):
    source = SOURCE.format(body=body)
    # Any launch has the constants of launch_interface.cuh.
    config = next(list_backward_kernels(Device(90), (8, 8), "bfloat16", FEATURES["plain"])).generated_headers
    ptx = toolchain.find_toolchain().compile_to_ptx(
        source, {**kernel.load_headers(), **config}, "compute_90a", line_info=True
    )
    arrays = [np.arange(8, dtype=np.int32), np.zeros((4, 12), jnp.float16)]
    return run_ptx(ptx, arguments, arrays, thread_count=128, smem_bytes=9216, **grid)[0]


FAULTS = {
    "deadlock-mbarrier": (
        "smem.barrier.wait(0);",
        "deadlock.*warps 0.0 0.1 0.2 0.3 .*parity 0 of the mbarrier",
    ),
    "deadlock-spin": ("while (load_semaphore(data) == 0) {}", "deadlock.*a value other than 0"),
    "deadlock-named-barrier": ("PingPongBarrier<2>(0).wait();", "deadlock.*named barrier 1"),
    "global-overrun": ("data[8] = 1;", "out-of-bounds access of 4 bytes at offset 32"),
    "global-underrun": ("data[-1] = 1;", "out-of-bounds access of 4 bytes at offset -4"),
    "shared-overrun": ("smem.words[data[1] * 300] = 1;", "out-of-bounds access .* of shared memory"),
    "misaligned": ("*reinterpret_cast<int4*>(data + data[1]) = {};", "misaligned address"),
    "read-of-pending-tma": (START_LOAD + "data[4] = *smem.tile.at(0, 0);", "hazard: read of shared memory"),
    "read-of-pending-cp-async": (
        "if (threadIdx.x == 0) cp_async_zfill(get_smem_address(&smem.tile), data, true), "
        "data[4] = *smem.tile.at(0, 0);",
        "hazard: read of shared memory",
    ),
    "write-under-wgmma": ("multiply(); *smem.tile.at(0, 0) = 1;", "hazard: write to shared memory"),
    "read-of-pending-accumulator": (
        "multiply(); data[0] = sums.values[0];",
        "hazard: read of an accumulator",
    ),
    "missing-proxy-fence": (
        "*smem.tile.at(0, 0) = 1; __syncthreads(); multiply();",
        "no fence.proxy.async",
    ),
    "divergent-warpgroup": (
        "if (threadIdx.x < 32) wait_wgmma<0>(); else wait_wgmma<1>();",
        "divergence: in place of this warpgroup instruction",
    ),
    "uninitialized-mbarrier": (
        "reinterpret_cast<Barrier*>(smem.words)->arrive();",
        "no mbarrier has been initialized",
    ),
    "unknown-instruction": ('asm volatile("pmevent 1;");', "unsupported instruction pmevent"),
    "unknown-modifier": ('asm volatile("fence.proxy.alias;");', "unsupported instruction fence.proxy.alias"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_reported_with_its_source_line(name):
    body, message = FAULTS[name]
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"(?s){message}.*{FAULTY_LINE}"):
        run_cuda(body)


def test_completed_copy_is_readable():
    assert run_cuda(START_LOAD + "smem.barrier.wait(0); data[4] = *smem.tile.at(0, 12);")[4] == 3


def test_fresh_shared_memory_is_poisoned():
    assert run_cuda("data[0] = smem.words[2];")[0] == -1


def test_access_to_an_exited_cta_is_reported():
    body = "if (blockIdx.x == 1) fence_barrier_init<2>(), smem.barrier.arrive_in_peer_cta(0);"
    with pytest.raises(jax.errors.JaxRuntimeError, match="CTA 0 of test_kernel, which has exited"):
        run_cuda(body, cta_count=2, cluster_size=2)


def test_invalid_tensor_map_is_reported():
    with pytest.raises(
        jax.errors.JaxRuntimeError, match="invalid tensor map: each stride must be a multiple of 16"
    ):
        run_cuda("", [TensorMap(1, (4, 8), 0)])
