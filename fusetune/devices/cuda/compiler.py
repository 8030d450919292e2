"""Compile CUDA source to a cubin, with NVRTC or else nvcc. Neither needs a GPU."""

from __future__ import annotations

import ctypes
import re
import shutil
import subprocess
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fusetune.devices.cuda.libraries import header_folder, majors_up_to, open_nvrtc
from fusetune.devices.target import CUDA_MAJOR
from fusetune.errors import FusetuneError, InputError, install_hint

_FLAGS = ("--std=c++17", "--ptxas-options=-v")
_COMPILATION_ERROR = 6  # nvrtcResult. No source causes any of the others.
# TVM's preamble includes this header for every kernel, and NVRTC spends most of a second on it.
_TYPE_TRAITS = re.compile(r"#include <cuda/std/type_traits>\s*namespace std \{[^{}]*\}")
_INTEGER_ALIAS = re.compile(r"using cuda::std::u?int\d+_t;")


class CompileError(Exception):
    """The compiler refused the source."""


@dataclass(frozen=True)
class Cubin:
    path: Path
    report: str  # what ptxas said of each kernel

    @property
    def local_bytes(self) -> int:
        """The most local memory that a thread uses.

        It is read from the stack frame's size, since ptxas can report no spills for a kernel that
        uses local memory.
        """
        return max(map(int, re.findall(r"(\d+) bytes stack frame", self.report)), default=0)

    @property
    def registers(self) -> int:
        return max(map(int, re.findall(r"Used (\d+) registers", self.report)), default=0)


@cache
def _find_nvrtc(headers: bool, cuda_major: int) -> tuple[ctypes.CDLL, Path | None] | None:
    """Find the newest usable NVRTC and, if `headers`, the header folder of the same version."""
    for major in majors_up_to(cuda_major):
        folder = header_folder(major) if headers else None
        if (folder or not headers) and (library := open_nvrtc(major)):
            return library, folder
    return None


@cache
def _nvcc_major() -> int | None:
    if not shutil.which("nvcc"):
        return None
    about = subprocess.run(["nvcc", "--version"], capture_output=True, text=True).stdout
    return int(found[1]) if (found := re.search(r"release (\d+)", about)) else None


def needs_headers(source: str) -> bool:
    """Return whether the source includes headers. Only the source that TVM generates does."""
    return "#include" in source


def without_unused_traits(source: str) -> str:
    """Return TVM's source without C++'s type traits, unless it uses them. No kernel changes."""
    trimmed = _TYPE_TRAITS.sub("", source)
    return source if "std::" in _INTEGER_ALIAS.sub("", trimmed) else trimmed


def find_compiler(headers: bool = True, cuda_major: int = CUDA_MAJOR) -> str:
    """Return "nvrtc" or "nvcc", whichever is installed at version `cuda_major` or earlier.

    A driver can't load the cubins of a later major version than its own.
    """
    if _find_nvrtc(headers, cuda_major):
        return "nvrtc"
    if _nvcc_major() in majors_up_to(cuda_major):
        return "nvcc"
    raise InputError(f"no CUDA compiler was found, neither NVRTC nor nvcc. {install_hint('cuda')}")


def compile_cubin(
    source: str,
    arch: str,
    folder: Path,
    compiler: str | None = None,
    cuda_major: int = CUDA_MAJOR,
    verbatim: bool = False,
) -> Cubin:
    """Write kernel.cu and kernel.cubin into `folder`.

    Unless `verbatim`, a slow header is left out. That changes a cubin's bytes, but not its code.
    """
    source = source if verbatim else without_unused_traits(source)
    path, cubin, headers = folder / "kernel.cu", folder / "kernel.cubin", needs_headers(source)
    path.write_text(source, "utf-8")
    if (compiler or find_compiler(headers, cuda_major)) == "nvcc":
        return Cubin(cubin, _nvcc(path, cubin, arch))
    nvrtc = _find_nvrtc(headers, cuda_major)
    assert nvrtc
    return Cubin(cubin, _nvrtc(*nvrtc, path, cubin, arch))


def _nvcc(source: Path, cubin: Path, arch: str) -> str:
    """Compile with nvcc, and return ptxas's report."""
    # With -arch=sm_90a, nvcc would also compile for plain sm_90, which has no wgmma.
    code = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
    command = ["nvcc", "--cubin", *_FLAGS, code, "-o", cubin.name, source.name]
    done = subprocess.run(command, cwd=source.parent, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(done.stderr.strip())
    return done.stderr


def _nvrtc(library: ctypes.CDLL, headers: Path | None, source: Path, cubin: Path, arch: str) -> str:
    """Compile with NVRTC, and return its log, which holds ptxas's report."""
    program = c_void_p()
    library.nvrtcGetErrorString.restype = c_char_p

    def broken(status: int, log: str = "") -> FusetuneError:
        cause = " ".join([library.nvrtcGetErrorString(status).decode(), *log.split()])
        return FusetuneError(f"NVRTC can't compile for {arch} on this machine: {cause}")

    def call(function: str, *arguments: object) -> None:
        if status := getattr(library, function)(*arguments):
            raise broken(status)

    def fetch(what: str) -> bytes:
        call(f"nvrtcGet{what}Size", program, byref(size := c_size_t()))
        call(f"nvrtcGet{what}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    flags = [*_FLAGS, f"--gpu-architecture={arch}", "-default-device"]
    if headers:
        flags += [f"-I{headers}", f"-I{headers / 'cccl'}"]
    call("nvrtcVersion", byref(major := c_int()), byref(minor := c_int()))
    if (major.value, minor.value) >= (12, 9):
        # NVRTC's cache would start the driver in every builder while the GPU is timing kernels.
        flags.append("--no-cache")
    options = (c_char_p * len(flags))(*(flag.encode() for flag in flags))
    name = source.name.encode()
    call("nvrtcCreateProgram", byref(program), source.read_bytes(), name, 0, None, None)
    try:
        failed = library.nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog").decode(errors="replace").strip("\0\n")
        if failed:
            raise CompileError(log) if failed == _COMPILATION_ERROR else broken(failed, log)
        cubin.write_bytes(fetch("CUBIN"))
        return log
    finally:
        library.nvrtcDestroyProgram(byref(program))
