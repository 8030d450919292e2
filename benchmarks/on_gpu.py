"""Try each CUDA family on this GPU, then tune float16 GEMMs and time them beside cuBLASLt.

It needs only numpy, pyarrow and a CUDA compiler. See docs/benchmarks.md.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))  # on a host where fusetune can't be installed
os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"  # as in a worker: TVM only writes the source

from gpu_candidates import HAS_TVM, Prepared, start_proposer

from fusetune import formatting
from fusetune.devices.cuda import driver
from fusetune.devices.target import ARCHS, CudaTarget
from fusetune.errors import DeviceFault, FusetuneError, InputError, say
from fusetune.operators.gemm.mma.plain import MMA_SCHEDULE
from fusetune.operators.gemm.workload import Gemm, parse_epilogue
from fusetune.operators.registry import FAMILIES, families_for
from fusetune.parsing import parse_seconds
from fusetune.results.history import History
from fusetune.results.record import Identity, Role
from fusetune.results.store import Store, open_store, read_measurements
from fusetune.runners.builder import Builder, local_width
from fusetune.runners.bundle.suitability import with_usable_compiler
from fusetune.runners.local import LocalRunner
from fusetune.runners.protocol import Recipe, Setup
from fusetune.runners.workers import ForkServer
from fusetune.search.loop import Budget
from fusetune.spaces.family import FAMILY
from fusetune.spaces.space import parse_config
from fusetune.spaces.union import family_space
from fusetune.tuning.bundles.run import OutOfTime, alarm_at
from fusetune.tuning.tasks import Task, tune
from fusetune.workloads.workload import Workload

SHAPES = (
    *("1024x1024x1024", "4096x4096x4096", "4096x4096x4096+bias+gelu", "16x4096x4096"),
    *("128x4096x14336", "2048x768x3072", "4096x11008x4096", "8192x8192x8192"),
)
_HALF = Gemm(96, 80, 256, dtype="float16", out_dtype="float16")
_BYTES = replace(_HALF, dtype="int8", out_dtype="int32")
_FUSED = replace(_HALF, m=100, epilogue=("bias", "gelu"))
# The simplest case of each family comes first, so that a failure says which feature is at fault.
SMOKE_TESTS: tuple[tuple[str, Gemm, dict[str, Any]], ...] = (
    ("simt", Gemm(33, 50, 70), {"method": "tiled", "split_k": 1}),
    ("mma", _HALF, {"split_k": 1}),
    ("wgmma", _HALF, {"cluster": [1, 1], "split_k": 1}),
    ("mma_schedule", _HALF, {}),
    ("simt", Gemm(3, 50, 256), {"method": "stream", "split_k": 2}),
    ("mma", _BYTES, {"split_k": 2}),
    ("wgmma", _FUSED, {"cluster": [2, 2], "split_k": 1}),
    ("mma_schedule", _BYTES, {}),
)
_BUILD_S, _HANG_S, _SMOKE_S = 60, 10, 40
_SMOKE_SHARE = 0.3  # of the time, at most
_CLOSING_S, _OVERRUN_S = 5, 20  # kept for the end; and allowed to a shape that hasn't finished
_CUT_SHORT = "cut short by the time limit"
_HEADING = ("M × N × K", "trials", "µs", "TFLOP/s", "cuBLASLt, µs", "ratio", "best trials, µs")


def parse_gemm(shape: str) -> Gemm:
    sizes, *epilogue = shape.split("+")
    m, n, k = map(int, sizes.split("x"))
    if min(m, n, k) < 1:
        raise ValueError(shape)
    return Gemm(m, n, k, dtype="float16", out_dtype="float16", epilogue=parse_epilogue(epilogue))


def identity_of(setup: Setup, prepared: Prepared) -> Identity:
    versions = {family.name: family.version for family in families_for(setup.workload.op, "cuda")}
    names = setup.workload.name, setup.target.name
    return Identity(*names, setup.timing, prepared.tvm_version, versions)


@dataclass
class Host:
    gpu: CudaTarget
    prepared: Prepared
    fork_server: ForkServer
    report: Path
    failed: bool = False

    def tell(self, line: str) -> None:
        print(line, flush=True)
        with self.report.open("a", encoding="utf-8") as file:
            print(line, file=file)

    def setup(self, workload: Workload) -> Setup:
        return Setup(workload, self.gpu, "cold", graphs=True)

    def runner(self, workload: Workload) -> contextlib.closing[LocalRunner]:
        recipe = Recipe("gpu_candidates:build", (self.prepared, workload, self.gpu))
        builder = Builder(self.fork_server, recipe, _BUILD_S, local_width(self.gpu))
        return contextlib.closing(
            LocalRunner(self.fork_server, builder, self.setup(workload), _HANG_S)
        )

    @contextlib.contextmanager
    def attempt(self, deadline: float) -> Iterator[list[str]]:
        """Gives a list that holds what went wrong. Only a fault of the machine stops the rest."""
        failures: list[str] = []
        try:
            with alarm_at(deadline):
                yield failures
        except OutOfTime:
            failures.append(_CUT_SHORT)
        except DeviceFault:
            raise
        except Exception as error:
            failures.append(str(error) if isinstance(error, FusetuneError) else repr(error))
        self.failed |= failures not in ([], [_CUT_SHORT])


def _described(failures: list[str]) -> str:
    """On one line."""
    prefix = "FAILED: " * (failures not in ([], [_CUT_SHORT]))
    return prefix + " ".join("; ".join(failures).split())


def smoke_test(host: Host, store: Store, deadline: float) -> list[str]:
    """Gives the families to search: all but those that were tried and never worked."""
    tried, worked = set(), set()
    host.tell("| family | workload | knobs | outcome |\n|---|---|---|---|")
    for name, gemm, pins in SMOKE_TESTS:
        if declined := FAMILIES[name].declines(gemm, host.gpu):
            outcome = f"not run: {declined[0].message}"
        elif name == MMA_SCHEDULE.name and not (HAS_TVM or host.prepared.configs(gemm)):
            outcome = "not run: it needs TVM, or --prepare"
        elif time.monotonic() >= deadline:
            outcome = "not run: out of time"
        else:
            with (
                host.attempt(min(deadline, time.monotonic() + _SMOKE_S)) as failures,
                host.runner(gemm) as runner,
            ):
                space, _ = family_space([FAMILIES[name]], gemm, host.gpu, pins)
                config = next(filter(space.valid, [*host.prepared.configs(gemm), space.default]))
                rows = runner.compare([runner.build(config).result()], seconds=0.01)
                store.add(identity_of(host.setup(gemm), host.prepared), rows)
                worked |= {name for row in rows if row.ok and row.role == Role.CONFIRM}
                for row in (each for each in rows if not each.ok):
                    who = "cuBLASLt, " * (row.role == Role.BASELINE)
                    failures.append(f"{who}{row.status}: {row.error}")
            tried |= {name} if failures != [_CUT_SHORT] else set()
            outcome = _described(failures) or "ok"
        host.tell(f"| {name} | {gemm.name} | {formatting.as_pins(pins)} | {outcome} |")
    return [
        family.name for family in families_for("gemm", "cuda") if family.name not in tried - worked
    ]


class Quiet:
    def starting(self, task: Task) -> None:
        say(f"tuning {task.identity.workload}")

    def searching(self, task: Task) -> None:
        """A shape takes under a minute, and its row follows."""

    confirming = searching


def tune_shape(
    host: Host, store: Store, shape: str, names: Sequence[str], budget: Budget, limit: float
) -> float | None:
    """Adds its row to the table, and gives its ratio to cuBLASLt."""
    gemm, history = parse_gemm(shape), None
    identity = identity_of(host.setup(gemm), host.prepared)
    with host.attempt(limit) as failures:
        space, _ = family_space([FAMILIES[name] for name in names], gemm, host.gpu, {})
        if not space.knobs:
            raise FusetuneError("no working family takes it")
        history = History(space, read_measurements(store.folder, identity))
        proposer = partial(start_proposer, history, host.prepared.configs(gemm))
        tune(
            [Task(identity, history, proposer, partial(host.runner, gemm))], store, budget, Quiet()
        )
        if not history.winner():
            failures.append(history.commonest_failure())
    cells, ratio = [shape, *[""] * (len(_HEADING) - 1)], None
    if history and (winner := history.winner()):
        best: dict[str, float] = {}
        for row in history.ranked():
            best.setdefault(parse_config(row.config)[FAMILY], history.steady_ms(row))
        cells[1:4] = (
            str(len(history.trials)),
            f"{1e3 * winner.time_ms:.1f}",
            f"{gemm.flops / winner.time_ms / 1e9:.1f}",
        )
        cells[6] = ", ".join(f"{name} {1e3 * time_ms:.1f}" for name, time_ms in best.items())
        baseline = history.baseline(winner.run_id) if winner.role == Role.CONFIRM else None
        if baseline and baseline.time_ms:
            ratio = baseline.time_ms / winner.time_ms
            cells[4:6] = f"{1e3 * baseline.time_ms:.1f}", f"{ratio:.3f}"
        else:
            cells[4] = (baseline.error if baseline else None) or "not run"
    cells[6] = f"{cells[6]} {_described(failures)}".strip()
    host.tell(f"| {' | '.join(cells)} |")
    return ratio


def measure(host: Host, options: argparse.Namespace, started: float) -> None:
    end = started + options.time_limit - _CLOSING_S
    waiting = partial(say, f"Waiting for another run in {options.folder}.")
    host.tell(f"\n{host.gpu.name}\n")
    with open_store(options.folder / "smoke", "cuda", waiting) as store:
        names = smoke_test(host, store, started + _SMOKE_SHARE * options.time_limit)
    host.tell(f"\n| {' | '.join(_HEADING)} |\n{'|---' * len(_HEADING)}|")
    # The float64 reference of a large shape takes as long as many trials.
    weights = {shape: 1 + parse_gemm(shape).flops / 1e12 for shape in options.shapes}
    ratios: dict[bool, list[float]] = {False: [], True: []}  # by whether there is an epilogue
    spare_s = min(_OVERRUN_S, options.time_limit / 20)  # for the last shape to overrun
    with open_store(options.folder / "results", "cuda", waiting) as store:
        for shape in [*weights]:
            now, total = time.monotonic(), sum(weights.values())
            deadline = now + max(0, end - spare_s - now) * weights.pop(shape) / total
            budget, limit = Budget(options.trials, deadline), min(end, deadline + _OVERRUN_S)
            if ratio := tune_shape(host, store, shape, names, budget, limit):
                ratios["+" in shape].append(ratio)
    for fused, found in ratios.items():
        if found:
            label = f"geometric mean of {len(found)}, with {'an' if fused else 'no'} epilogue"
            host.tell(f"| {label} | | | | | {statistics.geometric_mean(found):.3f} | |")


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("gpu"), help="for the results")
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="MxNxK[+STEP...]")
    parser.add_argument("--time-limit", default="470s", metavar="TIME")
    parser.add_argument("--trials", type=int, default=1000, help="the most for each shape")
    parser.add_argument(
        "--prepare", choices=ARCHS, metavar="SM", help="only write mma_schedule's source, with TVM"
    )
    options = parser.parse_args()
    try:
        gemms = [*map(parse_gemm, options.shapes)]
    except ValueError:
        parser.error("a shape is such as 1024x1024x1024, or 4096x4096x4096+bias+gelu")
    try:
        options.time_limit = parse_seconds(options.time_limit)
    except ValueError as error:
        parser.error(f"--time-limit {error}")
    if options.trials < 1:
        parser.error("--trials must be 1 or more")
    if options.prepare and not HAS_TVM:
        parser.error("--prepare needs TVM")
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.prepare:
        target = CudaTarget.from_arch(options.prepare)
        Prepared.write(options.folder, [_HALF, _BYTES, *gemms], target)
        return 0
    if not (gpu := driver.find_gpu()):
        raise InputError(f"There is nothing to measure on: {driver.why_no_gpu()}.")
    gpu = with_usable_compiler(gpu)
    preloaded = "fusetune.runners.build" if HAS_TVM else "gpu_candidates"
    with contextlib.closing(ForkServer(preloaded)) as fork_server:
        host = Host(gpu, Prepared.read(options.folder), fork_server, options.folder / "report.md")
        measure(host, options, started)
    say(f"Saved {host.report}, and the measurements in {options.folder / 'results'}.")
    return host.failed


def exit_with(run: Callable[[], int]) -> None:
    try:
        sys.exit(int(run()))
    except FusetuneError as error:
        say(error)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        say("Interrupted. What was measured is saved, and the same command resumes.")
        sys.exit(130)


if __name__ == "__main__":
    exit_with(main)
