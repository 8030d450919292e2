"""Measure what a call of an export costs beyond its kernel, and a loaded export's memory.

A kernel's own time is that of a loop of calls in C++, on the same library and arrays. The two loops
take turns. PyTorch's tensors are measured too if it is installed.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import json
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
import tvm_ffi

import fusetune as ft
from fusetune.export.manifest import read_manifest

_CALLS, _ROUNDS, _MANY = 100, 60, 60
_GEMM = {"op": "gemm", "m": 4, "n": 16, "k": 16}
_RANGE = {"sizes": {"length": {"max": 64, "typical": 4}}}

# Runs in a process of its own, which has loaded nothing else.
_MEMORY = """
import json, re, sys
import numpy as np

def mib(key="Rss"):
    return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/smaps_rollup").read())[1]) / 1024

small, folder, sample = sys.argv[1:]
inputs, marks = dict(np.load(sample)), [mib()]
import fusetune as ft
ft.load
marks.append(mib())
ft.load(small)(np.ones((4, 16), "f4"), np.ones((16, 16), "f4"))
marks.append(mib())
kernel = ft.load(folder)
for _ in range(20):
    kernel(**inputs)
print(json.dumps([*np.diff([*marks, mib()]), mib("AnonHugePages")]))
"""


def write_model(path: Path, signature: str, body: str, weights: dict[str, Any]) -> dict[str, Any]:
    header = '<ir_version: 9, opset_import: ["": 17]>'
    model = onnx.parser.parse_model(f"{header} model {signature} {{ {body} }}")
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        values = rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path.with_suffix(".onnx"))
    return {"op": "graph", "onnx": f"{path}.onnx", "sample": f"{path}.npz"}


def encoder(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Three inputs that pick rows, as an encoder's do, and one output."""
    names = ("ids", "types", "places")
    inputs = {name: np.arange(4)[None] for name in names}
    np.savez(path, **inputs)
    signature = f"({', '.join(f'int64[1, length] {n}' for n in names)}) => (float[1, length, 16] y)"
    body = " ".join(f"{n}_rows = Gather(table, {n})" for n in names)
    body += " x = Sum(ids_rows, types_rows, places_rows) y = MatMul(x, w)"
    return write_model(path, signature, body, {"table": (8, 16), "w": (16, 16)}), inputs


