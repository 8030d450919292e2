"""One export of a text encoder for a range of sizes, at sizes that it wasn't tuned for.

It is timed against onnxruntime, and against exports that are tuned for one exact size. See
docs/benchmarks.md. MODEL is an ONNX file with open sizes, such as pretrained.py's minilm.onnx.
"""

from __future__ import annotations

import argparse
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import onnxruntime
from onnxruntime.transformers.optimizer import optimize_model
from peers import bound_call

import fusetune
from fusetune.devices import host
from fusetune.workloads.onnx_baseline import onnx_session

SIZES = {"batch_size": {"max": 4}, "sequence_length": {"max": 256, "typical": [16, 64]}}
UNTUNED = "1x3 1x7 1x11 1x23 1x37 1x100 1x181 1x251 2x13 2x50 3x29 3x150 4x5 4x90 4x233"


def inputs_of(size: str, seed: int) -> dict[str, Any]:
    batch, length = shape = [*map(int, size.split("x"))]
    used = np.linspace(length, length - length // 4, batch).round()[:, None]
    return {
        "input_ids": np.random.default_rng(seed).integers(1000, 20000, shape),
        "attention_mask": (np.arange(length) < used).astype(np.int64),
        "token_type_ids": np.zeros(shape, np.int64),
    }


def exported(folder: Path, size: str, threads: int, budget: str, options: Any, **keys: Any) -> Any:
    """Tune and export into `folder`, unless that has been done."""
    if not (folder / "out").exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / "sample.npz", **inputs_of(size, seed=0))
        model = {"op": "graph", "onnx": str(options.model.resolve()), "sample": "sample.npz"}
        spec = {
            "workload": model | keys,
            "target": {"kind": "cpu", "threads": threads},
            "results": str(options.folder.resolve() / "results"),
            "search": {"time_budget": budget},
        }
        print(
            f"{folder.name}: tuned in {harness.tune_spec(folder, spec).seconds:.0f} s", flush=True
        )
    return fusetune.load(folder / "out")


def ratio(ours: Any, theirs: Any, expected: Any, threads: int, rounds: int) -> tuple[float, float]:
    times = harness.race({"ours": ours, "theirs": theirs}, expected, threads, rounds)
    return np.median(times["theirs"] / times["ours"]), np.median(times["ours"]) * 1e3


def first_output(kernel: Any, inputs: dict[str, Any]) -> Any:
    return kernel(**inputs)[0]


def compare(threads: int, options: Any) -> None:
    tuned = partial(exported, threads=threads, options=options)
    kernel = tuned(
        options.folder / f"range-{threads}", "1x64", budget=options.time_budget, sizes=SIZES
    )
    if not (optimised := options.folder / "optimised.onnx").exists():
        optimize_model(str(options.model), "bert", opt_level=0).save_model_to_file(str(optimised))
    sessions = [onnx_session(str(file), threads) for file in (options.model, optimised)]
    print(f"| batch × length, {threads} threads | ms | against onnxruntime |\n|---|---|---|")
    ratios = []
    for size in options.sizes:
        inputs = inputs_of(size, seed=1)
        ours, expected = partial(first_output, kernel, inputs), sessions[0].run(None, inputs)[0]
        peers = (bound_call(session, inputs) for session in sessions)
        least, time_ms = min(ratio(ours, each, expected, threads, options.rounds) for each in peers)
        print(f"| {size} | {time_ms:.2f} | {least:.2f} |", flush=True)
        ratios.append(least)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    del sessions
    for size in options.exact:
        exact = tuned(options.folder / f"{size}-{threads}", size, budget=options.exact_budget)
        inputs = inputs_of(size, seed=1)
        calls = (partial(first_output, each, inputs) for each in (kernel, exact))
        found, _ = ratio(*calls, first_output(exact, inputs), threads, 3 * options.rounds)
        print(f"at {size}, {found:.2f}× the export for that size alone", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path, help="for the results and exports, which are reused")
    parser.add_argument("--time-budget", default="7min")
    parser.add_argument("--sizes", nargs="+", default=UNTUNED.split())
    parser.add_argument("--exact", nargs="*", default=["1x11", "1x100", "3x29"])
    parser.add_argument("--exact-budget", default="2min")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, host.usable_threads()])
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    print(f"{host.host_cpu().name}; onnxruntime {onnxruntime.__version__}")
    for threads in options.threads:
        compare(threads, options)


if __name__ == "__main__":
    main()
