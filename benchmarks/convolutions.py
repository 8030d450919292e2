"""ResNet-50's distinct convolutions against onnxruntime and OpenVINO. See docs/benchmarks.md.

Each has a bias and a ReLU. A peer's time is that of its convolution node alone, by its own
profiler, so its changes of layout and its call from Python cost it nothing. Ours is the whole call.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import harness
import numpy as np
import onnxruntime
import peers

import fusetune
from fusetune.devices import host, native
from fusetune.devices.cpu import wait_for_idle_threads
from fusetune.operators.conv.onnx_model import onnx_model
from fusetune.operators.conv.workload import Conv

KEYS = ("height", "in_channels", "out_channels", "kernel", "stride")
_BURST_S = 0.05

Rival = tuple[Callable[[], Any], Callable[[], float]]  # a call, and then its mean time in seconds


def resnet50() -> list[tuple[int, ...]]:
    shapes, size, inputs = [(224, 3, 64, 7, 2)], 56, 64
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        shapes += [(size, inputs, width, 1, 1), (size, width, width, 3, stride)]
        shapes.append((size, inputs, 4 * width, 1, stride))
        size, inputs = size // stride, 4 * width
        shapes += [(size, width, inputs, 1, 1), (size, inputs, width, 1, 1)]
        shapes.append((size, width, width, 3, 1))
    return [*dict.fromkeys(shapes)]


def ours(kernel: Any, x: Any, w: Any, bias: Any) -> Rival:
    bound, times = kernel.bind(w=w, bias=bias), []
    given, y = (
        native.aligned_empty(shape, x.dtype) for shape in (x.shape, kernel.outputs[0].shape)
    )
    given[...] = x

    def call() -> Any:
        start = time.perf_counter()
        bound(given, out=y)
        times.append(time.perf_counter() - start)
        return np.moveaxis(y, -1, 1)

    return call, lambda: statistics.mean(times)


def onnxruntime_node(model: Path, x: Any, threads: int) -> Rival:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.enable_profiling, options.profile_file_prefix = True, str(model.with_suffix(""))
    session = onnxruntime.InferenceSession(model, options)

    def mean_s() -> float:
        events = json.loads(Path(session.end_profiling()).read_text())
        own = [each for each in events if "Conv" in each["args"].get("op_name", "")]
        return statistics.mean(each["dur"] for each in own[1:]) / 1e6

    return peers.bound_call(session, {"x": x}), mean_s


def openvino_node(model: Path, x: Any, threads: int) -> Rival:
    request = peers.openvino_request(model, {"x": x}, threads, PERF_COUNT="YES")

    def mean_s() -> float:  # its counters hold the mean over all calls
        nodes = (each for each in request.profiling_info if "Convolution" in each.node_type)
        return sum(each.real_time.total_seconds() for each in nodes)

    return lambda: request.infer({"x": x}, share_inputs=True, share_outputs=True)[0], mean_s


def compare(conv: Conv, kernel: Any, threads: int, rounds: int, folder: Path) -> dict[str, float]:
    (x, w, bias), (expected,) = conv.case(1)
    planar_x, planar_w = (np.ascontiguousarray(np.moveaxis(each, -1, 1)) for each in (x, w))
    model = onnx_model(replace(conv, layout="nchw"), {"w": planar_w, "bias": bias})
    (path := folder / "conv.onnx").write_bytes(model.SerializeToString())
    rivals = {
        "ours": ours(kernel, x, w, bias),
        "onnxruntime": onnxruntime_node(path, planar_x, threads),
        "OpenVINO": openvino_node(path, planar_x, threads),
    }
    for call, _ in rivals.values():
        np.testing.assert_allclose(call(), np.moveaxis(expected, -1, 1), atol=1e-4)
    for turn in range(rounds):
        for call, _ in [*rivals.values()][:: -1 if turn % 2 else 1]:
            if threads > 1:
                wait_for_idle_threads()
            end = time.perf_counter() + _BURST_S
            while time.perf_counter() < end:
                call()
    return {name: mean_s() for name, (_, mean_s) in rivals.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", metavar="x".join(KEYS).upper())
    parser.add_argument("--threads", type=int, nargs="+", default=[1, host.usable_threads()])
    parser.add_argument("--time-budget", default="5min", help="for all the shapes together")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--keep", type=Path, help="a folder for the results and exports")
    options = parser.parse_args()
    shapes = [tuple(map(int, each.split("x"))) for each in options.shapes or ()] or resnet50()
    entries = [
        {"op": "conv2d", **dict(zip(KEYS, shape, strict=True)), "padding": shape[3] // 2}
        | {"epilogue": ["bias", "relu"]}
        for shape in shapes
    ]
    print(f"{host.host_cpu().name}; onnxruntime {onnxruntime.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        for threads in options.threads:
            (folder := (options.keep or Path(scratch)) / f"{threads}").mkdir(
                parents=True, exist_ok=True
            )
            spec = {"workload": entries, "target": {"kind": "cpu", "threads": threads}}
            harness.tune_spec(folder, spec | {"search": {"time_budget": options.time_budget}})
            layer, ratios = fusetune.load(folder / "out"), []
            print(f"\nthreads: {threads}")
            print(f"| {', '.join(KEYS)} | algorithm | GFLOP/s | onnxruntime | OpenVINO | ratio |")
            print("|---" * 6 + "|")
            for shape, name in zip(shapes, layer, strict=True):
                conv = Conv.from_name(name)
                assert conv
                times = compare(conv, layer[name], threads, options.rounds, Path(scratch))
                ratios.append(min(times["onnxruntime"], times["OpenVINO"]) / times["ours"])
                cells = [", ".join(map(str, shape)), layer[name].config["algorithm"]]
                cells += [f"{conv.flops / seconds / 1e9:.0f}" for seconds in times.values()]
                print(f"| {' | '.join(cells)} | {ratios[-1]:.2f} |", flush=True)
            print(
                f"geometric mean {statistics.geometric_mean(ratios):.3f}, least {min(ratios):.3f}"
            )


if __name__ == "__main__":
    main()
