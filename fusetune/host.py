"""What this machine's processor and memory offer."""

from __future__ import annotations

import math
import os
import platform
import re
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from fusetune.errors import InputError
from fusetune.target import VECTOR_UNITS, CpuTarget

_CGROUP = Path("/sys/fs/cgroup")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def machine() -> str:
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name := platform.machine().lower(), name)


def missing_features(isa: str) -> list[str]:
    """What this processor lacks to run code for `isa`. numpy asks both the CPU and the OS."""
    return [name for name in VECTOR_UNITS[isa].features if not __cpu_features__.get(name)]


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_threads() -> int:
    """The processors that this process may use, within its container's quota."""
    count = len(allowed_cpus())
    match _read(_CGROUP / "cpu.max").split():
        case [quota, period] if quota.isdigit():
            return min(count, math.ceil(int(quota) / int(period)))
    return count


def available_memory_bytes() -> int:
    import psutil

    limit = _read(_CGROUP / "memory.max")
    available = psutil.virtual_memory().available
    return min(available, int(limit)) if limit.isdigit() else available


def cache_bytes() -> dict[int, int]:
    """Data cache sizes by level, as far as the OS tells."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(cache / "size")
        if _read(cache / "type") != "Instruction" and size.endswith("K"):
            sizes[int(_read(cache / "level"))] = int(size[:-1]) * 1024
    return sizes


def _model() -> str:
    """Virtual machines give unlike chips one name, so the model's numbers are part of it."""
    first = _read(Path("/proc/cpuinfo")).split("\n\n")[0]
    fields = dict(re.findall(r"^(.+?)\s*:[ \t]*(.*)$", first, re.MULTILINE))
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = "/".join(fields[key] for key in keys if key in fields)
    name = " ".join((fields.get("model name") or platform.processor() or machine()).split())
    return f"{name} ({numbers})" if numbers else name


def host_cpu(threads: int | None = None) -> CpuTarget:
    threads = threads or usable_threads()
    for isa, unit in VECTOR_UNITS.items():
        if unit.machine == machine() and not missing_features(isa):
            caches = {f"l{level}_bytes": size for level, size in cache_bytes().items() if level < 3}
            return CpuTarget(_model(), isa, threads, **caches)
    raise InputError(f"this {machine()} processor has none of: {', '.join(VECTOR_UNITS)}.")
