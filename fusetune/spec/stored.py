"""Decide from stored results how a GPU is timed, and which device to export for."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from fusetune.analysis.selection import listed, matching
from fusetune.devices.target import CpuTarget, CudaTarget, Target, compute_capability, target_named
from fusetune.errors import DeviceLost, InputError
from fusetune.results.record import IN_GRAPH

# The choices of split_k grow with a GPU's size, which its name doesn't tell. No GPU's exceed these.
_MOST_MULTIPROCESSORS = 1024


def _timing_modes(folder: Path) -> dict[str, set[str]]:
    """Return the timing modes that the folder holds, by device name."""
    from fusetune.results.parts import concatenated, read_each

    columns = ("device", "timing")
    rows = concatenated([*read_each(folder, columns).values()], columns)
    modes: dict[str, set[str]] = {}
    for row in rows.group_by(columns, use_threads=False).aggregate([]).to_pylist():
        modes.setdefault(row["device"], set()).add(row["timing"])
    return modes


def stored_devices(folder: Path) -> list[str]:
    """Return the names of the devices that the folder holds timings of."""
    return [*_timing_modes(folder)]


def usual_launch(target: CudaTarget, folder: Path | None) -> str:
    """Return the default launch mode for a GPU.

    This is "graph", unless all of the GPU's stored timings are launch by launch. Then it is
    "stream", so that they still count.
    """
    modes = _timing_modes(folder).get(target.name) if folder else None
    if not modes or any(mode.endswith(IN_GRAPH) for mode in modes):
        return "graph"
    warnings.warn(
        f"{folder} holds this GPU's timings launch by launch, so new ones are taken that way too. "
        "`runner: {launch: graph}` starts afresh in CUDA graphs, which suit short kernels better.",
        stacklevel=1,
    )
    return "stream"


def _with_stored_extensions(found: Target, names: Sequence[str]) -> Target | None:
    """Return this CPU with the extensions that one of these names states, if it has them."""
    if not isinstance(found, CpuTarget):
        return None
    same = [
        target
        for stored in map(target_named, names)
        if isinstance(stored, CpuTarget) and not found.why_not_with(stored.extensions)
        if (target := found.with_extensions(stored.extensions)).name == stored.name
    ]
    if len(same) > 1:
        every = listed([each.name for each in same])
        raise InputError(f"--device matches several sets of extensions. Name one:{every}")
    return same[0] if same else None


def device_to_export_for(
    folder: Path, named: str, find: Callable[[], Target], kind: str, arch: str | None
) -> Target:
    """Return the device that `find` reaches, or else a GPU known only from its stored timings."""
    names = stored_devices(folder)
    names = matching(named, names, "device") if named else names
    found: Target | InputError | DeviceLost
    try:
        found = find()
        if found.name in names:
            return found
        if named and (same := _with_stored_extensions(found, names)):
            return same
    except (InputError, DeviceLost) as error:
        found = error
    gpus = [gpu for gpu in map(CudaTarget.from_name, names) if gpu and kind in ("auto", "cuda")]
    gpus = [g for g in gpus if compute_capability(g.arch) == compute_capability(arch or g.arch)]
    if len(gpus) > 1:
        every = listed([gpu.name for gpu in gpus])
        raise InputError(f"{folder} holds timings of several GPUs. Name one with --device:{every}")
    if gpus:
        return replace(gpus[0], multiprocessors=_MOST_MULTIPROCESSORS)
    if isinstance(found, Exception):
        raise found
    if named:
        raise InputError(
            f"--device names {names[0]}, and the spec's target is {found.name}. "
            "Only a CUDA export can be built away from its device."
        )
    return found
