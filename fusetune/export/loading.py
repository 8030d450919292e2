"""The implementation of `fusetune.load`, which needs TVM's runtime but never its compiler.

A library runs code as it is opened, so every check comes before the first is opened.
"""

from __future__ import annotations

import os
import re
from functools import partial
from importlib import metadata
from pathlib import Path

import tvm_ffi

from fusetune.arrays import Array
from fusetune.devices import host
from fusetune.devices.cuda import driver
from fusetune.devices.cuda.memory import Pool
from fusetune.devices.opencl.discovery import open_queue
from fusetune.devices.target import VECTOR_UNITS
from fusetune.errors import InputError
from fusetune.export import tensors
from fusetune.export.arrays import Device, HostMemory
from fusetune.export.gpu import Gpu, RoundingPool
from fusetune.export.gpu_library import load_function
from fusetune.export.instruction_sets import InstructionSet, runs_on
from fusetune.export.kernel import Kernel, Origin
from fusetune.export.manifest import FILE_NAME, Manifest, file_sha256, read_manifest
from fusetune.export.model import HostModelArrays, read_weights
from fusetune.export.opencl import OpenClMemory
from fusetune.export.variant import Variant

_Loaded = tuple[list[Variant], Device]


def load(folder: str | os.PathLike[str], *, isa: str | None = None) -> Kernel:
    """Load an export as a callable kernel.

    Args:
        folder: The folder that `tune export` wrote.
        isa: The most that it may use of this processor, such as "avx2" or "avx512+avx512_vnni".
            By default, the best instruction set that both the export and the processor have.

    Raises:
        ValueError: If the export is missing or damaged, or this machine can't run it.
    """
    path = Path(folder)
    manifest = read_manifest(path)
    if isa is not None and manifest.kind != "cpu":
        raise InputError(f"isa is only for a CPU export, and {path} is for {manifest.kind}.")
    if manifest.kind == "opencl":
        variants, device = _load_opencl(path, manifest)
    else:
        if manifest.machine != host.machine():
            built = f"an {manifest.machine} processor, and this one is {host.machine()}"
            raise _built_for(path, built)
        _require_runtime(path, manifest)
        if manifest.kind == "cuda":
            variants, device = _load_cuda(path, manifest)
        else:
            variants, device = _load_cpu(path, manifest := _best_build(path, manifest, isa))
    used = str(manifest.instruction_set) if manifest.kind == "cpu" else manifest.arch
    origin = Origin(partial(load, isa=isa), path.absolute(), file_sha256(path / FILE_NAME), used)
    return Kernel(variants, device, manifest.threads, origin)


def _built_for(path: Path, mismatch: str) -> InputError:
    remedy = "Tune and export on a machine like this one."
    return InputError(f"{path} was built for {mismatch}. {remedy}")


def _require_runtime(path: Path, manifest: Manifest) -> None:
    """Refuse a runtime that is older than the compiler, or has another calling convention."""

    def series(version: str) -> list[int]:
        return [*map(int, re.findall(r"\d+", version)[:2])]

    tvm_version, ffi_version = metadata.version("apache-tvm"), tvm_ffi.__version__
    if series(tvm_version) < series(manifest.tvm_version):
        package, built, here = "apache-tvm", manifest.tvm_version, tvm_version
    elif manifest.ffi_version and series(ffi_version) != series(manifest.ffi_version):
        package, built, here = "apache-tvm-ffi", manifest.ffi_version, ffi_version
    else:
        return
    raise InputError(
        f"{path} was built with {package} {built}, and this machine's {here} can't run it. "
        "Install that version, or export again here."
    )


def _best_build(path: Path, manifest: Manifest, isa: str | None) -> Manifest:
    """Return the first of the export's builds that this processor runs, and that `isa` allows."""
    for each in manifest.builds:
        if each.kind != "cpu" or each.arch not in VECTOR_UNITS:
            raise _built_for(path, f"an unknown processor, {each.kind} {each.arch}")
    ceiling = None if isa is None else InstructionSet.parse(isa, "isa")
    allowed = [b for b in manifest.builds if not ceiling or ceiling.includes(b.instruction_set)]
    if not allowed:
        held = " and ".join(str(each.instruction_set) for each in manifest.builds)
        raise InputError(f"isa is {isa}, and {path} holds only {held}. Export with --isa {isa}.")
    if found := next((each for each in allowed if not each.instruction_set.missing_here()), None):
        return found
    least = allowed[-1]
    if missing := host.missing_features(least.arch):
        raise _built_for(path, f"{least.arch}, and this processor lacks {', '.join(missing)}")
    raise InputError(
        f"{path} uses {' and '.join(least.instruction_set.missing_here())}, which this processor "
        f"lacks. Tune and export on a machine like this one, or export with --isa {least.arch}."
    )


def _verified_weights(folder: Path, manifest: Manifest) -> list[Array | None]:
    """Verify every file that will be loaded, and return each kernel's weights if it has any."""
    for entry in manifest.kernels:
        path = folder / entry.library
        if not path.is_file() or file_sha256(path) != entry.sha256:
            raise InputError(
                f"{path} is missing or damaged. Copy the whole folder, or export again."
            )
    return [read_weights(folder, e.model) if e.model else None for e in manifest.kernels]


def _alignment_bytes(manifest: Manifest) -> int:
    return max(entry.alignment_bytes for entry in manifest.kernels)


def _load_cpu(path: Path, manifest: Manifest) -> _Loaded:
    variants = []
    for entry, weights in zip(manifest.kernels, _verified_weights(path, manifest), strict=True):
        with tensors.uniquely_named(path / entry.library, entry.sha256) as alias:
            module = tensors.load_library(alias, "cpu")
        last = HostModelArrays(weights, entry.model.workspace) if entry.model else None
        pack_b = entry.packed_b and module["pack_b"]
        variants.append(Variant(entry, module[entry.function], pack_b, last.get if last else tuple))
    return variants, HostMemory(_alignment_bytes(manifest))


def _load_cuda(path: Path, manifest: Manifest) -> _Loaded:
    if not (gpu := driver.find_gpu()) or not runs_on(manifest.arch, gpu.arch):
        found = f"this one is {gpu.arch}" if gpu else driver.why_no_gpu()
        raise _built_for(path, f"an {manifest.arch} NVIDIA GPU, and {found}")
    driver.require_recent_driver()
    pool = RoundingPool() if any(entry.sizes for entry in manifest.kernels) else Pool()
    device, variants = Gpu(_alignment_bytes(manifest), pool), []
    for entry, weights in zip(manifest.kernels, _verified_weights(path, manifest), strict=True):
        function, last = load_function(path / entry.library, entry, gpu), []
        if weights is not None:
            with device.memory_for((), 0, lasting=True) as memory:
                last.append(memory.place("weights", weights))
        variants.append(Variant(entry, function, None, partial(tuple, last)))
    return variants, device


def _load_opencl(path: Path, manifest: Manifest) -> _Loaded:
    _verified_weights(path, manifest)
    memory = OpenClMemory(open_queue())
    return [Variant(e, memory.compile(path / e.library), None) for e in manifest.kernels], memory
