"""Small models that onnxruntime's own tools have quantised, and the check that they get."""

from contextlib import closing

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization as tools

from fusetune.operators.registry import patterns_for
from fusetune.passes.pipeline import graph_of, prepare
from fusetune.results.goal import metrics_of
from fusetune.runners.workers import ForkServer
from fusetune.spec.plan import read_plan
from fusetune.workloads.accuracy import relative_error
from fusetune.workloads.graph.fusion import Fuser
from fusetune.workloads.graph.nodes import Kind
from fusetune.workloads.graph.outline import Source, Variant
from fusetune.workloads.graph.precisions import precision_of
from fusetune.workloads.onnx_baseline import onnx_session
from tests.passes.test_narrowing import measured
from tests.support import onnx_models

INT8, UINT8 = tools.QuantType.QInt8, tools.QuantType.QUInt8


def write_network(path):
    body = """
    a = Conv<pads = [1, 1, 1, 1]>(x, first, first_bias)  b = Relu(a)
    c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv<group = 8, pads = [1, 1, 1, 1]>(c, depthwise)  e = Conv(d, pointwise)
    f = Add(e, c)  g = Relu(f)  h = GlobalAveragePool(g)  i = Flatten(h)
    y = Gemm<transB = 1>(i, head, head_bias)
    """
    weights = {"first": (8, 3, 3, 3), "depthwise": (8, 1, 3, 3), "pointwise": (8, 8, 1, 1)}
    weights |= {"first_bias": (8,), "head": (40, 8), "head_bias": (40,)}
    onnx_models.write(path, "(float[2, 3, 12, 12] x) => (float[2, 40] y)", body, weights)
    return [{"x": np.random.default_rng(n).standard_normal((2, 3, 12, 12), "f")} for n in range(3)]


def write_encoder(path):
    onnx_models.write_encoder(path)
    return [onnx_models.tokens(seed) for seed in range(3)]


class Reader(tools.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


def static(**options):
    def quantise(path, samples):
        # The encoder's mask is too wide for 8 bits, so its additions stay in float32.
        kinds = None if "x" in samples[0] else ["MatMul", "Gather", "Reshape", "Transpose"]
        tools.quantize_static(path, path, Reader(samples), op_types_to_quantize=kinds, **options)

    return quantise


def dynamic(**options):
    return lambda path, _: tools.quantize_dynamic(path, path, **options)


SYMMETRIC = static(per_channel=True, extra_options={"ActivationSymmetric": True})
OPERATORS = static(quant_format=tools.QuantFormat.QOperator, activation_type=UINT8)


def quantised(folder, write, quantise):
    samples = write(folder / "model.onnx")
    quantise(folder / "model.onnx", samples)
    for number, sample in enumerate(samples):
        np.savez(folder / f"sample-{number}.npz", **sample)
    return samples


def job_of(folder, fork_server, keys=""):
    workload = f"op: graph, onnx: model.onnx, sample: sample-*.npz{keys}"
    (folder / "spec.yaml").write_text(
        f"workload: {{{workload}}}\ntarget: {{kind: cpu, threads: 1}}"
    )
    return read_plan(folder / "spec.yaml", fork_server=fork_server).jobs[0]


def weighted_products(graph):
    """The precision of each product that has weights."""
    products = (n for n in graph.nodes.values() if n.op == "matmul" or n.op.startswith("conv"))
    weighted = (n for n in products if graph.nodes[n.inputs[1]].kind is Kind.CONSTANT)
    return [precision_of(graph, node) for node in weighted]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("write", "quantise"),
    [
        slow(write_network, static(activation_type=UINT8, per_channel=True)),
        slow(write_encoder, dynamic(per_channel=True)),
    ],
)
def test_a_file_passes_its_check_beside_onnxruntime(write, quantise, tmp_path, fork_server):
    quantised(tmp_path, write, quantise)
    job = job_of(tmp_path, fork_server)
    config = {**job.space.default, **{each.knob: "all" for each in job.decisions.outline.branches}}
    with job.runner(fork_server) as runner:
        ours, baseline = runner.compare([runner.build(config).result()], 0)
    assert (ours.ok, baseline.ok) == (True, True), (ours.error, baseline.error)
    assert "onnxruntime" in baseline.config
    numbers = metrics_of(ours)
    assert max(numbers["error"], numbers["held_out_error"]) <= numbers["max_error"] < 0.1


def plain_graph(folder, on_gpu=False):
    source = Source(folder, onnx=folder / "model.onnx", sample=folder / "sample-0.npz")
    (own := folder / f"prepared-{on_gpu}").mkdir()
    return prepare(source, own, on_gpu)[0], graph_of(own, Variant())


@pytest.mark.parametrize("quantise", [static(), OPERATORS])
def test_conversions_fuse_and_convolutions_stay_channels_last(quantise, tmp_path):
    quantised(tmp_path, write_network, quantise)
    _, graph = plain_graph(tmp_path)
    program = Fuser(graph, patterns_for("cpu"), False).program(graph.nodes)
    kernels = [step.kernel.op for step in program.steps]
    assert kernels[:5] == ["rows", "conv2d", "pool", "conv2d", "conv2d"] and len(kernels) <= 8
    assert all(graph.nodes[step.writes].dtype.endswith("int8") for step in program.steps[:4])
    assert weighted_products(graph) == ["int8"] * 4


@pytest.mark.parametrize(("quantise", "precision"), [(SYMMETRIC, "int8"), (OPERATORS, "")])
def test_a_gpu_takes_integers_only_with_no_zero_points(quantise, precision, tmp_path):
    quantised(tmp_path, write_network, quantise)
    _, graph = plain_graph(tmp_path, on_gpu=True)
    assert weighted_products(graph) == [precision] * 4
    program = Fuser(graph, patterns_for("cuda"), True).program(graph.nodes)
    assert [s.kernel.op for s in program.steps if program.flops(s)] == [*["conv2d"] * 3, "gemm"]


def test_the_default_limit_refuses_a_misread_scale_or_zero_point(tmp_path):
    (sample, *_) = quantised(tmp_path, write_network, static(per_channel=True))
    limit, file = plain_graph(tmp_path)[0].accuracy.max_error, onnx.load(tmp_path / "model.onnx")

    def run():
        return onnx_session(file.SerializeToString(), 1, optimised=False).run(None, sample)[0]

    right, tensors = run(), {each.name: each for each in file.graph.initializer}
    for name, misread in (("first_scale", np.flip), ("pointwise_zero_point", lambda z: z + 8)):
        given = numpy_helper.to_array(tensors[name])
        tensors[name].CopyFrom(numpy_helper.from_array(misread(given), name))
        assert relative_error(run(), right) > 2 * limit
        tensors[name].CopyFrom(numpy_helper.from_array(given, name))


def _on_the_gpu(folder):
    with closing(ForkServer()) as fork_server:
        (job,) = read_plan(folder / "spec.yaml", fork_server=fork_server).jobs
        (error,) = measured(job, fork_server, [job.space.default])
        return error <= job.setup.workload.accuracy.max_error


@pytest.mark.slow
def test_a_symmetric_file_passes_on_the_stand_in(tmp_path, on_stand_in):
    quantised(tmp_path, write_network, SYMMETRIC)
    workload = "workload: {op: graph, onnx: model.onnx, sample: sample-0.npz}"
    (tmp_path / "spec.yaml").write_text(f"{workload}\ntarget: cuda")
    assert on_stand_in(_on_the_gpu, tmp_path, folder=tmp_path)
