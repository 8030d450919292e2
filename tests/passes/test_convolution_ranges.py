"""Models with convolutions whose batch and image vary, beside onnxruntime at several sizes."""

import os
import random

import pytest

from fusetune.spec.plan import read_plan
from tests.passes.test_convolutions import AS_WRITTEN, Network
from tests.support import onnx_models

SEEDS = range(*map(int, os.environ.get("SEEDS", "1 2").split()))


class AnySize(Network):
    """Its layers suit any image that is at least as large as the one that it keeps track of."""

    def elementwise(self):
        self.add(f"PRelu({self.last}, {self.weight(self.shape[1], *[1] * self.rank)})")

    def same(self):
        kernel, strides = self.each(3, 4), self.each(1, 2)
        settings = f'auto_pad = "SAME_UPPER", kernel_shape = {kernel}, strides = {strides}'
        new = [-(-n // s) for n, s in zip(self.shape[2:], strides, strict=True)]
        w = self.weight(self.shape[1], self.shape[1], *kernel)
        calls = f"Conv<{settings}>({self.last}, {w})", f"MaxPool<{settings}>({self.last})"
        if min(new) > 1:
            self.add(self.rng.choice(calls), [*self.shape[:2], *new])

    def resize(self):
        rng, x, shape = self.rng, self.last, self.shape
        settings = f'mode = "{rng.choice(["nearest", "linear"])}"'
        if rng.random() < 0.5:
            scales = self.each(2.0, 1.5, 3.0)
            self.add(f"Constant<value = float[{self.rank + 2}] {{1, 1, {str(scales)[1:-1]}}}>()")
            new = [int(n * scale) for n, scale in zip(shape[2:], scales, strict=True)]
            self.add(f'Resize<{settings}>({x}, "", {self.last})', [*shape[:2], *new])
            return
        parts = self.add(f"Shape<end = 2>({x})"), self.add("Shape<start = 2>(x)")
        self.add(f"Concat<axis = 0>({parts[0]}, {parts[1]})")
        self.add(
            f'Resize<mode = "linear">({x}, "", "", {self.last})', [*shape[:2], *self.input[2:]]
        )


def ranged_job(seed, folder, fork_server):
    network = AnySize(seed)
    others = ["batch_norm", "pool", "pad", "resize", "concat", "excite", "elementwise", "same"]
    for layer in network.rng.sample(["conv", "transposed", "conv"], 2):
        for name in (layer, *network.rng.sample(others, 2)):
            getattr(network, name)()
    _, channels, *size = network.input
    axes = {f"axis{axis}": n for axis, n in enumerate(size) if seed % 4 != 3}
    signature = f"(float[batch, {channels}, {', '.join(map(str, axes or size))}] x) => (y)"
    body = f"{network.body}y = Identity({network.last})"
    onnx_models.write(folder / "model.onnx", signature, body, network.weights, opset=19)
    ranges = ", ".join(["batch: 1..3", *(f"{name}: {n}..{n + 7}" for name, n in axes.items())])
    (folder / "spec.yaml").write_text(
        f"workload: {{op: graph, onnx: model.onnx, sizes: {{{ranges}}}}}\n"
        "target: {kind: cpu, threads: 2}"
    )
    return read_plan(folder / "spec.yaml", fork_server=fork_server).jobs[0], axes


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_network_is_right_at_several_sizes(seed, tmp_path, fork_server):
    (job, axes), rng = ranged_job(seed, tmp_path, fork_server), random.Random(seed)
    config = {**job.space.default, **(AS_WRITTEN if seed % 3 == 2 else {})}
    program = job.decisions.program(config)
    unmatched = [program.label(step) for step in program.steps if step.kernel.op == "tir"]
    assert not [label for label in unmatched if "conv" in label]
    with job.runner(fork_server) as runner:
        candidate = runner.build(config).result()
        larger = ({name: n + rng.randint(1, 7) for name, n in axes.items()} for _ in range(2))
        points = [{"batch": batch, **each} for batch, each in enumerate((axes, *larger), 1)]
        assert not job.failure_at(points, candidate, fork_server)


@pytest.mark.slow
def test_ceil_mode_and_resizing_suit_every_size(tmp_path, fork_server):
    window = "kernel_shape = [3], strides = [3], ceil_mode = 1"
    body = f"""
    a = MaxPool<{window}, pads = [1, 1]>(x)
    b = AveragePool<{window}, pads = [1, 1], count_include_pad = 1>(x)
    c = AveragePool<{window}, count_include_pad = 1>(x)
    scales = Constant<value = float[3] {{1, 1, 7}}>()
    d = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", scales)
    y = Concat<axis = 2>(a, b, c, d)
    """
    onnx_models.write(tmp_path / "model.onnx", "(float[1, 2, n] x) => (y)", body, opset=19)
    workload = "workload: {op: graph, onnx: model.onnx, sizes: {n: 3..40}}"
    (tmp_path / "spec.yaml").write_text(f"{workload}\ntarget: {{kind: cpu, threads: 1}}")
    (job,) = read_plan(tmp_path / "spec.yaml", fork_server=fork_server).jobs
    with job.runner(fork_server) as runner:
        candidate = runner.build(job.space.default).result()
        assert not job.failure_at([{"n": n} for n in (3, 4, 5, 40)], candidate, fork_server)
