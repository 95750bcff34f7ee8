"""Attention: the public functions, their operations, and the kernel launchers and XLA fallback below them."""
