"""Builds the FFI handler. Everything else about the package is in pyproject.toml."""

import runpy

from setuptools import setup

setup(ext_modules=[runpy.run_path("build_tools/extension.py")["ffi_extension"]()])
