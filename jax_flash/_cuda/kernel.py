"""A kernel as a hashable value: an entry header in `csrc/kernels`, and its compile-time constants."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jax_flash._cuda import cache, toolchain, wgmma_codegen
from jax_flash._cuda.parameters import FieldLayout

Constant = bool | int | np.dtype

_SOURCES = Path(__file__).parents[1] / "kernels"
_C_TYPES = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "float32": "float",
    "float8_e4m3fn": "float8",
    "float8_e5m2": "float8_e5m2",
    "float64": "double",
    "bool": "bool",
    "int32": "int",
    **{name: f"{name}_t" for name in ("int8", "int16", "int64", "uint8", "uint16", "uint32", "uint64")},
}
_INTERFACE_INCLUDE = re.compile(r'#include "(?!generated/).*interface\.cuh"')
_LAYOUT_VARIABLE = re.compile(r"(?m)^.*\.const .* jax_flash_layout\[(\d+)\] = \{(.*)\};$")

_CONFIG = """#pragma once
#include "common/types.cuh"
namespace jax_flash::config {{
{constants}
struct BatchRank {{ const char* name; int rank; }};
struct BatchRanks {{ BatchRank entries[{batch_rank_count} + 1] = {{{batch_ranks}{{"", 1}}}}; }};
struct GeneratedParams {{
{fields}}};
}}
"""

# `jax_flash_layout` is read from the PTX, and removed before assembly.
_TRANSLATION_UNIT = """#include "{header}"
#include "common/pdl.cuh"
#include "common/profile.cuh"
using namespace jax_flash;
#define FIELD(name) \\
  __INTADDR__(&((Params*)0)->name), sizeof(Params::name), is_same_v<decltype(Params::name), float>
#ifdef __CUDACC_RTC__
extern "C" __constant__ unsigned jax_flash_layout[] = {{kThreadCount, kSmemBytes, sizeof(Params){fields}}};
#endif
extern "C" __global__ void __launch_bounds__(kThreadCount, 1) {name}(const __grid_constant__ Params params) {{
  if constexpr (!kHasManualPdlWait) wait_grid_dependency(), launch_dependents(params);
  run_profiled(params, [&]() INLINE_LAMBDA {{ run(params); }});
}}
"""


def get_c_type(dtype: np.dtype) -> str:
    return _C_TYPES[dtype.name]


def _declare_constant(name: str, value: Constant) -> str:
    if isinstance(value, bool | int):
        return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"
    return f"using {name} = {get_c_type(value)};"


@functools.cache
def load_headers() -> Mapping[str, str]:
    written = {str(path.relative_to(_SOURCES)): path.read_text() for path in sorted(_SOURCES.rglob("*.cuh"))}
    return written | {"generated/wgmma_widths.cuh": wgmma_codegen.generate_header()}


@functools.cache
def hash_sources() -> str:
    return hashlib.sha256(repr(load_headers()).encode()).hexdigest()


@dataclass(frozen=True)
class Binary:
    """A compiled kernel. CUDA alone defines its CTA size, shared memory and parameter layout."""

    layout: tuple[int, ...]  # the values of `jax_flash_layout`
    cubin: bytes  # or PTX, for a virtual device
    report: str  # of ptxas, on registers and spills

    @property
    def thread_count(self) -> int:
        return self.layout[0]

    @property
    def smem_bytes(self) -> int:
        return self.layout[1]

    @property
    def parameter_bytes(self) -> int:
        return self.layout[2]

    @property
    def fields(self) -> list[FieldLayout]:
        """The layout of each of `Kernel.parameter_names`."""
        return [FieldLayout(*self.layout[i : i + 3]) for i in range(3, len(self.layout), 3)]

    def to_bytes(self) -> bytes:
        return json.dumps([self.layout, self.report]).encode() + b"\n" + self.cubin

    @classmethod
    def from_bytes(cls, data: bytes) -> "Binary":
        header, _, cubin = data.partition(b"\n")
        layout, report = json.loads(header)
        return cls(tuple(layout), cubin, report)


@dataclass(frozen=True)
class GeneratedCode:
    """The CUDA for a call's mods or activation."""

    functions: str = ""  # the content of generated/functions.cuh
    fields: str = ""  # the declarations in `config::GeneratedParams`


@dataclass(frozen=True)
class Kernel:
    """`header` defines `kThreadCount`, `kSmemBytes` and `run(const Params&)`.

    It declares its constants and `Params` itself, or includes a header whose name ends in `interface.cuh`.
    Headers that several kernels share reach that one through generated/interface.cuh.
    """

    name: str
    header: str
    constants: tuple[tuple[str, Constant], ...]
    parameter_names: tuple[str, ...]  # the fields of `Params` that the launcher sets
    instruction_set: str
    arch: str
    batch_ranks: tuple[tuple[str, int], ...] = ()  # of the `BatchStrides` parameters with several axes
    generated: GeneratedCode = GeneratedCode()

    @property
    def source(self) -> str:
        fields = "".join(f",\n  FIELD({name})" for name in self.parameter_names)
        return _TRANSLATION_UNIT.format(name=self.name, header=self.header, fields=fields)

    @property
    def generated_headers(self) -> dict[str, str]:
        return {
            "generated/config.cuh": _CONFIG.format(
                constants="\n".join(_declare_constant(*constant) for constant in self.constants),
                batch_ranks="".join(f'{{"{name}", {rank}}}, ' for name, rank in self.batch_ranks),
                batch_rank_count=len(self.batch_ranks),
                fields=self.generated.fields,
            ),
            "generated/interface.cuh": "\n".join(_INTERFACE_INCLUDE.findall(load_headers()[self.header]))
            + "\n",
            "generated/functions.cuh": f"namespace jax_flash {{\n{self.generated.functions}}}\n",
        }

    @property
    def key(self) -> str:
        """The name of its entry in the cache."""
        sources = self.source, self.generated_headers, hash_sources()
        recipe = sources, self.instruction_set, self.arch, toolchain.find_toolchain().identity
        return f"{self.name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]}"

    def build(self) -> Binary:
        tools, headers = toolchain.find_toolchain(), {**load_headers(), **self.generated_headers}
        is_virtual = self.arch == self.instruction_set
        ptx = tools.compile_to_ptx(self.source, headers, self.instruction_set, line_info=is_virtual)
        size, initializer = _LAYOUT_VARIABLE.findall(ptx)[0]
        layout_bytes = bytes(map(int, initializer.split(","))).ljust(
            int(size), b"\0"
        )  # PTX omits trailing zeros.
        layout, ptx = tuple(np.frombuffer(layout_bytes, "<u4").tolist()), _LAYOUT_VARIABLE.sub("", ptx)
        return Binary(layout, *((ptx.encode(), "") if is_virtual else tools.assemble(ptx, self.arch)))


@functools.lru_cache(128)
def compile_kernel(kernel: Kernel) -> Binary:
    return Binary.from_bytes(cache.get_or_build_entry(kernel.key, lambda: kernel.build().to_bytes()))
