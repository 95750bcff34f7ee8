"""`explain` and `profile`."""

import itertools
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash as jf
from jax_flash._tools import profile
from tests.harness import DEVICE, ON_GPU, needs_gpu
from tests.inputs import sample_normal, sample_qkv

pytestmark = pytest.mark.no_buffer_poisoning


def attend_causal(q, k, v):
    return jf.attention(q, k, v, causal=True)


def compute_gradients(q, k, v):
    return jax.grad(lambda *xs: attend_causal(*xs).sum(), range(3))(q, k, v)


def get_masked_tile_fraction(mask, tile):
    (q_length, kv_length), (height, width) = mask.shape, tile
    tiles = np.pad(mask, [(0, -q_length % height), (0, -kv_length % width)])
    return 1 - tiles.reshape(-1, height, tiles.shape[1] // width, width).any((1, 3)).mean()


def get_tiled_kernel(call):
    return next(kernel for kernel in call.kernels if kernel.tile)


@pytest.mark.parametrize("abstract", [False, True])
def test_explain_training_step(abstract):
    operands = [jax.ShapeDtypeStruct(x.shape, x.dtype) if abstract else x for x in sample_qkv(2, 1000)]
    forward, backward = explanation = jf.explain(compute_gradients, *operands)
    assert (forward.name, backward.name) == ("attention", "attention_backward")
    assert get_tiled_kernel(forward).name == "jax_flash_attention_forward" and get_tiled_kernel(
        forward
    ).name in str(explanation)
    for kernel in map(get_tiled_kernel, explanation):
        assert kernel.skipped == pytest.approx(
            get_masked_tile_fraction(np.tri(1000, dtype=bool), kernel.tile), abs=1e-6
        )
    assert forward.workspace_bytes < 100 and backward.workspace_bytes > 2 * 1000 * 4 * 64 * 4


def test_explain_skipped_fraction_inside_scan():
    def run_layers(q, starts):
        return jax.lax.scan(
            lambda x, is_start: (jf.attention(x, x, x, segment_ids=is_start.cumsum(-1)), None), q, starts
        )[0]

    starts = np.zeros((3, 1, 900), np.int32)
    starts[0, 0, [130, 600]] = 1
    (call,) = jf.explain(jax.jit(run_layers), sample_qkv(1, 900)[0], starts)
    ids = starts[0, 0].cumsum()
    assert get_tiled_kernel(call).skipped == pytest.approx(
        get_masked_tile_fraction(ids[:, None] == ids, get_tiled_kernel(call).tile), abs=1e-6
    )


@pytest.mark.parametrize("options", [{}, {"mask_mod": lambda b, h, p, j: j != 500}], ids=["window", "mask"])
def test_explain_skipped_fraction_varlen(options):
    offsets, mask = [[70, 300, 300, 310, 950], [0, 600, 900, 1400, 2000]], np.zeros((1000, 2100), bool)
    for (top, bottom), (left, right) in zip(*map(itertools.pairwise, offsets), strict=True):
        distance = np.arange(top - bottom, 0)[:, None] - np.arange(left - right, 0)
        mask[top:bottom, left:right] = (distance >= 0) & (distance <= 40)
    (call,) = jf.explain(
        lambda *xs: jf.varlen_attention(*xs, window=(40, 0), **options),
        *(x[0] for x in sample_qkv(1, 1000, 2100)),
        *np.array(offsets),
    )
    assert get_tiled_kernel(call).skipped == pytest.approx(
        get_masked_tile_fraction(mask, get_tiled_kernel(call).tile), abs=1e-6
    )


def test_explain_million_tokens():
    (call,) = jf.explain(attend_causal, *[jax.ShapeDtypeStruct((1, 2**20, 1, 128), jnp.bfloat16)] * 3)
    assert get_tiled_kernel(call).skipped == pytest.approx(0.5, abs=1e-3)


@pytest.mark.skipif(DEVICE.capability != 90, reason="the manual shows a Hopper GPU's output")
@pytest.mark.sm_count(132)
def test_manual_matches_explain_output(capsys):
    page = (Path(__file__).parents[2] / "docs" / "tools.md").read_text()
    example, expected = re.search(r"```python\n(.*?)```.*?```\n(.*?)```", page, re.S).groups()
    exec(example, {})
    assert capsys.readouterr().out == expected


def test_explain_forward_mode_raises():
    q, k, v = sample_qkv()
    with pytest.raises(TypeError, match="forward-mode"):
        jf.explain(lambda q: jax.jvp(lambda q: attend_causal(q, k, v), (q,), (q,)), q)


def test_explain_reports_fallback_reason():
    (call,) = jf.explain(attend_causal, *sample_qkv(dtype=np.float32))
    assert "float32 through XLA" in call.why_xla and not call.kernels


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
def test_explain_and_profile_without_gpu(monkeypatch):
    monkeypatch.delenv("JAX_FLASH_ARCH")
    assert "no NVIDIA GPU" in str(jf.explain(attend_causal, *sample_qkv()))
    with pytest.raises(RuntimeError, match="no NVIDIA GPU"):
        jf.profile(attend_causal, *sample_qkv())


def test_explain_lists_fp8_moe_gemms():
    arrays = (
        sample_normal(0, 64, 256),
        sample_normal(1, 4, 256, 256),
        sample_normal(2, 4, 128, 256),
        np.zeros((64, 2), int),
        np.ones((64, 2)),
    )
    calls = jf.explain(lambda *xs: jf.moe(*xs, fp8=True), *arrays)
    assert [get_tiled_kernel(call).name for call in calls] == ["jax_flash_grouped_fp8"] * 2


def test_profile_marks_become_nested_slices():
    get_phase_index, trace = profile.parse_phase_names().index, np.zeros((1, 2, 8, 2), np.uint32)
    marks = [
        (100, "consumer_qk_gemm"),
        (200, "waiting_for_wgmma"),
        (500, "resumed"),
        (700, "consumer_epilogue"),
    ]
    trace[0, 0, :5] = [(4, 0), *((cycle - 150 & 0xFFFFFFFF, get_phase_index(name)) for cycle, name in marks)]
    trace[0, 1, :2] = [(2**32 - 150, 0), (850, 1000)]
    _, track, *slices = profile.make_trace_events(1, "kernel", trace)
    assert track["args"]["name"] == "CTA 0, warp  0: consumer"
    assert [(x["name"], round(x["ts"], 3), round(x["dur"], 3)) for x in slices] == [
        ("qk gemm", 0.1, 0.6),
        ("waiting for wgmma", 0.2, 0.3),
        ("epilogue", 0.7, 0.3),
    ]


@needs_gpu
def test_profile_has_phases_of_every_kernel(tmp_path):
    def run_operations(q, k, v, weights):
        matmul = jf.grouped_matmul(q.reshape(-1, 256), weights, jnp.array([1000, 1000]))
        return compute_gradients(q, k, v), matmul, attend_causal(q[:, :1], k, v)

    path = jf.profile(
        run_operations, *sample_qkv(2, 1000), sample_normal(0, 2, 256, 256), path=tmp_path / "trace.json"
    )
    events = json.loads(path.read_text())["traceEvents"]
    names = {x["pid"]: x["args"]["name"] for x in events if x["name"] == "process_name"}
    slices = [x for x in events if x["ph"] == "X"]
    phases = {(names[x["pid"]].removeprefix("jax_flash_"), x["name"]) for x in slices}
    assert phases >= {
        ("attention_forward", "softmax"),
        ("attention_backward_dq_dk_dv", "dq gemm"),
        ("grouped_matmul", "gemm"),
    }
    assert phases & {("cluster_decode", "pv gemm"), ("split_kv_decode", "pv gemm")}  # The device decides.
    assert all(x["dur"] >= 0 and 0 <= x["ts"] < 1e5 for x in slices)
