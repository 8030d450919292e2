"""Load an export and call it. This needs TVM's runtime and never loads its compiler."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fusetune import host, native
from fusetune.cuda import driver
from fusetune.errors import InputError
from fusetune.export import tensors
from fusetune.export.arrays import GpuMemory, HostMemory, Memory, accept, check_type, overlap
from fusetune.export.manifest import Entry, Manifest, file_sha256, read_manifest
from fusetune.export.model import ModelArrays
from fusetune.export.opencl import OpenClMemory
from fusetune.export.variant import Variant, shortcut
from fusetune.opencl.devices import open_queue
from fusetune.target import VECTOR_UNITS, compute_capability
from fusetune.workload import Argument


class Kernel:
    """An exported kernel. With several shapes in the export, the arguments choose among them."""

    def __init__(self, variants: Sequence[Variant], memory: Memory, threads: int) -> None:
        self._variants, self._memory, self._threads = variants, memory, threads
        self._names = [a.name for a in variants[0].entry.inputs if a.name not in variants[0].bound]
        self._by_shapes = {
            tuple(a.shape for a in variant.entry.inputs if a.name in self._names): variant
            for variant in variants
        }
        self._shortcut = shortcut(variants, memory, threads)

    def __repr__(self) -> str:
        workloads = "; ".join(variant.entry.workload for variant in self._variants)
        return f"<kernel({', '.join(self._names)}): {workloads}>"

    def __call__(self, /, *inputs: Any, out: Any = None, **named: Any) -> Any:
        """Compute the output from the inputs that aren't bound. `out` receives it if given.

        It is a numpy array, or a DLPack tensor if the inputs were on a GPU. Several are a tuple,
        and a model's always are.
        """
        if out is not None and "out" in self._names[len(inputs) :]:  # a model's input
            named, out = {**named, "out": out}, None
        if not named and (c := self._shortcut(inputs, out)) is not None:
            return c
        given = dict(zip(self._names, inputs, strict=False), **named)
        if len(inputs) + len(named) != len(self._names) or given.keys() != set(self._names):
            listed = f" and {', '.join(named)}" if named else ""
            raise InputError(
                f"This kernel takes ({', '.join(self._names)}), not {len(inputs)} arrays{listed}."
            )
        arrays = {name: accept(name, given[name]) for name in self._names}
        variant = self._by_shapes.get(tuple([tuple(array.shape) for array in arrays.values()]))
        if variant is None:
            raise self._shape_error(arrays)
        entry, memory = variant.entry, self._memory
        targets = _targets(entry, out, arrays)
        results = {}
        for each in entry.outputs:
            if (target := targets.get(each.name)) is not None and memory.holds(target):
                results[each.name] = target
            else:
                results[each.name] = (
                    memory.copy_of(arrays[each.name]) if each.name in arrays else memory.empty(each)
                )
        placed = {
            each.name: variant.bound[each.name]
            if each.name in variant.bound
            else memory.place(each.name, results[each.name])
            if each.name in results
            else self._place(variant, each, arrays[each.name])
            for each in entry.inputs
        }
        placed |= {n: memory.place(n, result) for n, result in results.items() if n not in placed}
        native.use_threads(self._threads)
        variant.function(*placed.values(), *variant.last_arguments())

        from_numpy = all(isinstance(array, np.ndarray) for array in arrays.values())
        for each in entry.outputs:
            if (target := targets.get(each.name)) is None and from_numpy:
                results[each.name] = memory.to_numpy(each, results[each.name])
            elif target is not None and target is not results[each.name]:
                target[...] = memory.to_numpy(each, results[each.name])
        if out is not None and len(results) == 1 and not entry.model:
            return out
        first, *others = (targets.get(name, result) for name, result in results.items())
        return (first, *others) if others or entry.model else first

    def bind(self, /, **constants: Any) -> Kernel:
        """A kernel with these inputs fixed. A constant b is packed, or sent to the GPU, once.

        Don't change the arrays afterwards: the kernel may hold them or copies of them.
        """
        if unknown := constants.keys() - set(self._names):
            raise InputError(f"Can't bind {min(unknown)}: the inputs are {', '.join(self._names)}.")
        if updated := constants.keys() & {each.name for each in self._variants[0].entry.outputs}:
            raise InputError(f"Can't bind {min(updated)}: the kernel updates it.")
        arrays = {name: accept(name, value) for name, value in constants.items()}
        variants = []
        for variant in self._variants:
            arguments = [each for each in variant.entry.inputs if each.name in arrays]
            if all(tuple(arrays[each.name].shape) == each.shape for each in arguments):
                placed = {a.name: self._place(variant, a, arrays[a.name]) for a in arguments}
                variants.append(replace(variant, bound={**variant.bound, **placed}))
        if not variants:
            raise self._shape_error(arrays)
        return Kernel(variants, self._memory, self._threads)

    def _place(self, variant: Variant, argument: Argument, array: Any) -> Any:
        check_type(argument, array)
        for limit in variant.entry.model.limits if variant.entry.model else ():
            on_host = limit.name == argument.name and isinstance(array, np.ndarray)
            if on_host and (complaint := limit.complaint(array)):
                raise InputError(complaint)
        tensor = self._memory.place(argument.name, array)
        if argument.name != "b" or not variant.entry.packed_b:
            return tensor
        packed = self._memory.place("b", self._memory.empty(variant.entry.packed_b))
        variant.pack_b(tensor, packed)
        return packed

    def _shape_error(self, arrays: Mapping[str, Any]) -> InputError:
        def shapes(variant: Variant) -> str:
            return ", ".join(
                f"{a.name} {a.shape}" for a in variant.entry.inputs if a.name in arrays
            )

        given = ", ".join(f"{name} {tuple(array.shape)}" for name, array in arrays.items())
        expected = "; or ".join(dict.fromkeys(map(shapes, self._variants)))
        return InputError(f"Wrong shape: got {given}. This kernel takes {expected}.")


def _targets(entry: Entry, out: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's arrays that outputs go to: the inputs that are updated, and `out`."""
    targets = {each.name: inputs[each.name] for each in entry.outputs if each.name in inputs}
    labels = {name: name for name in targets}
    if out is not None:
        names = [each.name for each in entry.outputs if each.name not in inputs]
        if len(given := out if isinstance(out, tuple) else (out,)) != len(names):
            raise InputError(f"out takes ({', '.join(names)}), not {len(given)} arrays.")
        targets |= {name: accept("out", array) for name, array in zip(names, given, strict=True)}
    for output in (each for each in entry.outputs if each.name in targets):
        target, label = targets[output.name], labels.get(output.name, "out")
        if (shape := tuple(target.shape)) != output.shape:
            raise InputError(
                f"Wrong shape: {label} is {shape}, and {output.name} is {output.shape}."
            )
        check_type(output, target)
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise InputError(f"{label} is read-only.")
        for name, array in {**inputs, **targets}.items():
            if name != output.name and overlap(target, array):
                raise InputError(f"{label} overlaps {name}. Give it memory of its own.")
    return targets


