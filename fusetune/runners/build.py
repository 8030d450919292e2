"""Turn a config into a shared library. Runs in a worker."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import tvm

from fusetune.cuda.program import DeviceProgram
from fusetune.runners import stub
from fusetune.runners.cubins import build_cubin
from fusetune.runners.linker import link
from fusetune.runners.protocol import Library
from fusetune.spaces.family import Family, Program
from fusetune.spaces.space import Config
from fusetune.spaces.union import FAMILY
from fusetune.target import CudaTarget, Target
from fusetune.workload import Gemm


def lower(
    families: Sequence[Family], gemm: Gemm, target: Target, config: Config
) -> Program | DeviceProgram:
    return next(each for each in families if each.name == config[FAMILY]).lower(
        gemm, target, config
    )


def build(
    families: Sequence[Family],
    gemm: Gemm,
    target: Target,
    config: Config,
    folder: Path,
    sources: bool,
) -> Library:
    """Write kernel.so into `folder`, and with `sources` what it was made from."""
    program, library = lower(families, gemm, target, config), folder / "kernel.so"
    if isinstance(program, Program):
        _write_host_code(program, target, folder, ["ll", "s"] * sources, sources)
        link(library, [folder / "host.o"])
        return Library(
            library, hashlib.sha256(library.read_bytes()).hexdigest()[:16], program.packed_b
        )
    assert isinstance(target, CudaTarget)
    cubin = build_cubin(program, target, folder)
    _write_host_code(
        Program(stub.host_module(gemm, target, program), "tirx"), target, folder, [], sources
    )
    link(library, [folder / "host.o", stub.write_imports(program, cubin.path)])
    (folder / "imports.bin").unlink()
    return replace(cubin, path=library)


def _write_host_code(
    program: Program, target: Target, folder: Path, listings: Sequence[str], script: bool
) -> None:
    module = tvm.tirx.build(program.module, target.tvm_target(), pipeline=program.pipeline)
    for name in ("host.o", *(f"kernel.{suffix}" for suffix in listings)):
        module.write_to_file(str(folder / name))
    if script:
        (folder / "kernel.tir").write_text(program.module.script())
