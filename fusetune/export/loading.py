"""The implementation of `fusetune.load`, which needs TVM's runtime but never its compiler."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

from fusetune.devices import host
from fusetune.devices.cuda import driver
from fusetune.devices.opencl.discovery import open_queue
from fusetune.devices.target import VECTOR_UNITS, compute_capability
from fusetune.errors import InputError
from fusetune.export import tensors
from fusetune.export.arrays import HostMemory
from fusetune.export.gpu import Gpu
from fusetune.export.gpu_library import load_function
from fusetune.export.kernel import Kernel, Origin
from fusetune.export.manifest import Entry, Manifest, file_sha256, read_manifest
from fusetune.export.model import HostModelArrays, read_weights
from fusetune.export.opencl import OpenClMemory
from fusetune.export.variant import Variant


def load(folder: str | os.PathLike[str]) -> Kernel:
    """Load an export as a callable kernel.

    Args:
        folder: The folder that `tune export` wrote.

    Raises:
        ValueError: If the export is missing or damaged, or this machine can't run it.
    """
    path = Path(folder)
    manifest = read_manifest(path)
    if manifest.kind == "opencl":
        return _load_opencl(path, manifest)
    if manifest.machine != host.machine():
        built = f"an {manifest.machine} processor, and this one is {host.machine()}"
        raise _built_for(path, built)
    return (_load_cuda if manifest.kind == "cuda" else _load_cpu)(path, manifest)


def _built_for(path: Path, mismatch: str) -> InputError:
    remedy = "Tune and export on a machine like this one."
    return InputError(f"{path} was built for {mismatch}. {remedy}")


def _alignment_bytes(manifest: Manifest) -> int:
    return max(entry.alignment_bytes for entry in manifest.kernels)


def _load_cpu(path: Path, manifest: Manifest) -> Kernel:
    if manifest.kind != "cpu" or manifest.arch not in VECTOR_UNITS:
        raise _built_for(path, f"an unknown processor, {manifest.kind} {manifest.arch}")
    if missing := host.missing_features(manifest.arch):
        raise _built_for(path, f"{manifest.arch}, and this processor lacks {', '.join(missing)}")
    if missing := host.missing_extensions(manifest.extensions):
        raise InputError(
            f"{path} uses {' and '.join(missing)}, which this processor lacks. Tune and export on "
            "a machine like this one, or with `target: {extensions: none}` in the spec."
        )
    memory, variants = HostMemory(_alignment_bytes(manifest)), []
    for entry in manifest.kernels:
        with tensors.uniquely_named(_library(path, entry), entry.sha256) as alias:
            module = tensors.load_library(alias, "cpu")
        last = HostModelArrays(path, entry.model, memory) if entry.model else tuple
        pack_b = entry.packed_b and module["pack_b"]
        variants.append(Variant(entry, module[entry.function], pack_b, last))
    return Kernel(variants, memory, manifest.threads, Origin(load, path.absolute()))


def _load_cuda(path: Path, manifest: Manifest) -> Kernel:
    if not (gpu := driver.find_gpu()) or not _runs_on(manifest.arch, gpu.arch):
        found = f"this one is {gpu.arch}" if gpu else driver.why_no_gpu()
        raise _built_for(path, f"an {manifest.arch} NVIDIA GPU, and {found}")
    driver.require_recent_driver()
    device, variants = Gpu(_alignment_bytes(manifest)), []
    for entry in manifest.kernels:
        function, last = load_function(_library(path, entry), entry, gpu), []
        if entry.model:
            with device.memory_for((), 0, lasting=True) as memory:
                last.append(memory.place("weights", read_weights(path, entry.model)))
        variants.append(Variant(entry, function, None, partial(tuple, last)))
    return Kernel(variants, device, manifest.threads, Origin(load, path.absolute()))


def _runs_on(built: str, device: str) -> bool:
    """Return whether a cubin for the architecture `built` runs on `device`.

    It also runs on later GPUs of its major version, unless its architecture ends in "a".
    """
    ours, theirs = compute_capability(built), compute_capability(device)
    return ours == theirs or (ours // 10 == theirs // 10 and ours < theirs and built[-1] != "a")


def _load_opencl(path: Path, manifest: Manifest) -> Kernel:
    memory = OpenClMemory(open_queue())
    variants = [Variant(e, memory.compile(_library(path, e)), None) for e in manifest.kernels]
    return Kernel(variants, memory, manifest.threads, Origin(load, path.absolute()))


def _library(folder: Path, entry: Entry) -> Path:
    """Return the path of an entry's library, after verifying its hash."""
    path = folder / entry.library
    if not path.is_file() or file_sha256(path) != entry.sha256:
        raise InputError(f"{path} is missing or damaged. Copy the whole folder, or export again.")
    return path
