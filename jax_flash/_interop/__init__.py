"""Drop-in replacements for functions of JAX and Flax, with the same signatures and results."""
