"""The compiler and its cache never return a stale or corrupt kernel."""

import dataclasses
import os
import pickle
import re
import subprocess
import sys
import tempfile

import pytest

import jax_flash as jf
from jax_flash._cuda import cache, kernel, toolchain
from jax_flash._cuda.device import Device
from jax_flash._tools import kernel_catalog


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_FLASH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def small_kernel():
    return next(
        kernel_catalog.list_backward_kernels(Device(90), (8, 8), "bfloat16", kernel_catalog.FEATURES["plain"])
    )


def compile_without_memoization(spec):
    return kernel.compile_kernel.__wrapped__(spec)


def test_cache_hit_skips_build():
    assert cache.get_or_build_entry("key", lambda: b"first") == b"first"
    assert cache.get_or_build_entry("key", lambda: b"second") == b"first"


@pytest.mark.parametrize(
    "corrupt", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?", lambda x: x + b"\0"]
)
def test_corrupt_entry_is_rebuilt(cache_directory, corrupt):
    cache.get_or_build_entry("key", lambda: b"first")
    (cache_directory / "key").write_bytes(corrupt((cache_directory / "key").read_bytes()))
    assert cache.get_or_build_entry("key", lambda: b"second") == b"second"
    assert cache.get_or_build_entry("key", lambda: b"third") == b"second"


def test_renamed_entry_fails_checksum(cache_directory):
    cache.get_or_build_entry("one", lambda: b"first")
    (cache_directory / "one").rename(cache_directory / "other")
    assert cache.get_or_build_entry("other", lambda: b"second") == b"second"


def test_unwritable_cache_returns_built_kernel(cache_directory):
    cache_directory.touch()  # permissions would not stop root
    with pytest.warns(UserWarning, match="cannot write its kernel cache in .*JAX_FLASH_CACHE_DIR"):
        assert cache.get_or_build_entry("key", lambda: b"built") == b"built"


def test_compilation_needs_no_temporary_directory(small_kernel, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/full")
    assert small_kernel.build().cubin.startswith(b"\x7fELF")


def test_ptx_of_a_newer_nvrtc_is_assembled(small_kernel):
    tools = toolchain.find_toolchain()
    headers = {**kernel.load_headers(), **small_kernel.generated_headers}
    ptx = tools.compile_to_ptx(small_kernel.source, headers, small_kernel.instruction_set)
    newer, count = re.subn(r"(?m)^\.version .*", ".version 99.0", ptx)
    assert count == 1 and tools.assemble(newer, small_kernel.arch)[0].startswith(b"\x7fELF")


def test_cache_evicts_least_recently_used(cache_directory, monkeypatch):
    monkeypatch.setenv("JAX_FLASH_CACHE_MIB", "1")
    first, second, third = (f"jax_flash_kernel-{n:032}" for n in range(3))
    for age, key in enumerate([first, second]):
        cache.get_or_build_entry(key, lambda: bytes(400_000))
        os.utime(cache_directory / key, (age, age))
    for key in first, third:
        cache.get_or_build_entry(key, lambda: bytes(400_000))
    assert sorted(os.listdir(cache_directory)) == [first, third]


def test_corrupt_store_entry_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_FLASH_STORE_DIR", str(tmp_path))
    cache.write_entry(tmp_path, "key", b"stored")
    assert cache.get_or_build_entry("key", lambda: b"built") == b"stored"
    (tmp_path / "key").write_bytes((tmp_path / "key").read_bytes()[:-1])
    assert cache.get_or_build_entry("key", lambda: b"built") == b"built"


def test_constants_sources_and_compilers_are_all_in_the_key(cache_directory, small_kernel, monkeypatch):
    first = compile_without_memoization(small_kernel)
    assert compile_without_memoization(small_kernel) == first
    constants = tuple((dict(small_kernel.constants) | {"value_dim": 16}).items())
    assert (
        compile_without_memoization(dataclasses.replace(small_kernel, constants=constants)).cubin
        != first.cubin
    )
    monkeypatch.setattr(kernel, "hash_sources", lambda: "edited")
    compile_without_memoization(small_kernel)
    upgraded = dataclasses.replace(toolchain.find_toolchain(), identity="newer")
    monkeypatch.setattr(toolchain, "find_toolchain", lambda: upgraded)
    compile_without_memoization(small_kernel)
    assert len(os.listdir(cache_directory)) == 4


def test_eight_processes_compile_one_kernel(cache_directory, small_kernel):
    code = (
        "import pickle, sys; from jax_flash._cuda.kernel import compile_kernel;"
        "sys.stdout.buffer.write(compile_kernel(pickle.loads(bytes.fromhex(sys.argv[1]))).cubin)"
    )
    command = [sys.executable, "-c", code, pickle.dumps(small_kernel).hex()]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(8)]
    assert {process.communicate()[0] for process in processes} == {
        compile_without_memoization(small_kernel).cubin
    }
    assert len(os.listdir(cache_directory)) == 1


def test_old_ptxas_raises_compile_error(tmp_path):
    ptxas = tmp_path / "ptxas"
    ptxas.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.0, V13.0.88'\n")
    ptxas.chmod(0o755)
    with pytest.raises(jf.CompileError, match=r"13\.0\.88.*pip install --upgrade 'nvidia-cuda-nvcc>=13\.3'"):
        toolchain.check_ptxas_version(str(ptxas))
