"""The run-time parameters of a kernel, and their encoding as its `struct Params`."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Buffer:
    """An operand, a result or a workspace of a custom call. A kernel receives a pointer to it."""

    index: int  # within its LaunchSequence
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor with the 128-byte swizzle. Axes are listed innermost first."""

    buffer: Buffer
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, for all axes but the innermost
    box: tuple[int, ...]


@dataclass(frozen=True)
class BatchStrides:
    """Maps an index into the flattened batch to an index into an operand that is broadcast over some axes."""

    sizes: tuple[int, ...]  # innermost first
    strides: tuple[int, ...]

    @classmethod
    def from_shapes(cls, operand: Sequence[int], batch: Sequence[int]) -> "BatchStrides":
        sizes: list[int] = []
        strides: list[int] = []
        row_count = 1
        for operand_size, size in zip(reversed(operand), reversed(batch), strict=True):
            if size == 1:
                continue
            stride = row_count if operand_size == size else 0
            row_count *= operand_size
            if strides and bool(strides[-1]) == bool(stride):
                sizes[-1] *= size  # Adjacent axes that are both broadcast, or both not, merge.
            else:
                sizes.append(size)
                strides.append(stride)
        return cls(tuple(sizes) or (1,), tuple(strides) or (0,))


# None is zero, such as a null pointer.
Parameter = int | float | tuple[int, ...] | Buffer | TensorMap | BatchStrides | None


def make_batch_strides(batch_shape: Sequence[int], **operands: Buffer | None) -> dict[str, Parameter]:
    """Return a `<name>_batch` parameter for each operand."""
    return {
        f"{name}_batch": x and BatchStrides.from_shapes(x.shape[: len(batch_shape)], batch_shape)
        for name, x in operands.items()
    }


def make_batched_parameters(batch_shape: Sequence[int], **operands: Buffer | None) -> dict[str, Parameter]:
    """Return the operands together with their `make_batch_strides`."""
    return {**operands, **make_batch_strides(batch_shape, **operands)}


def make_matrix_tensor_map(buffer: Buffer, *, box_rows: int) -> TensorMap:
    """Return `make_sequence_tensor_map` for a `[..., rows, columns]` buffer."""
    one_head = replace(buffer, shape=(*buffer.shape[:-1], 1, buffer.shape[-1]))
    return make_sequence_tensor_map(one_head, box_heads=1, box_tokens=box_rows)


def make_sequence_tensor_map(buffer: Buffer, *, box_heads: int, box_tokens: int) -> TensorMap:
    """Return a descriptor for `[..., tokens, heads, dim]` whose loads give zeros past the end of a sequence.

    TMA clips only at the edge of a tensor. The token axis therefore declares 2^30 entries and is addressed
    from its end, and two more axes move the address back to the sequence. `TmaSequenceView` computes the
    coordinates.
    """
    head_count, dim = buffer.shape[-2:]
    head_bytes = dim * buffer.dtype.itemsize
    token_bytes = head_count * head_bytes
    return TensorMap(
        buffer,
        extents=(dim, head_count, 2**30, 2**31 - 1, 2**31 - 1),
        strides=(head_bytes, token_bytes, token_bytes, 2**34 - token_bytes),
        box=(128 // buffer.dtype.itemsize, box_heads, box_tokens, 1, 1),
    )


class FieldLayout(NamedTuple):
    offset: int
    size: int
    is_float: int


@dataclass
class ParameterBlock:
    """The bytes of `struct Params`. At each launch, the FFI handler fills in the addresses."""

    data: bytearray
    pointers: list[tuple[int, Buffer]] = field(default_factory=list)
    tensor_maps: list[tuple[int, TensorMap]] = field(default_factory=list)

    def set_field(self, name: str, layout: FieldLayout, value: Parameter) -> None:
        match value:
            case None:
                return
            case Buffer():
                self.pointers.append((layout.offset, value))
                data = bytes(8)
            case TensorMap():
                self.tensor_maps.append((layout.offset, value))
                data = bytes(128)
            case BatchStrides(sizes, strides):
                data = _pack_int32(name, *sizes, *strides)
            case tuple():
                data = _pack_int32(name, *value)
            case int() if not layout.is_float:
                data = _pack_int32(name, value)
            case _:
                data = struct.pack("<f" if layout.is_float else "<i", value)  # "<i" rejects a float.
        if len(data) != layout.size:
            raise TypeError(f"Params::{name} has {layout.size} bytes, but its value {value} has {len(data)}.")
        self.data[layout.offset : layout.offset + layout.size] = data


def _pack_int32(name: str, *values: int) -> bytes:
    if any(not -(2**31) <= value < 2**31 for value in values):
        raise ValueError(f"The call is too large for one launch: its {name} would be {max(values)}.")
    return struct.pack(f"<{len(values)}i", *values)
