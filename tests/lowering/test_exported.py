"""Programs that earlier releases exported still decode and run."""

import gzip
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jax_flash as jf
from jax_flash import _ffi
from tests.assertions import compute_relative_error
from tests.harness import DEVICE, ON_GPU, make_vjp_function
from tests.inputs import sample_normal, sample_qkv

PROGRAMS = sorted((Path(__file__).parents[2] / "exported").glob("*/program.gz"))
each_release = pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.parent.name)


def run_step(q, k, v, lhs, rhs):
    """Attention in both passes, paged attention, and a grouped matmul."""
    attention = make_vjp_function(lambda *xs: jf.attention(*xs, causal=True), 3)(q, q, k, v)
    paged = jf.paged_attention(q[:, :1], k, v, jnp.array([[1], [0]]), jnp.array([200, 77]))
    return *attention, paged, jf.grouped_matmul(lhs, rhs, jnp.array([30, 70]))


def make_operands():
    return *sample_qkv(), sample_normal(3, 100, 64), sample_normal(4, 2, 64, 32)


def load_program(path):
    return jax.export.deserialize(bytearray(gzip.decompress(path.read_bytes())))


def decode_mlir_string(text):
    def unescape(match):
        return b"\\" if match[1] == b"\\" else bytes.fromhex(match[1].decode())

    return re.sub(rb"\\(\\|[0-9A-F]{2})", unescape, text.encode())


@each_release
def test_launch_descriptions_decode(path):
    descriptions = re.findall(r'\bprogram = "([^"]*)"', load_program(path).mlir_module())
    names = {name for text in descriptions for name in _ffi.list_command_names(decode_mlir_string(text))}
    assert len(descriptions) == 4
    kernels = "attention_forward", "attention_backward_dq_dk_dv", "grouped_matmul"
    assert {f"jax_flash_{kernel}" for kernel in kernels} < names


@each_release
@pytest.mark.skipif(
    ON_GPU and 90 not in (DEVICE.capability, DEVICE.physical_capability), reason="exported for sm_90"
)
def test_exported_program_matches_this_release(path):
    actual, expected = load_program(path).call(*make_operands()), jax.jit(run_step)(*make_operands())
    for x, y in zip(actual, expected, strict=True):
        assert compute_relative_error(x, y) < 2**-7


if __name__ == "__main__":
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_flash")]
    jax.config.update("jax_traceback_in_locations_limit", 0)  # keeps local paths out of the file
    exported = jax.export.export(jax.jit(run_step), platforms=["cpu", "cuda"], disabled_checks=allowed)
    Path(sys.argv[1], "program.gz").write_bytes(gzip.compress(exported(*make_operands()).serialize()))
