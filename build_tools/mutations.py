"""Puts one deliberate fault at a time into the kernels, and checks that a simulated test catches it.

The checkout is never changed. Each test runs in a process of its own, with this module as a pytest plugin.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from build_tools import simulator
from build_tools.mutation_list import MUTATIONS, Mutation
from jax_flash._cuda import kernel

_NAME_VARIABLE = "JAX_FLASH_MUTATION"
_SEED_COUNT, _TIMEOUT_SECONDS = 4, 300
_TESTS_FAILED = 1  # pytest's exit status
_FINDING = re.compile(r"jax_flash simulator: ([^\n]{1,60})|(AssertionError)")


def replace_in_header(
    headers: Mapping[str, str], name: str, original: str, replacement: str
) -> dict[str, str]:
    if (count := headers[name].count(original)) != 1:
        raise ValueError(f"{name} must hold {original!r} once, but holds it {count} times.")
    return {**headers, name: headers[name].replace(original, replacement)}


def mutate_headers(mutation: Mutation) -> dict[str, str]:
    return replace_in_header(kernel.load_headers(), mutation.header, mutation.original, mutation.replacement)


def pytest_configure() -> None:
    headers = mutate_headers(MUTATIONS[os.environ[_NAME_VARIABLE]])
    kernel.load_headers = lambda: headers  # type: ignore[assignment]


def find_detection(name: str) -> str | None:
    """Return how the mutation's test failed, or None if it passed with every seed. Compile errors raise."""
    mutation = MUTATIONS[name]
    for seed in range(_SEED_COUNT):
        variables = {
            _NAME_VARIABLE: name,
            simulator.ARCH_VARIABLE: mutation.arch,
            simulator.SEED_VARIABLE: str(seed),
        }
        run = subprocess.run(
            [
                sys.executable,
                "-m",
                "pytest",
                "-p",
                "build_tools.mutations",
                "-x",
                "--tb=line",
                f"tests/{mutation.test}",
            ],
            cwd=simulator.ROOT,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
        if run.returncode == _TESTS_FAILED and (finding := _FINDING.search(run.stdout)):
            return f"seed {seed}: {finding[1] or 'wrong result'}"
        if run.returncode:
            raise RuntimeError(f"The test of {name} did not run:\n{run.stdout}{run.stderr}")
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression on the mutations' names")
    names = list(filter(re.compile(parser.parse_args().pattern).search, MUTATIONS))
    missed_count = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, detection in zip(names, pool.map(find_detection, names), strict=True):
            print(f"{name:40} {detection or 'NOT CAUGHT'}", flush=True)
            missed_count += detection is None
    print(f"mutations: {len(names) - missed_count} passed, {missed_count} failed")
    raise SystemExit(bool(missed_count))


if __name__ == "__main__":
    main()
