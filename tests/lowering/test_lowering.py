"""What calls lower to for CUDA. None of this needs a GPU."""

import functools
import math

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_flash as jf
from jax_flash import _ffi
from jax_flash._core import primitive
from jax_flash._cuda import launch
from jax_flash._cuda.device import Device, get_target_device
from tests.harness import ON_GPU

pytestmark = pytest.mark.no_buffer_poisoning
causal = functools.partial(jf.attention, causal=True)


def make_shapes(
    batch_size=2, q_length=4096, head_count=32, kv_head_count=8, head_dim=128, dtype=jnp.bfloat16, **placement
):
    counts = head_count, kv_head_count, kv_head_count
    return [jax.ShapeDtypeStruct((batch_size, q_length, n, head_dim), dtype, **placement) for n in counts]


def compute_gradients(q, k, v):
    out, pullback = jax.vjp(causal, q, k, v)
    return pullback(out)


@pytest.fixture(autouse=True)
def set_target(monkeypatch):
    """Return a function that sets the lowering target. The default is sm_90, whichever GPU is present."""

    def set_capability(capability):
        monkeypatch.setitem(primitive.DEVICE_SELECTORS, "cuda", lambda _: Device(capability))

    set_capability(90)
    return set_capability


def lower_and_record(function, *operands):
    """Return the StableHLO, and the launch sequence of each custom call. No kernel is compiled."""
    jax.clear_caches()
    with launch.record_launches() as sequences:
        text = jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
    jax.clear_caches()
    return text, sequences


def lower(function, *operands):
    return lower_and_record(function, *operands)[0]


def list_sequences(function, *operands, has_duplicates=False):
    text, sequences = lower_and_record(function, *operands)
    call_count = text.count(f"custom_call @{launch.CUSTOM_CALL}")
    # JAX lowers equal calls only once.
    assert call_count >= len(sequences) > 0 if has_duplicates else call_count == len(sequences)
    return sequences


def get_kernels(sequences):
    return {x.kernel for sequence in sequences for x in sequence.launches}


def test_training_step_launches():
    assert [
        _ffi.list_command_names(sequence.serialize_commands())
        for sequence in list_sequences(compute_gradients, *make_shapes())
    ] == [
        ["jax_flash_zero_counter", "jax_flash_attention_forward"],
        ["jax_flash_attention_backward_prepare", "jax_flash_attention_backward_dq_dk_dv"],
    ]


@pytest.mark.parametrize(("capability", "kib"), [(80, 163), (86, 99), (120, 99)])
def test_sm80_kernels_fit_smem_limit(set_target, capability, kib):
    set_target(capability)
    launched = get_kernels(list_sequences(compute_gradients, *make_shapes(head_dim=256)))
    assert {kernel.arch for kernel in launched} == {f"sm_{capability}"}
    assert {"attention/forward/sm80.cuh", "attention/backward/sm80.cuh"} < {
        kernel.header for kernel in launched
    }
    assert all(launch.compile_kernel(kernel).smem_bytes <= 1024 * kib for kernel in launched)


def test_sm75_fallback_warns(set_target):
    set_target(75)
    with pytest.warns(jf.SlowPathWarning, match="on sm_75.*sm_80 or later"):
        assert "custom_call" not in lower(causal, *make_shapes())


def test_arch_override_rejects_unsupported_targets(monkeypatch):
    def select_device(physical, override):
        monkeypatch.setenv("JAX_FLASH_ARCH", physical)
        monkeypatch.setenv("JAX_FLASH_ACT_AS", override)
        return get_target_device(None)

    device = select_device("sm_90", "sm_86")
    assert (device.backend_name, device.instruction_set, device.arch) == ("sm80", "compute_80", "sm_90")
    assert device.smem_bytes == 99 * 1024
    for pair in ("sm_89", "sm_80"), ("sm_80", "sm_89"), ("sm_100", "sm_90"), ("sm_90", "ampere"):
        with pytest.raises(ValueError, match="JAX_FLASH_ACT_AS"):
            select_device(*pair)


def test_new_sizes_reuse_the_kernels():
    others = make_shapes(batch_size=3, q_length=7001, head_count=20, kv_head_count=5)
    assert get_kernels(list_sequences(compute_gradients, *make_shapes(q_length=8192))) == get_kernels(
        list_sequences(compute_gradients, *others)
    )


