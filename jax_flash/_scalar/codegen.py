"""Generates CUDA from a `ScalarProgram`. Only numbers and known operations reach the source text."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from jax_flash._cuda.kernel import get_c_type
from jax_flash._scalar.ir import Instruction, ScalarProgram

_KEYWORDS = {"and", "or", "xor", "not"}


def get_register_type(dtype: np.dtype) -> str:
    """Return the C type of a variable. A 16-bit float is held as float, and rounded after each operation."""
    return "float" if _is_narrow_float(dtype) else get_c_type(dtype)


def _is_narrow_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _emit_literal(value: np.ndarray) -> str:
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return f"{get_c_type(value.dtype)}({int(value) % 2**64}ull)"
    upcast = value.astype(np.float32) if value.itemsize < 4 else value
    bits = upcast.view(f"uint{8 * upcast.itemsize}")
    return f"scalar::from_bits<{get_c_type(upcast.dtype)}>({_emit_literal(bits)})"


def _emit_expression(
    x: Instruction, program: ScalarProgram, read: Callable[[int, Sequence[str]], str]
) -> str:
    arguments = [f"v{index}" for index in x.arguments]
    sources = [program.instructions[index] for index in x.arguments]
    match x.op:
        case "input":
            return str(x.detail)
        case "constant":
            return _emit_literal(x.constant)
        case "read":
            assert isinstance(x.detail, int)
            return f"scalar::upcast({read(x.detail, arguments)})"
        case "bitcast_convert_type":
            stored = f"scalar::downcast<{get_c_type(sources[0].dtype)}>({arguments[0]})"
            return f"scalar::upcast(scalar::from_bits<{get_c_type(x.dtype)}>({stored}))"
        case "convert_element_type":
            call = f"scalar::convert<{get_register_type(x.dtype)}>({arguments[0]})"
        case "integer_pow" | "round":
            call = f"scalar::{x.op}<{x.detail}>({arguments[0]})"
        case _:
            name = f"bitwise_{x.op}" if x.op in _KEYWORDS else x.op
            call = f"scalar::{name}({', '.join(arguments)})"
    return (
        f"scalar::upcast(scalar::downcast<{get_c_type(x.dtype)}>({call}))"
        if _is_narrow_float(x.dtype)
        else call
    )


def emit_statements(
    program: ScalarProgram, read: Callable[[int, Sequence[str]], str]
) -> tuple[str, list[str]]:
    """Return the statements, and the variables that hold the outputs. `read` emits a load from an array."""
    lines = (
        f"  const {get_register_type(x.dtype)} v{index} = {_emit_expression(x, program, read)};\n"
        for index, x in enumerate(program.instructions)
    )
    return "".join(lines), [f"v{output}" for output in program.outputs]
