"""The operations on a paged KV cache. Their k and v are pages, and a `PageMetadata` follows the inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_flash._attention.operations import Forward
from jax_flash._attention.options import Inputs
from jax_flash._attention.paged import fallback
from jax_flash._attention.rope import Rope, apply_rope
from jax_flash._attention.split_kv.launch import launch_mla, launch_split_kv_attention
from jax_flash._attention.split_kv.page_metadata import PageMetadata
from jax_flash._core.operation import Shaped, Signature, check_kernel_support
from jax_flash._cuda.device import Device


@dataclass(frozen=True)
class _PagedOperation(Forward):
    is_varlen: bool  # The queries are packed, and their batch axis has size 1.

    def _make_signature(self, cache_head_label: str, scales: str, *extra_labels: str) -> Signature:
        rows = "xth" if self.is_varlen else "bth"
        caches = f"lps{cache_head_label}d", f"lps{cache_head_label}e"
        q = rows + ("e" if extra_labels else "d")
        inputs = Inputs(q, *caches, "bc", scales, "bh", "bh", self.options.mods.array_labels)
        operands = (
            *inputs.flatten(),
            *PageMetadata("bm", "b", "b", "y"),
            *(rows + label for label in extra_labels),
        )
        return Signature(operands, (rows + "e", rows), shardable_axes="h" if self.is_varlen else "bh")

    def infer_unbatched_shapes(self, *operands: Shaped) -> Sequence[jax.ShapeDtypeStruct]:
        return super().infer_unbatched_shapes(*operands)[:2]

    @property
    def no_derivative_message(self) -> str:
        return f"jf.{self.name} has no gradient. To train, use jf.attention or jf.varlen_attention."


@dataclass(frozen=True)
class PagedForward(_PagedOperation):
    name = "paged_attention"
    rope: Rope | None

    @property
    def signature(self) -> Signature:
        return self._make_signature("h", "bh")

    def get_fallback_reason(self, device: Device, *operands: Shaped) -> str | None:
        return check_kernel_support("jf.paged_attention", device, operands[0].dtype)

    def run_fallback(self, *operands: jax.Array) -> Sequence[jax.Array]:
        def make_kv(k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
            return apply_rope(self.rope, k, jnp.arange(len(k), dtype=jnp.int32)) if self.rope else k, v

        inputs, page_metadata = Inputs.unflatten(self.options, operands)
        return fallback.compute_paged_attention(
            self.options, inputs, PageMetadata(*page_metadata), self.is_varlen, make_kv
        )

    def launch_kernels(self, device: Device, *operands: jax.Array) -> Sequence[jax.Array]:
        inputs, page_metadata = Inputs.unflatten(self.options, operands)
        return launch_split_kv_attention(
            device, self.options, inputs, PageMetadata(*page_metadata), self.is_varlen, self.rope
        )[:2]


@dataclass(frozen=True)
class MlaForward(_PagedOperation):
    """MLA. q and v are the latent parts, k is the keys' rope part, and the queries' rope part comes last.

    In FP8, `scale` is `[1, 2]`: one for the latent scores and one for the rope scores.
    """

    name = "mla_attention"

    @property
    def signature(self) -> Signature:
        return self._make_signature("u", "bz", "d")

    def get_fallback_reason(self, device: Device, *operands: Shaped) -> str | None:
        q, k = operands[:2]
        if (widths := (q.shape[-1], k.shape[-1])) != (512, 64):
            return f"jf.mla_attention runs widths of {widths} through XLA. Its kernel needs (512, 64)."
        return check_kernel_support("jf.mla_attention", device, q.dtype)

    def run_fallback(self, *operands: jax.Array) -> Sequence[jax.Array]:
        inputs, (*page_metadata, q_rope) = Inputs.unflatten(self.options, operands)
        scales = jnp.broadcast_to(inputs.scale[0], 2)

        def make_kv(rope_keys: jax.Array, latent: jax.Array) -> tuple[jax.Array, jax.Array]:
            parts = [
                x.astype(scales.dtype) * scale for x, scale in zip((latent, rope_keys), scales, strict=True)
            ]
            return jnp.concatenate(parts, -1), latent

        joined = inputs._replace(
            q=jnp.concatenate([inputs.q, q_rope], -1), scale=jnp.ones_like(inputs.scale[:, :1])
        )
        return fallback.compute_paged_attention(
            self.options, joined, PageMetadata(*page_metadata), self.is_varlen, make_kv
        )

    def launch_kernels(self, device: Device, *operands: jax.Array) -> Sequence[jax.Array]:
        inputs, (*page_metadata, q_rope) = Inputs.unflatten(self.options, operands)
        metadata = PageMetadata(*page_metadata)
        return launch_mla(device, self.options, inputs, metadata, self.is_varlen, q_rope)[:2]