@pytest.mark.parametrize("head_dim", [72, 128])
def test_inputs_are_not_copied(head_dim):
    text = lower(compute_gradients, *make_shapes(q_length=1001, head_dim=head_dim))
    assert not any(f"stablehlo.{name}" in text for name in ("pad", "transpose", "slice", "while"))


def test_vmap_is_one_launch_and_shares_unmapped_operands():
    q, k, v = make_shapes()
    queries = jax.ShapeDtypeStruct((3, 5, *q.shape), q.dtype)
    map_queries = functools.partial(jax.vmap, in_axes=(0, None, None))
    (sequence,) = list_sequences(map_queries(map_queries(causal)), queries, k, v)
    assert [x.shape for x in sequence.operands[:2]] == [queries.shape, (1, 1, *k.shape)]


@pytest.mark.parametrize(
    "shape", [{}, {"q_length": 2**17, "batch_size": 1}, {"head_dim": 64, "kv_head_count": 32}], ids=str
)
def test_workspace_is_linear(shape):
    operands = make_shapes(**shape)
    elements = sum(math.prod(x.shape) for x in operands)
    forward, backward = list_sequences(compute_gradients, *operands)
    assert sum(x.bytes for x in forward.allocations[3:]) < 0.01 * 2 * elements
    assert sum(x.bytes for x in backward.allocations[3:]) < 1.02 * 4 * elements


def test_kernels_receive_local_shard_shapes():
    mesh = AbstractMesh((2, 4), ("data", "model"), (AxisType.Explicit,) * 2)
    with jax.sharding.use_abstract_mesh(mesh):
        sequences = list_sequences(
            compute_gradients, *make_shapes(sharding=NamedSharding(mesh, P("data", None, "model")))
        )
    assert [[x.shape for x in sequence.operands[:2]] for sequence in sequences] == [
        [(1, 4096, 8, 128), (1, 4096, 2, 128)]
    ] * 2


def get_operand_shapes(sequences):
    return {tuple(x.shape for x in sequence.operands[:2]) for sequence in sequences}


def test_paged_attention_shards_heads_without_cache_copy():
    mesh = AbstractMesh((4,), ("model",), (AxisType.Explicit,))
    q, cache, _ = make_shapes(64, 1, sharding=NamedSharding(mesh, P(None, None, "model")))
    cache = cache.update(shape=(1000, 16, 8, 128))

    def attend(q, cache):
        return jf.paged_attention(q, cache, cache, jnp.zeros((64, 100), int), jnp.ones(64, int))

    with jax.sharding.use_abstract_mesh(mesh):
        (sequence,) = list_sequences(attend, q, cache)
    assert get_operand_shapes([sequence]) == {((64, 1, 8, 128), (1, 1000, 16, 2, 128))}
    assert sum(x.bytes for x in sequence.allocations) < sequence.operands[1].bytes


def test_ring_forward_lowers_without_conditionals():
    mesh, spec = AbstractMesh((8,), ("ring",), (AxisType.Explicit,)), P(None, "ring")
    attend = functools.partial(jf.ring_attention, axis_name="ring", layout="zigzag", causal=True)
    ring, operands = (
        jax.shard_map(attend, in_specs=spec, out_specs=spec),
        make_shapes(1, 2**17, sharding=NamedSharding(mesh, spec)),
    )
    with jax.sharding.use_abstract_mesh(mesh):
        forward = lower(ring, *operands)
        sequences = list_sequences(lambda *xs: jax.vjp(ring, *xs)[1](xs[0]), *operands, has_duplicates=True)
    assert "collective_permute" in forward and "all_gather" not in forward and "stablehlo.case" not in forward
    assert get_operand_shapes(sequences) == {((1, 8192, 32, 128), (1, 8192, 8, 128))}


def test_expert_parallel_capacity_bound():
    mesh, spec = AbstractMesh((8,), ("expert",), (AxisType.Explicit,)), P("expert")
    shapes = [
        ((32768, 256), jnp.bfloat16),
        ((64, 256, 512), jnp.bfloat16),
        ((64, 256, 256), jnp.bfloat16),
        ((32768, 4), jnp.int32),
        ((32768, 4), jnp.float32),
    ]
    operands = [jax.ShapeDtypeStruct(*shape, sharding=NamedSharding(mesh, spec)) for shape in shapes]
    layer = jax.shard_map(functools.partial(jf.moe, axis_name="expert"), in_specs=spec, out_specs=spec)
    with jax.sharding.use_abstract_mesh(mesh):
        rows = max(
            x.shape[0]
            for sequence in list_sequences(layer, *operands, has_duplicates=True)
            for x in sequence.allocations
        )
    assert 16384 < rows < 1.35 * 16384


