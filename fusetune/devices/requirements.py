"""What must be installed to build for a target and to run on it."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import partial

from fusetune.devices.cuda import driver
from fusetune.devices.cuda.compiler import find_compiler
from fusetune.devices.cuda.libraries import load_cudart
from fusetune.devices.linker import find_linker
from fusetune.devices.target import Target
from fusetune.errors import InputError, install_hint


def require(target: Target, to_run: bool, to_build: bool = True) -> None:
    """Raise an InputError that lists everything this machine lacks for a target, with remedies."""
    needs: list[Callable[[], object]] = []
    if to_build and target.kind != "opencl":
        needs.append(partial(find_linker, target.cross))
    if target.kind == "cuda":
        needs.append(partial(find_compiler, headers=to_build))
        if to_run:
            needs += [driver.require_recent_driver, load_cudart]
    missing = []
    for need in needs:
        try:
            need()
        except InputError as error:
            missing.append(str(error))
    if missing:
        raise InputError("\n".join(missing))


def require_onnx() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise InputError(f"reading ONNX needs onnx and onnxruntime. {install_hint('onnx')}")


def require_torch() -> None:
    needed = ("torch", "onnxscript", "onnx", "onnxruntime")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        remedy = f"{install_hint('torch')} PyTorch itself is apart: `pip install torch`."
        raise InputError(f"a PyTorch module needs {', '.join(missing)}. {remedy}")
