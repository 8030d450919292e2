"""Find NVIDIA's files, on the system or in its pip wheels."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
from pathlib import Path

from fusetune.errors import InputError


def install_hint(extra: str) -> str:
    return f"Install the {extra} extra: `uv sync --extra {extra}`, or `pip install '.[{extra}]'`."


def wheel_file(relative: str) -> Path | None:
    """A file of NVIDIA's CUDA 13 wheels, which all install into one folder."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or []
    return next((path for root in roots if (path := Path(root, "cu13", relative)).exists()), None)


def open_library(name: str) -> ctypes.CDLL | None:
    for place in filter(None, (name, wheel_file(f"lib/{name}"))):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(place))
    return None


def load_cudart() -> None:
    """TVM's CUDA runtime needs this library, and doesn't look for it in the wheels."""
    if not open_library("libcudart.so.13"):
        raise InputError(f"libcudart.so.13 was not found. {install_hint('cuda')}")
