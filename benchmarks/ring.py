"""Time one device's steps of a zigzag ring without the transfers, against perfect scaling.

python -m benchmarks.ring --tokens 131072 --devices 8
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jax_flash as jf


def measure_milliseconds(
    attend: Callable[..., jax.Array], tokens: int, train: bool, repeats: int, *rest: Any
) -> float:
    def step(q: jax.Array, k: jax.Array, v: jax.Array, *rest: Any) -> Any:
        out, pullback = jax.vjp(lambda *operands: attend(*operands, *rest), q, k, v)
        return pullback(out) if train else out

    keys = jax.random.split(jax.random.key(0), 3)
    operands = [
        jax.random.normal(key, (1, tokens, heads, 128), jnp.bfloat16)
        for key, heads in zip(keys, (32, 8, 8), strict=True)
    ]
    compiled = jax.jit(step)
    jax.block_until_ready([compiled(*operands, *rest) for _ in range(repeats // 2)])  # warms the GPU alike
    start = time.perf_counter()
    jax.block_until_ready([compiled(*operands, *rest) for _ in range(repeats)])
    return (time.perf_counter() - start) / repeats * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--devices", type=int, default=8)
    arguments = parser.parse_args()
    tokens, devices = arguments.tokens, arguments.devices
    rank = mock.Mock()

    def run_one_device(q: jax.Array, k: jax.Array, v: jax.Array, index: jax.Array) -> jax.Array:
        rank.return_value = index  # traced, as it is on a mesh
        return jf.ring_attention(q, k, v, "ring", layout="zigzag", causal=True)

    collectives = {"axis_index": rank, "axis_size": lambda _: devices, "ppermute": lambda arrays, *_: arrays}
    for train in False, True:
        ideal = measure_milliseconds(partial(jf.attention, causal=True), tokens, train, 2) / devices
        with mock.patch.multiple(jax.lax, **collectives):  # type: ignore[call-overload]
            ring = measure_milliseconds(
                run_one_device, tokens // devices, train, 2 * devices, jnp.int32(devices // 2)
            )
        print(
            "train" if train else "fwd  ",
            f"ideal {ideal:.1f} ms  ring {ring:.1f} ms  {ring / ideal - 1:+.1%}",
        )


if __name__ == "__main__":
    main()
