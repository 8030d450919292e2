"""Turn a config into a shared library. Runs in a worker."""

from __future__ import annotations

import hashlib
import shutil
import struct
from pathlib import Path
from typing import Any

import tvm

from fusetune.cuda.compiler import compile_cubin, find_compiler
from fusetune.errors import FusetuneError
from fusetune.runners.linker import link
from fusetune.runners.protocol import Library
from fusetune.spaces.family import Family
from fusetune.spaces.space import Config
from fusetune.target import CudaTarget, Target
from fusetune.workload import Gemm

_ROOM_BYTES = 4 * 2**20


def build(
    family: Family, gemm: Gemm, target: Target, config: Config, folder: Path, sources: bool
) -> Library:
    """Write kernel.so into the new `folder`, and with `sources` what it was made from."""
    if shutil.disk_usage(folder.parent).free < _ROOM_BYTES:
        raise FusetuneError(
            f"The disk that holds {folder.parent} is full. Every measurement so far is saved. "
            "Make room or set TMPDIR, then run the same command to resume."
        )
    folder.mkdir(exist_ok=True)
    program = family.lower(gemm, target, config)
    module = tvm.tirx.build(program.module, target.tvm_target(), pipeline=program.pipeline)
    library = folder / "kernel.so"
    parts = [folder / "host.o"]
    module.write_to_file(str(parts[0]))
    if isinstance(target, CudaTarget):
        parts.append(_device_code(module, target.arch, folder))
    elif sources:
        module.write_to_file(str(folder / "kernel.ll"))
        module.write_to_file(str(folder / "kernel.s"))
    if sources:
        (folder / "kernel.tir").write_text(program.module.script())
    link(library, parts)
    (folder / "device.bin").unlink(missing_ok=True)
    return Library(library, hashlib.sha256(library.read_bytes()).hexdigest()[:16], program.packed_b)


def _device_code(module: Any, arch: str, folder: Path) -> Path:
    """An assembly file that embeds the cubin where TVM's runtime looks for device code."""
    source = module.imports[0].inspect_source()
    (folder / "kernel.cu").write_text(source)
    cubin = compile_cubin(folder / "kernel.cu", arch, find_compiler())
    (folder / "kernel.cubin").write_bytes(cubin)
    packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
    (folder / "device.bin").write_bytes(_with_cubin(packed, source.encode(), cubin))
    symbol = tvm.get_global_func("runtime.ModuleImportsBlobName")()
    assembly = folder / "device.s"
    assembly.write_text(
        f'.section .rodata\n.balign 64\n.globl {symbol}\n{symbol}:\n.incbin "device.bin"\n'
        '.section .note.GNU-stack,"",%progbits\n'
    )
    return assembly


def _with_cubin(packed: bytes, source: bytes, cubin: bytes) -> bytes:
    """Swap the source for the cubin in TVM's serialised imports.

    Without a driver TVM can only embed source, which would need a compiler wherever the library
    is loaded. The layout, with [x] for x after its length, is
    [import tree ["cuda"] [[format] launch table [code]]].
    """

    def sized(content: bytes) -> bytes:
        return struct.pack("<Q", len(content)) + content

    kind = sized(b"cuda")
    tree, _, rest = packed[8:].partition(kind)
    table = rest[8 + len(kind) : -len(sized(source))]
    if packed != sized(tree + kind + sized(kind + table + sized(source))):
        raise FusetuneError("This TVM packs CUDA modules in an unknown way. Use apache-tvm 0.27.")
    return sized(tree + kind + sized(sized(b"cubin") + table + sized(cubin)))
