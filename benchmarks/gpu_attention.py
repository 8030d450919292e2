"""Tune float16 attention on this GPU, and time it beside PyTorch's scaled_dot_product_attention.

Each of PyTorch's backends that passes the check is timed, and the fastest counts. Like on_gpu.py,
it needs no TVM.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import on_gpu
from gpu_candidates import HAS_TVM, Prepared, build, start_proposer

from fusetune.devices.cuda import driver
from fusetune.devices.cuda.streams import Stream
from fusetune.devices.cuda.timing import Work
from fusetune.devices.interface import Buffer
from fusetune.errors import CandidateError, FusetuneError, InputError, say
from fusetune.formatting import as_pins
from fusetune.operators.attention.keys import TOP_LEFT
from fusetune.operators.attention.workload import Attention
from fusetune.operators.registry import families_for
from fusetune.parsing import parse_seconds
from fusetune.results.history import History
from fusetune.results.record import Identity
from fusetune.results.store import Store, open_store, read_measurements
from fusetune.runners.bundle.suitability import with_usable_compiler
from fusetune.runners.harness import Harness
from fusetune.runners.timing import sample_size, summarise, take_turns
from fusetune.runners.workers import ForkServer
from fusetune.search.loop import Budget
from fusetune.spaces.union import family_space
from fusetune.tuning.tasks import Task, tune

SHAPES = (
    *("32x12x128x64", "8x12x512x64+mask", "2x16x2048x64", "2x16x2048x64+causal"),
    *("2x16x2048x128", "1x32/8x2048x128+causal", "2x8x4096/77x40", "4x32/8x1/8192x128"),
)
_SIZE = r"([1-9]\d*)"
_SHAPE = rf"{_SIZE}x{_SIZE}(?:/{_SIZE})?x{_SIZE}(?:/{_SIZE})?x{_SIZE}(\+causal)?(\+mask)?"
_BACKENDS = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH")
_HEADING = ("shape", "trials", "µs", "TFLOP/s", "PyTorch, µs", "ratio", "winner")


def parse_attention(shape: str) -> Attention:
    if not (found := re.fullmatch(_SHAPE, shape)):
        raise InputError(f"{shape} is no shape. Give one such as {SHAPES[5]}.")
    batch, heads, kv_heads, length, kv_length, head_size, causal, mask = found.groups()
    sizes = batch, heads, kv_heads or heads, length, kv_length or length, head_size
    attention = Attention(
        *map(int, sizes), "float16", TOP_LEFT if causal else "", ("batch", "key") if mask else ()
    )
    if problems := attention.problems():
        raise InputError(f"{shape}: {problems[0].message}")
    return attention


def tuned(host: on_gpu.Host, store: Store, attention: Attention, budget: Budget) -> History:
    families, setup = families_for(attention.op, "cuda"), host.setup(attention)
    versions = {family.name: family.version for family in families}
    names = attention.name, host.gpu.name
    identity = Identity(*names, setup.timing, host.prepared.tvm_version, versions)
    space, _ = family_space(families, attention, host.gpu, {})
    history = History(space, read_measurements(store.folder, identity))
    proposer, runner = partial(start_proposer, history, ()), partial(host.runner, attention)
    tune([Task(identity, history, proposer, runner)], store, budget, on_gpu._Quiet())
    return history


def pytorch_work(harness: Harness, attention: Attention, backend: str) -> Work:
    """PyTorch allocates its result, so only the check copies that to y."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from triton_gemm import on_gpu as as_tensor

    latest = []

    def bind(buffers: Mapping[str, Buffer]) -> Callable[[Stream], None]:
        *inputs, y = (as_tensor(each.address, each.argument.shape) for each in buffers.values())

        def queue(stream: Stream) -> None:
            # The last result is freed first, so that a capture reuses it and allocates nothing.
            latest.clear()
            external = torch.cuda.ExternalStream(stream.handle)
            with torch.cuda.stream(external), sdpa_kernel(getattr(SDPBackend, backend)):
                result = torch.nn.functional.scaled_dot_product_attention(
                    *inputs, is_causal=bool(attention.causal), enable_gqa=attention.group > 1
                )
            latest.extend([external, result, y])

        return queue

    def deliver() -> None:
        stream, result, y = latest
        with torch.cuda.stream(stream):
            y.copy_(result)

    return harness.device.work(bind, harness.buffers, deliver)


