"""Generates the wgmma wrappers for every N, since inline PTX must list each accumulator register."""

_PREAMBLE = """#pragma once
#include "common/types.cuh"
namespace jax_flash {
template <class T> struct WgmmaTypes;
template <> struct WgmmaTypes<bfloat16> { static constexpr char kSuffix[] = "k16.f32.bf16.bf16"; };
template <> struct WgmmaTypes<float16> { static constexpr char kSuffix[] = "k16.f32.f16.f16"; };
template <> struct WgmmaTypes<float8> { static constexpr char kSuffix[] = "k32.f32.e4m3.e4m3"; };
template <int kN> struct Wgmma;
"""

_METHOD = """  template <int kTransposeA, int kTransposeB, class T> requires (sizeof(T) == {element_bytes})
  static INLINE void issue(T, float* d, {a_type} a, uint64_t b, bool accumulate) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{accumulate}, 0; "
                 "wgmma.mma_async.sync.aligned.m64n{n}%{suffix} {{{d}}}, {a}, %{b}, p, 1, 1{transposes}; }}"
                 : {outputs}
                 : "r"(int(accumulate)), "C"(WgmmaTypes<T>::kSuffix), "l"(b), "n"(kTransposeA),
                   "n"(kTransposeB), {a_inputs});
  }}
"""


def _format_operands(start: int, count: int) -> str:
    return ", ".join(f"%{start + i}" for i in range(count))


def _generate_method(n: int, element_bytes: int, a_in_registers: bool) -> str:
    count = n // 2
    accumulate, suffix, b, transpose_a, transpose_b, a = range(count, count + 6)
    # Only 16-bit operands in shared memory can be transposed.
    transposes = [] if element_bytes == 1 else [transpose_b] if a_in_registers else [transpose_a, transpose_b]
    return _METHOD.format(
        n=n,
        element_bytes=element_bytes,
        accumulate=accumulate,
        suffix=suffix,
        b=b,
        d=_format_operands(0, count),
        outputs=", ".join(f'"+f"(d[{i}])' for i in range(count)),
        a_type="const uint32_t*" if a_in_registers else "uint64_t",
        a=f"{{{_format_operands(a, 4)}}}" if a_in_registers else f"%{a}",
        a_inputs=", ".join(f'"r"(a[{i}])' for i in range(4)) if a_in_registers else '"l"(a)',
        transposes="".join(f", %{operand}" for operand in transposes),
    )


def generate_header() -> str:
    forms = (2, False), (2, True), (1, False), (1, True)
    widths = (
        f"template <> struct Wgmma<{n}> {{\n{''.join(_generate_method(n, *form) for form in forms)}}};\n"
        for n in range(8, 257, 8)
    )
    return _PREAMBLE + "".join(widths) + "}\n"
