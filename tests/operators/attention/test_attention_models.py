"""Attention within models gives what the graph gives, even for values that no sample holds."""

import itertools

import numpy as np
import onnx
import pytest

import fusetune
from fusetune.results.record import Measurement
from fusetune.spaces.space import config_json
from fusetune.spec.plan import read_plan
from fusetune.tuning.export import export
from fusetune.workloads.onnx_baseline import onnx_session
from tests.support import edges, onnx_models

LEAST = np.finfo("float32").min
KNOB = "fuse.layer.N.self.softmax.attention"
# Each gives the weights from the scaled products, s. Its kernel has this guard and alignment.
WAYS = {
    "guarded": ("a = Add(s, mask)  b = Softmax(a)  c = IsNaN(b)  p = Where(c, zero, b)", "nan", ""),
    "causal": ("a = Where(seen, s, least)  p = Softmax(a)", "none", "bottom_right"),
    "too_mild": ("a = Add(s, mild)  p = Softmax(a)", "none", ""),
    "capped": ("a = Tanh(s)  b = Mul(a, root)  c = Add(mask, b)  p = Softmax(c)", "none", ""),
    "operator": (None, "flagged", ""),
}


def write_model(path, way, length, keys):
    """Four heads of 8 in q, two in k and v, with the heads after the positions."""
    body = f"""
    zero = Constant<value = float {{0}}>()  root = Constant<value = float {{3}}>()
    least = Constant<value = float {{{LEAST}}}>()  two = Constant<value = int64[1] {{2}}>()
    twice = Constant<value = int64[5] {{1, 1, 2, 1, 1}}>()
    heads = Constant<value = int64[4] {{1, 4, {keys}, 8}}>()
    """
    body += "".join(f"{x}1 = Transpose<perm = [0, 2, 1, 3]>({x})\n" for x in "qkv")
    if weighing := WAYS[way][0]:
        for x in "kv":
            body += f"{x}2 = Unsqueeze({x}1, two) {x}3 = Expand({x}2, twice) "
            body += f"{x}4 = Reshape({x}3, heads)\n"
        body += "k5 = Transpose<perm = [0, 1, 3, 2]>(k4)  r = MatMul(q1, k5)  s = Div(r, root)\n"
        body += f"{weighing}  o = MatMul(p, v4)\n"
    else:
        body += "o = Attention(q1, k1, v1, mask)\n"
    shapes = {"q": [1, length, 4, 8], "k": [1, keys, 2, 8], "v": [1, keys, 2, 8]}
    if "mask" in body:
        shapes["mask"] = [length, keys]
    inputs = ", ".join(f"float{shape} {name}" for name, shape in shapes.items())
    signature = f"({inputs}) => (float{shapes['q']} y)"
    onnx_models.write(path, signature, body + "y = Transpose<perm = [0, 2, 1, 3]>(o)", opset=23)
    model, seen = onnx.load(path), np.tri(length, keys, keys - length, dtype=bool)
    for name, array in {"seen": seen, "mild": np.where(seen, 0, -1e4).astype("float32")}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return shapes


def ordinary(shapes, seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, "float32") for name, shape in shapes.items()}


def edge_cases(shapes):
    """Masked rows, and then also one odd value in the last position of q, k or v."""
    for seed, (name, value) in enumerate(
        [("q", 1), *((name, value) for name in "qkv" for value in (np.nan, np.inf, -np.inf, 1e5))]
    ):
        inputs = ordinary(shapes, seed)
        inputs[name][0, -1, 0, 3] = value
        if (mask := inputs.get("mask")) is not None:
            mask[0], mask[1] = (-np.inf, LEAST)[:: -1 if seed % 2 else 1]
            mask[2:3, :-2] = -np.inf
            mask[-1:] = -np.inf if seed % 3 == 1 else mask[-1:]
        yield inputs


def definition(folder, inputs):
    """What onnxruntime gives, or for the Attention operator what ONNX defines it to give."""
    model = onnx.load(folder / "model.onnx")
    if "Attention" not in (node.op_type for node in model.graph.node):
        return onnx_session(str(folder / "model.onnx"), 1, optimised=False).run(None, inputs)[0]
    q, k, v = (inputs[x].swapaxes(1, 2).repeat(1 if x == "q" else 2, 1) for x in "qkv")
    with np.errstate(invalid="ignore"):
        scores = q @ k.swapaxes(2, 3) / np.float32(8**0.5) + inputs["mask"]
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        is_empty = np.isneginf(inputs["mask"]).all(-1, keepdims=True)
        return (np.where(is_empty, 0, weights) @ v).swapaxes(1, 2)


