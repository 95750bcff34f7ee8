"""Reference implementations in pure JAX, for the tests and the benchmarks.

They share no code with the library. Intermediate results have the dtype of the inputs, so float32 inputs give
the exact result, and 16-bit inputs give the low-precision reference whose error bounds that of the kernels.
"""

from tests.reference.attention import attention, compute_mask, masked_attention, paged_attention, rotate
from tests.reference.gemm import get_row_groups, grouped_matmul, moe
from tests.reference.quantization import dequantize, quantize

__all__ = [
    "attention",
    "compute_mask",
    "dequantize",
    "get_row_groups",
    "grouped_matmul",
    "masked_attention",
    "moe",
    "paged_attention",
    "quantize",
    "rotate",
]
