"""Ring attention against attention on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_flash as jf
from jax_flash._attention import fallback
from tests import reference
from tests.assertions import assert_accurate, assert_same, compute_relative_error
from tests.harness import UNOPTIMIZED, jit_on_cpu, run_kernels
from tests.inputs import sample_normal, sample_qkv

B, T, H = 2, 96, 4
IDS = np.random.default_rng(0).permutation(99)[(np.random.default_rng(1).random((B, T)) < 0.06).cumsum(1)]
TRAINED = {"sinks": sample_normal(5, H, dtype=np.float32), "table": sample_normal(6, H, 21, dtype=np.float32)}


def make_all_options(trained):
    return {
        "causal": True,
        "window": (50, 0),
        "softcap": 3.0,
        "sinks": trained["sinks"],
        "alibi_slopes": trained["sinks"] / 20,
        "score_mod": jf.mods.relative_bias(trained["table"]),
        "mask_mod": lambda b, h, p, j: (p + j + h) % 5 > 0,
        "dropout_rate": 0.2,
        "dropout_key": np.array([1, 2], np.uint32),
    }


def make_mesh(device_count, kind=AxisType.Auto):
    return jax.make_mesh((device_count,), ("ring",), (kind,), devices=jax.devices("cpu")[:device_count])


def apply_layout(attend, layout, device_count):
    """`attend` takes the trained arrays, and then the arrays that `layout` permutes."""

    def attend_in_layout(trained, *arrays):
        if layout == "contiguous":
            return attend(trained, *arrays)
        return [
            jf.unzigzag(x, device_count)
            for x in attend(trained, *(jf.zigzag(x, device_count) for x in arrays))
        ]

    return attend_in_layout


def make_ring_attention(options, layout):
    return lambda trained, q, k, v, *ids: jf.ring_attention(
        q,
        k,
        v,
        "ring",
        layout=layout,
        return_lse=True,
        segment_ids=ids[0] if ids else None,
        **options(trained),
    )


def shard_over_ring(attend, mesh, check_vma=True):
    def mapped(trained, *arrays):
        specs = P(), *[P(None, "ring")] * len(arrays)
        return jax.shard_map(
            attend, mesh=mesh, in_specs=specs, out_specs=P(None, "ring"), check_vma=check_vma
        )(trained, *arrays)

    return mapped


def make_ring_vjp(attend):
    """Like `make_attention_vjp`, with a dictionary of trained arrays as the first argument."""

    def results(trained, q, k, v, d_out, d_lse, *ids):
        (out, lse), pullback = jax.vjp(lambda *xs: tuple(attend(*xs, *ids)), trained, q, k, v)
        return out, lse, pullback((d_out.astype(out.dtype), d_lse))

    return results


def make_arguments(kv_length=T, dtype=np.float32, q_length=T, head_dim=16):
    cotangents = (
        sample_normal(3, B, q_length, H, head_dim, dtype=dtype),
        sample_normal(4, B, q_length, H, dtype=np.float32),
    )
    return [TRAINED, *sample_qkv(B, q_length, kv_length, H, head_dim=head_dim, dtype=dtype), *cotangents]


def check_ring(options, layout, inputs, device_count=4, check_vma=True):
    def attend_unsharded(trained, q, k, v, *ids):
        return jf.attention(q, k, v, return_lse=True, segment_ids=ids[0] if ids else None, **options(trained))

    attend = apply_layout(
        shard_over_ring(make_ring_attention(options, layout), make_mesh(device_count), check_vma),
        layout,
        device_count,
    )
    assert_same(
        jax.jit(make_ring_vjp(attend), compiler_options=UNOPTIMIZED)(*inputs),
        jit_on_cpu(make_ring_vjp(attend_unsharded))(*inputs),
    )


@pytest.mark.parametrize(
    ("layout", "options"),
    [("contiguous", {}), ("zigzag", {"window": (7, 30)})],
    ids=str,
)
def test_ring_full_and_windowed(layout, options):
    """The tests below cover causal masks, with and without a window."""
    check_ring(lambda _: options, layout, make_arguments())


@pytest.mark.parametrize(("layout", "check_vma"), [("contiguous", False), ("zigzag", True)])
def test_all_options(layout, check_vma):
    check_ring(make_all_options, layout, [*make_arguments(), IDS], check_vma=check_vma)


@pytest.mark.parametrize("device_count", [1, 3])
def test_rings_of_any_size_with_more_keys_than_queries(device_count):
    check_ring(lambda _: {"causal": True}, "zigzag", make_arguments(kv_length=2 * T), device_count)


def test_ring_with_fully_padded_shards():
    inputs, lengths = make_arguments(), np.array([30, 0])
    for x in inputs[1:]:
        x[np.arange(T) >= lengths[:, None]] = np.nan
    check_ring(
        lambda x: {"causal": True, "q_lengths": lengths, "kv_lengths": lengths, "sinks": x["sinks"]},
        "zigzag",
        inputs,
    )


@pytest.mark.parametrize(
    ("layout", "head_dim", "score_option"), [("contiguous", 136, "softcap"), ("zigzag", 60, "score_mod")]
)
@pytest.mark.kernel_sweep(fallback_count=0)
def test_ring_kernels_under_vmap(layout, head_dim, score_option):
    """`vmap` also binds an axis name, so one GPU can run four shards."""

    def options(trained):
        return {
            name: x
            for name, x in make_all_options(trained).items()
            if name in ("causal", "sinks", score_option)
        }

    def run_under_vmap(trained, *arrays):
        arrays = [jf.zigzag(x, 4) for x in arrays] if layout == "zigzag" else arrays
        one_device = functools.partial(make_ring_vjp(make_ring_attention(options, layout)), trained)
        out, lse, (d_trained, *gradients) = jax.vmap(one_device, 1, 1, axis_name="ring")(
            *(x.reshape(B, 4, -1, *x.shape[2:]) for x in arrays)
        )
        joined = [x.reshape(B, -1, *x.shape[3:]) for x in (out, lse, *gradients)]
        out, lse, *gradients = [jf.unzigzag(x, 4) for x in joined] if layout == "zigzag" else joined
        return out, lse, ({name: x.sum(1) for name, x in d_trained.items()}, *gradients)

    def expected(trained, q, k, v, ids):
        return reference.attention(q, k, v, options(trained) | {"segment_ids": (ids, ids)})

    inputs, ids = make_arguments(600, jnp.bfloat16, 600, head_dim), IDS.repeat(7, 1)[:, :600]
    actual = run_kernels(run_under_vmap, *inputs, ids)
    inputs_fp32 = [inputs[0], *(x.astype(np.float32) for x in inputs[1:])]
    exact, low_precision = (
        jit_on_cpu(make_ring_vjp(expected))(*arrays, ids) for arrays in (inputs_fp32, inputs)
    )
    # Four numbers are too few to compare two errors by, so the sinks' gradient gets an absolute bound.
    d_sinks = [results[2][0].pop("sinks") for results in (actual, exact, low_precision)]
    assert compute_relative_error(d_sinks[0], d_sinks[1]) < 2**-8
    for index, results in enumerate(zip(*map(jax.tree.leaves, (actual, exact, low_precision)), strict=True)):
        assert_accurate(str(index), *results)


def test_pmap_and_checkpoint():
    def loss(attend, *operands):
        return (jax.checkpoint(attend, policy=jf.save_attention)(*operands) ** 2).sum()

    operands = [x[0] for x in sample_qkv(1, T, dtype=np.float32)]
    per_device = jax.grad(
        functools.partial(loss, lambda *xs: jf.ring_attention(*xs, "ring", causal=True)), (0, 1, 2)
    )
    actual = jax.pmap(per_device, "ring", devices=jax.devices("cpu")[:4])(
        *(x.reshape(4, -1, *x.shape[1:]) for x in operands)
    )
    expected = jit_on_cpu(
        jax.grad(functools.partial(loss, functools.partial(jf.attention, causal=True)), (0, 1, 2))
    )(*operands)
    assert_same([np.concatenate(x) for x in jax.device_get(actual)], expected)


@pytest.mark.parametrize(
    ("layout", "window", "pair_count"),
    [("contiguous", None, 10), ("zigzag", None, 36), ("contiguous", 5, 7), ("zigzag", 5, 15)],
)
def test_ring_skips_fully_masked_chunks(patch, layout, window, pair_count):
    visits, compute_forward = [], fallback.compute_forward

    def count_visit(*arguments):
        jax.debug.callback(lambda: visits.append(1))
        return compute_forward(*arguments)

    patch(fallback, "compute_forward", count_visit)
    attend = shard_over_ring(
        make_ring_attention(lambda _: {"causal": True, "window": window}, layout), make_mesh(4)
    )
    jax.block_until_ready(jax.jit(attend)(*make_arguments()[:4]))
    jax.effects_barrier()
    assert len(visits) == pair_count


def test_ring_memory_scales_with_shard_size():
    def get_workspace_bytes(device_count):
        mesh, inputs = (
            make_mesh(device_count),
            make_arguments(512 * device_count, q_length=512 * device_count, head_dim=64),
        )
        shapes = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, P(None, "ring")))
            for x in inputs[1:]
        ]
        step = (
            jax.jit(
                make_ring_vjp(
                    shard_over_ring(make_ring_attention(lambda _: {"causal": True}, "zigzag"), mesh)
                )
            )
            .lower(TRAINED, *shapes)
            .compile(UNOPTIMIZED)
        )
        assert "all-gather" not in step.as_text()
        return step.memory_analysis().temp_size_in_bytes

    assert get_workspace_bytes(8) < 1.1 * get_workspace_bytes(4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_zigzag_on_a_sharded_axis(kind):
    mesh = make_mesh(2, kind)
    with jax.set_mesh(mesh):
        x = jax.jit(lambda x: jf.zigzag(x, 2, -1))(jax.device_put(np.arange(8), P("ring")))
        assert x.tolist() == [0, 1, 6, 7, 2, 3, 4, 5] and jf.unzigzag(x, 2, 0).tolist() == list(range(8))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"axis_name": "other"}, ValueError, "axis_name must name an axis"),
        ({"layout": "striped"}, ValueError, "layout must be"),
        ({"layout": "zigzag"}, ValueError, "2 equal chunks"),
        ({"bias": np.zeros((1, 1, 1))}, TypeError, "takes no bias"),
        ({"segment_ids": np.zeros(6, int)}, ValueError, r"segment_ids must have shape \(3,\)"),
    ],
)
def test_invalid_arguments_raise(changes, error, message):
    with pytest.raises(error, match=message):
        jax.vmap(functools.partial(jf.ring_attention, **{"axis_name": "ring"} | changes), axis_name="ring")(
            *sample_qkv(2, 3)
        )
