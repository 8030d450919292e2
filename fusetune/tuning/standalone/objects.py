"""Make the object files that an export's C library is linked from."""

from __future__ import annotations

import re
import tempfile
from functools import cache
from pathlib import Path

from fusetune.devices import native
from fusetune.devices.linker import Toolchain
from fusetune.export.manifest import Entry

SOURCES = Path(__file__).parent

# The code that checks the processor must run on any, whatever the compiler builds for by default.
_OLDEST = {"x86_64": "-march=x86-64", "aarch64": "-march=armv8-a"}
# The pointers through which TVM's code calls its runtime, and that ours supplies.
_MEMORY = ("__TVMBackendAllocWorkspace", "__TVMBackendFreeWorkspace")
_SUPPLIED = {
    "cpu": (*_MEMORY, "__TVMBackendParallelLaunch", "__TVMBackendParallelBarrier"),
    "cuda": (
        *_MEMORY,
        *("__TVMFFIFunctionCall", "__TVMFFIEnvModLookupFromImports", "__TVMFFIHandleInitOnce"),
    ),
}


class NotPossible(Exception):
    """Raised with the reason why an export can have no C library."""


def symbol_of(role: str, build: int, kernel: int) -> str:
    return f"{role}_{build}_{kernel}"


def compile_source(tools: Toolchain, kind: str, source: Path, output: Path, level: int) -> None:
    flags = _OLDEST[tools.machine], f"-O{level}", "-fPIC", f"-DON_GPU={int(kind == 'cuda')}"
    headers = f"-I{SOURCES}", f"-I{native.HEADER.parent}"
    tools.compile(output.parent, "-c", *flags, *headers, source, "-o", output)


@cache
def runtime_object(tools: Toolchain, kind: str) -> bytes:
    """Compile the runtime, which is the same for every export of a kind."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "runtime.o")
        compile_source(tools, kind, SOURCES / "runtime.c", output, level=1)
        return output.read_bytes()


def kernel_object(
    tools: Toolchain, kind: str, entry: Entry, kept: Path, build: int, kernel: int
) -> Path:
    """Join the object files that a build has `kept`, and hide all but their entry points.

    Two kernels have the same names for their functions, and for helpers such as the conversions of
    float16, which are built for their own instruction set.
    """
    if (driver := kept.with_name("model.c")).exists():
        compile_source(tools, kind, driver, kept / "model.o", level=1)
    parts, whole = sorted(kept.glob("*.o")), kept / "whole"
    tools.compile(kept, "-r", "-nostdlib", *(each.name for each in parts), "-o", whole)
    pointers = {name.decode() for name in re.findall(rb"\0(__TVM\w+)(?=\0)", whole.read_bytes())}
    if pointers - {*_SUPPLIED[kind]}:
        raise NotPossible(f"{entry.workload} calls functions of TVM's own runtime.")
    run, pack = (symbol_of(role, build, kernel) for role in ("run", "pack"))
    renamed = {f"__tvm_ffi_{entry.function}": run, "__tvm_ffi_pack_b": pack}
    tools.keep_global(whole, renamed, pointers)
    return whole
