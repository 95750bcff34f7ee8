"""`run_python -m jax_flash`, and what a new process gets from an import, a store or an export."""

import os
import pickle
import shutil
import site
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_flash as jf
from jax_flash._tools import doctor
from tests.assertions import assert_same
from tests.harness import ON_GPU, RUNS_KERNELS, needs_gpu
from tests.inputs import sample_qkv

pytestmark = pytest.mark.no_buffer_poisoning


def run_python(*arguments, succeeds=True, **environment):
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], env=variables, capture_output=True, text=True
    )
    assert (process.returncode == 0) == succeeds, process.stdout + process.stderr
    return process.stdout if succeeds else process.stdout + process.stderr


def test_import_initializes_no_backend_or_compiler():
    code = (
        "import sys, jax_flash, jax._src.xla_bridge as bridge;"
        "print(bridge.backends_are_initialized(), 'cuda.bindings' in sys.modules)"
    )
    assert run_python("-c", code).split() == ["False", "False"]


def test_doctor_checks_all_operations():
    lines = run_python("-m", "jax_flash", "doctor").splitlines()
    assert all(line.startswith("ok") for line in lines) and sum("of float32" in line for line in lines) == 6


def test_doctor_reports_unwritable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAX_FLASH_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(RuntimeError, match="export JAX_FLASH_CACHE_DIR"):
        doctor._check_cache()


def test_clearing_the_cache_leaves_other_files(tmp_path):
    for name in f"jax_flash_quantize-{'0' * 32}", "jax_flash_notes-1":
        (tmp_path / name).write_bytes(b"x")
    assert "1 jax_flash_quantize" in run_python("-m", "jax_flash", "cache", JAX_FLASH_CACHE_DIR=tmp_path)
    assert "0 kernels" in run_python("-m", "jax_flash", "cache", "--clear", JAX_FLASH_CACHE_DIR=tmp_path)
    assert os.listdir(tmp_path) == ["jax_flash_notes-1"]


LOWER_MANY_SHAPES = """
import jax, jax.numpy as jnp, jax_flash as jf
for B, T, S, H in (1, 77, 77, 3), (9, 5000, 5000, 12), (2, 1, 9000, 6), (1, 40, 70000, 3):
    q, k = (jax.ShapeDtypeStruct((B, *axes, 32), jnp.bfloat16) for axes in ((T, H), (S, 3)))
    step = jax.grad(lambda q, k: jf.attention(q, k, k, window=(9000, 0), softcap=30.0).sum(), (0, 1))
    jax.jit(step).trace(q, k).lower(lowering_platforms=("cuda",))
"""


def test_precompiled_store_covers_unseen_shapes(tmp_path):
    store, cache = tmp_path / "store", tmp_path / "cache"
    command = (
        "-m",
        "jax_flash",
        "precompile",
        store,
        "--arch=sm_86",
        "--head-sizes=32",
        "--features=softcap=30",
    )
    assert "Built 0" not in run_python(*command)
    assert "Built 0" in run_python(*command)
    before = {path: path.stat().st_mtime_ns for path in [store, *store.iterdir()]}
    target = {"JAX_PLATFORMS": "cpu", "JAX_FLASH_ARCH": "sm_86", "JAX_FLASH_ACT_AS": ""}
    run_python("-c", LOWER_MANY_SHAPES, JAX_FLASH_STORE_DIR=store, JAX_FLASH_CACHE_DIR=cache, **target)
    assert not cache.exists()
    assert before == {path: path.stat().st_mtime_ns for path in [store, *store.iterdir()]}


def test_precompile_rejects_unknown_feature(tmp_path):
    assert "none of plain" in run_python(
        "-m", "jax_flash", "precompile", tmp_path, "--features", "cap", succeeds=False
    )


RUN_EXPORTED = """
import pathlib, pickle, sys, jax, jax_flash
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
directory = pathlib.Path(sys.argv[1])
exported = jax.export.deserialize(bytearray((directory / "program").read_bytes()))
mesh = jax.make_mesh((exported.nr_devices,), ("x",), (AxisType.Explicit,))
operands = pickle.loads((directory / "operands").read_bytes())
if sys.argv[2] == "True":
    operands = jax.device_put(operands, NamedSharding(mesh, P("x")))
(directory / "results").write_bytes(pickle.dumps(jax.device_get(exported.call(*operands))))
"""


@pytest.mark.skipif(RUNS_KERNELS and not ON_GPU, reason="the other process has no simulator")
@pytest.mark.parametrize("is_sharded", [False, True])
def test_exported_program_runs_in_another_process(tmp_path, is_sharded):
    @jax.jit
    def step(q, k, v):
        out, pullback = jax.vjp(lambda *xs: jf.attention(*xs, causal=True), q, k, v)
        return out, *pullback(out)

    operands = sample_qkv()
    (tmp_path / "operands").write_bytes(pickle.dumps(operands))
    if is_sharded:
        mesh = jax.make_mesh((1 if ON_GPU else 2,), ("x",), (AxisType.Explicit,))
        operands = jax.device_put(operands, NamedSharding(mesh, P("x")))
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_flash")]
    exported = jax.export.export(step, platforms=["cpu", "cuda"], disabled_checks=allowed)(*operands)
    assert "custom_call @jax_flash" in exported.mlir_module()
    (tmp_path / "program").write_bytes(exported.serialize())
    run_python(
        "-c",
        RUN_EXPORTED,
        tmp_path,
        is_sharded,
        JAX_NUM_CPU_DEVICES=2,
        JAX_FLASH_CACHE_DIR=tmp_path / "cache",
    )
    assert_same(pickle.loads((tmp_path / "results").read_bytes()), step(*operands))
    assert not (tmp_path / "cache").exists()


def test_importing_an_unbuilt_checkout_names_the_cause(tmp_path):
    shutil.copytree(Path(jf.__file__).parent, tmp_path / "jax_flash", ignore=shutil.ignore_patterns("*.so"))
    # Without the site hooks, an editable install cannot supply the extension from another directory.
    search_path = os.pathsep.join([str(tmp_path), *site.getsitepackages()])
    output = run_python("-S", "-P", "-c", "import jax_flash", succeeds=False, PYTHONPATH=search_path)
    assert f"imported from {tmp_path / 'jax_flash'}, where its C++ extension is not built" in output


@needs_gpu
def test_export_targets_the_local_gpu_by_default(monkeypatch):
    monkeypatch.delenv("JAX_FLASH_ARCH", raising=False)
    allowed, operands = [jax.export.DisabledSafetyCheck.custom_call("jax_flash")], sample_qkv()
    exported = jax.export.export(jax.jit(jf.attention), platforms=["cuda"], disabled_checks=allowed)(
        *operands
    )
    assert_same(exported.call(*operands), jf.attention(*operands))
