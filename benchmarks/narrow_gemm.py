"""bfloat16 and int8 GEMMs against OpenVINO's oneDNN and onnxruntime. See docs/benchmarks.md.

Every rival has one thread and constant weights. In bfloat16 each takes a bfloat16 A and gives
float32, but onnxruntime has no such kernel and runs in float32. In int8 each takes a uint8 A, and
gives uint8 through a scale for each column.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import harness
import numpy as np
import onnx
import peers
from cpu_gemm import SHAPES
from ml_dtypes import bfloat16
from onnx import helper, numpy_helper

import fusetune
from fusetune.devices import host, native

Calls = dict[str, Callable[[], Any]]

INSTRUCTIONS = {"bfloat16": {"avx512_bf16"}, "int8": {"avx512_vnni", "avx_vnni", "dotprod"}}
PEERS = ("OpenVINO", "onnxruntime")
_ZERO_POINT = 128  # of the int8 rows' output


@dataclass(frozen=True)
class Contest:
    """One GEMM: our spec's keys and arrays, the peers' calls, and the right answer."""

    keys: dict[str, Any]
    a: Any
    constants: dict[str, Any]
    peers: Calls
    expected: Any
    allowed: float


def aligned(array: Any) -> Any:
    copy = native.aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def saved(path: Path, nodes: list[Any], a: Any, c_dtype: Any, **constants: Any) -> Path:
    """Write a model from `a` to `c`."""
    a_type, c_type = (helper.np_dtype_to_tensor_dtype(np.dtype(x)) for x in (a.dtype, c_dtype))
    graph = helper.make_graph(
        nodes,
        "gemm",
        [helper.make_tensor_value_info("a", a_type, a.shape)],
        [helper.make_tensor_value_info("c", c_type, (len(a), constants["b"].shape[1]))],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    onnx.save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path
    )
    return path


def bfloat16_contest(shape: harness.Shape, folder: Path) -> Contest:
    a, b = (aligned(each.astype(bfloat16)) for each in harness.operands(shape))
    wide_a, wide_b = aligned(a.astype(np.float32)), b.astype(np.float32)
    widening = helper.make_node("Cast", ["a"], ["wide"], to=onnx.TensorProto.FLOAT)
    product, wide_product = (helper.make_node("MatMul", [x, "b"], ["c"]) for x in ("a", "wide"))
    narrow = saved(folder / "narrow.onnx", [widening, wide_product], a, np.float32, b=wide_b)
    wide = saved(folder / "wide.onnx", [product], wide_a, np.float32, b=wide_b)
    calls = {
        "OpenVINO": peers.openvino_bound_call(narrow, a, "bf16"),
        "onnxruntime": peers.onnxruntime_call(wide, {"a": wide_a}),
    }
    expected = wide_a.astype(float) @ wide_b
    # OpenVINO may round its sums to bfloat16 before it widens them.
    allowed = 2.0**-8 * np.abs(expected).max()
    return Contest({"dtype": "bfloat16"}, a, {"b": b}, calls, expected, allowed)


def int8_contest(shape: harness.Shape, folder: Path) -> Contest:
    (m, n, k), rng = shape, np.random.default_rng(1)
    a = aligned(rng.integers(0, 256, (m, k), np.uint8))
    b = rng.integers(-127, 128, (k, n), np.int8)
    scales = (rng.uniform(0.5, 1.5, n) / (300 * k**0.5)).astype(np.float32)
    constants = {"b": b, "scales": scales, "zeros": np.zeros(n, np.int8), "one": np.float32(1)}
    constants |= {"zero": np.uint8(0), "middle": np.uint8(_ZERO_POINT)}
    nodes = [
        helper.make_node("DequantizeLinear", ["a", "one", "zero"], ["x"]),
        helper.make_node("DequantizeLinear", ["b", "scales", "zeros"], ["w"], axis=1),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
        helper.make_node("QuantizeLinear", ["y", "one", "middle"], ["c"]),
    ]
    model = saved(folder / "int8.onnx", nodes, a, np.uint8, **constants)
    calls = {
        "OpenVINO": peers.openvino_bound_call(model, a, "u8"),
        "onnxruntime": peers.onnxruntime_call(model, {"a": a}),
    }
    keys = {"dtype": "uint8", "out_dtype": "uint8", "epilogue": ["column_scale", "bias"]}
    ours = {"b": b, "column_scale": scales, "bias": np.full(n, _ZERO_POINT, np.float32)}
    expected = (a.astype(float) @ b * scales + _ZERO_POINT).clip(0, 255)
    return Contest(keys, a, ours, calls, expected, 0.51)


CONTESTS = {"bfloat16": bfloat16_contest, "int8": int8_contest}


def compare(dtype: str, shape: harness.Shape, folder: Path, trials: int, rounds: int) -> float:
    folder.mkdir(exist_ok=True)
    contest = CONTESTS[dtype](shape, folder)
    harness.tune(folder, shape, 1, trials, b_constant=True, **contest.keys)
    bound = fusetune.load(folder / "out").bind(**contest.constants)
    c = aligned(bound(contest.a))
    calls = {"ours": lambda: bound(contest.a, out=c), **contest.peers}
    for name, call in calls.items():
        np.testing.assert_allclose(call(), contest.expected, atol=contest.allowed, err_msg=name)
    times = harness.race(calls, None, 1, rounds)
    ratio = min(float(np.median(times[name] / times["ours"])) for name in PEERS)
    speeds = [f"{harness.gflops(shape, times[name]):.0f}" for name in calls]
    print(f"| {' | '.join([' × '.join(map(str, shape)), *speeds, f'{ratio:.3f}'])} |", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=CONTESTS, default=[*CONTESTS])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="MxNxK")
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--keep", type=Path, help="a new folder for the results and exports")
    options = parser.parse_args()
    print(host.host_cpu(1).name)
    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        root.mkdir(exist_ok=True)
        for dtype in options.dtypes:
            print(f"\n{dtype}\n| M × N × K | Gop/s | {' | '.join(PEERS)} | ratio |\n{'|---' * 5}|")
            if not INSTRUCTIONS[dtype] & set(host.extensions()):
                for shape in options.shapes:
                    print(f"| {shape.replace('x', ' × ')} | not measured | | | |")
                print(f"This processor has no {' or '.join(sorted(INSTRUCTIONS[dtype]))}.")
                continue
            ratios = [
                compare(
                    dtype,
                    harness.parse_shape(x),
                    root / f"{dtype}-{x}",
                    options.trials,
                    options.rounds,
                )
                for x in options.shapes
            ]
            print(
                f"geometric mean {statistics.geometric_mean(ratios):.3f}, least {min(ratios):.3f}"
            )


if __name__ == "__main__":
    main()
