"""Kernels that Triton compiles give right answers in the simulator.

Triton's output is proven on hardware. So these tests show that the simulator reads tensor maps, swizzles,
wgmma descriptors and fragment layouts as the hardware does, and not merely as jax_flash's kernels assume.
"""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.assertions import compute_relative_error
from tests.inputs import sample_normal
from tests.simulator.launch_ptx import Pointer, TensorMap, run_ptx

triton = pytest.importorskip("triton", minversion="3.9")
tl = triton.language

TRITON_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float8_e4m3fn": "fp8e4nv"}


@triton.jit
def matmul_by_tma(a, b, c, shape_k, transpose_a: tl.constexpr, transpose_b: tl.constexpr):
    block_m: tl.constexpr = c.block_shape[0]
    block_k: tl.constexpr = a.block_shape[0] if transpose_a else a.block_shape[1]
    row = tl.program_id(0) * block_m
    sums = tl.zeros(c.block_shape, tl.float32)
    for k in range(0, shape_k, block_k):
        left = a.load([k, row]).T if transpose_a else a.load([row, k])
        right = b.load([0, k]).T if transpose_b else b.load([k, 0])
        sums = tl.dot(left, right, sums)
    c.store([row, 0], sums.to(c.dtype))


@triton.jit
def matmul_by_pointers(a, b, c, shape_k, block: tl.constexpr, transpose_b: tl.constexpr):
    rows, index = tl.program_id(0) * block + tl.arange(0, block), tl.arange(0, block)
    sums = tl.zeros((block, block), tl.float32)
    for k in range(0, shape_k, block):
        left = tl.load(a + rows[:, None] * shape_k + k + index[None, :])
        if transpose_b:
            right = tl.load(b + index[None, :] * shape_k + k + index[:, None])
        else:
            right = tl.load(b + (k + index[:, None]) * block + index[None, :])
        sums = tl.dot(left, right, sums)
    tl.store(c + rows[:, None] * block + index[None, :], sums)


@triton.jit
def attend(q, k, v, out):
    scores = tl.dot(q.load([0, 0]), k.load([0, 0]).T) * 0.125
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    values = tl.dot(weights.to(v.dtype), v.load([0, 0]))
    out.atomic_add([0, 0], values / tl.sum(weights, 1)[:, None])


def run_triton(kernel, arrays, boxes, *, capability=90, cta_count=1, warp_count=4, shape_k=None, **constants):
    """Pass each array as a tensor descriptor with its box, or as a pointer where the box is None."""
    from triton.backends.compiler import GPUTarget

    types = [
        f"tensordesc<{TRITON_TYPES[x.dtype.name]}{list(box)}>" if box else f"*{TRITON_TYPES[x.dtype.name]}"
        for x, box in zip(arrays, boxes, strict=True)
    ]
    types += ["i32"] if shape_k else []
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    alignments = {(n,): [["tt.divisibility", 16]] for n, x in enumerate(types) if "tensordesc" not in x}
    source = triton.compiler.ASTSource(kernel, signature, constants, alignments)
    options = {"num_warps": warp_count, "num_stages": 3}
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)

    arguments, layouts = [], iter(compiled.metadata.tensordesc_meta or ())
    for index, (array, box) in enumerate(zip(arrays, boxes, strict=True)):
        if box is None:
            arguments.append(Pointer(index))
            continue
        layout = next(layouts)
        arguments.append(TensorMap(index, tuple(layout["block_size"]), layout["swizzle"]))
        arguments += [*np.int32(array.shape), *np.int64(array.strides) // array.itemsize]
    scratch_pointers = [np.int64(0)] * 2
    arguments += [*([np.int32(shape_k)] if shape_k else []), *scratch_pointers]
    grid = {"thread_count": 32 * warp_count, "smem_bytes": compiled.metadata.shared, "cta_count": cta_count}
    # A launch description aligns each tensor map to 128 bytes.
    ptx = compiled.asm["ptx"].replace(".param .align 64 ", ".param .align 128 ")
    return run_ptx(ptx, arguments, arrays, **grid)[-1], ptx


def multiply(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize(
    ("dtype", "block_n", "block_k", "transpose_a", "transpose_b"),
    [
        *((jnp.bfloat16, 128, 64, a, b) for a in (False, True) for b in (False, True)),
        (jnp.float16, 256, 64, False, False),
        (jnp.float16, 64, 128, False, True),
        (jnp.float16, 32, 32, False, False),
        (jnp.float16, 16, 16, False, True),
        (jnp.float8_e4m3fn, 64, 128, False, True),
    ],
)
def test_wgmma_on_tma_tiles(dtype, block_n, block_k, transpose_a, transpose_b):
    """The tiles have swizzles of 128, 64 and 32 bytes. M, N and K all end inside a tile."""
    shape_m, shape_n, shape_k, block_m = 200, block_n - 8, 304, 128
    a, b = sample_normal(0, shape_m, shape_k, dtype=dtype), sample_normal(1, shape_k, shape_n, dtype=dtype)
    stored = [np.ascontiguousarray(x.T) if flag else x for x, flag in ((a, transpose_a), (b, transpose_b))]
    boxes = [
        (block_k, block_m) if transpose_a else (block_m, block_k),
        (block_n, block_k) if transpose_b else (block_k, block_n),
        (block_m, block_n),
    ]
    arrays = [*stored, np.full((shape_m, shape_n), np.nan, jnp.float16)]
    options = {"shape_k": shape_k, "transpose_a": transpose_a, "transpose_b": transpose_b}
    c, ptx = run_triton(matmul_by_tma, arrays, boxes, cta_count=2, warp_count=8, **options)
    assert all(name in ptx for name in ("wgmma.mma_async", "cp.async.bulk.tensor", "stmatrix"))
    assert compute_relative_error(c, multiply(a, b)) < 2**-11


@pytest.mark.parametrize(
    ("capability", "dtype", "transpose_b", "instruction"),
    [
        (90, jnp.bfloat16, False, "wgmma.mma_async"),
        (80, jnp.bfloat16, False, "ldmatrix.sync.aligned.m8n8.x4.trans"),
        (80, jnp.float16, True, "mma.sync.aligned.m16n8k16"),
        (89, jnp.float8_e4m3fn, True, "mma.sync.aligned.m16n8k32"),
    ],
)
def test_matmul_on_cp_async_tiles(capability, dtype, transpose_b, instruction):
    a, b = sample_normal(0, 128, 320, dtype=dtype), sample_normal(1, 320, 64, dtype=dtype)
    arrays = [a, np.ascontiguousarray(b.T) if transpose_b else b, np.full((128, 64), np.nan, np.float32)]
    options = {"shape_k": 320, "block": 64, "transpose_b": transpose_b}
    c, ptx = run_triton(matmul_by_pointers, arrays, [None] * 3, capability=capability, cta_count=2, **options)
    assert instruction in ptx and "cp.async.cg" in ptx
    assert compute_relative_error(c, multiply(a, b)) < 1e-6


def test_attention_with_a_register_operand_and_a_tma_reduction():
    q, k, v = sample_normal(0, 64, 64), sample_normal(1, 128, 64), sample_normal(2, 128, 64)
    arrays = [q, k, v, np.ones((64, 64), np.float32)]
    out, ptx = run_triton(attend, arrays, [x.shape for x in arrays], cta_count=3)
    assert "cp.reduce.async.bulk.tensor" in ptx and "shfl.sync.bfly" in ptx
    weights = np.exp(multiply(q, k.T) * 0.125)
    assert compute_relative_error(out - 1, 3 * multiply(weights / weights.sum(1, keepdims=True), v)) < 2**-8
