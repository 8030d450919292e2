"""What a spec can say of a model, and what it is told when that is wrong."""

import numpy as np
import pytest

from fusetune.errors import InputError
from fusetune.spec.plan import read_plan
from tests.support import onnx_models
from tests.support.graphs import failures

SYMBOLIC = """
from tvm import relax, tirx

def build():
    m, k, n = (tirx.Var(name, "int64") for name in "mkn")
    shapes = {"x": (m, k), "a": (k, n), "b": (k, 8), "c": (k, 8)}
    x, *weights = (relax.Var(n, relax.TensorType(s, "float32")) for n, s in shapes.items())
    builder = relax.BlockBuilder()
    with builder.function("main", [x, *weights]):
        builder.emit_func_output([builder.emit(relax.op.matmul(x, each)) for each in weights])
    return builder.get()

def equal_widths(lhs, rhs_list, bias_list, bindings):
    return len({int(each.ty.shape[1]) for each in rhs_list}) == 1

def broken(*arguments):
    raise KeyError("oops")
"""
RELAX = "relax: 'model.py:build'"
BOUND = f"{RELAX}, params: weights.npz, sizes: {{m: 3}}"
ENCODER = "onnx: encoder.onnx, sample: tokens.npz"


@pytest.fixture(scope="module")
def plan(tmp_path_factory, fork_server):
    folder = tmp_path_factory.mktemp("models")
    (folder / "model.py").write_text(SYMBOLIC)
    rng = np.random.default_rng(0)
    weights = {n: rng.random((6, size), "f4") for n, size in zip("abc", (5, 8, 8), strict=True)}
    np.savez(folder / "weights.npz", **weights)
    np.savez(folder / "shape.npz", b=np.zeros((3, 6, 8), "f4"))
    np.savez(folder / "type.npz", **weights | {"b": np.zeros((6, 8))})
    np.savez(folder / "name.npz", **weights, bb=weights["b"])
    np.savez(folder / "tokens.npz", **onnx_models.tokens(0))
    np.savez(folder / "beyond.npz", **onnx_models.tokens(0) | {"ids": np.full((1, 12), 50)})
    whole = onnx_models.write_encoder(folder / "encoder.onnx").read_bytes()
    (folder / "half.onnx").write_bytes(whole[: len(whole) // 2])
    for name in ("apart", "lost"):
        saving = {"save_as_external_data": True, "location": f"{name}.data"}
        onnx_models.write_encoder(folder / f"{name}.onnx", **saving)
    (folder / "lost.data").unlink()
    onnx_models.write(folder / "odd.onnx", "(float[2] x) => (float[2] y)", "y = vendor.Frob(x)")
    onnx_models.write(folder / "sized.onnx", "(float[2] x) => (int64[1, n] y)", "y = NonZero(x)")

    def read(workload, space="{}"):
        (path := folder / "spec.yaml").write_text(
            f"workload: {{op: graph, {workload}}}\ntarget: cpu\nspace: {space}"
        )
        return read_plan(path, fork_server=fork_server).jobs[0]

    return read


def choices(job):
    return {knob.name: knob.choices for knob in job.space.knobs}


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        (
            "onnx: odd.onnx",
            "Frob node that gives .y. .it has no operator Frob.. It takes the common",
        ),
        ("onnx: half.onnx", "half.onnx is not a whole ONNX model.*again"),
        ("onnx: absent.onnx", "No such file.*absent.onnx"),
        ("onnx: lost.onnx, sample: tokens.npz", r"lost.data, which is missing. Copy"),
        ("onnx: sized.onnx", "data decide the size of a result of the NonZero node"),
        ("onnx: encoder.onnx, sizes: {batch: 1}", "nothing fixes length. Add sizes: {length"),
        ("onnx: encoder.onnx, sizes: {batch: 1, length: 4}", "ids is int64.*sample: inputs.npz"),
        ("onnx: encoder.onnx, sample: beyond.npz", "In workload.sample, ids.*50"),
        (f"{ENCODER}, sizes: {{length: 9}}", "length is 9 for workload.sizes, but 12"),
        (f"{RELAX}, inputs: {{x: [3, 6]}}", "Input a is .6, n., and nothing fixes n"),
        (f"{RELAX}, params: shape.npz", r"b in workload.params is \[3, 6, 8\].*\[k, 8\]"),
        (f"{RELAX}, params: type.npz, sizes: {{m: 3}}", "b as float64.*takes float32"),
        (f"{RELAX}, params: name.npz", "'bb', which is not.*Did you mean"),
        (f"{BOUND}, unbound: [d]", "'d', which is not a weight"),
        (f"{BOUND}, combine_check: 'model.py:broken'", "combine_check raised KeyError.*model.py"),
        (f"{RELAX}, onnx: encoder.onnx", "needs one model"),
    ],
)
def test_bad_input_names_the_thing_and_the_remedy(plan, workload, message):
    with pytest.raises(InputError, match=message):
        plan(workload)


