"""Writes the translation unit of one kernel, with the generated headers and the flags that clangd needs.

clangd then resolves the constants and parameters in that kernel's headers.
"""

import argparse
from pathlib import Path

from build_tools.kernel_matrix import list_all_kernels
from jax_flash._cuda.device import Device
from jax_flash._cuda.kernel import Kernel, load_headers

ROOT = Path(__file__).parents[1]
KERNEL_DIRECTORY = ROOT / "csrc" / "kernels"


def write_translation_unit(kernel: Kernel, directory: Path) -> list[str]:
    """Write `directory`/kernel.cu and its generated headers, and return clang's flags for them."""
    headers = {name: text for name, text in load_headers().items() if name.startswith("generated/")}
    for name, text in {"kernel.cu": kernel.source, **headers, **kernel.generated_headers}.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    flags = ["-xc++", "-std=c++20", "-w", "--target=nvptx64", f"-I{KERNEL_DIRECTORY}", f"-I{directory}"]
    flags += [f"-include{Path(__file__).with_name('cuda_builtins.h')}"]
    flags += [f"-D__CUDA_ARCH__={kernel.instruction_set.removeprefix('compute_').rstrip('a')}0"]
    return [*flags, "-D__CUDA_ARCH_FEAT_SM90_ALL"] if kernel.instruction_set == "compute_90a" else flags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("header", help="an entry header, such as attention/forward/sm90.cuh")
    parser.add_argument("--sm", type=int, default=90, help="the compute capability (default: 90)")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="NAME=VALUE", help="constants, such as head_dim=128"
    )
    arguments = parser.parse_args()
    kernels = [x for x in list_all_kernels(Device(arguments.sm)) if x.header == arguments.header]
    matching = (
        x for x in kernels if set(arguments.set) <= {f"{name}={value}" for name, value in x.constants}
    )
    if (kernel := next(matching, None)) is None:
        parser.error(f"no kernel for sm_{arguments.sm} has the header {arguments.header} and {arguments.set}")
    directory = ROOT / "build" / "translation_unit"
    flags = write_translation_unit(kernel, directory)
    for flags_directory in directory, KERNEL_DIRECTORY:
        (flags_directory / "compile_flags.txt").write_text("\n".join(flags) + "\n")
    print(f"Wrote {directory / 'kernel.cu'}.")


if __name__ == "__main__":
    main()
