"""Small versions of public architectures, as both of PyTorch's exporters write them."""

import re
import shutil

import numpy as np
import onnx
import pytest

from fusetune.spec.plan import read_plan
from tests.support.commands import ROOT
from tests.support.graphs import failures

ZOO = ROOT / "tests/samples/zoo"
QUICK = ("smollm2", "vit")
SPEC = (
    "workload: {op: graph, onnx: model.onnx, sample: sample.npz}\ntarget: {kind: cpu, threads: 1}"
)


def job_of(name, folder, fork_server):
    rng, inputs = np.random.default_rng(0), {}
    for each in onnx.load(shutil.copy(ZOO / f"{name}.onnx", folder / "model.onnx")).graph.input:
        shape = [axis.dim_value for axis in each.type.tensor_type.shape.dim]
        inputs[each.name] = {
            "input_ids": rng.integers(3, 24, shape),
            "attention_mask": (np.arange(shape[-1]) < 5).astype("int64")[None],
        }.get(each.name, rng.standard_normal(shape, "float32"))
    np.savez(folder / "sample.npz", **inputs)
    (folder / "spec.yaml").write_text(SPEC)
    return read_plan(folder / "spec.yaml", fork_server=fork_server).jobs[0]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(each.stem, marks=() if each.stem in QUICK else pytest.mark.slow)
        for each in sorted(ZOO.glob("*.onnx"))
    ],
)
def test_it_is_right_with_readable_decisions_and_fused_patterns(name, tmp_path, fork_server):
    job = job_of(name, tmp_path, fork_server)
    assert not failures(job, fork_server, [job.space.default])
    assert not [knob.name for knob in job.space.knobs if re.search(r"val_|\?|MatMul", knob.name)]
    program = job.decisions.program(job.space.default)
    unmatched = {
        program.graph.nodes[member].op
        for step in program.steps
        for member in step.members
        if step.kernel.op == "tir"
    }
    assert not unmatched & {"softmax", "isnan", "layer_norm", "rms_norm", "erf", "tanh", "sigmoid"}
    softmaxes = [node for node in program.graph.nodes.values() if node.op == "softmax"]
    assert [step.kernel.op for step in program.steps].count("attention") == len(softmaxes)


@pytest.fixture(scope="module")
def job(tmp_path_factory, fork_server):
    return job_of("smollm2", tmp_path_factory.mktemp("decoder"), fork_server)


def test_a_decoder_decides_once_for_all_its_layers(job):
    names = [knob.name for knob in job.space.knobs]
    assert "combine.model.model.layers.N.self_attn" in names
    assert not [name for name in names if re.search(r"layers\.1\b", name)]


@pytest.mark.slow
def test_a_value_that_is_recomputed_needs_no_kernel_of_its_own(job, fork_server):
    every = {**job.space.default, **dict.fromkeys(job.decisions.recomputed, True)}
    stored, recomputed = (job.decisions.program(each).fused for each in (job.space.default, every))
    assert recomputed - stored
    assert not failures(job, fork_server, [every])


def test_the_names_of_the_last_release_still_pin(job):
    pins = {"combine.model.model.layers.0.input_layernorm.multiply": "val_41+val_55"}
    space, problems = job.decisions.space({**pins, "fuse.val_N.matmul": False})
    assert not problems
    assert space.default["combine.model.model.layers.N.self_attn"].count("+") == 1
    assert not space.default["fuse.model.model.layers.N.self_attn.q_proj.matmul"]


def test_which_matmul_takes_a_gates_activation_is_probed(job):
    doubtful = dict(job.decisions.doubtful(job.space, job.space.default))
    assert doubtful["fuse.model.model.layers.N.mlp.act_fn.silu"] is False
