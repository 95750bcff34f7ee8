"""A small call of every function and kernel, for the tests that apply to all of them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jax_flash as jf
from tests import reference
from tests.inputs import sample_normal, sample_qkv
from tests.numerics.test_paged_attention import E4M3, MIXED, PagedBatch


@dataclass(eq=False)
class OperationCase:
    function: Callable  # takes the floats, and then the integers
    floats: list
    integers: list
    has_gradient: bool = False
    is_deterministic: bool = True  # Results repeat bit for bit.

    def __call__(self, floats, integers):
        """Return the result and any gradients."""
        if not self.has_gradient:
            return [self.function(*floats, *integers)]
        out, pullback = jax.vjp(lambda *xs: self.function(*xs, *integers), *floats)
        return [out, *pullback(out)]


def make_dense_case(head_dim, q_length=600, kv_length=600, dtype=jnp.bfloat16):
    def attend(q, k, v, q_lengths, kv_lengths, q_offset, left):
        bounds = {"q_lengths": q_lengths, "kv_lengths": kv_lengths, "q_offset": q_offset, "window": (left, 0)}
        return jf.attention(q, k, v, **bounds, deterministic=True)

    integers = [[q_length, q_length // 2], [kv_length, 333], [kv_length - q_length, 33], kv_length // 2]
    return OperationCase(
        attend,
        sample_qkv(2, q_length, kv_length, 6, 2, head_dim, dtype=dtype),
        integers,
        has_gradient=dtype != E4M3,
    )


def make_mods_case(deterministic):
    def attend(q, k, v, bias, table, sinks, ids):
        learned = {"bias": bias, "score_mod": jf.mods.relative_bias(table), "sinks": sinks}
        return jf.attention(q, k, v, **learned, segment_ids=ids, deterministic=deterministic)

    learned = (
        sample_normal(5, 1, 4, 328, 328),
        sample_normal(6, 4, 41, dtype=np.float32),
        sample_normal(7, 4, dtype=np.float32),
    )
    ids = np.arange(328) // np.array([[90], [7]]) % 3
    return OperationCase(
        attend,
        [*sample_qkv(2, 328, head_dim=32), *learned],
        [ids],
        has_gradient=True,
        is_deterministic=deterministic,
    )


def make_varlen_case(dtype):
    attend = functools.partial(jf.varlen_attention, causal=True, deterministic=True)
    offsets = [[3, 300, 300, 301, 440, 690], [0, 310, 320, 320, 400, 777]]
    return OperationCase(
        attend,
        [x[0] for x in sample_qkv(1, 700, 800, head_dim=128, dtype=dtype)],
        offsets,
        has_gradient=dtype != E4M3,
    )


def make_ring_case():
    def attend(q, k, v, lengths):
        options = {"q_lengths": lengths, "kv_lengths": lengths, "causal": True, "deterministic": True}
        return jax.vmap(lambda *xs: jf.ring_attention(*xs, "ring", **options), axis_name="ring")(q, k, v)

    return OperationCase(attend, [x[:, None] for x in sample_qkv(2, 200)], [[333]])


def make_paged_case(rope=None, **layout):
    def attend(q, k, v, table, lengths, offsets):
        return jf.paged_attention(q, k, v, table, lengths, cu_seqlens_q=offsets, rope=rope)

    paged_batch = PagedBatch(*MIXED, **layout)
    caches = [np.asarray(getattr(cache, "qvalue", cache)) for cache in paged_batch.caches]
    return OperationCase(
        attend,
        [paged_batch.pack_tokens(paged_batch.q), *caches],
        [paged_batch.table.clip(0), paged_batch.lengths, paged_batch.offsets],
    )


def make_mla_case(counts, page_size):
    def attend(q_latent, q_rope, latents, ropes, table, lengths, *offsets):
        paging = {"page_table": table, "kv_lengths": lengths, "cu_seqlens_q": next(iter(offsets), None)}
        return jf.mla_attention(q_latent, q_rope, latents, ropes, **paging, scale=0.07)

    paged_batch = PagedBatch(
        counts, [1300, 70, 0, 129], page_size, head_count=20, kv_head_count=1, value_dim=512
    )
    queries = map(paged_batch.pack_tokens, (sample_normal(7, *paged_batch.q.shape[:3], 512), paged_batch.q))
    floats = [*queries, *(cache[:, :, 0] for cache in paged_batch.caches[::-1])]
    offsets = [paged_batch.offsets] if paged_batch.is_ragged else []
    return OperationCase(attend, floats, [paged_batch.table.clip(0), paged_batch.lengths, *offsets])


def make_append_case():
    def append(k, cache, table, lengths, offsets):
        return jf.append_kv(cache, cache, k, k, table, lengths, cu_seqlens_q=offsets)[0]

    integers = [[[0, 3], [4, 1]], [7, 5], [0, 6, 8]]
    return OperationCase(append, [sample_normal(0, 9, 2, 8), sample_normal(1, 5, 4, 2, 8)], integers)


def make_grouped_case(name, fp8):
    sizes = np.array([530, 0, 17, 191, 1, 300])
    return OperationCase(
        lambda lhs, rhs, groups: jf.grouped_matmul(lhs, rhs, **{name: groups}, fp8=fp8),
        [sample_normal(0, 1100, 200), sample_normal(1, 6, 200, 264)],
        [sizes if name == "group_sizes" else reference.get_row_groups(sizes, 1100) % 7],
        has_gradient=True,
    )


def make_masked_case():
    floats = [sample_normal(0, 3, 150, 72), sample_normal(1, 3, 72, 136)]
    return OperationCase(jf.masked_grouped_matmul, floats, [[150, 0, 8]], has_gradient=True)


def make_moe_case():
    floats = [
        sample_normal(n, *shape)
        for n, shape in enumerate([(700, 136), (5, 136, 144), (5, 72, 136), (700, 2)])
    ]
    ids = np.random.default_rng(0).integers(0, 6, (700, 2))
    return OperationCase(
        lambda x, w_in, w_out, gates, ids: jf.moe(x, w_in, w_out, ids, gates),
        floats,
        [ids],
        has_gradient=True,
    )


_BUILDERS = {
    "dense-64": lambda: make_dense_case(64),
    "dense-128": lambda: make_dense_case(128),
    "dense-256": lambda: make_dense_case(256),
    "dense-fp8": lambda: make_dense_case(128, dtype=E4M3),
    "dense-split": lambda: make_dense_case(64, q_length=2, kv_length=3000),
    "mods": lambda: make_mods_case(deterministic=False),
    "mods-deterministic": lambda: make_mods_case(deterministic=True),
    "varlen": lambda: make_varlen_case(jnp.bfloat16),
    "varlen-fp8": lambda: make_varlen_case(E4M3),
    "ring": make_ring_case,
    "paged": lambda: make_paged_case(head_count=7, kv_head_count=1),
    "paged-cp-async": lambda: make_paged_case(jf.Rope(), page_size=1, head_dim=128, fp8=E4M3),
    "mla": lambda: make_mla_case(1, page_size=64),
    "mla-cp-async": lambda: make_mla_case([1, 9, 0, 2], page_size=1),
    "append": make_append_case,
    "grouped": lambda: make_grouped_case("group_sizes", fp8=False),
    "grouped-fp8": lambda: make_grouped_case("group_ids", fp8=True),
    "masked": make_masked_case,
    "moe": make_moe_case,
}
CASE_NAMES = list(_BUILDERS)
EXTREMES = [-(2**31), -1, 0, 1, 63, 64, 65, 127, 128, 129, 2**31 - 1]


def make_case(name):
    case = _BUILDERS[name]()
    case.integers = [np.asarray(x, np.int32) for x in case.integers]
    return case


def corrupt_arguments(case, rng):
    """Return the arguments of `case` with extreme and shuffled integers, and with NaN and infinity."""

    def replace_entries(x, values, fraction):
        return np.where(rng.random(x.shape) < fraction, rng.choice(values, x.shape).astype(x.dtype), x)

    integers = [
        replace_entries(x, [*EXTREMES, *x.ravel()[:20]], rng.choice([0.1, 0.5])) for x in case.integers
    ]
    return [
        replace_entries(x, [np.nan, np.inf, -np.inf], rng.choice([0, 1e-3])) for x in case.floats
    ], integers
