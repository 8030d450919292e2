"""Exported attention, called from Python, against onnxruntime and OpenVINO. See docs/benchmarks.md.

All the cases are tuned as one spec. onnxruntime's time is that of its fastest way. The memory is
what a new process gains at its peak by loading a rival and calling it, beyond the arrays.
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import multiprocessing
import re
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import numpy as np
import onnxruntime
from models import bound_call, openvino_call

import fusetune
from fusetune.devices import host
from fusetune.operators.attention.onnx_models import onnx_models
from fusetune.operators.attention.reference import compute
from fusetune.operators.attention.workload import Attention
from fusetune.workloads.onnx_baseline import onnx_session

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
openvino, opset13 = map(importlib.import_module, ("openvino", "openvino.opset13"))

OURS, OPENVINO = "fusetune", "OpenVINO"
QUERIES = 4096  # over all the heads, so that a short call is still much longer than its overhead


def case_of(length: int, head_size: int, causal: bool) -> Attention:
    heads, alignment = max(1, QUERIES // length), "top_left" if causal else ""
    return Attention(1, heads, heads, length, length, head_size, causal=alignment)


def write_openvino_model(case: Attention, path: Path) -> Path:
    inputs = [opset13.parameter([*each.shape], np.float32, name=each.name) for each in case.inputs]
    y = opset13.scaled_dot_product_attention(*inputs, causal=bool(case.causal))
    openvino.save_model(openvino.Model([y], inputs), path, compress_to_fp16=False)
    return path


def inputs_of(case: Attention) -> dict[str, Any]:
    rng = np.random.default_rng(1)
    return {each.name: rng.standard_normal(each.shape, np.float32) for each in case.inputs}


def call_of(
    rival: str, case: Attention, inputs: dict[str, Any], threads: int, folder: Path
) -> Callable[[], Any]:
    """Load fusetune's export, OpenVINO or one of onnxruntime's ways. None allocates its result."""
    if rival == OURS:
        kernel, y = fusetune.load(folder / "out")[case.name], np.empty(case.output.shape, "float32")
        return lambda: kernel(*inputs.values(), out=y)
    if rival == OPENVINO:
        return openvino_call(write_openvino_model(case, folder / "model.xml"), inputs, threads)
    return bound_call(onnx_session(dict(onnx_models(case))[rival], threads), inputs)


def memory_bytes(rival: str, case: Attention, threads: int, folder: Path) -> int:
    """Return how far loading and calling a rival raises this process's peak, less the result."""

    def status(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    inputs = inputs_of(case)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    call_of(rival, case, inputs, threads, folder)()
    return status("VmHWM") - before - case.output.nbytes


def compare(case: Attention, threads: int, folder: Path, options: Any) -> tuple[float, str]:
    """Print a case's row. Return its ratio, and onnxruntime's fastest way."""
    inputs = inputs_of(case)
    expected = compute(case, [*inputs.values()])
    ways = {name: call_of(name, case, inputs, threads, folder) for name, _ in onnx_models(case)}
    way = min(ways, key=lambda name: min(timeit.repeat(ways[name], number=1, repeat=3)))
    calls = {name: call_of(name, case, inputs, threads, folder) for name in (OURS, OPENVINO)}
    times = harness.race({**calls, way: ways[way]}, expected, threads, options.rounds)
    ratio = min(float(np.median(times[peer] / times[OURS])) for peer in (OPENVINO, way))
    gflops = case.flops / np.median(times[OURS]) / 1e9
    ours, theirs, onnxruntimes = (f"{np.median(each) * 1e3:.2f}" for each in times.values())
    cells = [case.heads, case.length, case.head_size, "yes" if case.causal else "no", ours]
    cells += [f"{onnxruntimes} ({way})", theirs, f"{ratio:.2f}", f"{gflops:.0f}"]
    cells += [f"{gflops / (options.peak * threads):.0%}" if options.peak else ""]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return ratio, way


def report(cases: list[Attention], threads: int, folder: Path, options: Any) -> None:
    keys = ("heads", "length", "head_size")
    entries = [
        {"op": "attention", "causal": bool(each.causal), **{k: getattr(each, k) for k in keys}}
        for each in cases
    ]
    spec = {
        "workload": entries,
        "target": {"kind": "cpu", "threads": threads},
        "search": {"trials": options.trials, "time_budget": options.time_budget},
    }
    tuned = harness.tune_spec(folder, spec)
    print(f"\n{threads} thread(s), tuned in {tuned.seconds:.0f} s\n")
    print("| heads | length | head size | causal | ms | onnxruntime | OpenVINO | ratio", end="")
    print(f" | GFLOP/s | of peak |\n{'|---' * 10}|")
    found = {case: compare(case, threads, folder, options) for case in cases}
    ratios = [ratio for ratio, _ in found.values()]
    print(f"\nGeometric mean {np.exp(np.log(ratios).mean()):.2f}×, least {min(ratios):.2f}×\n")

    print(f"| causal, at length | MB | onnxruntime | OpenVINO |\n{'|---' * 4}|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        for case in (
            each for each in cases if each.causal and each.head_size == cases[-1].head_size
        ):
            rivals = (OURS, found[case][1], OPENVINO)
            used = (processes.apply(memory_bytes, (r, case, threads, folder)) for r in rivals)
            print(f"| {case.length} |", " | ".join(f"{each / 1e6:.0f}" for each in used), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512, 2048])
    parser.add_argument("--head-sizes", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, host.usable_threads()])
    parser.add_argument("--trials", type=int, default=4, help="for each case")
    parser.add_argument("--time-budget", default="150s", help="for all the cases")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peak", type=float, help="one core's peak, in GFLOP/s")
    parser.add_argument("--keep", type=Path, help="a folder for the results and exports")
    options = parser.parse_args()
    versions = f"onnxruntime {onnxruntime.__version__}; OpenVINO {openvino.__version__}"
    print(f"{host.host_cpu().name}; {versions}")
    shapes = itertools.product(options.lengths, options.head_sizes, (False, True))
    cases = [*itertools.starmap(case_of, shapes)]
    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        root.mkdir(exist_ok=True)
        for threads in dict.fromkeys(options.threads):
            report(cases, threads, root / f"threads-{threads}", options)


if __name__ == "__main__":
    main()