@pytest.mark.parametrize(
    ("way", "length"),
    [
        ("guarded", 40),
        ("causal", 70),
        *(pytest.param(way, 19, marks=pytest.mark.slow) for way in ("too_mild", "operator")),
        pytest.param("capped", 2, marks=pytest.mark.slow),
    ],
)
def test_it_is_one_kernel_that_keeps_the_graphs_edge_values(way, length, tmp_path, fork_server):
    shapes = write_model(tmp_path / "model.onnx", way, length, length + 35)
    kernel = edges.exported(tmp_path, fork_server, ordinary(shapes, 0))
    (job,) = read_plan(tmp_path / "spec.yaml", fork_server=fork_server).jobs
    program = job.decisions.program(job.space.default)
    fused = program.steps[-1].kernel
    assert (fused.guard, fused.attention.causal, fused.attention.group) == (*WAYS[way][1:], 2)
    assert len(program.steps) == 1 or way == "operator"
    assert program.flops(program.steps[-1]) == 4 * 4 * length * (length + 35) * 8
    for inputs in edge_cases(shapes):
        expected = definition(tmp_path, inputs)
        ours = kernel(**inputs)[0]
        # An infinite value times a weight that underflows may be infinite or NaN.
        assert np.array_equal(np.isfinite(ours), np.isfinite(expected))
        finite = np.isfinite(expected)
        np.testing.assert_allclose(ours[finite], expected[finite], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("way", "precision"),
    [
        ("guarded", "int8"),
        pytest.param("causal", "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_a_narrow_kernel_keeps_its_guard_and_its_masks(way, precision, tmp_path, fork_server):
    shapes = write_model(tmp_path / "model.onnx", way, 35, 70)
    np.savez(tmp_path / "sample.npz", **ordinary(shapes, 0))
    (tmp_path / "spec.yaml").write_text(
        "workload: {op: graph, onnx: model.onnx, sample: sample.npz, max_error: 1}\n"
        f"target: {{kind: cpu, threads: 1}}\nspace: {{precision.*: {precision}}}"
    )
    (job,) = read_plan(tmp_path / "spec.yaml", fork_server=fork_server).jobs
    fused = job.decisions.program(job.space.default).steps[-1].kernel
    assert (fused.guard, fused.attention.causal) == WAYS[way][1:]
    assert fused.attention.compute_dtype == precision
    chosen = Measurement(config_json(job.with_kernels(job.space.default)))
    export([(job, chosen)], fork_server, tmp_path / "out")
    kernel = fusetune.load(tmp_path / "out")
    for inputs in itertools.islice(edge_cases(shapes), 2):  # masked rows, and then NaN in q
        np.testing.assert_allclose(kernel(**inputs)[0], definition(tmp_path, inputs), atol=0.05)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory, fork_server):
    folder = tmp_path_factory.mktemp("encoder")
    onnx_models.write_encoder(folder / "model.onnx")
    np.savez(folder / "sample.npz", **onnx_models.tokens(0))
    spec = "workload: {op: graph, onnx: model.onnx, sample: sample.npz}\ntarget: cpu"
    (folder / "spec.yaml").write_text(spec)
    return read_plan(folder / "spec.yaml", fork_server=fork_server).jobs[0]


def fused_layers(job, config):
    return [step.kernel.op for step in job.decisions.program(config).steps].count("attention")


def test_it_is_one_decision_for_all_layers_which_is_probed(encoder):
    decisions, start = encoder.decisions, encoder.space.default
    assert [*decisions.clusters] == [KNOB]
    assert (fused_layers(encoder, start), fused_layers(encoder, decisions.tvm_default)) == (2, 0)
    assert (KNOB, False) in decisions.doubtful(encoder.space, start)
    assert KNOB.removeprefix("fuse.") in decisions.step_names(start)


@pytest.mark.parametrize(
    ("pins", "layers"),
    [
        ({"fuse.*.attention": False}, 0),
        ({"fuse.*": True}, 2),
        ({"fuse.*.self.divide": False}, 0),
        ({"fuse.*.self.divide": False, KNOB: True}, 2),
        ({"fuse.*.dense.matmul": False}, 2),
    ],
)
def test_pins(encoder, pins, layers):
    space, problems = encoder.decisions.space(pins)
    assert not problems
    assert fused_layers(encoder, space.default) == layers


def test_a_pin_of_a_separate_kernel_takes_it_apart(encoder):
    assert encoder.decisions.separating(["*.softmax"]) == {KNOB: False}
    assert not encoder.decisions.separating(["*.softmax.attention", "*.dense.matmul"])


def test_a_stored_config_without_the_knob_keeps_its_separate_kernels(encoder):
    stored = {name: value for name, value in encoder.space.default.items() if name != KNOB}
    assert fused_layers(encoder, encoder.space.adopt(stored)) == 0
