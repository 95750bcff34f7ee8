"""The kernels on meshes of virtual CPU devices, which only the simulator can run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_flash as jf
from build_tools import simulator
from tests.assertions import compute_relative_error
from tests.harness import jit_on_cpu, make_vjp_function
from tests.inputs import sample_normal, sample_qkv
from tests.numerics.test_attention_options import limit_window_by_head

pytestmark = pytest.mark.skipif(not simulator.get_device(), reason="needs the simulator")


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])


def check_on_mesh(mesh, spec, function, run_reference, operands):
    """Compare both passes with the XLA fallback on one device, in float32. The cotangent is `operands[0]`."""
    arguments = [operands[0], *operands]
    expected = jit_on_cpu(make_vjp_function(run_reference, len(operands)))(
        *(x.astype(np.float32) for x in arguments)
    )
    sharded = jax.device_put(arguments, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        compiled = jax.jit(make_vjp_function(function, len(operands))).lower(*sharded).compile()
    assert 'custom_call_target="jax_flash"' in compiled.as_text() and "all-gather" not in compiled.as_text()
    for actual, exact in zip(compiled(*sharded), expected, strict=True):
        assert compute_relative_error(actual, exact) < 2**-7


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_mask_varies_by_head_with_one_kv_head_per_device(axis_type):
    attend = functools.partial(jf.attention, mask_mod=limit_window_by_head)
    check_on_mesh(
        make_mesh(axis_type),
        P(None, None, "x"),
        attend,
        attend,
        sample_qkv(1, 200, head_count=4, kv_head_count=2),
    )


def test_ring_attention():
    mesh, spec = make_mesh(), P(None, "x")
    ring = jax.shard_map(
        lambda *xs: jf.ring_attention(*xs, "x", causal=True), mesh=mesh, in_specs=spec, out_specs=spec
    )
    check_on_mesh(mesh, spec, ring, functools.partial(jf.attention, causal=True), sample_qkv(1, 300))


def test_expert_parallelism():
    mesh, ids = make_mesh(), np.random.default_rng(0).integers(0, 4, (64, 2))
    shapes = (64, 32), (4, 32, 48), (4, 24, 32), (64, 2)
    operands = [(sample_normal(seed, *shape) / 4).astype(jnp.bfloat16) for seed, shape in enumerate(shapes)]
    parallel_moe = jax.shard_map(
        functools.partial(jf.moe, axis_name="x"), mesh=mesh, in_specs=P("x"), out_specs=P("x")
    )
    check_on_mesh(
        mesh,
        P("x"),
        lambda *xs: parallel_moe(*xs[:3], ids, xs[3]),
        lambda *xs: jf.moe(*xs[:3], ids, xs[3]),
        operands,
    )
