"""Runs PTX from any compiler in the simulator, through an ordinary launch description."""

from dataclasses import dataclass

import jax
import numpy as np

from build_tools import simulator
from jax_flash._cuda import launch

TENSOR_MAP_TYPES = {"float8_e4m3fn": 0, "float16": 6, "float32": 7, "bfloat16": 9}  # CUtensorMapDataType


@dataclass(frozen=True)
class Pointer:
    buffer_index: int


@dataclass(frozen=True)
class TensorMap:
    """A map of a whole buffer. `box` starts with the outermost axis. `swizzle` is a CUtensorMapSwizzle."""

    buffer_index: int
    box: tuple[int, ...]
    swizzle: int


def run_ptx(ptx, arguments, arrays, *, thread_count, smem_bytes=0, cta_count=1, cluster_size=1):
    """Return `arrays` after the kernel has run on them. An argument is one of the above, or a scalar."""
    simulator.load_library()
    data, pointers, tensor_maps = bytearray(), [], []
    for argument in arguments:
        size = 128 if isinstance(argument, TensorMap) else getattr(argument, "nbytes", 8)
        data += bytes(-len(data) % size)
        if isinstance(argument, Pointer):
            pointers.append((len(data), argument.buffer_index))
        elif isinstance(argument, TensorMap):
            array = arrays[argument.buffer_index]
            axes = ([*x[::-1]] for x in (array.shape, array.strides[:-1], argument.box))
            element = TENSOR_MAP_TYPES[array.dtype.name]
            tensor_maps.append((len(data), argument.buffer_index, element, argument.swizzle, *axes))
        data += argument.tobytes() if isinstance(argument, np.generic) else bytes(size)
    grid = cta_count, cluster_size, thread_count, smem_bytes, False
    command = 1, b"test_kernel", ptx.encode(), grid, bytes(data), pointers, tensor_maps
    description = launch.add_checksum_header(launch._encode(([x.nbytes for x in arrays] * 2, [command]), ()))
    call = jax.ffi.ffi_call(
        launch.CUSTOM_CALL,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays],
        input_output_aliases={index: index for index in range(len(arrays))},
    )
    return jax.device_get(call(*jax.device_put(arrays, jax.devices("cpu")[0]), program=description))
