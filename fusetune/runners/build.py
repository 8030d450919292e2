"""Turn a config into a shared library. Runs in a worker."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm

from fusetune.cuda.compiler import compile_cubin
from fusetune.cuda.program import DeviceProgram
from fusetune.runners import stub, templates
from fusetune.runners.cubins import build_cubin
from fusetune.runners.linker import link
from fusetune.runners.protocol import Library
from fusetune.spaces.family import Family, Program
from fusetune.spaces.space import Config
from fusetune.spaces.union import FAMILY
from fusetune.target import CudaTarget, Target
from fusetune.workload import Custom, Gemm, Workload


def lower(
    families: Sequence[Family], gemm: Gemm, target: Target, config: Config
) -> Program | DeviceProgram:
    return next(each for each in families if each.name == config[FAMILY]).lower(
        gemm, target, config
    )


def build(
    families: Sequence[Family],
    workload: Workload,
    target: Target,
    config: Config,
    folder: Path,
    sources: bool,
) -> Library:
    """Write kernel.so into `folder`, and with `sources` what it was made from."""
    library = folder / "kernel.so"
    program: Program | DeviceProgram
    if isinstance(workload, Custom):
        program = Program(templates.lower(workload, config), "default")
    else:
        assert isinstance(workload, Gemm)
        program = lower(families, workload, target, config)
    if isinstance(program, DeviceProgram):
        assert isinstance(target, CudaTarget) and isinstance(workload, Gemm)
        cubin = build_cubin(program, target, folder)
        host = Program(
            stub.host_module(workload.function, workload.arguments, target, program), "tirx"
        )
        _write_host_code(host, target, folder, sources)
        _link_with_cubin(library, stub.kernel_table(program), cubin.path)
        return replace(cubin, path=library)

    module = _write_host_code(program, target, folder, sources)
    if isinstance(target, CudaTarget) and module.imports:
        compiled = compile_cubin(module.imports[0].inspect_source(), target.build_arch, folder)
        _link_with_cubin(library, stub.kernel_table_of(module), compiled.path)
    else:
        link(library, [folder / "host.o"])
    digest = hashlib.sha256(library.read_bytes()).hexdigest()[:16]
    return Library(library, digest, program.packed_b, workload.function)


def _write_host_code(program: Program, target: Target, folder: Path, sources: bool) -> Any:
    module = tvm.tirx.build(program.module, target.tvm_target(), pipeline=program.pipeline)
    listings = ["kernel.ll", "kernel.s"] * (sources and target.kind == "cpu")
    for name in ("host.o", *listings):
        module.write_to_file(str(folder / name))
    if sources:
        (folder / "kernel.tir").write_text(program.module.script())
    return module


def _link_with_cubin(library: Path, table: bytes, cubin: Path) -> None:
    link(
        library, [library.with_name("host.o"), stub.write_imports([(table, cubin)], library.parent)]
    )
    library.with_name("imports.bin").unlink()
