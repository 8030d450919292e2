"""The pieces that all generated CUDA C++ shares."""

from __future__ import annotations

from pathlib import Path
from string import Template

C_TYPES = {
    "float32": "float",
    "float16": "Half",
    "bfloat16": "BFloat",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int32": "int",
}
WARP_SIZE = 32


def source_beside(module_file: str, name: str) -> str:
    """Read a C++ file from the same folder as a Python module."""
    return Path(module_file).with_name(name).read_text("utf-8")  # NVRTC 12 resets the locale


def template_beside(module_file: str, name: str, **fields: object) -> str:
    """Read a C++ file as `source_beside` does, and fill in each $field."""
    return Template(source_beside(module_file, name)).substitute(fields)


def common_source() -> str:
    """Return the types, conversions and activations that start every generated kernel."""
    return source_beside(__file__, "common.cuh")


def ampere_source() -> str:
    """Return the functions for cp.async and ldmatrix, which need sm_80 or later."""
    return source_beside(__file__, "ampere.cuh")
