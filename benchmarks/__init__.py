"""Layers of published models, computed by jax_flash and its baselines. See docs/benchmarks."""
