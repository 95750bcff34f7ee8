"""The static options of an attention call, and the order of its operands and results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_flash._attention.configs import BackwardConfig, ForwardConfig
from jax_flash._attention.mask_bounds import StaticDiagonalBounds
from jax_flash._attention.mods.hoisting import Hoisted, hoist_subexpressions
from jax_flash._attention.out_residual import add_residual, split_residual
from jax_flash._scalar.ir import ScalarProgram
from jax_flash._scalar.tracing import Derivative, ScalarFunction

MAX_HEAD_DIM = 256

# What stands for each array: a jax.Array, its shape, its Buffer, or its axis labels.
Element = TypeVar("Element")


@dataclass(frozen=True)
class Mods:
    """The options that are functions of one score's coordinates `b`, `h`, `i` and `j`, and its value `s`."""

    score: ScalarFunction | None = None
    mask: ScalarFunction | None = None
    segments: tuple[ScalarFunction, ScalarFunction] | None = None  # the ids, which `mask` also compares
    only_segments: bool = False  # `mask` has no other term.
    dropout: ScalarFunction | None = None  # It returns whether a probability is kept.
    dropout_rate: float = 0.0
    array_labels: tuple[Sequence[str], ...] = ()  # the axis labels of each captured array

    def __bool__(self) -> bool:
        return bool(self.score or self.mask or self.dropout)

    def hoist_score_terms(self, derivative: Derivative | None = None) -> Hoisted:
        """Return the score mod, or else `derivative`, divided into the parts that kernels evaluate."""
        function = derivative or self.score
        return hoist_subexpressions(
            function.program if function else ScalarProgram((), ()), self.array_labels
        )


@dataclass(frozen=True)
class Options:
    diagonals: StaticDiagonalBounds
    positive_scale: bool
    mods: Mods = Mods()
    has_sinks: bool = False
    deterministic: bool = False
    is_varlen: bool = False  # The batch has one row, which holds packed sequences.
    training: bool = False  # A backward pass follows and `out` has 16 bits, so `Outputs.out_residual` exists.
    compensates_pv: bool = False  # A second MMA corrects the rounding of the probabilities; see autodiff.py.
    # These replace the heuristics' choices for the dense kernels, in tests, tuning and precompilation.
    forward_config: ForwardConfig | None = None
    backward_config: BackwardConfig | None = None


@dataclass(frozen=True)
class GradientRequest:
    """The backward pass's inputs and results other than the cotangent of `out`, dq, dk and dv."""

    has_lse_cotangent: bool = False
    sinks: bool = False
    derivative: Derivative | None = None  # of the score mod

    @property
    def arrays(self) -> list[int]:
        return self.derivative.arrays if self.derivative else []


def get_output_dtype(q_dtype: np.dtype) -> np.dtype:
    return np.dtype(jnp.bfloat16) if q_dtype.itemsize == 1 else q_dtype


def broadcast_to_heads(scales: jax.Array, head_count: int) -> jax.Array:
    """Repeat `scales` along the last axis, so that each head has its own."""
    repeated = jnp.broadcast_to(scales[..., None], (*scales.shape, head_count // scales.shape[-1]))
    return repeated.reshape(
        *scales.shape[:-1], head_count
    )  # Unlike `repeat`, this keeps an Explicit sharding.


class Inputs(NamedTuple, Generic[Element]):
    q: Element
    k: Element
    v: Element
    mask_bounds: Element  # [B or 1, 4], or for varlen [B + 2, 8]
    scale: Element  # [1, 1], or in FP8 up to [B, Hkv] or [B, H]
    value_scale: Element  # V's descale factor, shaped like `scale`. It is 1 unless v is FP8.
    sinks: Element  # [1, H], or [1, 1] if there are none
    arrays: Sequence[Element] = ()  # the arrays that mods capture

    def flatten(self) -> list[Element]:
        return [*self[:-1], *self.arrays]

    @classmethod
    def unflatten(
        cls, options: Options, operands: Sequence[Element]
    ) -> tuple["Inputs[Element]", Sequence[Element]]:
        """Return the inputs of a call with `options`, and the operands after them."""
        q, k, v, mask_bounds, scale, value_scale, sinks, *rest = operands
        count = len(options.mods.array_labels)
        return cls(q, k, v, mask_bounds, scale, value_scale, sinks, rest[:count]), rest[count:]


class Outputs(NamedTuple):
    """The results of the forward pass. None stands for an array that is absent."""

    out: Any
    lse: Any
    lse_residual: Any = None  # the rounding error of `lse`; present with a score mod
    out_residual: Any = None  # the rounding error of `out`; present with `Options.training`

    def flatten(self) -> list[Any]:
        return [x for x in self if x is not None]

    def select(self, options: Options) -> "Outputs":
        """Return the fields that a call with `options` has."""
        return self._replace(
            lse_residual=self.lse_residual if options.mods.score else None,
            out_residual=self.out_residual if options.training else None,
        )

    @classmethod
    def unflatten(cls, options: Options, operands: Sequence[Any]) -> tuple["Outputs", list[Any]]:
        """Return the outputs of a call with `options`, and the operands after them."""
        remaining = iter(operands)
        fields = [None if x is None else next(remaining) for x in cls(*cls._fields).select(options)]
        return cls(*fields), list(remaining)

    def map_out(self, function: Callable[[Any], Any]) -> "Outputs":
        """Apply `function` to `out` and to its residual, which have the same shape."""
        out, residual = jax.tree.map(function, (self.out, self.out_residual))
        return self._replace(out=out, out_residual=residual)

    def round_out(self, options: Options, dtype: np.dtype) -> "Outputs":
        """Convert an unrounded `out` to `dtype`."""
        out, residual = (
            split_residual(self.out, dtype) if options.training else (self.out.astype(dtype), None)
        )
        return self._replace(out=out, out_residual=residual)

    def restore_out(self) -> "Outputs":
        """Convert `out` to the dtype of `lse`, with any residual added."""
        out = self.out if self.out_residual is None else add_residual(self.out, self.out_residual)
        return self._replace(out=out.astype(self.lse.dtype), out_residual=None)

    def subtract_lse(self, logits: jax.Array) -> jax.Array:
        """Return `logits - lse`. The residual comes last, after large terms have cancelled."""
        difference = logits - self.lse
        return difference if self.lse_residual is None else difference - self.lse_residual