def cache(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """As many inputs and outputs as a decoder's cache has."""
    inputs = {f"x{n}": np.full((4, 16), n, np.float32) for n in range(_MANY)}
    np.savez(path, **inputs)
    lists = (", ".join(f"float[length, 16] {x}{n}" for n in range(_MANY)) for x in "xy")
    body = " ".join(f"y{n} = Relu(x{n})" for n in range(_MANY))
    return write_model(path, "({}) => ({})".format(*lists), body, {}), inputs


def perceptron(path: Path) -> dict[str, Any]:
    """A model of 64 MiB."""
    np.savez(path, x0=np.ones((32, 2048), np.float32))
    body = " ".join(f"h{n} = MatMul(x{n}, w{n}) x{n + 1} = Relu(h{n})" for n in range(4))
    weights = {f"w{n}": (2048, 2048) for n in range(4)}
    return write_model(path, "(float[32, 2048] x0) => (float[32, 2048] x4)", body, weights)


def exported(folder: Path, workload: dict[str, Any], threads: int) -> Path:
    """Export the cost model's choice, since a call costs the same whatever the kernel."""
    if not folder.exists():
        target, search = {"kind": "cpu", "threads": threads}, {"transfer": False}
        spec = folder.with_suffix(".yaml")
        spec.write_text(json.dumps({"workload": workload, "target": target, "search": search}))
        tune = [sys.executable, "-c", "from fusetune.cli import main; main()"]
        command = [*tune, "export", spec, "--predicted", "--out", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder


def own_loop(folder: Path, arrays: list[Any]) -> Any:
    """Return a function that gives the seconds of one call of the library, from C++."""
    (entry,) = read_manifest(folder).kernels
    if entry.model:
        weights = np.fromfile(folder / entry.model.weights_file, np.uint8)
        arrays = [*arrays, weights, np.empty(entry.model.workspace.shape, np.uint8)]
    tensors = [tvm.runtime.tensor(each) for each in arrays]
    module = tvm.runtime.load_module(str(folder / entry.library))
    loop = module.time_evaluator(entry.function, tvm_ffi.device("cpu"), number=_CALLS)
    return lambda: loop(*tensors).mean


def overheads_us(folder: Path, inputs: dict[str, Any], convert: Any) -> list[float]:
    """Return the kernel's own time, and what a call adds: by position, by keyword, with `out`."""
    kernel = ft.load(folder)
    found = kernel(**inputs)
    outputs = found if isinstance(found, tuple) else (found,)
    own = own_loop(folder, [*inputs.values(), *outputs])
    named = {name: convert(each) for name, each in inputs.items()}
    given, out = tuple(named.values()), tuple(map(convert, outputs))
    calls = [lambda: kernel(*given), lambda: kernel(**named), lambda: kernel(*given, out=out)]
    rounds = np.array(
        [
            [own(), *(timeit.timeit(each, number=_CALLS) / _CALLS for each in calls)]
            for _ in range(_ROUNDS)
        ]
    )
    rounds[:, 1:] -= rounds[:, :1]
    return [*np.median(rounds, axis=0) * 1e6]


def print_calls(work: Path, threads: list[int]) -> None:
    frameworks: dict[str, Any] = {"numpy": np.asarray}
    if importlib.util.find_spec("torch"):
        frameworks["torch"] = importlib.import_module("torch").from_numpy
    operands = {"a": np.ones((4, 16), np.float32), "b": np.ones((16, 16), np.float32)}
    (model, tokens), (wide, rows) = encoder(work / "encoder"), cache(work / "cache")
    cases = {
        "gemm": (_GEMM, operands),
        "gemm, ranged": (_GEMM | {"m": {"max": 64, "typical": 4}}, operands),
        "model": (model, tokens),
        "model, ranged": (model | _RANGE, tokens),
        f"{2 * _MANY} arrays, ranged": (wide | _RANGE, rows),
    }
    print("| export | threads | arrays | kernel, µs | by position | by keyword | with out |")
    print("|---|---|---|---|---|---|---|")
    for (name, (workload, inputs)), count in itertools.product(cases.items(), threads):
        folder = exported(work / f"{name.replace(', ', '-')}-{count}", workload, count)
        for framework, convert in frameworks.items():
            own, *added = overheads_us(folder, inputs, convert)
            cells = " | ".join(f"+{each:.1f}" for each in added)
            print(f"| {name} | {count} | {framework} | {own:.2f} | {cells} |", flush=True)


def print_memory(work: Path, folder: Path | None, sample: Path | None) -> None:
    if not folder:
        folder = exported(work / "perceptron-1", perceptron(work / "perceptron"), 1)
        sample = work / "perceptron.npz"
    small = exported(work / "gemm-1", _GEMM, 1)
    output = subprocess.check_output([sys.executable, "-c", _MEMORY, small, folder, sample])
    imported, libraries, growth, huge = json.loads(output)
    model = read_manifest(folder).kernels[0].model
    assert model
    weights, workspace = model.weights.nbytes / 2**20, model.workspace.nbytes / 2**20
    print(f"\nbeyond numpy, importing ft.load adds {imported:.1f} MiB,")
    print(f"and TVM's runtime with a first small export {libraries:.1f} MiB")
    print(f"weights {weights:.1f} MiB, workspace {workspace:.1f} MiB")
    print(
        f"loading and calling it adds {growth:.1f} MiB, {growth / (weights + workspace):.3f}× those"
    )
    print(f"on huge pages: {huge:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["calls", "memory"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--work", type=Path, help="a folder that keeps the exports between runs")
    parser.add_argument("--export", type=Path, help="a model of yours, for the memory")
    parser.add_argument("--sample", type=Path, help="its inputs, as an .npz")
    options = parser.parse_args()
    if bool(options.export) != bool(options.sample):
        parser.error("--export and --sample go together")
    with tempfile.TemporaryDirectory() as temporary:
        (work := (options.work or Path(temporary)).absolute()).mkdir(exist_ok=True)
        if options.only != "memory":
            print_calls(work, options.threads)
        if options.only != "calls":
            print_memory(work, options.export, options.sample)


if __name__ == "__main__":
    main()
