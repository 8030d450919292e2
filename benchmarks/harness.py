"""What the benchmarks share: tune through the command line, then time rivals in turn."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from fusetune.devices.cpu import wait_for_idle_threads
from fusetune.runners.timing import sample_size
from fusetune.runners.workers import BLAS_OVERRIDES

Shape = tuple[int, int, int]

_MEMORY_STEP_S = 2


def give_blas_its_best_kernel() -> None:
    """Start again without the variables that force an older one. OpenBLAS reads them on load."""
    if any(name in os.environ for name in BLAS_OVERRIDES):
        environment = {k: v for k, v in os.environ.items() if k not in BLAS_OVERRIDES}
        os.execve(sys.executable, [sys.executable, *sys.argv], environment)


def parse_shape(text: str) -> Shape:
    m, n, k = map(int, text.split("x"))
    return m, n, k


def tune(
    folder: Path,
    shape: Shape,
    threads: int,
    trials: int,
    results: Path | str = "results",
    **workload: Any,
) -> float:
    """Tune, from nothing unless `results` has rows, and export to folder/out. Gives its seconds."""
    spec = {
        "workload": {"op": "gemm", **dict(zip("mnk", shape, strict=True)), **workload},
        "target": {"kind": "cpu", "threads": threads},
        "search": {"trials": trials},
        "results": str(results),
    }
    return tune_spec(folder, spec).seconds


@dataclass(frozen=True)
class Tuned:
    summary: dict[str, Any]
    seconds: float
    peak_bytes: int  # of all its processes, with shared pages counted once


def tune_spec(folder: Path, spec: Mapping[str, Any]) -> Tuned:
    """Run `tune run` in `folder`, and export to folder/out."""
    folder.mkdir(exist_ok=True)
    (folder / "spec.yaml").write_text(json.dumps(spec))

    def command(*words: str) -> tuple[str, int]:
        program, pipe, peak_bytes = Path(sys.executable).with_name("tune"), subprocess.PIPE, 0
        process = psutil.Popen([program, *words], cwd=folder, stdout=pipe, stderr=pipe, text=True)
        while process.returncode is None:
            with contextlib.suppress(psutil.Error):
                family = (process, *process.children(recursive=True))
                peak_bytes = max(peak_bytes, sum(each.memory_full_info().pss for each in family))
            with contextlib.suppress(subprocess.TimeoutExpired):
                out, err = process.communicate(timeout=_MEMORY_STEP_S)
        if process.returncode:
            sys.exit(err)
        return out, peak_bytes

    start = time.monotonic()
    out, peak_bytes = command("run", "spec.yaml", "--json")
    tuned = Tuned(json.loads(out)["workloads"][0], time.monotonic() - start, peak_bytes)
    command("export", "spec.yaml", "--out", "out")
    return tuned


def operands(shape: Shape) -> tuple[Any, Any]:
    m, n, k = shape
    rng = np.random.default_rng(1)
    return rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)


def race(
    calls: Mapping[str, Callable[[], Any]], expected: Any, threads: int, rounds: int
) -> dict[str, Any]:
    """Check each call unless `expected` is None, then give its interleaved times in seconds."""
    repeats = 1  # the same for all, since arrays about the size of the cache warm up slowly
    for call in calls.values():
        result = call()
        if expected is not None:
            np.testing.assert_allclose(result, expected, atol=1e-4 * np.abs(expected).max())
        start = time.perf_counter()
        call()
        repeats = max(repeats, 4 * sample_size((time.perf_counter() - start) * 1e3, cold=False)[0])
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name in list(calls)[:: -1 if turn % 2 else 1]:
            if threads > 1:
                wait_for_idle_threads()
            call = calls[name]
            call()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            times[name].append((time.perf_counter() - start) / repeats)
    return {name: np.array(samples) for name, samples in times.items()}


def gflops(shape: Shape, seconds: Any) -> float:
    return float(2 * np.prod(shape, dtype=float) / np.median(seconds) / 1e9)
