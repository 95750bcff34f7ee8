"""Extracts the parts of a score mod that a kernel can evaluate more cheaply than once per score."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from jax_flash._scalar.ir import Instruction, ScalarProgram

_MAX_RELATIVE_TERM_COUNT = 3
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


@dataclass(frozen=True)
class Hoisted:
    rest: ScalarProgram  # It has the extra inputs `relative.term<n>` and `bias`.
    relative_terms: (
        ScalarProgram  # It computes those terms, which depend on `i` and `j` only through `j - i`.
    )
    bias: ScalarProgram | None  # It reads the `[B, H, T, S]` array.
    bias_array: int | None


def _find_relative_position_terms(program: ScalarProgram) -> list[int]:
    """Return the last instruction on each path that depends on `j - i`, and is no mere sum of indices."""
    # How much each value changes when `i` and `j` both increase by 1, or None if that is unknown.
    shift_coefficients: list[int | None] = []
    varies: list[bool] = []  # with `i` or `j`
    is_costly: list[bool] = []
    for x in program.instructions:
        argument_coefficients, is_sum = (
            [shift_coefficients[a] for a in x.arguments],
            x.op in _SIGNS and x.dtype == "int32",
        )
        if x.op == "input":
            shift_coefficients.append({"i": 1, "j": 1, "s": None}.get(str(x.detail), 0))
        elif is_sum and None not in argument_coefficients:
            shift_coefficients.append(
                sum(
                    sign * (coefficient or 0)
                    for sign, coefficient in zip(_SIGNS[x.op], argument_coefficients, strict=True)
                )
            )
        else:
            shift_coefficients.append(
                0 if all(coefficient == 0 for coefficient in argument_coefficients) else None
            )
        varies.append(x.detail in ("i", "j") if x.op == "input" else any(varies[a] for a in x.arguments))
        is_costly.append(varies[-1] and any(is_costly[a] or not is_sum for a in x.arguments))
    users = (
        x for x, coefficient in zip(program.instructions, shift_coefficients, strict=True) if coefficient != 0
    )
    used = {*program.outputs, *(a for x in users for a in x.arguments)}
    return [
        n
        for n in sorted(used)
        if shift_coefficients[n] == 0 and is_costly[n] and program.instructions[n].dtype.itemsize <= 4
    ]


@functools.lru_cache
def hoist_subexpressions(program: ScalarProgram, array_labels: tuple[Sequence[str], ...]) -> Hoisted:
    def extract_program(
        outputs: Sequence[int], instructions: Sequence[Instruction] = program.instructions
    ) -> ScalarProgram:
        return ScalarProgram(tuple(instructions), tuple(outputs)).prune_to_outputs(range(len(outputs)))

    terms = _find_relative_position_terms(program)[:_MAX_RELATIVE_TERM_COUNT]
    names = {index: f"relative.term{n}" for n, index in enumerate(terms)}
    bias = bias_array = None
    for index, x in enumerate(program.instructions):
        if x.op == "read" and isinstance(x.detail, int) and array_labels[x.detail] == "bhts":
            names[index], bias, bias_array = "bias", extract_program([index]), x.detail
    rest = [
        Instruction("input", (), x.dtype, names[index]) if index in names else x
        for index, x in enumerate(program.instructions)
    ]
    return Hoisted(extract_program(program.outputs, rest), extract_program(terms), bias, bias_array)
