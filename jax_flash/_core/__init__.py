"""The JAX layer: operations, their primitives, batching and partitioning, and argument validation."""
