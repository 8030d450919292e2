"""Models with convolutions, in both layouts, beside onnxruntime."""

import random

import numpy as np
import pytest

from fusetune.errors import InputError
from fusetune.spec.plan import read_plan
from tests.support import onnx_models
from tests.support.graphs import failures

AS_WRITTEN = {"layout.activations": "as_written"}


def job_of(folder, fork_server, shape, body, weights, keys="", space=""):
    signature = f"(float{list(shape)} x) => (y)"
    onnx_models.write(folder / "model.onnx", signature, body, weights, opset=19)
    workload = f"workload: {{op: graph, onnx: model.onnx{keys}}}"
    (folder / "spec.yaml").write_text(
        f"{workload}\ntarget: {{kind: cpu, threads: 1}}\nspace: {{{space}}}"
    )
    return read_plan(folder / "spec.yaml", fork_server=fork_server).jobs[0]


def ints(name, values):
    return f"{name} = Constant<value = int64[{len(values)}] {{{str(values)[1:-1]}}}>()\n"


class Network:
    """Writes a random network, one layer at a time, and keeps track of its shape."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.rank = rng.choice([1, 2, 2, 3])
        self.shape = [rng.choice([1, 2]), rng.choice([1, 3, 18]), *self.each(4, 5, 7, 9)]
        self.input, self.last, self.body, self.weights = self.shape, "x", "", {}

    def each(self, *choices):
        return [self.rng.choice(choices) for _ in range(self.rank)]

    def add(self, call, shape=None):
        self.last = f"v{self.body.count(chr(10))}"
        self.body += f"{self.last} = {call}\n"
        self.shape = shape or self.shape
        return self.last

    def weight(self, *shape):
        self.weights[name := f"w{len(self.weights)}"] = shape
        return name

    def constant(self, values):
        self.body += ints(name := f"c{len(self.body)}", values)
        return name

    def conv(self, transposed=False):
        rng, (batch, inputs, *size) = self.rng, self.shape
        groups = rng.choice([1, *(n for n in (2, 3, inputs) if inputs % n == 0)])
        outputs = groups * rng.choice([1, 2, 5] if groups > 1 else [4, 19])
        kernel, strides, dilations = self.each(1, 2, 3, 4), self.each(1, 2, 3), self.each(1, 1, 2)
        pads, extra = self.each(0, 1, 2) + self.each(0, 1), [rng.randrange(s) for s in strides]
        reach, around = (np.array(kernel) - 1) * dilations + 1, np.reshape(pads, (2, -1)).sum(0)
        settings = f"group = {groups}, strides = {strides}, dilations = {dilations}, pads = {pads}"
        if transposed:
            new = (np.array(size) - 1) * strides + reach + extra - around
            op, w = (
                f"ConvTranspose<{settings}, output_padding = {extra}>",
                (inputs, outputs // groups),
            )
        else:
            new = (size + around - reach) // strides + 1
            op, w = f"Conv<{settings}>", (outputs, inputs // groups)
        if new.min() < 2 or new.prod() > 4000:
            self.conv(transposed)
            return
        bias = f", {self.weight(outputs)}" if rng.random() < 0.7 else ""
        self.add(
            f"{op}({self.last}, {self.weight(*w, *kernel)}{bias})", [batch, outputs, *new.tolist()]
        )

    def transposed(self):
        self.conv(transposed=True)

    def batch_norm(self):
        x, (scale, shift, mean, spread) = self.last, (self.weight(self.shape[1]) for _ in range(4))
        self.add(f"BatchNormalization({x}, {scale}, {shift}, {mean}, {self.add(f'Exp({spread})')})")

    def pool(self):
        window, strides, ceil = self.each(2, 3), self.each(1, 2), self.rng.randrange(2)
        pads, counts = [1] * self.rank + self.each(0, 1), self.rng.randrange(2)
        spare = np.array(self.shape[2:]) + np.reshape(pads, (2, -1)).sum(0) - window
        new = (spare + (np.array(strides) - 1) * ceil) // strides + 1
        if ((new - 1) * strides > self.shape[2:]).any() or new.min() < 2:
            return
        op = self.rng.choice(["MaxPool<", f"AveragePool<count_include_pad = {counts}, "])
        settings = (
            f"kernel_shape = {window}, strides = {strides}, pads = {pads}, ceil_mode = {ceil}"
        )
        self.add(f"{op}{settings}>({self.last})", [*self.shape[:2], *new.tolist()])

    def pad(self):
        before, after = [0, 0, *self.each(0, 1)], [0, 0, *self.each(0, 1)]
        mode = self.rng.choice(["constant", "constant", "reflect", "edge", "wrap"])
        new = np.add(self.shape, before) + after
        self.add(
            f'Pad<mode = "{mode}">({self.last}, {self.constant(before + after)})', new.tolist()
        )

    def resize(self):
        new, mode = [*self.shape[:2], *self.each(4, 6, 9)], self.rng.choice(["nearest", "linear"])
        self.add(f'Resize<mode = "{mode}">({self.last}, "", "", {self.constant(new)})', new)

    def concat(self):
        x, axis, new = self.last, self.rng.choice([1, 1, -1]), [*self.shape]
        new[axis] *= 2
        self.add(f"Concat<axis = {axis}>({x}, {self.add(f'Relu({x})')})", new)

    def excite(self):
        x = self.last
        self.add(f"{self.rng.choice(['GlobalAveragePool', 'GlobalMaxPool'])}({x})")
        self.add(f"Conv({self.last}, {self.weight(*self.shape[1:2] * 2, *[1] * self.rank)})")
        self.add(f"Mul({x}, {self.add(f'Sigmoid({self.last})')})")

    def elementwise(self):
        x, by_channel = self.last, (self.shape[1], *[1] * self.rank)
        makers = [
            lambda: f"HardSwish({x})",
            lambda: f"Softmax<axis = 1>({x})",
            lambda: f"PRelu({x}, {self.weight(*by_channel)})",
            lambda: f"Mul({x}, {self.weight(*by_channel)})",
            lambda: f"Add({x}, {self.weight(self.shape[-1])})",
            lambda: f"Sub({self.weight(*self.shape)}, {x})",
        ]
        self.add(self.rng.choice(makers)())

    def half(self):
        count = (self.shape[1] + 1) // 2
        bounds = ", ".join(self.constant([n]) for n in (-count, self.shape[1], 1))
        self.add(f"Slice({self.last}, {bounds})", [self.shape[0], count, *self.shape[2:]])


def random_network(seed):
    network = Network(seed)
    others = ["batch_norm", "pool", "pad", "resize", "concat", "excite", "elementwise", "half"]
    for layer in network.rng.sample(["conv", "transposed", "conv"], 3):
        for name in (layer, *network.rng.sample(others, 2)):
            getattr(network, name)()
    network.body += f"y = Identity({network.last})"
    return network


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_random_network_is_right_in_both_layouts(seed, tmp_path, fork_server):
    network = random_network(seed)
    job = job_of(tmp_path, fork_server, network.input, network.body, network.weights)
    start = job.space.default
    assert not failures(job, fork_server, [start, {**start, **AS_WRITTEN}])
    program = job.decisions.program(start)
    unmatched = [program.label(step) for step in program.steps if step.kernel.op == "tir"]
    assert not [label for label in unmatched if "conv" in label]


def test_a_network_changes_layout_only_at_its_ends(tmp_path, fork_server):
    body = ints("around", [0, 0, 1, 1] * 2) + ints("whole", [1, 8, 12, 12])
    body += """
    p = Pad(x, around)  a = Conv(p, first)  spread = Exp(variance)
    b = BatchNormalization(a, scale, shift, mean, spread)  c = Relu(b)
    d = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
    e = Conv<group = 8, pads = [1, 1, 1, 1]>(d, depthwise)  f = Add(e, d)
    g = Resize(f, "", "", whole)  h = Concat<axis = 1>(g, c)
    i = Pad<mode = "reflect">(h, around)  y = Conv(i, last)
    """
    weights = {"first": (8, 3, 3, 3), "depthwise": (8, 1, 3, 3), "last": (5, 16, 3, 3)}
    weights |= dict.fromkeys(("scale", "shift", "mean", "variance"), (8,))
    job = job_of(tmp_path, fork_server, (1, 3, 12, 12), body, weights)
    program = job.decisions.program(job.space.default)
    own = [program.label(each).split()[0] for each in program.steps if each.kernel.op != "tir"]
    assert own == ["conv2d+add+relu", "max_pool2d", "conv2d+add", "concat", "conv2d"]
    assert [node.op for node in program.graph.nodes.values()].count("permute_dims") == 2
    assert not failures(job, fork_server, [job.space.default])

    space, problems = job.decisions.space({"layout": "As written", "*": True})
    assert not problems
    nodes = job.decisions.program(space.default).graph.nodes.values()
    assert [node.op for node in nodes].count("permute_dims") == 6
    (problem,) = job.decisions.space({"layout.activations": "nchw"})[1]
    assert "Use channels_last or as_written" in problem.message


def test_dtype_narrows_convolutions_with_what_lies_between_them(tmp_path, fork_server):
    body = "a = Conv(x, first, bias)  b = Relu(a)  c = Conv(b, second)  d = Add(c, b)  y = Relu(d)"
    weights = {"first": (8, 3, 3, 3), "bias": (8,), "second": (8, 8, 1, 1)}
    job = job_of(tmp_path, fork_server, (1, 3, 6, 6), body, weights, keys=", dtype: float16")
    steps = job.decisions.program(job.space.default).steps
    assert [step.kernel.op for step in steps] == ["rows", "conv2d", "conv2d", "rows"]
    assert {step.kernel.conv.dtype for step in steps[1:3]} == {"float16"}
    assert not failures(job, fork_server, [job.space.default])
    wide = job_of(tmp_path, fork_server, (1, 3, 6, 6), body, weights)
    assert wide.setup.workload.name != job.setup.workload.name


def test_a_pin_holds_for_the_kernels_that_have_its_knob_and_its_word(tmp_path, fork_server):
    body = "a = Conv(x, first)  y = Conv<group = 16>(a, depthwise)"
    weights = {"first": (16, 16, 3, 3), "depthwise": (16, 1, 3, 3)}

    def pinned(pins):
        return job_of(tmp_path, fork_server, (1, 16, 20, 20), body, weights, space=pins)

    job = pinned("algorithm: direct, pixels: 4, unroll: 2")  # the last is a matmul's
    first, second = job.with_kernels(job.space.default)["kernels"].values()
    assert (first["algorithm"], second["algorithm"], second["pixels"]) == ("direct", "depthwise", 4)
    with pytest.raises(InputError, match="algorithm can't be fft"):
        pinned("algorithm: fft")
    with pytest.raises(InputError, match="Did you mean 'algorithm'"):
        pinned("algoritm: direct")


def test_an_empty_part_of_a_concatenation_adds_nothing(tmp_path, fork_server):
    body = ints("none", [0]) + ints("axis", [1])
    body += "a = Conv(x, w)  e = Slice(a, none, none, axis)  y = Concat<axis = 1>(a, e)"
    job = job_of(tmp_path, fork_server, (1, 2, 4, 4), body, {"w": (4, 2, 1, 1)})
    assert not failures(job, fork_server, [job.space.default])
