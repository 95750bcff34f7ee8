"""What only a GPU can show: huge arrays, CUDA graphs and failed launches."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from jax_flash._cuda import launch
from tests.assertions import assert_same
from tests.harness import CUDA_GRAPHS, make_vjp_function, needs_gpu, run_kernels
from tests.inputs import sample_normal, sample_qkv

pytestmark = needs_gpu
causal = functools.partial(jf.attention, causal=True)


def run_both_passes(q, k, v):
    out, pullback = jax.vjp(causal, q, k, v)
    return out, *pullback(out)


def test_arrays_past_32_bit_indices():
    """One test for all shapes, since they would not fit the GPU's memory side by side."""
    for batch_size, q_length, head_count, head_dim in (
        (8300, 1, 16, 128),
        (80_000, 16, 2, 64),
        (65_536, 3, 1, 64),
        (2100, 256, 32, 128),
    ):
        outer_rows = sample_qkv(
            2, q_length, head_count=head_count, kv_head_count=min(head_count, 4), head_dim=head_dim
        )

        def run_padded_dense(*outer_rows, batch_size=batch_size):
            padded = [
                jnp.pad(x, [(0, batch_size - 2), (0, 0), (0, 0), (0, 0)]).at[-1].set(x[1]) for x in outer_rows
            ]
            return [jnp.stack([x[0], x[-1]]) for x in run_both_passes(*padded)]

        assert_same(run_kernels(run_padded_dense, *outer_rows), run_kernels(run_both_passes, *outer_rows))

    for sequences, length, head_count in (80_000, 16, 2), (4200, 256, 16):
        outer_rows = sample_qkv(2, length, head_count=head_count, kv_head_count=2, head_dim=128)

        def run_padded_varlen(*outer_rows, sequences=sequences, length=length):
            padded = [
                jnp.pad(x, [(0, sequences - 2), (0, 0), (0, 0), (0, 0)]).at[-1].set(x[1]) for x in outer_rows
            ]
            attend = functools.partial(
                jf.varlen_attention, cu_seqlens_q=length * jnp.arange(sequences + 1), causal=True
            )
            out, pullback = jax.vjp(attend, *(x.reshape(-1, *x.shape[2:]) for x in padded))
            return [jnp.stack([x[:length], x[-length:]]) for x in (out, *pullback(out))]

        assert_same(
            run_kernels(run_padded_varlen, *outer_rows),
            run_kernels(run_both_passes, *outer_rows),
            by_entry=False,
        )

    rows, middle = 2**20 + 1024, 2**20
    cotangent, lhs, rhs = (
        sample_normal(0, 1024, 2048),
        sample_normal(1, 1024, 2048),
        sample_normal(2, 2, 2048, 2048),
    )
    for fp8 in False, True:
        run_matmul = make_vjp_function(functools.partial(jf.grouped_matmul, fp8=fp8), 2)

        def run_padded_matmul(cotangent, lhs, rhs, run_matmul=run_matmul):
            padded = [
                jnp.pad(x[:512], [(0, rows - 512), (0, 0)]).at[-512:].set(x[512:]) for x in (cotangent, lhs)
            ]
            *by_row, d_rhs = run_matmul(*padded, rhs, np.array([512 + middle, 512]))
            return [*(jnp.concatenate([x[:512], x[-512:]]) for x in by_row), d_rhs]

        assert_same(
            run_kernels(run_padded_matmul, cotangent, lhs, rhs),
            run_kernels(run_matmul, cotangent, lhs, rhs, np.array([512, 512])),
        )

    run_layer = make_vjp_function(
        lambda x, w_in, w_out, ids: jf.moe(x, w_in, w_out, ids, jnp.ones(ids.shape)), 1
    )
    experts = sample_normal(3, 2, 2048, 128) / 64, sample_normal(4, 2, 64, 2048)
    experts, ids = [x.astype(jnp.bfloat16) for x in experts], np.arange(1024)[:, None] % 2

    def run_padded_layer(*outer_rows):
        *padded, ids = (
            jnp.pad(x[:512], [(0, rows - 512), (0, 0)]).at[-512:].set(x[512:]) for x in outer_rows
        )
        return [jnp.concatenate([x[:512], x[-512:]]) for x in run_layer(*padded, *experts, ids)]

    assert_same(
        run_kernels(run_padded_layer, cotangent, lhs, ids),
        run_kernels(run_layer, cotangent, lhs, *experts, ids),
    )


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_gradients_stable_under_atomic_contention(head_dim):
    operands = jax.device_put(sample_qkv(2, 4096, head_count=8, kv_head_count=2, head_dim=head_dim))
    step = jax.jit(run_both_passes)
    first = step(*operands)
    get_max_error = jax.jit(
        lambda xs, ys: jnp.stack([abs(x - y).max() / abs(y).max() for x, y in zip(xs, ys, strict=True)]).max()
    )
    assert max(float(get_max_error(step(*operands), first)) for _ in range(50)) <= 2**-7


@pytest.mark.no_buffer_poisoning
def test_cuda_graphs_follow_changing_buffers(tmp_path):
    operands = sample_qkv(40, 512)
    graph = jax.jit(run_both_passes).lower(*operands).compile(CUDA_GRAPHS | {"xla_dump_to": str(tmp_path)})
    thunks = "".join(path.read_text() for path in tmp_path.glob("*thunk_sequence*.txt"))
    assert re.search(r"kCommandBuffer.*kCustomCall", thunks, re.S), thunks
    inputs = [jax.device_put([np.roll(x, shift, 1) for x in operands]) for shift in range(4)]
    results = [graph(*xs) for xs in inputs]
    assert_same(results, [jax.jit(run_both_passes)(*xs) for xs in inputs])


def test_launch_failure_raises_runtime_error(patch):
    compile_kernel = launch.compile_kernel

    def compile_oversized_cta(kernel):
        binary = compile_kernel(kernel)
        return dataclasses.replace(binary, layout=(2048, *binary.layout[1:]))

    patch(launch, "compile_kernel", compile_oversized_cta)
    with pytest.raises(jax.errors.JaxRuntimeError, match="cuLaunchKernelEx failed"):
        jax.block_until_ready(run_kernels(causal, *sample_qkv()))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda body: launch.add_checksum_header(body[:8] + bytes([body[8] ^ 1]) + body[9:]),
            "for other buffers",
        ),
        (lambda body: launch.add_checksum_header(body)[:-1] + b"?", "is damaged"),
    ],
)
def test_handler_rejects_mismatched_descriptor(patch, corrupt, message):
    description = launch.LaunchSequence.serialize_commands
    patch(launch.LaunchSequence, "serialize_commands", lambda sequence: corrupt(description(sequence)[16:]))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(run_kernels(causal, *sample_qkv()))


def test_float32_fallback_matches_cpu_and_warns():
    operands = sample_qkv(dtype=np.float32)
    with pytest.warns(jf.SlowPathWarning):
        actual = jax.jit(run_both_passes)(*operands)
    assert_same(
        actual, jax.jit(run_both_passes)(*jax.device_put(operands, jax.devices("cpu")[0])), by_entry=False
    )
