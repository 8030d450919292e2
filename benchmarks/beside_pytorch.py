"""Tune float16 workloads on this GPU, and time each winner beside PyTorch. It needs no TVM."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import on_gpu
from gpu_candidates import HAS_TVM, Prepared, build, start_proposer

from fusetune.arrays import mismatch, widen
from fusetune.devices.cuda import driver
from fusetune.devices.cuda.streams import Stream
from fusetune.devices.cuda.timing import Work
from fusetune.devices.interface import Buffer
from fusetune.errors import InputError, say
from fusetune.formatting import as_pins
from fusetune.operators.registry import families_for
from fusetune.parsing import parse_seconds
from fusetune.results.history import History
from fusetune.results.store import Store, open_store, read_measurements
from fusetune.runners.bundle.suitability import with_usable_compiler
from fusetune.runners.harness import Harness
from fusetune.runners.timing import sample_size, summarise, take_turns
from fusetune.runners.workers import ForkServer
from fusetune.search.loop import Budget
from fusetune.spaces.union import family_space
from fusetune.tuning.tasks import Task, tune
from fusetune.workloads.workload import Workload

Rival = Callable[..., Any]  # from the workload's inputs to its output, as PyTorch's tensors

_HEADING = ("shape", "trials", "µs", "TFLOP/s", "PyTorch, µs", "ratio", "winner")
# PyTorch rounds to float16 after each of its operators, so it only has to come this close to ours.
_AGREEMENT = (1e-2, 1e-2)


@dataclass(frozen=True)
class Benchmark:
    name: str
    description: str
    shapes: Sequence[str]
    syntax: str  # of a shape
    parse: Callable[[str], Workload]
    rivals: Callable[[Any], Mapping[str, Rival]]  # PyTorch's ways, of which the fastest counts


def _tuned(host: on_gpu.Host, store: Store, workload: Workload, budget: Budget) -> History:
    identity = on_gpu.identity_of(host.setup(workload), host.prepared)
    space, _ = family_space(families_for(workload.op, "cuda"), workload, host.gpu, {})
    history = History(space, read_measurements(store.folder, identity))
    proposer, runner = partial(start_proposer, history, ()), partial(host.runner, workload)
    tune([Task(identity, history, proposer, runner)], store, budget, on_gpu.Quiet())
    return history


def _work(harness: Harness, rival: Rival) -> Work:
    """PyTorch allocates its result, so only an untimed call copies that to the output."""
    import torch
    from triton_gemm import on_gpu as as_tensor

    latest: list[Any] = []

    def bind(buffers: Mapping[str, Buffer]) -> Callable[[Stream], None]:
        *inputs, out = (as_tensor(each.address, each.argument.shape) for each in buffers.values())

        def queue(stream: Stream) -> None:
            latest.clear()  # so that a capture reuses the last result's memory, and allocates none
            with torch.cuda.stream(external := torch.cuda.ExternalStream(stream.handle)):
                latest.extend([external, rival(*inputs), out])

        return queue

    def deliver() -> None:
        stream, result, out = latest
        with torch.cuda.stream(stream):
            out.copy_(result)

    return harness.device.work(bind, harness.buffers, deliver)


def _times_ms(
    host: on_gpu.Host, workload: Workload, history: History, rivals: Mapping[str, Rival]
) -> dict[str, float]:
    """Return the times of our winner and of each rival that agrees with it, taken in turns."""
    harness, winner = Harness(host.setup(workload)), history.winner()
    device, output = harness.device, harness.buffers[workload.outputs[0].name]
    config, scratch = history.config(winner), host.fork_server.scratch
    kernel = build(host.prepared, workload, host.gpu, config, scratch, False)
    calls = {"ours": device.bind(kernel, harness.buffers)}
    harness.check_call(calls["ours"], ours=True)
    ours = widen(device.read(output), "float64")
    for name, rival in rivals.items():
        device.poison(output)
        try:
            (work := _work(harness, rival))()
            failure = mismatch(device.read(output), ours, *_AGREEMENT, output.argument.name)
        except RuntimeError as error:
            failure = str(error).partition("\n")[0]
        if failure:
            say(f"PyTorch's {name} form is left out: {failure}")
        else:
            calls[name] = work
    repeats, _ = sample_size(winner.time_ms, cold=True, graphs=True)
    samplers = [partial(device.time_ms, call, repeats, True) for call in calls.values()]
    timings = summarise(take_turns(samplers, 1.0, 20))
    return {name: timing.time_ms for name, timing in zip(calls, timings, strict=True)}


def _measure(
    benchmark: Benchmark, host: on_gpu.Host, store: Store, options: argparse.Namespace
) -> None:
    if not (has_torch := importlib.util.find_spec("torch")):
        say("PyTorch is not installed, so only fusetune's kernels are timed.")
    host.tell(f"\n{host.gpu.name}\n\n| {' | '.join(_HEADING)} |\n{'|---' * len(_HEADING)}|")
    ratios = []
    for shape in options.shapes:
        workload = benchmark.parse(shape)
        budget = Budget(options.trials, time.monotonic() + options.time_each)
        history = _tuned(host, store, workload, budget)
        if not (winner := history.winner()):
            host.failed = True
            host.tell(f"| {shape} | | | | | | FAILED: {history.commonest_failure()} |")
            continue
        theirs = _times_ms(host, workload, history, benchmark.rivals(workload) if has_torch else {})
        ours = theirs.pop("ours")
        ratios += [min(theirs.values()) / ours] if theirs else []
        cells = (
            *(shape, len(history.trials), f"{1e3 * ours:.1f}"),
            f"{workload.flops / ours / 1e9:.1f}",
            ", ".join(f"{name} {1e3 * ms:.1f}" for name, ms in theirs.items()) or "not run",
            f"{ratios[-1]:.3f}" if theirs else "",
            as_pins(history.config(winner)),
        )
        host.tell(f"| {' | '.join(map(str, cells))} |")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        host.tell(f"| geometric mean of {len(ratios)} | | | | | {mean:.3f} | |")


def _run(benchmark: Benchmark) -> int:
    parser = argparse.ArgumentParser(description=benchmark.description)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("gpu"), help="for the results")
    parser.add_argument(
        "--shapes", nargs="+", default=benchmark.shapes, metavar="SHAPE", help=benchmark.syntax
    )
    parser.add_argument("--time-each", type=parse_seconds, default="30s", metavar="TIME")
    parser.add_argument("--trials", type=int, default=200, help="the most for each shape")
    options = parser.parse_args()
    for shape in options.shapes:
        if problems := benchmark.parse(shape).problems(None):
            raise InputError(f"{shape}: {problems[0].message}")
    if options.trials < 1:
        parser.error("--trials must be 1 or more")
    if not (gpu := driver.find_gpu()):
        raise InputError(f"There is no GPU, so nothing was measured: {driver.why_no_gpu()}.")
    options.folder.mkdir(parents=True, exist_ok=True)
    waiting = partial(say, f"Waiting for another run in {options.folder}.")
    preloaded = "fusetune.runners.build" if HAS_TVM else "gpu_candidates"
    with (
        contextlib.closing(ForkServer(preloaded)) as fork_server,
        open_store(options.folder / "results", "cuda", waiting) as store,
    ):
        report = options.folder / f"{benchmark.name}.md"
        host = on_gpu.Host(with_usable_compiler(gpu), Prepared(), fork_server, report)
        _measure(benchmark, host, store, options)
    say(f"Saved {report}, and the measurements in {options.folder / 'results'}.")
    return host.failed


def main(benchmark: Benchmark) -> None:
    on_gpu.exit_with(partial(_run, benchmark))
