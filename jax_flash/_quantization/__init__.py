"""Block-scaled FP8 arrays, and the quantization kernel."""