@pytest.mark.parametrize(
    ("fp8", "names"),
    [
        (False, ["glu", "matmul", "glu_backward", "matmul_transposed_k_grouped", "matmul_k_grouped"]),
        (True, ["fp8", "fp8_k_grouped"]),
    ],
)
def test_moe_launches_expected_gemms(fp8, names):
    def step(x, w_in, w_out, ids, gate_weights):
        out, pullback = jax.vjp(lambda *xs: jf.moe(*xs, ids, gate_weights, fp8=fp8), x, w_in, w_out)
        return pullback(out)

    operands = [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(64, 256), (8, 256, 256), (8, 128, 256)]
    ]
    operands += [jax.ShapeDtypeStruct((64, 2), dtype) for dtype in (jnp.int32, jnp.float32)]
    text = lower(step, *operands)
    assert "stablehlo.dot_general" not in text
    launched = [kernel.name for kernel in get_kernels(list_sequences(step, *operands))]
    assert {name for name in launched if "grouped" in name} == {f"jax_flash_grouped_{name}" for name in names}


def test_float32_fallback_warns():
    with pytest.warns(jf.SlowPathWarning, match="float32 through XLA.*bfloat16"):
        assert "custom_call" not in lower(causal, *make_shapes(dtype=jnp.float32))


@pytest.mark.skipif(ON_GPU, reason="the local GPU is the default target")
def test_missing_target_arch_raises(monkeypatch):
    monkeypatch.delenv("JAX_FLASH_ARCH")
    with pytest.raises(ValueError, match="JAX_FLASH_ARCH"):
        get_target_device(None)


def test_token_count_limit_raises():
    with pytest.raises(ValueError, match="must be less than 2147418112"):
        lower(causal, *make_shapes(batch_size=2**11, q_length=2**20))


def test_handler_rejects_corrupt_descriptions():
    (sequence,) = list_sequences(causal, *make_shapes())
    valid = sequence.serialize_commands()
    body = valid[16:]
    corrupted = {
        "version": b"\xff" + valid[1:],
        "cut short": launch.add_checksum_header(body[:-3]),
        "follow": launch.add_checksum_header(body + b"\0"),
        "lacks": launch.add_checksum_header(bytes(8) + body[8 + 8 * int.from_bytes(body[:8], "little") :]),
    }
    for message, description in corrupted.items():
        with pytest.raises(ValueError, match=message):
            _ffi.list_command_names(description)
    for index in range(8, len(valid), 97):
        with pytest.raises(ValueError, match="damaged"):
            _ffi.list_command_names(
                valid[:index] + bytes([valid[index] ^ 1 << index % 8]) + valid[index + 1 :]
            )


def test_generated_source_excludes_user_strings():
    def attend(q, k, v, secret_table):
        @jax.jit
        def secret_function(secret_score):
            with jax.named_scope("secret */ }"):
                return jax.ad_checkpoint.checkpoint_name(jnp.tanh(secret_score), "secret;")

        def secret_mod(secret_score, secret_b, secret_h, secret_p, secret_j):
            return secret_function(secret_score) + secret_table[secret_j % 3]

        secret_mod.__name__ = "secret()"
        out, pullback = jax.vjp(lambda q: causal(q, k, v, score_mod=secret_mod), q)
        return pullback(out)

    sources = [
        x.source + repr(x.generated_headers)
        for x in get_kernels(list_sequences(attend, *make_shapes(head_dim=64), jnp.ones(3)))
    ]
    assert sum("scalar::tanh" in source for source in sources) == 2
    assert not any("secret" in source for source in sources)


def test_workspace_is_linear_at_one_million_tokens():
    def get_workspace_bytes(attend, *operands):
        forward, backward = list_sequences(lambda *xs: jax.vjp(attend, *xs)[1](xs[0]), *operands)
        return sum(x.bytes for x in forward.allocations[3:] + backward.allocations[3:])

    q, k, v = make_shapes(1, 10**6)
    packed = get_workspace_bytes(lambda *xs: causal(*xs, segment_ids=jnp.arange(10**6)[None] // 10), q, k, v)
    varlen = get_workspace_bytes(
        lambda *xs: jf.varlen_attention(*(x[0] for x in xs), 10 * jnp.arange(10**5 + 1))[None], q, k, v
    )
    assert max(packed, varlen) < 7 * q.size
