"""What this machine's processor and memory offer."""

from __future__ import annotations

import math
import os
import platform
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from fusetune.devices.target import EXTENSIONS, VECTOR_UNITS, CpuTarget, machine_name
from fusetune.errors import InputError

_CGROUP = Path("/sys/fs/cgroup")

_CPU_INFO, _BOOT_ID = Path("/proc/cpuinfo"), Path("/proc/sys/kernel/random/boot_id")
_CACHES = [Path(f"/sys/devices/system/cpu/cpu0/cache/index{n}") for n in range(8)]
# Every file that a Reader may be asked for.
DESCRIBING_FILES = (
    *(_CPU_INFO, _BOOT_ID, _CGROUP / "cpu.max"),
    *(cache / name for cache in _CACHES for name in ("size", "type", "level")),
)

Reader = Callable[[Path], str]  # returns a file's text, or "" if it is missing


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def machine() -> str:
    return machine_name(platform.machine())


def missing_features(isa: str) -> list[str]:
    """Return the features of `isa` that this processor lacks.

    The answer comes from numpy, which asks both the CPU and the OS.
    """
    return [name for name in VECTOR_UNITS[isa].features if not __cpu_features__.get(name)]


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_threads() -> int:
    """Return how many processors this process may use, within its container's quota."""
    return within_quota(len(allowed_cpus()), _read)


def within_quota(processors: int, read: Reader) -> int:
    """Cap a number of processors at the cgroup's CPU quota, if there is one."""
    match read(_CGROUP / "cpu.max").split():
        case [quota, period] if quota.isdigit():
            return min(processors, math.ceil(int(quota) / int(period)))
    return processors


def available_memory_bytes() -> int:
    import psutil

    limit = _read(_CGROUP / "memory.max")
    available = psutil.virtual_memory().available
    return min(available, int(limit)) if limit.isdigit() else available


def boot_id(read: Reader = _read) -> str:
    """Return an id that all processes on one machine share, whichever containers they are in."""
    return read(_BOOT_ID)


def cache_bytes(read: Reader = _read) -> dict[int, int]:
    """Return the data cache sizes that the OS reports, by level."""
    sizes = {}
    for cache in _CACHES:
        size = read(cache / "size")
        if read(cache / "type") != "Instruction" and size.endswith("K"):
            sizes[int(read(cache / "level"))] = int(size[:-1]) * 1024
    return sizes


def cpu_info(read: Reader) -> dict[str, str]:
    """Return the first processor's fields in /proc/cpuinfo."""
    first = read(_CPU_INFO).split("\n\n")[0]
    return dict(re.findall(r"^(.+?)\s*:[ \t]*(.*)$", first, re.MULTILINE))


def extensions(read: Reader = _read) -> list[str]:
    """Return the names of the extensions that the processor has, at any level."""
    fields = cpu_info(read)
    flags = fields.get("flags", fields.get("Features", "")).split()
    return [name for name, each in EXTENSIONS.items() if each.linux_flag in flags]


def missing_extensions(needed: Iterable[str]) -> list[str]:
    return sorted({*needed} - {*extensions()})


def describe_cpu(machine: str, has: Callable[[str], bool], threads: int, read: Reader) -> CpuTarget:
    """Return the target for the machine whose files `read` returns, which may be a remote one.

    `has` says whether the processor has a feature, named as numpy names it.
    """
    fields = cpu_info(read)
    # Virtual machines give different chips one name, so the model's numbers are part of it.
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = "/".join(fields[key] for key in keys if key in fields)
    name = " ".join((fields.get("model name") or machine).split())
    caches: dict[str, Any] = {f"l{n}_bytes": size for n, size in cache_bytes(read).items() if n < 4}
    for isa, unit in VECTOR_UNITS.items():
        if unit.machine == machine and all(map(has, unit.features)):
            model = f"{name} ({numbers})" if numbers else name
            own = tuple(each for each in extensions(read) if EXTENSIONS[each].isa == isa)
            return CpuTarget(model, isa, threads, extensions=own, **caches)
    raise InputError(f"this {machine} processor has none of: {', '.join(VECTOR_UNITS)}.")


def host_cpu(threads: int | None = None) -> CpuTarget:
    return describe_cpu(machine(), __cpu_features__.get, threads or usable_threads(), _read)
