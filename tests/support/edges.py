"""Run ONNX models on edge values, which no check on a sample sees, beside onnxruntime."""

import itertools
import random
import re

import numpy as np

import fusetune as ft
from fusetune.results.record import Measurement
from fusetune.spaces.space import config_json
from fusetune.spec.plan import read_plan
from fusetune.tuning.export import export
from fusetune.workloads.onnx_baseline import onnx_session
from tests.support import onnx_models

SIZES = [0, 1e-30, 0.03, 0.5, 1, 2.5, 5, 41, 82, 123, 81, 84, 87, 88.5, 95, 1e4, 1e20, 3e38, np.inf]
EDGES = np.array([np.nan, *SIZES, *np.negative(SIZES)], "float32")
CONSTANTS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "n41": 41}


def exported(folder, fork_server, sample=None, target="{kind: cpu, threads: 1}", config="default"):
    """folder/model.onnx under its starting config, or TVM's, after the usual check."""
    np.savez(folder / "sample.npz", **sample or {})
    spec = f"workload: {{op: graph, onnx: model.onnx, sample: sample.npz}}\ntarget: {target}"
    (folder / "spec.yaml").write_text(spec)
    (job,) = read_plan(folder / "spec.yaml", fork_server=fork_server).jobs
    chosen = job.space.default if config == "default" else job.decisions.tvm_default
    export([(job, Measurement(config_json(job.with_kernels(chosen))))], fork_server, folder / "out")
    return ft.load(folder / "out")


def write(folder, shape, lines, weights=(), opset=20):
    """Inputs x and y. The first name in each line is an output, whose type onnx infers."""
    names = [line.rpartition(";")[2].split("=")[0].strip() for line in lines]
    body = "".join(f"{n} = Constant<value = float {{{v}}}>()\n" for n, v in CONSTANTS.items())
    body += "last = Constant<value = int64[1] {-1}>()\n" + "\n".join(lines).replace(";", " ")
    signature = f"(float{list(shape)} x, float{list(shape)} y) => ({', '.join(names)})"
    onnx_models.write(folder / "model.onnx", signature, body, weights, opset)
    return names


def ordinary(shape):
    rng = np.random.default_rng(0)
    return {name: rng.uniform(0.55, 0.95, shape).astype("float32") for name in "xy"}


def differences(folder, kernel, names, inputs, absolute=0.0, relative=2e-5):
    """For each output that differs, a few of (x, y, ours, onnxruntime's)."""
    expected = onnx_session(str(folder / "model.onnx"), 1, optimised=False).run(None, inputs)
    found = {}
    for name, ours, theirs in zip(names, kernel(**inputs), expected, strict=True):
        assert (name, ours.shape, ours.dtype) == (name, theirs.shape, theirs.dtype)
        allowed = absolute.get(name, 1e-37) if isinstance(absolute, dict) else absolute
        with np.errstate(all="ignore"):
            close = np.isclose(ours * 1.0, theirs * 1.0, relative, allowed, equal_nan=True)
        if not close.all():
            *arrays, close = np.broadcast_arrays(*inputs.values(), ours, theirs, close)
            found[name] = [*dict.fromkeys(map(str, np.stack(arrays, -1)[~close].tolist()))][:4]
    return found


def every_pair():
    x, y = np.meshgrid(EDGES, EDGES)
    return {"x": x, "y": y}


# Each keeps the shape. None magnifies its input's rounding, so that chains can be compared.
_SMOOTH = [
    *(f"{op}(A)" for op in ("Relu", "Neg", "Abs", "Tanh", "Erf", "LeakyRelu", "Softmax")),
    *(f"{op}(A, B)" for op in ("Max", "Min", "Mul")),
    "Div(A, n41)",
    "Mul(A, zero)",
    "Clip(A, zero, six)",
    "Cast<to = 1>(@0) after @0 = IsNaN(A)",
    "Where(@0, A, B) after @0 = Less(x, y)",
    "Mul(A, @0) after @0 = ReduceMean(@1, last) after @1 = Abs(B)",
    "MatMul(@0, @1) after @0 = Abs(A) after @1 = Abs(weight)",
]
_EXACT = [
    "Floor(@0) after @0 = Div(x, n41)",
    "Ceil(@0) after @0 = Div(y, three)",
    "Cast<to = 1>(@0) after @0 = Cast<to = 16>(x)",
    "Cast<to = 1>(@0) after @0 = Cast<to = 10>(y)",
    "Add(x, y)",
    "LogSoftmax(x)",
]


def random_lines(seed, steps=8):
    rng, values, lines = random.Random(seed), ["x", "y"], []
    for step in range(steps):
        text = rng.choice(_EXACT if step < 2 else _SMOOTH).replace("@", f"t{step}_")
        for letter in "AB":
            text = re.sub(rf"\b{letter}\b", rng.choice(values[-3:]), text)
        lines.append(";".join(reversed(f"v{step} = {text}".split(" after "))))
        values.append(f"v{step}")
    # Values that aren't outputs can stay inside a kernel.
    cuts = [0, *sorted(rng.sample(range(1, steps), 2)), steps]
    return [";".join(lines[start:end]) for start, end in itertools.pairwise(cuts)]


def random_rows(seed, shape):
    """Rows of ordinary values, multiples, a large mean, a mask, a whole mask, and one edge."""
    rng = np.random.default_rng(seed)

    def array():
        rows = rng.standard_normal(shape).astype("float32")
        rows[1] = 41 * rng.integers(-9, 9, shape[1])
        rows[2] += 1000
        rows[3, rng.random(shape[1]) < 0.5] = -np.inf
        rows[4] = rng.choice([-np.inf, -1e4, 0])
        for row, edge in zip(rows[5:], itertools.cycle([np.nan, np.inf, -84])):
            row[rng.integers(shape[1])] = edge
        return rng.permutation(rows)

    return {"x": array(), "y": array()}
