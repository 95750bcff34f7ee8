"""A batch of sequences in a paged KV cache, with NaN and invalid page ids wherever nothing may be read."""

import jax.numpy as jnp
import numpy as np

import jax_flash as jf
from tests import reference
from tests.assertions import assert_accurate
from tests.harness import jit_on_cpu, run_kernels
from tests.inputs import sample_qkv

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
MIXED = [1, 150, 0, 3, 1, 40, 1], [700, 333, 50, 3, 0, 1500, 65]  # query counts and KV lengths


class PagedBatch:
    """`counts` is the query count of each sequence, which selects the ragged layout, or one count for all."""

    def __init__(
        self,
        counts,
        lengths,
        page_size=16,
        head_count=8,
        kv_head_count=2,
        head_dim=64,
        value_dim=None,
        dtype=jnp.bfloat16,
        fp8=None,
        window=None,
    ):
        self.is_ragged, self.lengths = np.ndim(counts) > 0, np.array(lengths, np.int32)
        self.counts = np.broadcast_to(counts, len(lengths))
        batch_size, pages = len(lengths), -(-max(lengths) // page_size) + 1
        self.q, *operands = sample_qkv(
            batch_size,
            max(self.counts),
            pages * page_size,
            head_count,
            kv_head_count,
            head_dim,
            value_dim,
            dtype,
        )
        key = np.arange(pages * page_size)
        first = (
            0 if window is None else (self.lengths - self.counts - window)[:, None] // page_size * page_size
        )
        is_read = (key >= first) & (key < self.lengths[:, None]) & (self.counts[:, None] > 0)
        order = np.random.default_rng(0).permutation(batch_size * pages).reshape(batch_size, pages)
        invalid_ids = np.random.default_rng(1).integers(-(2**31), 2**31, order.shape)
        self.table = np.where(
            is_read.reshape(batch_size, pages, page_size).any(-1), order, invalid_ids
        ).astype(np.int32)
        self.caches, self.dequantized = [], []
        for x, size in zip(operands, (0.02, 0.07), strict=True):
            scale = size * (1 + np.arange(kv_head_count, dtype=np.float32)).reshape(1, 1, -1, 1)
            stored = (x / scale).astype(fp8) if fp8 else x
            cache = np.full((batch_size * pages, page_size, *x.shape[2:]), np.nan, stored.dtype)
            cache[order] = np.where(is_read[..., None, None], stored, cache[0, 0]).reshape(
                batch_size, pages, *cache.shape[1:]
            )
            self.caches.append(jf.Quantized(cache, scale) if fp8 else cache)
            self.dequantized.append(stored.astype(np.float32) * scale if fp8 else x)
        self.offsets = np.cumsum([2, *self.counts], dtype=np.int32) if self.is_ragged else None

    def pack_tokens(self, x, fill=np.nan):
        """Convert `[B, T, ...]` to the layout of q. The ragged one has two rows of padding at each end."""
        if not self.is_ragged:
            return x
        padding = np.full((2, *x.shape[2:]), fill, x.dtype)
        return np.concatenate(
            [padding, *(row[:n] for row, n in zip(np.asarray(x), self.counts, strict=True)), padding]
        )

    def attend(self, **options):
        def call(*operands, offsets):
            return jf.paged_attention(*operands, cu_seqlens_q=offsets, return_lse=True, **options)

        return run_kernels(
            lambda *xs: call(*xs[:-1], offsets=xs[-1]),
            self.pack_tokens(self.q),
            *self.caches,
            self.table,
            self.lengths,
            self.offsets,
        )

    def compare(self, actual, q, k, v, **options):
        options = {
            "causal": True,
            "q_lengths": self.counts,
            "kv_lengths": self.lengths,
            "q_offset": self.lengths - self.counts,
        } | options
        run_reference = jit_on_cpu(lambda *operands: reference.attention(*operands, options))
        exact, low_precision = (
            run_reference(*(x.astype(t) for x in (q, k, v))) for t in (np.float32, self.q.dtype)
        )
        assert actual[0].dtype == self.q.dtype
        for name, fill, result, *expected in zip(
            ("out", "lse"), (0, -np.inf), actual, exact, low_precision, strict=True
        ):
            assert_accurate(name, result, *(self.pack_tokens(x, fill) for x in expected))

    def check(self, rope=None, deterministic=False, **options):
        q, (k, v) = self.q, self.dequantized
        if rope:
            q, k = reference.rotate(q, self.lengths - self.counts, rope), reference.rotate(k, 0, rope)
        self.compare(self.attend(rope=rope, deterministic=deterministic, **options), q, k, v, **options)
