"""Operations on meshes of eight virtual CPUs, and of one device of the default backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_flash as jf
from jax_flash._attention import fallback
from jax_flash._attention.paged import fallback as paged_fallback
from tests.assertions import assert_same
from tests.harness import jit_on_cpu, run_kernels
from tests.inputs import sample_normal, sample_qkv

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
each_axis_type = pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
BATCH_AND_HEADS = P("data", None, "model")
LENGTHS = np.array([40, 7, 33, 0])


def make_cpu_mesh(*axis_types):
    return jax.make_mesh((2, 4), ("data", "model"), axis_types, devices=jax.devices("cpu"))


def make_operands(kv_head_count=4):
    return sample_qkv(4, 40, head_count=8, kv_head_count=kv_head_count, head_dim=16, dtype=np.float32)


def attend(q, k, v, lengths=LENGTHS):
    return jf.attention(q, k, v, causal=True, kv_lengths=lengths, q_offset=0)


def make_training_step(function):
    """Return `operands -> [result, *gradients]`, with the result as its own cotangent."""
    return lambda *xs: (out := function(*xs), jax.vjp(function, *xs)[1](out))


def run_on_one_cpu(function, *arrays):
    return jax.jit(make_training_step(function))(*jax.device_put(arrays, jax.devices("cpu")[0]))


@pytest.fixture
def local_shapes(monkeypatch):
    """Record the local shapes of q and k. XLA would silently partition a fallback with a wrong rule."""
    shapes, forward = [], fallback.compute_forward

    def record_shapes(options, inputs):
        shapes.append((inputs.q.shape[1:], inputs.k.shape[1:]))
        return forward(options, inputs)

    monkeypatch.setattr(fallback, "compute_forward", record_shapes)
    jax.clear_caches()
    return shapes


def check_sharded(mesh, function, arrays, specs, run_reference=attend, by_entry=True):
    """Compare both passes with one device, and return the text of the compiled program."""
    expected = run_on_one_cpu(run_reference, *arrays)
    sharded = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(make_training_step(function)).lower(*sharded).compile()
        assert_same(compiled(*sharded), expected, by_entry=by_entry)
    return compiled.as_text()


@pytest.mark.parametrize("axis_types", [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)], ids=str)
def test_batch_and_heads(axis_types, local_shapes):
    assert "all-gather" not in check_sharded(
        make_cpu_mesh(*axis_types), attend, make_operands(), [BATCH_AND_HEADS] * 3
    )
    assert local_shapes[-1] == ((40, 2, 16), (40, 1, 16))


@each_axis_type
@pytest.mark.parametrize("kv_head_count", [1, 2])
def test_fewer_key_heads_than_devices(axis_type, kv_head_count, local_shapes):
    text = check_sharded(
        make_cpu_mesh(axis_type, axis_type),
        attend,
        make_operands(kv_head_count),
        [BATCH_AND_HEADS, P("data"), P("data")],
    )
    assert "all-gather" not in text
    assert local_shapes[-1] == ((40, 2, 16), (40, 1, 16))


@each_axis_type
@pytest.mark.parametrize(
    "specs",
    [[BATCH_AND_HEADS, P("model"), P(None, None, "data")], [P("data", "model")] * 3],
    ids=["unlike", "sequence"],
)
def test_mismatched_shardings_match_reference(axis_type, specs):
    check_sharded(make_cpu_mesh(axis_type, axis_type), attend, make_operands(), specs)


@each_axis_type
def test_sharded_vmap_axis(axis_type):
    mapped = jax.vmap(functools.partial(attend, lengths=30))
    assert "all-gather" not in check_sharded(
        make_cpu_mesh(axis_type, axis_type), mapped, make_operands(), [BATCH_AND_HEADS] * 3, mapped
    )


@each_axis_type
def test_without_a_mesh_in_context(axis_type, local_shapes):
    expected = run_on_one_cpu(attend, *make_operands())
    sharded = jax.device_put(
        make_operands(), NamedSharding(make_cpu_mesh(axis_type, axis_type), BATCH_AND_HEADS)
    )
    assert_same(jax.jit(make_training_step(attend))(*sharded), expected)
    assert local_shapes[-1] == ((40, 2, 16), (40, 1, 16))
    assert_same(attend(*sharded), expected[0])


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_with_replicated_keys(check_vma):
    specs = BATCH_AND_HEADS, P("data"), P("data")
    mapped = jax.shard_map(
        attend, in_specs=(*specs, P("data")), out_specs=BATCH_AND_HEADS, check_vma=check_vma
    )
    check_sharded(
        make_cpu_mesh(AUTO, AUTO),
        lambda *xs: mapped(*xs, jnp.asarray(LENGTHS)),
        make_operands(kv_head_count=1),
        specs,
    )


def test_partial_shard_map(local_shapes):
    function = functools.partial(attend, lengths=30)
    mapped = jax.shard_map(function, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    assert "all-gather" not in check_sharded(
        make_cpu_mesh(AUTO, AUTO), mapped, make_operands(), [BATCH_AND_HEADS] * 3, function
    )
    assert local_shapes[-1] == ((40, 2, 16), (40, 1, 16))


def test_pmap():
    results = jax.pmap(
        lambda n, *xs: make_training_step(lambda *xs: attend(*xs, n))(*xs), devices=jax.devices("cpu")[:4]
    )
    assert_same(results(LENGTHS, *make_operands()), run_on_one_cpu(attend, *make_operands()))


@each_axis_type
def test_single_device_mesh(axis_type):
    arrays = sample_qkv(4, 40)
    expected = jax.jit(make_training_step(attend))(*arrays)
    mesh = jax.make_mesh((1, 1), ("data", "model"), (axis_type, axis_type), devices=jax.devices()[:1])
    with jax.set_mesh(mesh):
        assert_same(
            run_kernels(make_training_step(attend), *jax.device_put(arrays, BATCH_AND_HEADS)), expected
        )


@each_axis_type
@pytest.mark.parametrize("fp8", [False, True])
def test_grouped_matmul_sharded_on_k_and_n(axis_type, fp8):
    arrays = sample_normal(0, 50, 256, dtype=np.float32), sample_normal(1, 3, 256, 512, dtype=np.float32)
    multiply = functools.partial(jf.grouped_matmul, group_sizes=np.array([20, 0, 25]), fp8=fp8)
    if fp8:  # Quantizing the result as its own cotangent would magnify its rounding errors.
        arrays = [np.sign(x) for x in arrays]
    text = check_sharded(
        make_cpu_mesh(axis_type, axis_type),
        multiply,
        arrays,
        [P(None, "data"), P(None, "data", "model")],
        multiply,
    )
    assert "all-gather" not in text


@each_axis_type
def test_masked_groups_on_different_devices(axis_type):
    arrays = sample_normal(0, 4, 20, 16, dtype=np.float32), sample_normal(1, 4, 16, 8, dtype=np.float32)
    multiply = functools.partial(jf.masked_grouped_matmul, row_counts=LENGTHS)
    assert "all-gather" not in check_sharded(
        make_cpu_mesh(axis_type, axis_type), multiply, arrays, [P("model")] * 2, multiply
    )


@each_axis_type
def test_moe_sharded_on_tokens(axis_type):
    shapes = (32, 16), (3, 16, 16), (3, 8, 16), (32, 2), (3, 16)
    arrays = [sample_normal(seed, *shape, dtype=np.float32) for seed, shape in enumerate(shapes)]

    def layer(x, w_in, w_out, gate_weights, b_out):
        return jf.moe(x, w_in, w_out, (gate_weights > 0).astype(int), gate_weights, b_out=b_out)

    token_spec = P(("data", "model"))
    assert "all-gather" not in check_sharded(
        make_cpu_mesh(axis_type, axis_type), layer, arrays, [token_spec, P(), P(), token_spec, P()], layer
    )


@each_axis_type
def test_quantize_on_shards(axis_type):
    x = sample_normal(0, 256, 512)
    sharded = jax.device_put(x, NamedSharding(make_cpu_mesh(axis_type, axis_type), P("data", "model")))
    quantize = jax.jit(functools.partial(jf.quantize, block=(128, 128)))
    assert "all-gather" not in quantize.lower(sharded).compile().as_text()
    assert_same(quantize(sharded), quantize(jax.device_put(x, jax.devices("cpu")[0])))


@each_axis_type
def test_mods_sinks_and_dropout_see_global_indices(axis_type):
    def attend(q, k, v, bias, sinks, table):
        return jf.attention(
            q,
            k,
            v,
            bias=bias,
            sinks=sinks,
            alibi_slopes=sinks / 9,
            dropout_rate=0.3,
            dropout_key=jax.random.key(0),
            segment_ids=np.arange(160).reshape(4, 40) // 23,
            mask_mod=lambda b, h, p, j: (p + j + b + h) % 3 > 0,
            score_mod=lambda s, b, h, p, j: s * table[b, h],
        )

    extra = [
        sample_normal(seed, *shape, dtype=np.float32)
        for seed, shape in enumerate([(1, 8, 40, 40), (8,), (4, 8)])
    ]
    specs = [BATCH_AND_HEADS] * 3 + [P(None, "model"), P("model"), P()]
    assert "all-gather" not in check_sharded(
        make_cpu_mesh(axis_type, axis_type), attend, [*make_operands(), *extra], specs, attend
    )


@pytest.mark.parametrize("check_vma", [True, False])
def test_replicated_table_inside_shard_map(check_vma):
    def attend(q, k, v, table):
        return jf.attention(q, k, v, score_mod=jf.mods.relative_bias(table), mask_mod=jf.mods.chunked(16))

    specs = P("data"), P("data"), P("data"), P()
    mapped = jax.shard_map(attend, in_specs=specs, out_specs=P("data"), check_vma=check_vma)
    check_sharded(
        make_cpu_mesh(AUTO, AUTO),
        mapped,
        [*make_operands(), sample_normal(0, 8, 9, dtype=np.float32)],
        specs,
        attend,
    )


PAGING = np.arange(12).reshape(4, 3), np.array([12, 3, 7, 0])


def make_paged_operands(kv_head_count):
    caches = [sample_normal(n, 2, 12, 4, kv_head_count, 16, dtype=np.float32) for n in range(2)]
    return [
        *sample_qkv(4, 3, head_count=8, kv_head_count=kv_head_count, head_dim=16, dtype=np.float32),
        *caches,
    ]


def append_and_attend(q, k, v, k_pages, v_pages, *paging, is_ragged=False):
    caches, paging = (k_pages, v_pages), paging or PAGING
    options = {"layer": 1, "cu_seqlens_q": np.array([0, 5, 6, 11, 11]) if is_ragged else None}
    q, k, v = (x.reshape(12, *x.shape[2:]) if is_ragged else x for x in (q, k, v))
    caches = jf.append_kv(*caches, k, v, *paging, **options)
    mods = {"sinks": np.arange(8.0, dtype=np.float32), "score_mod": lambda s, b, h, p, j: s * (b + h) / 9}
    return jf.paged_attention(q, *caches, *paging, rope=jf.Rope(), **options | mods), caches


def check_forward(mesh, function, arrays, specs):
    expected = jax.jit(function)(*jax.device_put(arrays, jax.devices("cpu")[0]))
    with jax.set_mesh(mesh):
        sharded = [jax.device_put(x, spec) for x, spec in zip(arrays, specs, strict=True)]
        compiled = jax.jit(function).lower(*sharded).compile()
        assert_same(compiled(*sharded), expected)
    return compiled.as_text()


@pytest.fixture
def local_paged_shapes(patch):
    """Record the shapes of q and of the key cache on one device."""
    shapes, attend = [], paged_fallback.compute_paged_attention
    patch(
        paged_fallback,
        "compute_paged_attention",
        lambda options, x, *rest: shapes.append((x.q.shape, x.k.shape)) or attend(options, x, *rest),
    )
    return shapes


@each_axis_type
@pytest.mark.parametrize(("kv_head_count", "is_ragged"), [(4, False), (4, True), (2, False)])
def test_kv_cache_sharded_on_heads(axis_type, kv_head_count, is_ragged, local_paged_shapes):
    axis = "model" if kv_head_count == 4 else None
    specs = [P(None, None, "model"), *[P(None, None, axis)] * 2, *[P(None, None, None, axis)] * 2]
    text = check_forward(
        make_cpu_mesh(axis_type, axis_type),
        functools.partial(append_and_attend, is_ragged=is_ragged),
        make_paged_operands(kv_head_count),
        specs,
    )
    assert "all-gather" not in text
    assert local_paged_shapes[-1] == ((1, 12, 2, 16) if is_ragged else (4, 3, 2, 16), (2, 12, 4, 1, 16))


@each_axis_type
def test_serving_with_a_sharded_batch(axis_type):
    check_forward(
        make_cpu_mesh(axis_type, axis_type),
        append_and_attend,
        [*make_paged_operands(4), *PAGING],
        [BATCH_AND_HEADS] * 3 + [P(None, None, None, "model")] * 2 + [P("data")] * 2,
    )


@each_axis_type
def test_mla_sharded_on_batch_and_heads(axis_type, local_paged_shapes):
    def attend(*operands):
        return jf.mla_attention(*operands, *PAGING, scale=0.2)

    arrays = [
        sample_normal(n, *shape, dtype=np.float32)
        for n, shape in enumerate([(4, 2, 8, 16), (4, 2, 8, 8), (12, 4, 16), (12, 4, 8)])
    ]
    assert "all-gather" not in check_forward(
        make_cpu_mesh(axis_type, axis_type), attend, arrays, [BATCH_AND_HEADS, BATCH_AND_HEADS, P(), P()]
    )
    assert local_paged_shapes[-1][0] == (2, 2, 2, 24)


@pytest.mark.parametrize("check_vma", [True, False])
def test_serving_inside_shard_map(check_vma):
    def step(q, k, v, *caches):
        return jf.paged_attention(q, *jf.append_kv(*caches, k, v, *PAGING, layer=0), *PAGING, layer=0)

    arrays, specs = (
        make_paged_operands(4),
        (*[P(None, None, "model")] * 3, *[P(None, None, None, "model")] * 2),
    )
    mapped = jax.shard_map(
        step, mesh=make_cpu_mesh(AUTO, AUTO), in_specs=specs, out_specs=specs[0], check_vma=check_vma
    )
    assert_same(jax.jit(mapped)(*arrays), jit_on_cpu(step)(*arrays))


@each_axis_type
def test_varlen_sharded_on_heads(axis_type):
    def attend(*operands):
        return jf.varlen_attention(*operands, np.array([0, 9, 9, 37]), causal=True)

    assert "all-gather" not in check_sharded(
        make_cpu_mesh(axis_type, axis_type),
        attend,
        [x[0] for x in make_operands()],
        [P(None, "model")] * 3,
        attend,
    )


@each_axis_type
def test_fp8_attention_with_a_scale_for_each_head(axis_type):
    arrays = jax.device_get(
        [jit_on_cpu(functools.partial(jf.quantize, block=(1, None, 1, None)))(x) for x in make_operands()]
    )
    assert "all-gather" not in check_forward(
        make_cpu_mesh(axis_type, axis_type), attend, arrays, [BATCH_AND_HEADS] * 3
    )


def run_ring_and_moe(q, k, v, w_in, w_out, axis_name=None):
    out = (
        jf.ring_attention(q, k, v, axis_name, causal=True)
        if axis_name
        else jf.attention(q, k, v, causal=True)
    )
    rows = out.reshape(-1, out.shape[-1])
    ids = jnp.broadcast_to(jnp.arange(2), (len(rows), 2))
    return jf.moe(rows, w_in, w_out, ids, jnp.ones(ids.shape), axis_name=axis_name).reshape(out.shape)


def test_ring_and_expert_parallel_in_partial_shard_map(local_shapes):
    arrays = [
        *make_operands(),
        sample_normal(3, 2, 16, 16, dtype=np.float32) / 4,
        sample_normal(4, 2, 8, 16, dtype=np.float32),
    ]
    manual = (*[P(None, "data")] * 3, P("data"), P("data"))
    function = functools.partial(run_ring_and_moe, axis_name="data")
    mapped = jax.shard_map(function, in_specs=manual, out_specs=manual[0], axis_names={"data"})
    specs = [*[P("model", "data")] * 3, *manual[3:]]
    check_sharded(make_cpu_mesh(AUTO, AUTO), mapped, arrays, specs, run_ring_and_moe, by_entry=False)
    assert local_shapes[-1] == ((20, 8, 16), (20, 4, 16))


def test_parallel_operations_on_single_device_mesh():
    arrays = [
        *sample_qkv(2, 200),
        sample_normal(3, 2, 64, 128) / np.asarray(8, jnp.bfloat16),
        sample_normal(4, 2, 64, 64),
    ]
    pages = [x.astype(jnp.bfloat16) for x in make_paged_operands(4)]
    expected = jax.device_get([jax.jit(run_ring_and_moe)(*arrays), jax.jit(append_and_attend)(*pages)[0]])
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (EXPLICIT,), devices=jax.devices()[:1])):
        mapped = jax.shard_map(
            functools.partial(run_ring_and_moe, axis_name="x"), in_specs=P("x"), out_specs=P("x")
        )
        sharded_pages = [jax.device_put(x, P(*[None] * (x.ndim - 2), "x")) for x in pages]
        assert_same(
            [
                run_kernels(mapped, *jax.device_put(arrays, P("x"))),
                run_kernels(append_and_attend, *sharded_pages)[0],
            ],
            expected,
        )


def test_pmap_sums_the_gradients_of_replicated_parameters():
    def loss(replicated, q, k, v):
        out = jf.attention(
            q, k, v, sinks=replicated["sinks"], score_mod=jf.mods.relative_bias(replicated["table"])
        )
        return (
            jf.grouped_matmul(out.reshape(-1, 16), replicated["weights"], np.array([100, 200])) ** 2
        ).sum()

    shapes = {"sinks": (8,), "table": (8, 9), "weights": (2, 16, 8)}
    replicated = {name: sample_normal(0, *shape, dtype=np.float32) for name, shape in shapes.items()}
    losses = jax.pmap(loss, in_axes=(None, 0, 0, 0), devices=jax.devices("cpu")[:4])
    expected = jit_on_cpu(
        jax.grad(lambda replicated, *xs: jax.vmap(loss, (None, 0, 0, 0))(replicated, *xs).sum())
    )
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same(
            jax.grad(lambda replicated: losses(replicated, *make_operands()).sum())(replicated),
            expected(replicated, *make_operands()),
        )
