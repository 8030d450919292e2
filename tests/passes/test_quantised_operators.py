"""Each quantised operator, held tightly to onnxruntime on a small graph.

Each output has at most a rounding or two behind it, so that none that flips can spread.
"""

import os
import random

import ml_dtypes
import numpy as np
import onnx
import pytest

import fusetune as ft
from fusetune.errors import InputError
from fusetune.passes.pipeline import prepare
from fusetune.passes.quantised.drift import exact_copy
from fusetune.results.record import Measurement
from fusetune.spaces.space import config_json
from fusetune.spec.plan import read_plan
from fusetune.tuning.export import export
from fusetune.workloads.graph.outline import Source
from fusetune.workloads.graph.precisions import precision_of
from fusetune.workloads.onnx_baseline import onnx_session
from tests.support import onnx_models
from tests.support.graphs import failures

FIRST, END = map(int, os.environ.get("QUANTISED_SEEDS", "0 1").split())
TYPES = {"float32": "float"}


class Graph:
    """A model whose operators are independent. Each method that adds a value returns its name."""

    def __init__(self, seed):
        self.rng, self.random = np.random.default_rng(seed), random.Random(seed)
        self.pick = lambda *choices: self.random.choice(choices)
        self.inputs, self.constants, self.lines, self.outputs = {}, {}, [], []
        self.integer_products = 0

    def draw(self, dtype, *shape):
        if "float" in dtype:
            return (self.rng.standard_normal(shape) + 0.3).astype(dtype)
        limits = ml_dtypes.iinfo(getattr(ml_dtypes, dtype, dtype))
        return self.rng.integers(limits.min, limits.max + 1, shape).astype(limits.dtype)

    def input(self, dtype, *shape):
        self.inputs[name := f"x{len(self.inputs)}"] = self.draw(dtype, *shape)
        return name

    def constant(self, array, dtype=None):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(array, dtype)
        return name

    def steps(self, dtype, scale, *shape, centred=False):
        """A scale of about this size, and a zero point near the middle of the type's range."""
        middle = 128 if dtype == "uint8" else 0
        zeros = np.full(shape, middle) + (0 if centred else self.rng.integers(-20, 20, shape))
        scales = self.rng.uniform(0.7, 1.3, shape) * scale
        return self.constant(scales, "float32"), self.constant(zeros, dtype)

    def levels(self, dtype, *shape):
        return self.input(dtype, *shape), *self.steps(dtype, 0.02)

    def weights(self, dtype, channels, *shape):
        per_channel, centred = self.pick((), (channels,)), self.pick(True, False)
        scale, zero = self.steps(dtype, 0.002, *per_channel, centred=centred)
        return self.constant(self.draw(dtype, *shape)), scale, zero

    def op(self, op, *inputs, results=1, **attributes):
        names = [f"y{len(self.lines)}_{n}" for n in range(results)]
        settings = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        op = op.replace("ms.", "com.microsoft.") + (f"<{settings}>" if settings else "")
        self.lines.append(f"{', '.join(names)} = {op}({', '.join(inputs)})")
        return names if results > 1 else names[0]

    def gives(self, name, integer_products=0):
        self.outputs.append(name)
        self.integer_products += integer_products

    def write(self, folder, opset=21):
        typed = (
            f"{TYPES.get(a.dtype.name, a.dtype)}{list(a.shape)} {n}" for n, a in self.inputs.items()
        )
        signature = f"({', '.join(typed)}) => ({', '.join(self.outputs)})"
        body = "\n".join(self.lines)
        np.savez(folder / "sample.npz", **self.inputs)
        return onnx_models.write(folder / "model.onnx", signature, body, self.constants, opset)

    def window(self):
        """A convolution's input shape, weights' shape and attributes."""
        rank, groups, kernel = self.pick(1, 2, 2, 2), self.pick(1, 1, 1, 2, 6), self.pick(1, 3)
        inputs, outputs = (1, 1) if groups == 6 else (self.pick(3, 8), self.pick(5, 16))
        attributes = {
            "group": groups,
            "pads": [self.pick(0, kernel // 2) for _ in range(2 * rank)],
            "strides": [self.pick(1, 2)] * rank,
            "dilations": [self.pick(1, 1, 2)] * rank,
        }
        x = (self.pick(1, 2), inputs * groups, *[self.pick(7, 10)] * rank)
        return x, (outputs * groups, inputs, *[kernel] * rank), attributes

    def sizes(self):
        return self.pick(1, 5, 16), self.pick(1, 17, 48), self.pick(7, 32, 70)

    def types(self):
        return self.pick(("uint8", "int8"), ("uint8", "uint8"), ("int8", "int8"))


def qdq(g):
    (x, w, window), (a, b), (m, n, k) = g.window(), g.types(), g.sizes()
    x = g.op("DequantizeLinear", *g.levels(a, *x))
    bias = g.constant(g.rng.integers(-9000, 9000, w[0]), "int32")
    bias = g.op("DequantizeLinear", bias, g.constant(4e-5, "float32"))
    y = g.op("Conv", x, g.op("DequantizeLinear", *g.weights(b, w[0], *w), axis=0), bias, **window)
    y = g.pick(y, g.op("Relu", y), g.op("Clip", y, *(g.constant(e, "float32") for e in (0, 0.6))))
    g.gives(g.op("QuantizeLinear", y, *g.steps(a, 0.02)), 1)
    x = g.op("DequantizeLinear", *g.levels(a, 2, m, k))
    y = g.op("MatMul", x, g.op("DequantizeLinear", *g.weights(b, n, k, n), axis=1))
    g.gives(y, 1)
    other = g.op("DequantizeLinear", *g.levels(a, 2, n, k))
    g.gives(g.op("MatMul", x, g.op("Transpose", other, perm=[0, 2, 1])), 1)


def operators(g):
    (x, w, window), (a, b), (m, n, k) = g.window(), g.types(), g.sizes()
    bias = g.constant(g.rng.integers(-9000, 9000, w[0]), "int32")
    weights = g.weights(b, w[0], *w)
    g.constants[weights[2]].flat = g.constants[weights[2]].flat[0]  # as onnxruntime needs
    g.gives(g.op("QLinearConv", *g.levels(a, *x), *weights, *g.steps(a, 0.02), bias, **window), 1)
    operands = *g.levels(a, m, k), *g.weights(b, n, k, n)
    g.gives(g.op("QLinearMatMul", *operands, *g.steps(a, 0.02)), 1)
    bias = g.constant(g.rng.integers(-9000, 9000, n), "int32")
    operands = *g.levels(a, m, k), *g.weights(b, n, n, k), bias, *g.pick((), g.steps(a, 0.02))
    g.gives(g.op("ms.QGemm", *operands, transB=1, alpha=0.75), 1)


def elementwise(g):
    dtype = g.pick("uint8", "int8")
    x, other, result = (
        g.levels(dtype, 2, 5, 6, 7),
        g.levels(dtype, 2, 5, 6, 7),
        g.steps(dtype, 0.03),
    )
    least = g.constant(np.iinfo(dtype).min, dtype)
    g.gives(g.op("ms.QLinearAdd", *x, *other, *result))
    g.gives(g.op("ms.QLinearMul", *x, *g.levels(dtype, 5, 1, 1), *result))
    g.gives(g.op("ms.QLinearConcat", *result, *x, *other, axis=1))
    g.gives(g.op("ms.QLinearSigmoid", *x, *g.steps(dtype, 0.01)))
    g.gives(g.op("ms.QLinearLeakyRelu", *x, *result, alpha=0.2))
    g.gives(g.op("ms.QLinearSoftmax", *x, g.constant(1 / 256, "float32"), least, axis=-1, opset=13))
    g.gives(g.op("ms.QLinearAveragePool", *x, *result, kernel_shape=[3, 3], pads=[1, 1, 1, 1]))
    g.gives(
        g.op("ms.QLinearGlobalAveragePool", *x, *g.steps(dtype, 0.005), channels_last=g.pick(0, 1))
    )
    g.gives(
        g.op(
            "ms.QLinearWhere",
            g.op("Less", *[g.input("float32", 7) for _ in "ab"]),
            *x,
            *other,
            *result,
        )
    )


def dynamic(g):
    (x, w, window), b, (m, n, k) = g.window(), g.pick("uint8", "int8"), g.sizes()

    def product(op, x, weights, **attributes):
        levels, scale, zero = g.op("DynamicQuantizeLinear", x, results=3)
        sums = g.op(op, levels, weights[0], zero, weights[2], **attributes)
        return g.op("Mul", g.op("Cast", sums, to=1), g.op("Mul", scale, weights[1]))

    weights = g.constant(g.draw("uint8", *w)), *g.steps("uint8", 0.002, centred=g.pick(True, False))
    g.gives(product("ConvInteger", g.input("float32", *x), weights, **window), 1)
    x, weights = g.input("float32", 2, m, k), g.weights(b, n, k, n)
    g.gives(product("MatMulInteger", x, weights), 1)
    weights, bias = g.weights(b, n + 1, k, n + 1), g.constant(g.draw("float32", n + 1))
    g.gives(g.op("ms.DynamicQuantizeMatMul", x, *weights, bias), 1)


def in_blocks(g):
    for bits in (4, 8):
        (m, n, k), block = g.sizes(), g.pick(16, 32, 128)
        count, packed = -(-k // block), lambda size, bits=bits: -(-size * bits // 8)
        b = g.constant(g.draw("uint8", n, count, packed(block)))
        scales = g.constant(g.rng.uniform(-0.02, 0.02, g.pick((n, count), n * count)), "float32")
        zeros = g.pick('""', g.constant(g.draw("uint8", n * packed(count))))
        rest = g.pick((), ('""', g.constant(g.draw("float32", n))))
        attributes = {"K": k, "N": n, "bits": bits, "block_size": block}
        g.gives(
            g.op("ms.MatMulNBits", g.input("float32", m, k), b, scales, zeros, *rest, **attributes),
            1,
        )
    (m, n, k), block, dtype = g.sizes(), g.pick(16, 32, 5), g.pick("int4", "uint4", "int8")
    shape = (-(-k // block), n)
    scales, zeros = g.constant(g.rng.uniform(0.01, 0.02, shape), "float32"), g.draw(dtype, *shape)
    w = g.constant(g.draw(dtype, k, n)), scales, *g.pick((), [g.constant(zeros)])
    w = g.op("DequantizeLinear", *w, axis=0, block_size=block)
    g.gives(g.op("MatMul", g.input("float32", m, k), w), block != 5)


def others(g):
    """What no integer kernel with an epilogue takes."""
    a, b = g.types()
    x, w = g.input(a, 3, 2000), g.draw(b, 2000, 5)
    g.inputs[x][0], w[:, 0] = np.iinfo(a).max, np.iinfo(b).min  # a sum that float32 would round
    zeros = g.constant(-101 if a == "int8" else 3, a), g.constant(np.iinfo(b).max - 2, b)
    g.gives(g.op("MatMulInteger", x, g.constant(w), *zeros), 1)
    x, w = g.levels("uint8", 1, 2, 5, 5), g.constant(g.draw("uint8", 3, 2, 3, 3))
    g.gives(g.op("ConvInteger", x[0], w, x[2], pads=[1, 1, 1, 1]))
    x = g.input("float32", 4, 6)
    for steps in (g.steps("int8", 0.02, 6), g.steps("uint16", 1e-3)):
        g.gives(g.op("DequantizeLinear", g.op("QuantizeLinear", x, *steps), *steps))
    g.gives(g.op("QuantizeLinear", x, *g.steps("int16", 1e-3)))
    g.gives(g.op("DequantizeLinear", *g.levels("int16", 7)))
    steps = g.steps("int8", 0.02, 6)  # along the summed axis
    w = g.op("QuantizeLinear", g.constant(g.draw("float32", 6, 3)), *steps, axis=0)
    g.gives(g.op("MatMul", x, g.op("DequantizeLinear", w, *steps, axis=0)))
    table, scales = g.constant(g.draw("uint4", 9, 32)), g.rng.uniform(0.1, 1, (9, 2))
    rows = g.op("ArgMax", x, axis=1, keepdims=0)
    g.gives(
        g.op("ms.GatherBlockQuantized", table, rows, g.constant(scales, "float32"), block_size=16)
    )


CASES = [qdq, dynamic, in_blocks]
CASES += [pytest.param(each, marks=pytest.mark.slow) for each in (operators, elementwise, others)]


def exported(folder, fork_server):
    workload = "{op: graph, onnx: model.onnx, sample: sample.npz}"
    (folder / "spec.yaml").write_text(f"workload: {workload}\ntarget: {{kind: cpu, threads: 1}}")
    (job,) = read_plan(folder / "spec.yaml", fork_server=fork_server).jobs
    winner = Measurement(config_json(job.with_kernels(job.space.default)))
    export([(job, winner)], fork_server, folder / "out")
    return job, ft.load(folder / "out")


def integer_products(graph):
    """The count of the file's own products that run on integers, less those that only add up."""
    products = [n for n in graph.nodes.values() if precision_of(graph, n).startswith("int")]
    return sum(node.name.removesuffix("#sums").count("#") == 0 for node in products)


@pytest.mark.parametrize("seed", range(FIRST, END))
@pytest.mark.parametrize("add", CASES)
def test_operators_agree_with_onnxruntime(add, seed, tmp_path, fork_server):
    add(g := Graph(seed))
    exact = onnx_session(str(exact_copy(g.write(tmp_path))), 1, optimised=False)
    job, kernel = exported(tmp_path, fork_server)
    assert integer_products(job.decisions.program(job.space.default).graph) == g.integer_products
    results = kernel(**g.inputs)
    for name, ours, theirs in zip(g.outputs, results, exact.run(None, g.inputs), strict=True):
        assert (name, ours.shape, ours.dtype) == (name, theirs.shape, theirs.dtype)
        if ours.dtype.itemsize == 1:  # a value that is all but a tie may round the other way
            steps = np.abs(ours.astype(int) - theirs)
            assert steps.max() <= 1 and steps.sum() <= 1 + steps.size // 500, name
        elif ours.dtype.kind == "i":
            np.testing.assert_array_equal(ours, theirs, name)
        else:
            np.testing.assert_allclose(
                ours, theirs, 1e-5, 1e-5 * np.abs(theirs).max(), err_msg=name
            )
    if END > 1:  # in a sweep, each kernel's own check too
        assert not failures(job, fork_server, [job.space.default, job.decisions.tvm_default])


def test_exact_ties_round_to_even_before_the_zero_point_is_added(tmp_path, fork_server):
    g = Graph(0)
    x, half = g.input("float32", 40), g.constant(0.5, "float32")
    g.inputs[x][:] = [*np.arange(-18, 18) / 4, 1e30, -1e30, np.inf, -np.inf]
    levels = g.op("DequantizeLinear", g.input("int8", 40), g.constant(0.25, "float32"))
    for value, zero in ((x, 3), (levels, 3), (levels, 4)):
        g.gives(g.op("QuantizeLinear", value, half, g.constant(zero, "int8")))
    g.inputs[zeros := g.input("float32", 3, 4)][:] = 0
    g.outputs += g.op("DynamicQuantizeLinear", zeros, results=3)
    expected = onnx_session(str(g.write(tmp_path)), 1, optimised=False).run(None, g.inputs)
    results = exported(tmp_path, fork_server)[1](**g.inputs)
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_the_reference_has_no_product_that_could_saturate(tmp_path):
    g = Graph(0)
    a, b = g.input("uint8", 3, 50), g.constant(g.draw("int8", 50, 4))
    g.gives(g.op("MatMulInteger", a, b))
    exact = exact_copy(g.write(tmp_path))
    inferred = onnx.shape_inference.infer_shapes(onnx.load(exact)).graph
    types = {each.name: each.type.tensor_type.elem_type for each in inferred.value_info}
    assert types[inferred.node[-1].input[1]] == onnx.TensorProto.UINT8
    (sums,) = onnx_session(str(exact), 1, optimised=False).run(None, g.inputs)
    np.testing.assert_array_equal(sums, g.inputs[a].astype(int) @ g.constants[b])


def test_weights_that_do_not_fit_their_sizes_are_refused(tmp_path):
    g = Graph(0)
    weights = g.constant(g.draw("uint8", 4, 2, 8)), g.constant(g.draw("float32", 7))
    g.gives(g.op("ms.MatMulNBits", g.input("float32", 1, 32), *weights, K=32, N=4, block_size=16))
    with pytest.raises(InputError, match="can't take the MatMulNBits node that gives 'y0_0'"):
        prepare(Source(tmp_path, onnx=g.write(tmp_path)), tmp_path)
