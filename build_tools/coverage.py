"""Reports the fraction of the kernels' source lines that tests have executed on the simulator.

A line counts if NVRTC emits code for it in a kernel that a test ran, or in a covering set with each value of
each constant. It is executed if any simulated instruction stems from it, directly or by inlining.
"""

import argparse
import dataclasses
import re
from collections import defaultdict
from pathlib import Path

from build_tools import covering_set
from jax_flash._cuda.kernel import Kernel, compile_kernel, load_headers
from jax_flash._tools.precompile import map_in_processes

TARGETS = [(90, covering_set.list_values), (80, covering_set.list_values)]
MIN_EXECUTED_FRACTION = 0.9

Line = tuple[str, int]  # a header, and a line number


def list_code_lines(kernel: Kernel) -> set[Line]:
    ptx = compile_kernel(dataclasses.replace(kernel, arch=kernel.instruction_set)).cubin.decode()
    files = dict(re.findall(r'\.file\s+(\d+) "([^"]*)"', ptx))
    return {(files[index], int(line)) for index, line in re.findall(r"\.loc\s+(\d+) (\d+)", ptx)}


def read_executed_lines(directory: Path) -> set[Line]:
    entries = (
        entry.rpartition(":") for path in directory.glob("*.txt") for entry in path.read_text().split()
    )
    return {(header, int(line)) for header, _, line in entries}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the value of JAX_FLASH_COVERAGE_DIR during the tests")
    executed = read_executed_lines(parser.parse_args().directory)
    by_capability = map_in_processes(covering_set.list_kernels, TARGETS)
    kernels = [kernel for listed in by_capability for kernel in listed]
    # Generated code has no source file.
    written = load_headers().keys() - {"generated/wgmma_widths.cuh"}
    lines = {
        x for x in executed.union(*map_in_processes(list_code_lines, kernels)) if x[0] in written and x[1]
    }

    missed = defaultdict(list)
    for header, line in sorted(lines - executed):
        missed[header].append(line)
    for header, line_numbers in missed.items():
        print(f"Not executed in {header}:", *line_numbers)
    fraction = len(lines & executed) / len(lines)
    print(
        f"The simulator executed {len(lines & executed)} of {len(lines)} kernel source lines: {fraction:.1%}."
    )
    if entry_headers := {kernel.header for kernel in kernels} - {header for header, _ in executed}:
        raise SystemExit(f"No test ran the kernels of {', '.join(sorted(entry_headers))}.")
    if fraction < MIN_EXECUTED_FRACTION:
        raise SystemExit(f"It must execute at least {MIN_EXECUTED_FRACTION:.0%}.")


if __name__ == "__main__":
    main()
