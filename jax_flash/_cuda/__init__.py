"""The CUDA layer: target devices, kernel compilation and caching, and launch descriptions."""
