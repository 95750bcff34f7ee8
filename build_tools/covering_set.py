"""Selects a small set of kernels from the matrix that together cover every property of one kind."""

from collections.abc import Callable, Hashable, Sequence

from build_tools.kernel_matrix import USUAL_HEAD_DIMS, list_all_kernels
from jax_flash._cuda.device import Device
from jax_flash._cuda.kernel import Kernel

# Lists the properties of a kernel that compiling it covers.
Criterion = Callable[[Kernel], set[Hashable]]


def list_element_types(kernel: Kernel) -> set[Hashable]:
    """Cover each header once for each element type."""
    constants = dict(kernel.constants)
    return {(kernel.header, constants.get("operand"), constants.get("stored"))}


def list_values(kernel: Kernel) -> set[Hashable]:
    """Cover each value of each constant, and each generated source, of each header."""
    return {(kernel.header, setting) for setting in (*kernel.constants, kernel.generated.functions)}


def list_values_by_head_dim(kernel: Kernel) -> set[Hashable]:
    """Cover `list_values`, and each value again at each of the usual head dimensions."""
    constants = dict(kernel.constants)
    dims = constants.get("head_dim"), constants.get("value_dim")
    settings = kernel.constants if dims in USUAL_HEAD_DIMS else ()
    return list_values(kernel) | {(kernel.header, dims, setting) for setting in settings}


def select_covering_set(kernels: Sequence[Kernel], criterion: Criterion) -> list[Kernel]:
    """Greedily select kernels until they have all the properties that `kernels` have."""
    uncovered = {kernel: criterion(kernel) for kernel in kernels}
    selected = []
    while uncovered:
        selected.append(max(uncovered, key=lambda kernel: len(uncovered[kernel])))
        covered = uncovered[selected[-1]]
        uncovered = {kernel: items - covered for kernel, items in uncovered.items() if items - covered}
    return selected


def list_kernels(target: tuple[int, Criterion | None]) -> list[Kernel]:
    """`target` is a compute capability, and a criterion or None for the full matrix."""
    capability, criterion = target
    kernels = list(dict.fromkeys(list_all_kernels(Device(capability))))
    return select_covering_set(kernels, criterion) if criterion else kernels
