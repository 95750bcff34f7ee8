"""Generates CUDA that bounds a `ScalarProgram` over ranges of its inputs, by interval arithmetic."""

from collections.abc import Sequence

import numpy as np

from jax_flash._scalar.ir import Instruction, ScalarProgram

_INTEGER_OPS = "add sub neg mul div rem shift_right_arithmetic min max clamp sign abs lt gt le ge ne eq"
_BOOLEAN_OPS = "and or not ne eq"


def _emit_rule(x: Instruction, dtypes: list[np.dtype]) -> str | None:
    """Return the range of `x`, or None if it has no rule. `dtypes` are those of its arguments."""
    arguments = ", ".join(f"r{index}" for index in x.arguments)
    is_integer, is_boolean = (all(dtype == kind for dtype in dtypes) for kind in (np.int32, np.bool_))
    if (is_integer and x.op in _INTEGER_OPS.split()) or (is_boolean and x.op in _BOOLEAN_OPS.split()):
        name = f"bitwise_{x.op}" if x.op in ("and", "or", "not") else x.op
        return f"range::{name}({arguments})"
    if x.op == "select_n" and dtypes[0] == np.bool_ and len(dtypes) == 3 and x.dtype in (np.int32, np.bool_):
        return f"range::select_n({arguments})"
    if x.op == "convert_element_type" and (is_integer or is_boolean) and x.dtype == np.int32:
        return arguments
    return None


def emit_range_statements(program: ScalarProgram, input_names: Sequence[str]) -> tuple[str, list[str]]:
    """Return the statements, and the `ValueRange` variables of the outputs.

    They follow those of `emit_statements`, which evaluate the program at one point inside the ranges. An
    instruction without a rule takes its value from there if all its arguments are exact. Each input `x` of
    `input_names` has the range `x_range`. For other dtypes than int32 and bool, a range tells only whether
    the value is exact.
    """
    lines, varying = [], set()
    for index, x in enumerate(program.instructions):
        value = f"ValueRange{{v{index}, v{index}}}" if x.dtype in (np.int32, np.bool_) else "ValueRange{}"
        if x.op == "input" and x.detail in input_names:
            value = f"{x.detail}_range"
            varying.add(index)
        elif any(argument in varying for argument in x.arguments):
            is_exact = " && ".join(f"r{argument}.is_exact()" for argument in x.arguments)
            dtypes = [program.instructions[argument].dtype for argument in x.arguments]
            full_range = "range::any_bool()" if x.dtype == np.bool_ else "range::any_int()"
            value = _emit_rule(x, dtypes) or f"{is_exact} ? {value} : {full_range}"
            varying.add(index)
        lines.append(f"  const ValueRange r{index} = {value};\n")
    return "".join(lines), [f"r{output}" for output in program.outputs]
