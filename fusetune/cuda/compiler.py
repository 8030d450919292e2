"""CUDA source to a cubin, with NVRTC or else nvcc. Neither needs a GPU."""

from __future__ import annotations

import ctypes
import re
import shutil
import subprocess
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fusetune.cuda.libraries import header_folder, open_library
from fusetune.errors import InputError, install_hint

_FLAGS = ("--std=c++17", "--ptxas-options=-v")


class CompileError(Exception):
    """The compiler refused the source."""


@dataclass(frozen=True)
class Cubin:
    path: Path
    report: str  # what ptxas said of each kernel

    @property
    def local_bytes(self) -> int:
        """A thread's local memory. The stack frame tells, since spills can read zero."""
        return max(map(int, re.findall(r"(\d+) bytes stack frame", self.report)), default=0)

    @property
    def registers(self) -> int:
        return max(map(int, re.findall(r"Used (\d+) registers", self.report)), default=0)


@cache
def _nvrtc_library() -> ctypes.CDLL | None:
    return open_library("libnvrtc.so.13") or open_library("libnvrtc.so.12")


def needs_headers(source: str) -> bool:
    """Only the source that TVM generates does."""
    return "#include" in source


def find_compiler(headers: bool = True) -> str:
    """'nvrtc' or 'nvcc'."""
    if _nvrtc_library() and (not headers or header_folder()):
        return "nvrtc"
    if shutil.which("nvcc"):
        return "nvcc"
    raise InputError(f"no CUDA compiler was found, neither NVRTC nor nvcc. {install_hint('cuda')}")


def compile_cubin(source: str, arch: str, folder: Path, compiler: str | None = None) -> Cubin:
    """Write kernel.cu and kernel.cubin into `folder`."""
    path, cubin = folder / "kernel.cu", folder / "kernel.cubin"
    path.write_text(source, "utf-8")
    compiler = compiler or find_compiler(needs_headers(source))
    return Cubin(cubin, (_nvrtc if compiler == "nvrtc" else _nvcc)(path, cubin, arch))


def _nvcc(source: Path, cubin: Path, arch: str) -> str:
    command = ["nvcc", "--cubin", *_FLAGS, f"-arch={arch}", "-o", cubin.name, source.name]
    done = subprocess.run(command, cwd=source.parent, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(done.stderr.strip())
    return done.stderr


def _nvrtc(source: Path, cubin: Path, arch: str) -> str:
    library, program = _nvrtc_library(), c_void_p()
    assert library

    def call(function: str, *arguments: object) -> None:
        if status := getattr(library, function)(*arguments):
            raise CompileError(f"{function} failed with status {status}")

    def fetch(what: str) -> bytes:
        call(f"nvrtcGet{what}Size", program, byref(size := c_size_t()))
        call(f"nvrtcGet{what}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    flags = [*_FLAGS, f"--gpu-architecture={arch}", "-default-device"]
    if headers := header_folder():
        flags += [f"-I{headers}", f"-I{headers / 'cccl'}"]
    call("nvrtcVersion", byref(major := c_int()), byref(minor := c_int()))
    if (major.value, minor.value) >= (12, 9):
        # Its cache would start the driver in every builder, beside the GPU's timings.
        flags.append("--no-cache")
    options = (c_char_p * len(flags))(*(flag.encode() for flag in flags))
    name = source.name.encode()
    call("nvrtcCreateProgram", byref(program), source.read_bytes(), name, 0, None, None)
    try:
        failed = library.nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog").decode(errors="replace").strip("\0\n")
        if failed:
            raise CompileError(log or f"NVRTC failed with status {failed}")
        cubin.write_bytes(fetch("CUBIN"))
        return log
    finally:
        library.nvrtcDestroyProgram(byref(program))
