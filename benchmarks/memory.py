"""Host and device memory over many calls and many programs: `python -m benchmarks.memory`."""

import gc
import resource
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from cuda.bindings import driver

import jax_flash as jf

ROUND_COUNT, CALLS_PER_ROUND, PROGRAMS_PER_ROUND = 5, 2000, 10


def run_step(q: jax.Array, cache: jax.Array, weights: jax.Array, tokens: int) -> Any:
    def loss(q: jax.Array, weights: jax.Array) -> jax.Array:
        rows = jf.attention(q, q, q, causal=True).reshape(-1, weights.shape[1])
        return jf.grouped_matmul(rows, weights, jnp.array([100, 300])).sum()

    decoded = jf.paged_attention(q[:, :1], cache, cache, jnp.arange(8).reshape(2, 4), jnp.array([200, 33]))
    return jax.grad(loss, (0, 1))(q[:, :tokens], weights), decoded


def print_usage(label: str) -> None:
    """Device memory is that of the whole GPU, so nothing else may run on it."""
    gc.collect()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    _, free, total = driver.cuMemGetInfo()
    in_pool = jax.devices()[0].memory_stats()["bytes_in_use"]
    print(f"{label:16} {host / 1e6:10.1f} {(total - free) / 1e6:12.1f} {in_pool / 1e6:18.1f}")


def main() -> None:
    arrays = [jnp.ones(shape, jnp.bfloat16) for shape in ((2, 512, 4, 64), (8, 64, 4, 64), (2, 256, 256))]
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    print(f"{'after':16} {'host, MB':>10} {'device, MB':>12} {'in the pool, MB':>18}")
    jitted = jax.jit(run_step, static_argnums=3)
    for round_count in range(1, ROUND_COUNT + 1):
        for _ in range(CALLS_PER_ROUND):
            jax.block_until_ready(jitted(*arrays, 512))
        print_usage(f"{round_count * CALLS_PER_ROUND} calls")
    for round_count in range(1, ROUND_COUNT + 1):
        for index in range(PROGRAMS_PER_ROUND):
            jax.block_until_ready(jitted(*arrays, 512 - round_count * PROGRAMS_PER_ROUND - index))
            jax.clear_caches()
        print_usage(f"{round_count * PROGRAMS_PER_ROUND} programs")


if __name__ == "__main__":
    main()
