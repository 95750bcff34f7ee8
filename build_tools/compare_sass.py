"""Compares the SASS of the covering set of kernels with a record, to prove that an edit changed no code.

`record` before the edit, and `check` after it. A kernel is identified by its position in the kernel matrix,
so its name, header and constants may change in between.
"""

import argparse
import hashlib
import io
import json
import re
from pathlib import Path
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

from build_tools import covering_set
from build_tools.check_kernels import CRITERIA
from build_tools.kernel_matrix import list_all_kernels
from jax_flash._cuda.device import Device
from jax_flash._cuda.kernel import Kernel, compile_kernel
from jax_flash._tools.precompile import map_in_processes

_INSTRUCTION_BYTES = 16


class SassSummary(NamedTuple):
    digest: str
    instruction_count: int
    register_count: int
    spill_bytes: int


def summarize_sass(kernel: Kernel) -> SassSummary:
    binary = compile_kernel(kernel)
    sections = ELFFile(io.BytesIO(binary.cubin)).iter_sections()
    code = b"".join(section.data() for section in sections if section.name.startswith(".text."))
    return SassSummary(
        hashlib.sha256(code).hexdigest(),
        len(code) // _INSTRUCTION_BYTES,
        int(re.findall(r"Used (\d+) registers", binary.report)[0]),
        int(re.findall(r"(\d+) bytes spill stores", binary.report)[0]),
    )


def list_matrix(capability: int) -> dict[str, Kernel]:
    """Map "<capability>:<position>" to each kernel of the matrix."""
    kernels = list_all_kernels(Device(capability))
    return {f"{capability}:{position}": kernel for position, kernel in enumerate(kernels)}


def record_sass(path: Path) -> None:
    selected: dict[str, Kernel] = {}
    for matrix, criterion in zip(
        map_in_processes(list_matrix, list(CRITERIA)), CRITERIA.values(), strict=True
    ):
        keys = {kernel: key for key, kernel in matrix.items()}
        selected |= {keys[kernel]: kernel for kernel in covering_set.select_covering_set([*keys], criterion)}
    summaries = map_in_processes(summarize_sass, list(selected.values()))
    path.write_text(json.dumps(dict(zip(selected, summaries, strict=True)), indent=0))


def check_sass(path: Path, name: str) -> None:
    recorded = {key: SassSummary(*fields) for key, fields in json.loads(path.read_text()).items()}
    kernels = {
        key: x for matrix in map_in_processes(list_matrix, list(CRITERIA)) for key, x in matrix.items()
    }
    keys = [key for key in recorded if name in kernels[key].name]
    changed_count = 0
    for key, after in zip(
        keys, map_in_processes(summarize_sass, [kernels[key] for key in keys]), strict=True
    ):
        if after != (before := recorded[key]):
            changed_count += 1
            changes = (f"{x} {getattr(before, x)} -> {getattr(after, x)}" for x in SassSummary._fields[1:])
            print(f"{key} {kernels[key].name}:", ", ".join(changes), flush=True)
    print(f"SASS: {len(keys) - changed_count} kernels are identical, {changed_count} differ")
    raise SystemExit(bool(changed_count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("path", type=Path, help="the record, a JSON file")
    parser.add_argument("--name", default="", help="check only kernels whose name contains this")
    arguments = parser.parse_args()
    if arguments.action == "record":
        record_sass(arguments.path)
    else:
        check_sass(arguments.path, arguments.name)


if __name__ == "__main__":
    main()
