"""Prints attention's relative errors in bfloat16, beside those of `jax.nn` on XLA and on cuDNN."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

import jax_flash as jf
from tests.inputs import DISTRIBUTIONS, sample_attention_inputs

LENGTHS, HEAD_COUNT, HEAD_DIM = (512, 8192, 32768), 2, 128
IMPLEMENTATIONS: dict[str, Callable[..., jax.Array]] = {
    "jax_flash": jf.dot_product_attention,
    "XLA": functools.partial(jax.nn.dot_product_attention, implementation="xla"),
    "cuDNN": functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
}


@functools.partial(jax.jit, static_argnums=0)
def run_both_passes(name: str, operands: Sequence[jax.Array], cotangent: jax.Array) -> list[jax.Array]:
    out, pullback = jax.vjp(functools.partial(IMPLEMENTATIONS[name], is_causal=True), *operands)
    return [out, *pullback(cotangent.astype(out.dtype))]


def main() -> None:
    print("| Inputs | Tokens |", " | ".join(f"{name}: out, dq, dk, dv" for name in IMPLEMENTATIONS), "|")
    for distribution in DISTRIBUTIONS:
        for length in LENGTHS:
            operands = sample_attention_inputs(distribution, length, length, HEAD_COUNT, HEAD_DIM)
            cotangent = jax.random.normal(jax.random.key(0), operands[0].shape, operands[0].dtype)
            with jax.default_matmul_precision("highest"):
                exact = run_both_passes("XLA", [x.astype(np.float32) for x in operands], cotangent)
            cells = [
                ", ".join(
                    f"{100 * np.linalg.norm(np.asarray(x, np.float32) - y) / np.linalg.norm(y):.2f}"
                    for x, y in zip(run_both_passes(name, operands, cotangent), exact, strict=True)
                )
                for name in IMPLEMENTATIONS
            ]
            print(f"| {distribution} | {length:,} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
