"""Imports the compiled FFI handler."""

from pathlib import Path

try:
    import jax_flash._ffi as ffi
except ModuleNotFoundError as error:
    raise ImportError(
        f"jax_flash was imported from {Path(__file__).parents[1]}, where its C++ extension is not built for "
        "this Python. A source checkout in the current directory hides an installed copy: run "
        "`pip install --editable .` in the checkout, or start Python in another directory."
    ) from error

__all__ = ["ffi"]
