"""Grouped GEMM, in 16 bits and in block-scaled FP8."""
