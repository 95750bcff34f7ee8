"""The scalar IR, a straight-line program, and its JAX interpreter."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LAX_FUNCTION_NAMES = (
    "add sub mul div rem neg abs sign max min clamp square integer_pow pow floor ceil "
    "eq ne lt le gt ge is_finite select_n population_count clz "
    "shift_left shift_right_logical shift_right_arithmetic "
    "exp exp2 expm1 log log1p logistic sqrt rsqrt cbrt erf erfc "
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
)

# JAX's primitives by name. `scalar_math.cuh` has a function for each.
ELEMENTWISE: Mapping[str, Any] = {
    **{name: getattr(lax, name) for name in _LAX_FUNCTION_NAMES.split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "log2": jnp.log2,
    "round": lambda x, method: lax.round(x, lax.RoundingMethod(method)),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "convert_element_type": lax.convert_element_type,
    "bitcast_convert_type": lax.bitcast_convert_type,
}


@dataclass(frozen=True)
class Instruction:
    """An operation of ELEMENTWISE, or "input", "constant" or "read".

    The arguments of a read are indices, which are clamped to its array, so an axis of size 1 broadcasts.
    """

    op: str
    arguments: tuple[int, ...]  # indices of earlier instructions
    dtype: np.dtype
    # The input's name, the constant's bytes, the array's index, or the operation's parameter.
    detail: Hashable = None

    @property
    def constant(self) -> np.ndarray:
        assert isinstance(self.detail, bytes)
        return np.frombuffer(self.detail, self.dtype).reshape(())


@dataclass(frozen=True)
class ScalarProgram:
    """Equal functions give equal programs. The values of the captured arrays are not part of a program."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    def prune_to_outputs(self, outputs: Sequence[int]) -> "ScalarProgram":
        """Return a program with only these `outputs`, and the instructions that they depend on."""
        needed = {self.outputs[i] for i in outputs}
        for index in reversed(range(len(self.instructions))):
            if index in needed:
                needed.update(self.instructions[index].arguments)
        new_indices = {old: new for new, old in enumerate(sorted(needed))}
        kept = (self.instructions[old] for old in new_indices)
        instructions = (replace(x, arguments=tuple(new_indices[a] for a in x.arguments)) for x in kept)
        return ScalarProgram(tuple(instructions), tuple(new_indices[self.outputs[i]] for i in outputs))

    def uses(self, name: str) -> bool:
        return any(x.op == "input" and x.detail == name for x in self.instructions)

    def __call__(self, arrays: Sequence[jax.Array], **inputs: jax.Array) -> list[jax.Array]:
        """Evaluate the program on `inputs`, which broadcast against each other."""
        values: list[jax.Array] = []
        for x in self.instructions:
            arguments = jnp.broadcast_arrays(*(values[a] for a in x.arguments)) if x.arguments else []
            if x.op == "input":
                values.append(inputs[str(x.detail)].astype(x.dtype))
            elif x.op == "constant":
                values.append(jnp.asarray(x.constant))
            elif x.op == "read":
                assert isinstance(x.detail, int)
                values.append(arrays[x.detail][clamp_indices(arrays[x.detail], arguments)])
            else:
                values.append(ELEMENTWISE[x.op](*arguments, *([] if x.detail is None else [x.detail])))
        return [values[output] for output in self.outputs]


def clamp_indices(array: jax.Array, indices: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    return tuple(index.clip(0, size - 1) for index, size in zip(indices, array.shape, strict=True))
