"""Models whose precision is searched, against the peers' narrow ones. See docs/benchmarks.md.

FOLDER is what pretrained.py wrote. Every error is measured on its fresh inputs, which no tool saw.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
from models import peer_files
from peers import Arrays, bound_call, openvino_request

import fusetune
from fusetune.devices import host
from fusetune.workloads.accuracy import relative_error
from fusetune.workloads.onnx_baseline import onnx_session

# A peer's name, and a function that binds it to some inputs.
Peer = tuple[str, Callable[[Arrays], Callable[[], Any]]]
CASES = {
    "minilm-bfloat16": ("minilm", "bfloat16"),
    "minilm-int8": ("minilm", "int8"),
    "resnet50-int8": ("resnet50", "int8"),
}


def onnxruntime_on(file: Path) -> Callable[[Arrays], Callable[[], Any]]:
    return partial(bound_call, onnx_session(str(file), 1))


def openvino_on(file: Path, example: Arrays, hint: str) -> Callable[[Arrays], Callable[[], Any]]:
    request = openvino_request(file, example, 1, INFERENCE_PRECISION_HINT=hint)
    return lambda inputs: lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def peers_of(case: str, folder: Path, example: Arrays, scratch: Path) -> Iterator[Peer]:
    if case == "minilm-bfloat16":
        yield "OpenVINO, bfloat16", openvino_on(folder / "minilm.onnx", example, "bf16")
    elif case == "minilm-int8":
        for name, file in peer_files(folder / "minilm-published.onnx", example, scratch).items():
            yield f"onnxruntime, published int8, {name}", onnxruntime_on(file)
    else:
        for form in ("qdq", "qlinear"):
            yield f"onnxruntime, {form}", onnxruntime_on(folder / f"resnet50-{form}.onnx")
        for hint in ("f32", "bf16"):
            file = folder / "resnet50-nncf.xml"
            yield f"OpenVINO, NNCF int8 and {hint}", openvino_on(file, example, hint)


def compare(case: str, folder: Path, root: Path, options: Any) -> None:
    model, precision = CASES[case]
    fresh = [dict(np.load(file)) for file in sorted(folder.glob(f"{model}-fresh-*.npz"))]
    reference = onnx_session(str(folder / f"{model}.onnx"), 1, optimised=False)
    expected = [reference.run(None, inputs)[0] for inputs in fresh]

    def error_of(bind: Callable[[Arrays], Callable[[], Any]]) -> float:
        return max(relative_error(bind(x)(), y) for x, y in zip(fresh, expected, strict=True))

    (own := root / case).mkdir(exist_ok=True)
    peers = dict(peers_of(case, folder, fresh[0], own))
    errors = {name: error_of(bind) for name, bind in peers.items()}
    # MiniLM in int8 must halve the published file's error. ResNet-50 must match the best peer's.
    limits = {"minilm-bfloat16": 0.02, "minilm-int8": min(errors.values()) / 2}
    limit = round(limits.get(case, min(errors.values())), 3)
    workload = {"op": "graph", "onnx": str(folder / f"{model}.onnx"), "max_error": limit}
    workload["sample"] = str(folder / f"{model}-sample-*.npz")
    workload["precision"] = [*dict.fromkeys(["float32", "bfloat16", precision])]
    spec = {"workload": workload, "target": {"kind": "cpu", "threads": 1}}
    spec |= {"results": str(root / "results"), "search": {"time_budget": options.time_budget}}
    summary = harness.tune_spec(own, spec).summary
    (own / "summary.json").write_text(json.dumps(summary, indent=1))

    kernel = fusetune.load(own / "out")

    def ours(inputs: Arrays) -> Callable[[], Any]:
        return lambda: kernel(**inputs)[0]

    error, chosen = error_of(ours), sorted({*summary["precision"]["groups"].values()})
    for name, bind in peers.items():  # one at a time, since each has its own weights in the cache
        calls = {"ours": ours(fresh[0]), "peer": bind(fresh[0])}
        times = harness.race(calls, None, 1, options.rounds)
        cells = [case, f"{limit:g}", ", ".join(chosen), f"{np.median(times['ours']) * 1e3:.2f}"]
        cells += [f"{error:.3g}", name, f"{np.median(times['peer']) * 1e3:.2f}"]
        cells += [f"{errors[name]:.3g}", f"{np.median(times['peer'] / times['ours']):.2f}"]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=[*CASES], help=", ".join(CASES))
    parser.add_argument("--time-budget", default="5min")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--keep", type=Path, help="a folder for the results and exports")
    options, cpu = parser.parse_args(), host.host_cpu(1)
    print(cpu.name, *cpu.extensions)
    print("| case | max_error | chosen | ms | error | peer | its ms | its error | ratio |")
    print(f"{'|---' * 9}|")
    with tempfile.TemporaryDirectory() as scratch:
        (root := (options.keep or Path(scratch)).resolve()).mkdir(exist_ok=True)
        for case in options.cases:
            needed = ("bf16",) if CASES[case][1] == "bfloat16" else ("vnni", "dotprod")
            if any(each.endswith(needed) for each in cpu.extensions):
                compare(case, options.folder.resolve(), root, options)
            else:
                print(f"| {case} | not measured: this processor lacks the instruction |")


if __name__ == "__main__":
    main()