def compare(
    host: on_gpu.Host, attention: Attention, history: History, folder: Path
) -> dict[str, float]:
    """Gives the time in ms of our winner, and of each backend, taken in turns."""
    harness, winner = Harness(host.setup(attention)), history.winner()
    kernel = build(host.prepared, attention, host.gpu, history.config(winner), folder, False)
    calls = {"ours": harness.device.bind(kernel, harness.buffers)}
    harness.check_call(calls["ours"], ours=True)
    for backend in _BACKENDS if importlib.util.find_spec("torch") else ():
        try:
            harness.check_call(work := pytorch_work(harness, attention, backend), ours=False)
            calls[backend.removesuffix("_ATTENTION").lower()] = work
        except (RuntimeError, CandidateError) as error:
            say(f"PyTorch's {backend} is left out: {str(error).splitlines()[0]}")
    repeats, _ = sample_size(winner.time_ms, cold=True, graphs=True)
    samplers = [partial(harness.device.time_ms, call, repeats, True) for call in calls.values()]
    timings = summarise(take_turns(samplers, 1.0, 20))
    return {name: timing.time_ms for name, timing in zip(calls, timings, strict=True)}


def measure(host: on_gpu.Host, store: Store, options: argparse.Namespace) -> None:
    host.tell(f"\n{host.gpu.name}\n\n| {' | '.join(_HEADING)} |\n{'|---' * len(_HEADING)}|")
    ratios = []
    for shape in options.shapes:
        attention = parse_attention(shape)
        budget = Budget(options.trials, time.monotonic() + options.time_each)
        history = tuned(host, store, attention, budget)
        if not (winner := history.winner()):
            host.failed = True
            host.tell(f"| {shape} | | | | | | FAILED: {history.commonest_failure()} |")
            continue
        theirs = compare(host, attention, history, options.folder)
        ours = theirs.pop("ours")
        ratios += [min(theirs.values()) / ours] if theirs else []
        cells = (
            *(shape, len(history.trials), f"{1e3 * ours:.1f}"),
            f"{attention.flops / ours / 1e9:.1f}",
            ", ".join(f"{name} {1e3 * ms:.1f}" for name, ms in theirs.items()) or "not run",
            f"{ratios[-1]:.3f}" if theirs else "",
            as_pins(history.config(winner)),
        )
        host.tell(f"| {' | '.join(map(str, cells))} |")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        host.tell(f"| geometric mean of {len(ratios)} | | | | | {mean:.3f} | |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("gpu"), help="for the results")
    parser.add_argument(
        "--shapes",
        nargs="+",
        default=SHAPES,
        metavar="SHAPE",
        help="BATCHxHEADS[/KV_HEADS]xLENGTH[/KV_LENGTH]xHEAD_SIZE[+causal][+mask]",
    )
    parser.add_argument("--time-each", type=parse_seconds, default="35s", metavar="TIME")
    parser.add_argument("--trials", type=int, default=200, help="the most for each shape")
    options = parser.parse_args()
    for shape in options.shapes:
        parse_attention(shape)
    if options.trials < 1:
        parser.error("--trials must be 1 or more")
    if not (gpu := driver.find_gpu()):
        raise InputError(f"There is no GPU, so nothing was measured: {driver.why_no_gpu()}.")
    if not importlib.util.find_spec("torch"):
        say("PyTorch is not installed, so only fusetune's kernels are timed.")
    options.folder.mkdir(parents=True, exist_ok=True)
    waiting = partial(say, f"Waiting for another run in {options.folder}.")
    preloaded = "fusetune.runners.build" if HAS_TVM else "gpu_candidates"
    with (
        contextlib.closing(ForkServer(preloaded)) as fork_server,
        open_store(options.folder / "results", "cuda", waiting) as store,
    ):
        report = options.folder / "attention.md"
        host = on_gpu.Host(with_usable_compiler(gpu), Prepared(), fork_server, report)
        measure(host, store, options)
    say(f"Saved {report}, and the measurements in {options.folder / 'results'}.")
    return host.failed


if __name__ == "__main__":
    try:
        sys.exit(int(main()))
    except FusetuneError as error:
        say(error)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        say("Interrupted. What was measured is saved, and the same command resumes.")
        sys.exit(130)