def test_sizes_come_from_weights_and_an_unbound_one_stays_an_input(plan, fork_server):
    job = plan(f"{BOUND}, unbound: [c]", "{combine.x: all}")
    assert [(a.name, a.shape) for a in job.setup.workload.inputs] == [("x", (3, 6)), ("c", (6, 8))]
    assert [g.n for g in job.decisions.program(job.space.default).main_kernels()] == [21]
    assert not failures(job, fork_server, [job.space.default])


def test_a_users_check_narrows_what_is_offered(plan):
    checked = f"{BOUND}, combine_check: 'model.py:equal_widths'"
    assert choices(plan(checked)) == {"combine.x": ("none", "b+c")}
    with pytest.raises(InputError, match=r"combine_check leaves: none, b\+c"):
        plan(checked, "{combine.x: a+b}")


def test_layers_share_their_decisions_unless_told_not_to(plan):
    shared = choices(plan("onnx: apart.onnx, sample: tokens.npz"))
    apart = choices(plan(f"{ENCODER}, share_layers: false"))
    assert len(shared["combine.layer.N.self"]) == 5
    assert {"combine.layer.0.self", "combine.layer.1.self"} <= apart.keys()
    assert {"fuse.layer.N.dense.matmul", "fuse.layer.N.self.key.permute_dims"} <= shared.keys()


def test_pins_take_patterns_and_reach_the_products(plan):
    pins = "{combine.*: [query + key, none], fuse.*: false, fuse.layer.N.dense.*: true, unroll: 2}"
    job = plan(ENCODER, pins)
    assert choices(job)["combine.layer.N.self"] == ("key+query", "none")
    kept = {name for name, values in choices(job).items() if values == (True,)}
    assert kept and all(".dense." in name for name in kept)
    kernels = job.with_kernels(job.space.default)["kernels"]
    assert {config["unroll"] for config in kernels.values()} == {2}
    with pytest.raises(InputError, match=r"(?s)Did you mean.*layer.N.self.*Use true to fuse"):
        plan(ENCODER, "{combine.layer.N.slef: none, fuse.layer.N.dense.matmul: 3}")


def test_one_kernel_is_pinned_by_its_name(plan, fork_server):
    pins = "kernel.layer.N.dense.matmul: {unroll: 1}, kernel.*.softmax: {threads: 1}"
    job = plan(ENCODER, f"{{unroll: 2, {pins}}}")
    kernels = job.with_kernels(job.space.default)["kernels"]
    assert sorted({each["unroll"] for name, each in kernels.items() if "gemm" in name}) == [1, 2]
    assert [each["threads"] for name, each in kernels.items() if "rows" in name] == [1]
    assert not failures(job, fork_server, [job.space.default])
    with pytest.raises(InputError, match=r"(?s)not a kernel of this model. Did you mean.*Give it"):
        plan(ENCODER, "{kernel.layer.N.dens.matmul: {unroll: 1}, kernel.*.softmax: 3}")
