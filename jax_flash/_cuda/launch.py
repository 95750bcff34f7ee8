"""Builds one custom call from buffers and launches. `csrc/ffi/program.cc` decodes its description."""

import contextlib
import os
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_flash._cuda import cache
from jax_flash._cuda.device import Device, Feature
from jax_flash._cuda.extension import ffi
from jax_flash._cuda.kernel import Constant, GeneratedCode, Kernel, compile_kernel
from jax_flash._cuda.parameters import BatchStrides, Buffer, Parameter, ParameterBlock, TensorMap

CUSTOM_CALL = "jax_flash"

jax.ffi.register_ffi_type(CUSTOM_CALL, ffi.STATE_TYPE, platform="CUDA")
jax.ffi.register_ffi_target(CUSTOM_CALL, ffi.HANDLER, platform="CUDA")

_FILL, _LAUNCH, _ALIAS = range(3)
_TENSOR_MAP_ELEMENTS = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType's unsigned types, by element size
_SWIZZLE_128_BYTES = 3
_PROFILED_CTA_COUNT, _MAX_WARP_COUNT, _MAX_MARK_COUNT = 4, 16, 8192

Encodable = int | bytes | Buffer | tuple["Encodable", ...] | list["Encodable"]


def _encode(value: Encodable, buffer_indices: Sequence[int]) -> bytes:
    """Encode integers as 64-bit words. Byte strings and lists start with their length, and tuples do not.

    A buffer is encoded as its position in `buffer_indices`, the order in which the handler receives them.
    """
    match value:
        case int():
            return struct.pack("<Q", value)
        case bytes():
            return _encode(len(value), buffer_indices) + value
        case Buffer():
            return _encode(buffer_indices.index(value.index), buffer_indices)
        case list():
            return _encode((len(value), *value), buffer_indices)
        case tuple():
            return b"".join(_encode(item, buffer_indices) for item in value)


def add_checksum_header(body: bytes) -> bytes:
    return _encode((ffi.PROGRAM_VERSION, zlib.crc32(body)), ()) + body


def _encode_tensor_map(offset: int, tensor: TensorMap) -> Encodable:
    element = _TENSOR_MAP_ELEMENTS[tensor.buffer.dtype.itemsize]
    axes: tuple[Encodable, ...] = [*tensor.extents], [*tensor.strides], [*tensor.box]
    return offset, tensor.buffer, element, _SWIZZLE_128_BYTES, *axes


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    cta_count: int
    cluster_size: int
    uses_pdl: bool
    parameters: Mapping[str, Parameter]
    tile: tuple[int, int] | None
    trace: Buffer | None

    def to_wire_format(self, is_last: bool) -> Encodable:
        binary = compile_kernel(self.kernel)
        block = ParameterBlock(bytearray(binary.parameter_bytes))
        parameters = {**self.parameters, "has_successor": int(not is_last)}
        for name, layout in zip(self.kernel.parameter_names, binary.fields, strict=True):
            block.set_field(name, layout, parameters[name])
        shape = self.cta_count, self.cluster_size, binary.thread_count, binary.smem_bytes, self.uses_pdl
        pointers: list[Encodable] = [*block.pointers]
        maps = [_encode_tensor_map(*entry) for entry in block.tensor_maps]
        return _LAUNCH, self.kernel.name.encode(), binary.cubin, shape, bytes(block.data), pointers, maps


@dataclass(frozen=True)
class Fill:
    buffer: Buffer
    byte: int

    def to_wire_format(self, is_last: bool) -> Encodable:
        return _FILL, self.buffer, self.byte


@dataclass(frozen=True)
class Alias:
    operand: Buffer
    result: Buffer

    def to_wire_format(self, is_last: bool) -> Encodable:
        return _ALIAS, self.operand, self.result


@dataclass
class Recording:
    """Collects the sequences that are traced. Their kernels are compiled only if `is_profiling` is set."""

    is_profiling: bool
    sequences: list["LaunchSequence"] = field(default_factory=list)


_RECORDING: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextlib.contextmanager
def record_launches(*, is_profiling: bool = False) -> Iterator[list["LaunchSequence"]]:
    recording = Recording(is_profiling)
    token = _RECORDING.set(recording)
    try:
        yield recording.sequences
    finally:
        _RECORDING.reset(token)


