"""The functions that pack a candidate into a bundle and unpack it. All run in a worker."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from fusetune.devices.cuda.program import DeviceProgram
from fusetune.devices.library import Library
from fusetune.devices.target import CudaTarget, Target
from fusetune.errors import CandidateError, Status
from fusetune.runners.bundle.contents import read_contents
from fusetune.runners.cubins import build_cubin
from fusetune.spaces.family import Family, Program, lower
from fusetune.spaces.space import Config, config_json
from fusetune.workloads.workload import Workload

_contents = cache(read_contents)


def prepare(
    families: Sequence[Family],
    workload: Workload,
    target: Target,
    config: Config,
    folder: Path,
    _: bool,
) -> Library:
    """Do the part of a build that needs TVM.

    Where it can be, CUDA is packed as source, which is small, and the bundle's host compiles it.
    """
    from fusetune.runners import build

    if not workload.is_packed_as_source(target):
        return build.build(families, workload, target, config, folder, sources=False)
    program = lower(families, workload, target, config)
    assert isinstance(program, DeviceProgram)
    (folder / "kernel.json").write_text(program.to_json())
    return Library(folder / "kernel.json", program.digest, None)


def extensions_used(families: Sequence[Family], workload: Workload, target: Target) -> set[str]:
    """Return the extensions that the families' default configs use on this target."""
    programs = (
        family.lower(workload, target, family.space(workload, target).default)
        for family in families
        if not family.declines(workload, target)
    )
    return {name for each in programs if isinstance(each, Program) for name in each.extensions}


def unpack(
    root: Path, batch: int, target: Target, config: Config, folder: Path, _: bool
) -> Library:
    """Return a packed config's library, compiling it first if it was packed as source."""
    listed = _contents(root).batches[batch]
    packed, workload = listed.candidates[config_json(config)], listed.setup.workload
    if packed.file is None:
        raise CandidateError(Status(packed.status or Status.BUILD_ERROR), packed.error)
    if isinstance(target, CudaTarget) and workload.is_packed_as_source(target):
        text = (root / packed.file).read_text()
        (folder / "kernel.json").write_text(text)  # a bare cubin's launches are read from here
        return build_cubin(DeviceProgram.from_json(text), target, folder)
    path, extensions = root / packed.file, tuple(packed.extensions)
    return Library(path, packed.digest, packed.packed_b, workload.function, extensions=extensions)
