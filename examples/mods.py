"""Defines a few masks, runs attention with each, and draws its skipped, partial and full tiles."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_flash as jf

TOKENS, TILE = 2048, 128
DOCUMENT = jnp.asarray(np.repeat(np.arange(4), [300, 900, 148, 700]))


def causal(b: jax.Array, h: jax.Array, p: jax.Array, j: jax.Array) -> jax.Array:
    return j <= p


def same_document(b: jax.Array, h: jax.Array, p: jax.Array, j: jax.Array) -> jax.Array:
    return DOCUMENT[p] == DOCUMENT[j]


def first_and_recent(b: jax.Array, h: jax.Array, p: jax.Array, j: jax.Array) -> jax.Array:
    return (j < 128) | (p - j < 400)


MASKS = {
    "packed documents": jf.mods.and_masks(causal, same_document),
    "the first tokens and a window": jf.mods.and_masks(causal, first_and_recent),
    "a prefix of 700": jf.mods.prefix_lm(700),
    "a 9 x 9 neighborhood in a 32 x 64 image": jf.mods.neighborhood((32, 64), 9),
}


def draw_tiles(mask_mod: jf.mods.MaskMod) -> str:
    """The kernels classify each of their tiles in the same three ways."""
    index, zero = jnp.arange(TOKENS), jnp.int32(0)
    mask = jax.vmap(lambda p: jax.vmap(lambda j: mask_mod(zero, zero, p, j))(index))(index)
    tiles = np.asarray(mask).reshape(TOKENS // TILE, TILE, TOKENS // TILE, TILE)
    kinds = tiles.any((1, 3)).astype(int) + tiles.all((1, 3))
    rows = (" ".join(".+#"[kind] for kind in row) for row in kinds)
    return "\n".join(
        [
            *rows,
            "{} skipped (.), {} partial (+), {} full (#)".format(*np.bincount(kinds.ravel(), minlength=3)),
        ]
    )


def main() -> None:
    q, k, v = jax.random.normal(jax.random.key(0), (3, TOKENS, 4, 64), jnp.bfloat16)
    for name, mask_mod in MASKS.items():
        out = jf.attention(q, k, v, mask_mod=mask_mod)
        print(f"{name}: mean |out| = {float(abs(out).mean()):.3f}\n{draw_tiles(mask_mod)}\n")


if __name__ == "__main__":
    main()