class LaunchSequence:
    """The commands of one custom call, which run in order on XLA's CUDA stream."""

    def __init__(self, device: Device, *operands: jax.Array) -> None:
        self.device = device
        self.commands: list[Launch | Fill | Alias] = []
        self._arrays = list(operands)
        self.operands = [Buffer(i, x.shape, x.dtype) for i, x in enumerate(operands)]
        self.allocations: list[Buffer] = []
        self.results: dict[Buffer, jax.Array] = {}  # `call` fills it.
        self._aliases: dict[int, int] = {}
        self._recording = _RECORDING.get()

    @property
    def launches(self) -> list[Launch]:
        return [command for command in self.commands if isinstance(command, Launch)]

    def add_operand(self, array: jax.Array) -> Buffer:
        """Return the buffer of `array`, adding it to the operands unless it is one already."""
        for known, buffer in zip(self._arrays, self.operands, strict=True):
            if known is array:
                return buffer
        self._arrays.append(array)
        self.operands.append(self._make_buffer(array.shape, array.dtype))
        return self.operands[-1]

    def allocate(self, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        """Return an uninitialized result or workspace buffer."""
        return self._add_result(shape, dtype)

    def alias_output(self, operand: Buffer) -> Buffer:
        """Return a result buffer that initially holds `operand`, and reuses its memory if XLA can."""
        self._aliases[self.operands.index(operand)] = len(self.allocations)
        result = self._add_result(operand.shape, operand.dtype)
        self.commands.insert(0, Alias(operand, result))
        return result

    def _make_buffer(self, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        return Buffer(len(self.operands) + len(self.allocations), tuple(shape), np.dtype(dtype))

    def _add_result(self, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        self.allocations.append(self._make_buffer(shape, dtype))
        return self.allocations[-1]

    def fill(self, buffer: Buffer, byte: int) -> None:
        self.commands.append(Fill(buffer, byte))

    def allocate_tile_counter(self) -> Buffer:
        """Return a counter that starts at 0. A kernel clears it, since PDL cannot overlap a memset."""
        buffer = self.allocate((1,), np.int32)
        self.launch("zero_counter", "common/zero_counter.cuh", {}, {"counter": buffer}, cta_count=1)
        return buffer

    def launch(
        self,
        name: str,
        header: str,
        constants: Mapping[str, Constant],
        parameters: Mapping[str, Parameter],
        *,
        cta_count: int,
        cluster_size: int = 1,
        generated: GeneratedCode | None = None,
        has_manual_pdl_wait: bool = False,
        tile: tuple[int, int] | None = None,
    ) -> None:
        """Append a launch. Each set of `constants` is compiled separately, and `parameters` are not.

        With PDL, the kernel starts before its predecessor ends. It waits for that at once, unless
        `has_manual_pdl_wait` is set. `tile` is the tile shape that `explain` reports.
        """
        device = self.device
        if not device.has(Feature.TMA):
            parameters = {key: x.buffer if isinstance(x, TensorMap) else x for key, x in parameters.items()}
        trace = None
        if self._recording and self._recording.is_profiling:  # profile.cuh has the layout
            trace = self._add_result(
                (_PROFILED_CTA_COUNT, _MAX_WARP_COUNT + 1, _MAX_MARK_COUNT, 2), np.uint32
            )
            self.commands.insert(0, Fill(trace, 0))
            parameters = {**parameters, "trace": trace, "trace_shape": trace.shape}
        constants = {
            **constants,
            **{f"has_{str(feature.name).lower()}": device.has(feature) for feature in Feature},
            "has_manual_pdl_wait": has_manual_pdl_wait,
            "profiled": bool(trace),
            "smem_capacity": device.smem_bytes,
            "trap_on_stall": os.environ.get("JAX_FLASH_TRAP_ON_STALL") == "1",
        }
        ranks = {key: len(x.sizes) for key, x in parameters.items() if isinstance(x, BatchStrides)}
        kernel = Kernel(
            cache.PREFIX + name,
            header,
            tuple(constants.items()),
            (*parameters, "has_successor"),
            device.instruction_set,
            device.arch,
            tuple((key, rank) for key, rank in ranks.items() if rank > 1),
            generated or GeneratedCode(),
        )
        self.commands.append(
            Launch(kernel, cta_count, cluster_size, device.has(Feature.PDL), parameters, tile, trace)
        )

    def serialize_commands(self) -> bytes:
        buffers = self.operands + self.allocations
        sizes: list[Encodable] = [buffer.bytes for buffer in buffers]
        commands = [command.to_wire_format(is_last=command is self.commands[-1]) for command in self.commands]
        return add_checksum_header(_encode((sizes, commands), [x.index for x in buffers]))

    def call(self, *outputs: Buffer) -> list[jax.Array]:
        """Emit the custom call, and return the arrays of `outputs`. The other allocations are workspace."""
        results = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in self.allocations]
        call = jax.ffi.ffi_call(CUSTOM_CALL, results, input_output_aliases=self._aliases)
        is_dry = self._recording and not self._recording.is_profiling
        arrays = call(*self._arrays, program=b"" if is_dry else self.serialize_commands())
        self.results = dict(zip(self.allocations, arrays, strict=True))
        if self._recording:
            self._recording.sequences.append(self)
        return [self.results[buffer] for buffer in outputs]
