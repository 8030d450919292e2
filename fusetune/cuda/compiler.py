"""CUDA source to a cubin, with NVRTC from pip or else nvcc. Neither needs a GPU."""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
from pathlib import Path
from typing import Any

from fusetune.cuda.libraries import install_hint, wheel_file
from fusetune.errors import InputError


class CompileError(Exception):
    """The compiler refused the source."""


def find_compiler() -> str:
    """'nvrtc' or 'nvcc'."""
    needed = ("lib/libnvrtc.so.13", "include/cuda_fp16.h", "include/cccl", "include/crt")
    bindings = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
    if bindings and all(map(wheel_file, needed)):
        return "nvrtc"
    if shutil.which("nvcc"):
        return "nvcc"
    raise InputError(f"no CUDA compiler was found, neither NVRTC nor nvcc. {install_hint('cuda')}")


def compile_cubin(source: Path, arch: str, compiler: str) -> bytes:
    return _nvrtc(source, arch) if compiler == "nvrtc" else _nvcc(source, arch)


def _nvcc(source: Path, arch: str) -> bytes:
    command = ["nvcc", "--cubin", f"-arch={arch}", "-o", f"{source.stem}.cubin", source.name]
    done = subprocess.run(command, cwd=source.parent, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(done.stderr.strip())
    return source.with_suffix(".cubin").read_bytes()


def _nvrtc(source: Path, arch: str) -> bytes:
    from cuda.bindings import nvrtc

    def call(function: Any, *arguments: Any) -> Any:
        status, *results = function(*arguments)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"{function.__name__}: {status.name}")
        return results[0] if results else None

    def fetch(size_of: Any, read: Any) -> bytes:
        buffer = bytearray(call(size_of, program))
        call(read, program, buffer)
        return bytes(buffer)

    headers = [f"-I{wheel_file(folder)}" for folder in ("include", "include/cccl")]
    # NVRTC's cache would start the driver in every builder, beside the GPU's timings.
    flags = (f"--gpu-architecture={arch}", "-default-device", "--no-cache", *headers)
    options = [flag.encode() for flag in flags]
    program = call(nvrtc.nvrtcCreateProgram, source.read_bytes(), source.name.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CompileError(f"{status.name}: " + log.decode(errors="replace").strip("\0\n"))
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
