"""Compiles kernels for each architecture, and fails on a register spill or a serialized wgmma."""

import argparse
import re
import time

from build_tools import covering_set
from jax_flash._cuda.kernel import Kernel, compile_kernel
from jax_flash._tools.precompile import map_in_processes

# sm_86 differs from sm_80 in its shared memory. The last three differ from those two only in FP8.
CRITERIA: dict[int, covering_set.Criterion] = {
    90: covering_set.list_values_by_head_dim,
    80: covering_set.list_values_by_head_dim,
    86: covering_set.list_values,
    89: covering_set.list_element_types,
    100: covering_set.list_element_types,
    120: covering_set.list_element_types,
}

_FAULTS = re.compile(r"[1-9]\d* bytes spill stores|C75\d\d[^\n]*")
_STACK_FRAME = re.compile(r"[1-9]\d* bytes stack frame")


def find_faults(kernel: Kernel, report: str) -> list[str]:
    """ptxas reports all of these as mere information. Only promotion.cuh uses local memory on purpose."""
    has_promotion = dict(kernel.constants).get("promotion_length")
    return _FAULTS.findall(report) + ([] if has_promotion else _STACK_FRAME.findall(report))


def check_kernel(kernel: Kernel) -> tuple[str, list[str]]:
    start = time.perf_counter()
    binary = compile_kernel(kernel)
    constants = " ".join(f"{name}={value}" for name, value in kernel.constants if value is not False)
    seconds = time.perf_counter() - start
    line = f"{seconds:4.1f} s {binary.smem_bytes:6} B {kernel.arch} {kernel.name} {constants}"
    return line, find_faults(kernel, binary.report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="", help="a part of the kernels' names")
    parser.add_argument(
        "--sm", type=int, nargs="+", choices=CRITERIA, default=CRITERIA, help="compute capabilities"
    )
    parser.add_argument("--all", action="store_true", help="the full matrix, instead of a covering set")
    parser.add_argument("--verbose", action="store_true", help="also list the kernels that pass")
    arguments = parser.parse_args()
    targets = [(capability, None if arguments.all else CRITERIA[capability]) for capability in arguments.sm]
    by_capability = map_in_processes(covering_set.list_kernels, targets)
    kernels = [kernel for listed in by_capability for kernel in listed if arguments.name in kernel.name]
    failed_count = 0
    for line, faults in map_in_processes(check_kernel, kernels):
        if faults or arguments.verbose:
            print(line, *(f"\n    FAULT: {fault}" for fault in faults), flush=True)
        failed_count += bool(faults)
    print(f"kernels: {len(kernels) - failed_count} passed, {failed_count} failed")
    raise SystemExit(bool(failed_count))


if __name__ == "__main__":
    main()
