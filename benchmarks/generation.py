"""Tokens a second from SmolLM2-135M, against onnxruntime in float32. See docs/benchmarks.md.

FOLDER holds the files that examples/smollm2/export_onnx.py wrote. The two take turns, a few tokens
each, and must choose the same ones.
"""

from __future__ import annotations

import argparse
import itertools
import runpy
import time
from pathlib import Path
from typing import Any

import harness
import numpy as np
import onnxruntime
import yaml

import fusetune
from fusetune.devices import host
from fusetune.devices.cpu import wait_for_idle_threads
from fusetune.workloads.onnx_baseline import onnx_session

EXAMPLE = Path(__file__).parents[1] / "examples/smollm2"
TURN = 8  # tokens
generate = runpy.run_path(str(EXAMPLE / "generate.py"))["generate"]


def compare(threads: int, options: Any) -> None:
    files = options.folder.resolve()
    if not (folder := files / f"threads-{threads}").joinpath("out").exists():
        spec = yaml.safe_load((EXAMPLE / "model.yaml").read_text())
        spec["workload"] |= {key: str(files / spec["workload"][key]) for key in ("onnx", "sample")}
        spec["search"] |= {"time_budget": options.time_budget} if options.time_budget else {}
        spec |= {"target": {"kind": "cpu", "threads": threads}, "results": str(files / "results")}
        print(f"tuned in {harness.tune_spec(folder, spec).seconds:.0f} s")
    session = onnx_session(str(files / "model.onnx"), threads)
    names = [each.name for each in session.get_inputs()]

    def peer(*arrays: Any) -> Any:
        return session.run(None, dict(zip(names, arrays, strict=True)))

    steps = fusetune.load(folder / "out"), peer
    words = np.load(files / "sample.npz")["input_ids"][0]
    for length in options.prompts:
        streams = [generate(step, np.resize(words, length).tolist()) for step in steps]
        seconds = []
        for count in (1, *[TURN] * (options.tokens // TURN)):
            tokens, taken = [], []
            for stream in streams:
                if threads > 1:
                    wait_for_idle_threads()
                start = time.perf_counter()
                tokens.append([*itertools.islice(stream, count)])
                taken.append((time.perf_counter() - start) / count)
            assert tokens[0] == tokens[1], "the tokens differ"
            seconds.append(taken)
        first, *later = np.array(seconds)
        rates, ratio = 1 / np.median(later, axis=0), np.median([b / a for a, b in later])
        cells = threads, length, *(f"{each:.1f}" for each in rates), f"{ratio:.2f}"
        print("|", " | ".join(map(str, cells)), f"| {first[1] / first[0]:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--time-budget", help="in place of the example's")
    parser.add_argument("--prompts", type=int, nargs="+", default=[29, 300])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, host.usable_threads()])
    options = parser.parse_args()
    print(f"{host.host_cpu().name}; onnxruntime {onnxruntime.__version__}")
    print("| threads | prompt | tokens a second | onnxruntime's | ratio | on the prompt |")
    for threads in options.threads:
        compare(threads, options)


if __name__ == "__main__":
    main()
