"""`moe` with expert parallelism, against `moe` on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_flash as jf
from jax_flash._moe.expert_parallel import compute_capacity
from tests import reference
from tests.assertions import assert_accurate, assert_same
from tests.harness import jit_on_cpu, make_vjp_function, run_kernels
from tests.inputs import sample_normal

TOKEN_COUNT, EXPERT_COUNT, TOP_K, DEVICE_COUNT = 384, 8, 2, 4
RANDOM = np.random.default_rng(0).integers(0, EXPERT_COUNT, (TOKEN_COUNT, TOP_K))
ROUTINGS = {
    "even": RANDOM,
    "all to one expert": np.full_like(RANDOM, 5),
    "one device's tokens to one device": np.where(
        np.arange(TOKEN_COUNT)[:, None] < TOKEN_COUNT // DEVICE_COUNT, RANDOM % 2, RANDOM
    ),
    "invalid ids": RANDOM * 2 - 4,
    "only invalid ids": np.full_like(RANDOM, -1),
}


def make_operands(dtype=np.float32, dim=16):
    shapes = (
        (TOKEN_COUNT, dim),
        (EXPERT_COUNT, dim, 2 * dim),
        (EXPERT_COUNT, dim, dim),
        (TOKEN_COUNT, TOP_K),
        (EXPERT_COUNT, 2 * dim),
        (EXPERT_COUNT, dim),
    )
    arrays = [
        sample_normal(n, *shape, dtype=np.float32) / (dim**0.5 if len(shape) == 3 else 1)
        for n, shape in enumerate(shapes)
    ]
    return [
        sample_normal(9, TOKEN_COUNT, dim, dtype=dtype),
        *(x.astype(dtype) for x in arrays[:3]),
        *arrays[3:],
    ]


def run_layer(x, w_in, w_out, gate_weights, b_in, b_out, ids, **options):
    return jf.moe(x, w_in, w_out, ids, gate_weights, b_in=b_in, b_out=b_out, **options)


def make_sharded_layer(shape, names, check_vma=True, **options):
    """Tokens are sharded over all mesh axes, and experts over the last."""
    mesh = jax.make_mesh(
        shape, names, (jax.sharding.AxisType.Auto,) * len(shape), devices=jax.devices("cpu")[: np.prod(shape)]
    )
    token_spec, expert_spec = P(names), P(names[-1])
    specs = token_spec, expert_spec, expert_spec, token_spec, expert_spec, expert_spec, token_spec
    return jax.shard_map(
        functools.partial(run_layer, axis_name=names[-1], **options),
        mesh=mesh,
        in_specs=specs,
        out_specs=token_spec,
        check_vma=check_vma,
    )


@pytest.mark.parametrize(
    ("shape", "names", "check_vma"),
    [
        ((DEVICE_COUNT,), ("expert",), False),
        ((2, DEVICE_COUNT), ("data", "expert"), True),
        ((1,), ("expert",), True),
    ],
    ids=str,
)
def test_expert_parallel_routing_without_recompilation(shape, names, check_vma):
    assignment_count = TOKEN_COUNT * TOP_K // DEVICE_COUNT
    assert (
        compute_capacity(assignment_count, DEVICE_COUNT) < assignment_count // 2
    )  # Skew takes three rounds.
    step = (
        jax.jit(make_vjp_function(make_sharded_layer(shape, names, check_vma), 6))
        .lower(*make_operands(), RANDOM)
        .compile()
    )
    assert "all-gather" not in step.as_text()
    expected = jit_on_cpu(make_vjp_function(run_layer, 6))
    for ids in ROUTINGS.values():
        assert_same(step(*make_operands(), ids), expected(*make_operands(), ids))


def test_quantized_weights():
    _, x, *weights, gate_weights, b_in, b_out = make_operands(dim=128)
    quantized = jax.device_get(
        [jit_on_cpu(functools.partial(jf.quantize, block=(1, 128, 128)))(w) for w in weights]
    )
    inputs = x, *quantized, gate_weights, b_in, b_out, ROUTINGS["all to one expert"]
    assert_same(
        jax.jit(make_sharded_layer((DEVICE_COUNT,), ("expert",)))(*inputs), jit_on_cpu(run_layer)(*inputs)
    )


def test_expert_parallel_kernels_under_vmap():
    """`vmap` also binds an axis name, so one GPU can run four shards."""

    def run_under_vmap(*arrays):
        shards = (x.reshape(DEVICE_COUNT, -1, *x.shape[1:]) for x in arrays)
        return jax.vmap(functools.partial(run_layer, axis_name="expert"), axis_name="expert")(
            *shards
        ).reshape(TOKEN_COUNT, -1)

    ids, inputs = ROUTINGS["one device's tokens to one device"], make_operands(jnp.bfloat16, 64)
    actual = run_kernels(make_vjp_function(run_under_vmap, 6), *inputs, ids)
    run_reference = jit_on_cpu(make_vjp_function(reference.moe, 6))
    exact, low_precision = (
        run_reference(*arrays, ids) for arrays in ([x.astype(np.float32) for x in inputs], inputs)
    )
    for index, results in enumerate(zip(actual, exact, low_precision, strict=True)):
        assert_accurate(str(index), *results)


def test_unknown_axis_name_raises():
    with pytest.raises(ValueError, match="axis_name must name an axis"):
        run_layer(*make_operands()[1:], RANDOM, axis_name="expert")
