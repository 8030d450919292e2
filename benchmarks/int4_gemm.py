"""Exported kernels with int4 weights, against onnxruntime's MatMulNBits, on one thread.

Each rival gets the same weights and scales. Our float32 activations meet its accuracy levels 0 and
1, and our int8 activations its level 4. It is judged by its fastest level and way of calling.
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import harness
import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import fusetune
from fusetune.arrays import ceil_div
from fusetune.devices import host
from fusetune.devices.interface import MIB
from fusetune.operators.gemm.quantising import by_group

ACCURACY_LEVELS = {"float32": (0, 1), "int8": (4,)}
CACHES_OF_COPIES = 6  # Streamed copies fill the largest cache this many times over.
MOST_COPIES = 64
WARM_CALLS = 8

Call = Callable[[], Any]


def matmul_nbits(b: Any, scales: Any, a_shape: Sequence[int], group: int, level: int) -> bytes:
    """Return a model of one MatMulNBits. Its weights are initializers, so they are packed once."""
    k, n = b.shape
    levels = np.pad(b.T + 8, [(0, 0), (0, -k % group)], constant_values=8).astype(np.uint8)
    packed = (levels[:, ::2] | levels[:, 1::2] << 4).reshape(n, -1, group // 2)
    sizes = {"K": k, "N": n, "bits": 4, "block_size": group, "accuracy_level": level}
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", ["a", "b", "s"], ["c"], domain="com.microsoft", **sizes)],
        "gemm",
        [helper.make_tensor_value_info("a", TensorProto.FLOAT, a_shape)],
        [helper.make_tensor_value_info("c", TensorProto.FLOAT, (a_shape[0], n))],
        [numpy_helper.from_array(packed, "b"), numpy_helper.from_array(scales.T.ravel(), "s")],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString()


def onnxruntime_calls(model: bytes, a: Any, n: int) -> dict[str, Call]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(model, options)
    binding, c = session.io_binding(), np.empty((len(a), n), np.float32)
    binding.bind_cpu_input("a", a)
    binding.bind_output("c", "cpu", 0, np.float32, c.shape, c.ctypes.data)

    def bound() -> Any:
        session.run_with_iobinding(binding)
        return c

    return {"run": lambda: session.run(None, {"a": a})[0], "io binding": bound}


def race(rivals: dict[str, list[Call]], rounds: int) -> dict[str, Any]:
    """Time each rival's calls in order, over interleaved rounds. Gives seconds for one call.

    Every rival runs on this thread, so its own clock leaves out only other processes' turns.
    """
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(rounds):
        for name in list(rivals)[:: -1 if turn % 2 else 1]:
            calls = rivals[name]
            for call in calls[-4:]:  # Only a rival with one copy is warmed by these.
                call()
            start = time.thread_time()
            for call in calls:
                call()
            times[name].append((time.thread_time() - start) / len(calls))
    return {name: np.array(samples) for name, samples in times.items()}


def compare(shape: harness.Shape, group: int, compute: str, out: Path, rounds: int) -> None:
    m, n, k = shape
    rng = np.random.default_rng(1)
    a, b = rng.standard_normal((m, k), np.float32), rng.integers(-8, 8, (k, n), np.int8)
    scales = rng.uniform(0.001, 0.01, (ceil_div(k, group), n)).astype(np.float32)
    cache_bytes = max(host.cache_bytes().values(), default=32 * MIB)
    copies = min(MOST_COPIES, ceil_div(CACHES_OF_COPIES * cache_bytes, b.size // 2 + scales.nbytes))

    kernel = fusetune.load(out)
    bound = (kernel.bind(b=b, b_scale=scales.copy()) for _ in range(copies))
    rivals: dict[str, list[Call]] = {"ours": [lambda each=each: each(a) for each in bound]}
    for level in ACCURACY_LEVELS[compute]:
        model = matmul_nbits(b, scales, a.shape, group, level)
        for _ in range(copies):
            for way, call in onnxruntime_calls(model, a, n).items():
                rivals.setdefault(f"level {level}, {way}", []).append(call)

    weights = b * scales.repeat(group, axis=0)[:k].astype(float)
    expected = (by_group(a, group) if compute == "int8" else a) @ weights
    for name, calls in rivals.items():
        # A peer may round an activation that lies near a tie the other way.
        allowed = 1e-2 if compute == "int8" and name != "ours" else 1e-5
        for call in (calls[0], calls[-1]):
            np.testing.assert_allclose(call(), expected, atol=allowed * np.abs(expected).max())

    warm = {name: calls[:1] * WARM_CALLS for name, calls in rivals.items()}
    for weights_are, calls_of in (("warm", warm), (f"streamed, {copies} copies", rivals)):
        times = race(calls_of, rounds)
        ours = times.pop("ours")
        ratio, peer = min((float(np.median(each / ours)), name) for name, each in times.items())
        micros = [f"{1e6 * np.median(each):.0f}" for each in (ours, times[peer])]
        cells = [str(group), compute, weights_are, *micros, peer, f"{ratio:.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="1x4096x4096", metavar="MxNxK")
    parser.add_argument("--groups", nargs="+", type=int, default=(32, 128))
    parser.add_argument("--computes", nargs="+", choices=ACCURACY_LEVELS, default=ACCURACY_LEVELS)
    parser.add_argument("--trials", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--keep", type=Path, help="a folder for the results and exports")
    options = parser.parse_args()
    shape = harness.parse_shape(options.shape)
    print(f"{host.host_cpu(1).name}; onnxruntime {onnxruntime.__version__}; {options.shape}\n")
    print("| group | activations | weights | ours, µs | MatMulNBits, µs | its best | ratio |")
    print(f"{'|---' * 7}|")
    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        root.mkdir(exist_ok=True)
        for group, compute in itertools.product(options.groups, options.computes):
            folder = root / f"{compute}-{group}"
            narrow = {"b_dtype": "int4", "group_size": group, "compute_dtype": compute}
            if not (folder / "out").exists():
                harness.tune(folder, shape, 1, options.trials, **narrow)
            compare(shape, group, compute, folder / "out", options.rounds)


if __name__ == "__main__":
    main()
