"""Exported models, called from Python, against onnxruntime and OpenVINO. See docs/benchmarks.md.

A case is a file that zoo.py wrote, or MODEL:ROWS. MODEL is `mlp`, or the ONNX file of a text model,
whose inputs are token ids, masks and types. The cases share one results folder, so a second length
starts from the first.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
import numpy as np
import onnx
import onnxruntime
import peak
import zoo
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.transformers.optimizer import optimize_model
from peers import bound_call, openvino_call

import fusetune
from fusetune.devices import host
from fusetune.workloads.onnx_baseline import onnx_session

MLP_WIDTH, MLP_HIDDEN = 1024, 2816

Arrays = dict[str, Any]


def write_gated_mlp(path: Path) -> Path:
    """down(silu(gate(x)) · up(x)), as in Llama."""
    rng, widths = np.random.default_rng(0), (MLP_WIDTH, MLP_HIDDEN)
    shapes = {"mlp.gate": widths, "mlp.up": widths, "mlp.down": widths[::-1]}
    weights = [
        numpy_helper.from_array(rng.standard_normal(shape, np.float32) / shape[0] ** 0.5, name)
        for name, shape in shapes.items()
    ]
    nodes = [
        helper.make_node("MatMul", ["x", "mlp.gate"], ["gate"]),
        helper.make_node("MatMul", ["x", "mlp.up"], ["up"]),
        helper.make_node("Sigmoid", ["gate"], ["sigmoid"]),
        helper.make_node("Mul", ["gate", "sigmoid"], ["silu"]),
        helper.make_node("Mul", ["silu", "up"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "mlp.down"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["rows", MLP_WIDTH]) for n in "xy")
    graph = helper.make_graph(nodes, "mlp", [x], [y], weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=opsets), path)
    return path


def inputs_for(model: Path, rows: int, seed: int) -> Arrays:
    if not rows:
        with np.load(model.with_suffix(".npz")) as saved:
            return zoo.sample({name: array.shape for name, array in saved.items()}, seed)
    rng = np.random.default_rng(seed)
    known = {
        "x": rng.standard_normal((rows, MLP_WIDTH), np.float32),
        "input_ids": rng.integers(1000, 20000, (1, rows)),
        "attention_mask": (np.arange(rows) < rows - rows // 8).astype(np.int64)[None],
        "token_type_ids": np.zeros((1, rows), np.int64),
    }
    return {each.name: known[each.name] for each in onnx.load(model).graph.input}


def peer_files(model: Path, inputs: Arrays, folder: Path) -> dict[str, Path]:
    """As it is, at fixed sizes, and after onnxruntime's own optimiser for transformers."""
    files = {"as exported": model, "fixed sizes": folder / "fixed.onnx"}
    fixed = onnx.load(model)
    for each in fixed.graph.input:
        for axis, size in zip(
            each.type.tensor_type.shape.dim, inputs[each.name].shape, strict=True
        ):
            axis.dim_value = size
    onnx.save(fixed, files["fixed sizes"])
    if "input_ids" in inputs:
        files["transformer optimiser"] = folder / "optimised.onnx"
        kind = next((each for each in ("gpt2", "t5") if each in model.stem), "bert")
        optimised = optimize_model(str(model), kind, opt_level=0)  # the session does the rest
        optimised.save_model_to_file(str(files["transformer optimiser"]))
    return files


def rivals_of(model: Path, inputs: Arrays, threads: int, folder: Path) -> Iterator[tuple[str, Any]]:
    for name, file in peer_files(model, inputs, folder).items():
        yield f"onnxruntime, {name}", bound_call(onnx_session(str(file), threads), inputs)
    yield "OpenVINO", openvino_call(model, inputs, threads)


def compare(model: Path, rows: int, threads: int, root: Path, options: Any) -> None:
    (folder := root / f"{model.stem}-{rows}-{threads}").mkdir(exist_ok=True)
    np.savez(folder / "sample.npz", **inputs_for(model, rows, seed=0))
    spec = {
        "workload": {"op": "graph", "onnx": str(model.resolve()), "sample": "sample.npz"},
        "target": {"kind": "cpu", "threads": threads},
        "results": str(root.resolve() / "results"),
        "search": {"time_budget": options.time_budget} if options.time_budget else {},
    }
    tuned = harness.tune_spec(folder, spec)
    (folder / "summary.json").write_text(json.dumps(tuned.summary, indent=1))

    inputs, kernel = inputs_for(model, rows, seed=1), fusetune.load(folder / "out")
    expected = onnx_session(str(model), 1, optimised=False).run(None, inputs)[0]
    error = np.abs(kernel(**inputs)[0] - expected).max()
    found = []
    # One rival at a time, since each holds its own copy of the weights in the cache.
    for name, peer in rivals_of(model, inputs, threads, folder):
        if not np.allclose(peer(), expected, atol=1e-4 * np.abs(expected).max()):
            print(f"Other outputs come from {name}")
            continue
        calls = {"ours": lambda: kernel(**inputs)[0], "peer": peer}
        times = harness.race(calls, expected, threads, options.rounds)
        ratio = np.median(times["peer"] / times["ours"])
        found.append((ratio, name, *(np.median(each) * 1e3 for each in times.values())))
    print("; ".join(f"{ratio:.2f}× {name}" for ratio, name, *_ in found))
    ratio, name, ours_ms, peer_ms = min(found)
    rivals = {each["against"]: each["speedup"] for each in tuned.summary["rivals"]}
    cells = [f"{model.stem}, {rows}", threads, f"{ours_ms:.2f}", f"{peer_ms:.2f} ({name})"]
    gflops = sum(each["flops"] for each in tuned.summary["kernels"]) / ours_ms / 1e6
    cells += [f"{ratio:.2f}", f"{gflops / threads / peak.core_gflops():.0%}"]
    cells += [*(f"{each:.2f}" for each in rivals.values()), f"{error:.0e}"]
    cells += [f"{tuned.seconds:.0f}", f"{tuned.peak_bytes / 1e9:.1f}"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="CASE")
    parser.add_argument("--time-budget", help="such as 5min")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, host.usable_threads()])
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--keep", type=Path, help="a folder for the results and exports")
    options = parser.parse_args()
    machine = f"{host.host_cpu().name}, {peak.core_gflops():.0f} GFLOP/s a core"
    print(f"{machine}; onnxruntime {onnxruntime.__version__}")
    print("| model, rows | threads | ms | fastest peer | ratio | of peak | no combining", end="")
    print(f" | TVM's passes | largest error | tuning, s | GB |\n{'|---' * 11}|")
    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        root.mkdir(exist_ok=True)
        for name, _, rows in (case.partition(":") for case in options.cases):
            model = write_gated_mlp(root / "mlp.onnx") if name == "mlp" else Path(name)
            for threads in options.threads:
                compare(model, int(rows or 0), threads, root, options)


if __name__ == "__main__":
    main()