def load(folder: str | os.PathLike[str]) -> Kernel:
    """Open what `tune export` wrote. Raises ValueError if this machine can't run it."""
    path = Path(folder)
    manifest = read_manifest(path)
    if manifest.kind == "opencl":
        return _load_opencl(path, manifest)
    if refusal := _refusal(manifest):
        raise InputError(f"{path} {refusal}. Tune and export on a machine like this one.")
    alignment, variants = manifest.kernels[0].alignment_bytes, []
    memory: Memory = GpuMemory(alignment) if manifest.kind == "cuda" else HostMemory(alignment)
    for entry in manifest.kernels:
        module = _load_library(path / entry.library, entry.sha256, manifest.kind)
        last = ModelArrays(path, entry.model, memory) if entry.model else tuple
        pack_b = entry.packed_b and module["pack_b"]
        variants.append(Variant(entry, module[entry.function], pack_b, last))
    return Kernel(variants, memory, manifest.threads)


def _load_opencl(path: Path, manifest: Manifest) -> Kernel:
    memory = OpenClMemory(open_queue())
    variants = [
        Variant(entry, memory.compile(_whole(path / entry.library, entry.sha256)), None)
        for entry in manifest.kernels
    ]
    return Kernel(variants, memory, manifest.threads)


def _refusal(manifest: Manifest) -> str | None:
    if manifest.machine != host.machine():
        return f"was built for an {manifest.machine} processor, and this one is {host.machine()}"
    if manifest.kind == "cuda":
        gpu = driver.find_gpu()
        if gpu and _runs_on(manifest.arch, gpu.arch):
            return None
        found = f"this one is {gpu.arch}" if gpu else "none is visible"
        return f"was built for an {manifest.arch} NVIDIA GPU, and {found}"
    if manifest.kind != "cpu" or manifest.arch not in VECTOR_UNITS:
        return f"was built for an unknown processor, {manifest.kind} {manifest.arch}"
    if missing := host.missing_features(manifest.arch):
        return f"was built for {manifest.arch}, and this processor lacks {', '.join(missing)}"
    return None


def _runs_on(built: str, device: str) -> bool:
    """A cubin runs on later GPUs of its major version, unless its architecture ends in 'a'."""
    ours, theirs = compute_capability(built), compute_capability(device)
    return ours == theirs or (ours // 10 == theirs // 10 and ours < theirs and built[-1] != "a")


def _whole(path: Path, sha256: str) -> Path:
    if not path.is_file() or file_sha256(path) != sha256:
        raise InputError(f"{path} is missing or damaged. Copy the whole folder, or export again.")
    return path


def _load_library(path: Path, sha256: str, kind: str) -> Any:
    # The loader knows libraries by name, and would give back the one from before a new export.
    with tempfile.TemporaryDirectory() as folder:
        alias = Path(folder, f"{sha256}.so")
        alias.symlink_to(_whole(path, sha256).resolve())
        return tensors.load_library(alias, kind)
