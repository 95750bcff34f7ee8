"""Compiles `jax.numpy` functions of scalars to a straight-line IR, which kernels inline."""
