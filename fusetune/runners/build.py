"""Turn a config into a library. Runs in a worker."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path

import tvm

from fusetune.devices.cuda.compiler import compile_cubin
from fusetune.devices.cuda.program import DeviceProgram
from fusetune.devices.library import Library
from fusetune.devices.linker import link
from fusetune.devices.opencl.program import OpenClProgram
from fusetune.devices.target import CpuTarget, CudaTarget, OpenClTarget, Target
from fusetune.errors import CandidateError, Status
from fusetune.operators import registry  # noqa: F401 (once in the fork server, not in each worker)
from fusetune.runners import stub
from fusetune.runners.cubins import build_cubin
from fusetune.spaces.codegen.bindings import BadSchedule, check_bindings
from fusetune.spaces.codegen.opencl import opencl_program
from fusetune.spaces.family import Family, Program, lower
from fusetune.spaces.space import Config
from fusetune.workloads.workload import Workload


def build(
    families: Sequence[Family],
    workload: Workload,
    target: Target,
    config: Config,
    folder: Path,
    sources: bool,
) -> Library:
    """Build a config's library in `folder`. With `sources`, also write what it was made from."""
    try:
        program = lower(families, workload, target, config)
        if isinstance(program, Program) and not isinstance(target, CpuTarget):
            check_bindings(program.module, target)
        if isinstance(program, Program) and sources:
            (folder / "kernel.tir").write_text(program.module.script())
        if isinstance(program, Program) and isinstance(target, OpenClTarget):
            program = opencl_program(program.module, target)
    except BadSchedule as error:
        raise CandidateError(Status.BUILD_ERROR, str(error)) from None

    if isinstance(program, DeviceProgram):
        assert isinstance(target, CudaTarget)
        return _from_cuda_source(program, workload, target, folder, sources)
    if isinstance(program, OpenClProgram):
        path = program.write(folder)
        return Library(path, _digest(path), None, workload.function)
    path = _from_tir(program, target, folder, sources)
    function, extensions = workload.function, program.extensions
    return Library(path, _digest(path), program.packed_b, function, extensions=extensions)


def _digest(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()[:16]


def _from_tir(program: Program, target: Target, folder: Path, sources: bool) -> Path:
    """Compile a TIR program with TVM, and link it into kernel.so."""
    module = tvm.tirx.build(program.module, program.tvm_target(target), pipeline=program.pipeline)
    listings = ("kernel.ll", "kernel.s") if sources and target.kind == "cpu" else ()
    for name in ("host.o", *listings):
        module.write_to_file(str(folder / name))
    if isinstance(target, CudaTarget) and module.imports:
        # Stored results know this library by a digest of its bytes.
        source = module.imports[0].inspect_source()
        compiled = compile_cubin(source, target.build_arch, folder, verbatim=True)
        return _link_with_cubin(stub.kernel_table_of(module), compiled.path, target)
    link(folder / "kernel.so", [folder / "host.o"], target.cross)
    return folder / "kernel.so"


def _from_cuda_source(
    program: DeviceProgram, workload: Workload, target: CudaTarget, folder: Path, sources: bool
) -> Library:
    """Compile CUDA source to a cubin, and link it with a generated host function."""
    cubin = build_cubin(program, target, folder)
    host = stub.host_module(workload.function, workload.arguments, program)
    tvm.tirx.build(host, target.tvm_target(), pipeline="tirx").write_to_file(str(folder / "host.o"))
    if sources:
        (folder / "kernel.tir").write_text(host.script())
    library = _link_with_cubin(stub.kernel_table(program), cubin.path, target)
    return Library(library, cubin.digest, None, workload.function)


def _link_with_cubin(table: bytes, cubin: Path, target: CudaTarget) -> Path:
    folder = cubin.parent
    inputs = [folder / "host.o", stub.write_imports([(table, cubin)], folder)]
    link(folder / "kernel.so", inputs, target.cross)
    return folder / "kernel.so"
