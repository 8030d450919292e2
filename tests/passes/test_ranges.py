"""Models whose sizes vary, from their files to the plain graph."""

import re
from collections import Counter

import numpy as np
import pytest

from fusetune.errors import InputError
from fusetune.passes.needs import picked
from fusetune.passes.onnx_import import import_onnx
from fusetune.passes.pipeline import graph_of, models_at, prepare
from fusetune.passes.references import in_float64
from fusetune.sizes import Symbol, Undecided, at
from fusetune.spec.plan import read_plan
from fusetune.workloads.graph.layout import Layout, address
from fusetune.workloads.graph.nodes import Kind
from fusetune.workloads.graph.outline import Source, Variant
from fusetune.workloads.onnx_baseline import onnx_session
from tests.support import onnx_models
from tests.support.ranges import check_model

BATCH, LENGTH = Symbol("batch", 1, 3).size, Symbol("length", 1, 12).size
PAST = Symbol("past", 0, 9).size
SIZES = {"batch": BATCH, "length": LENGTH, "past": PAST}
POINT = {"batch": 2, "length": 5, "past": 3}
POINTS = [dict(zip(SIZES, each, strict=True)) for each in [(1, 1, 0), (3, 7, 2), (2, 12, 9)]]
INPUTS = "float[batch, length, 6] x, float[batch, past, 6] cache"
# b, n and p are the sizes as scalars, and bs, ns and ps as vectors. A digit names a constant.
PRELUDE = """
    bs = Shape<end = 1>(x)  ns = Shape<start = 1, end = 2>(x)  ps = Shape<start = 1, end = 2>(cache)
    b = Squeeze(bs)  n = Squeeze(ns)  p = Squeeze(ps)  ts = Add(ns, ps)  t = Add(n, p)
    both = Concat<axis = 1>(cache, x)
"""
CONSTANTS = {
    **{f"s{n}".replace("-", "_"): np.int64(n) for n in (-1, 0, 1, 2, 3)},
    **{f"v{n}".replace("-", "_"): np.array([n]) for n in (-2, -1, 0, 1, 2, 3, 6)},
    "far": np.array([2**63 - 1]),
    "back": np.array([-(2**63)]),
    "two": np.float32(2),
    "table": (21, 6),
}
# Each gives y. Its other names are its own.
CASES = {
    "reshape": "_s = Concat<axis = 0>(v0, v_1, v2)  y = Reshape(both, _s)",
    "merge": "_s = Mul(bs, ts)  _t = Concat<axis = 0>(_s, v_1)  y = Reshape(both, _t)",
    "flatten": "y = Flatten<axis = 2>(both)",
    "expand": """_s = Concat<axis = 0>(bs, v_1, ns, v_1)  _e = Equal(_s, s_1)
        _w = Where(_e, s1, _s)  _u = Unsqueeze(x, v2)  y = Expand(_u, _w)""",
    "fill": "_s = Concat<axis = 0>(ns, ts)  y = ConstantOfShape<value = float[1] {2}>(_s)",
    "positions": "_r = Range(p, t, s1)  y = Gather(table, _r)",
    "countdown": "_r = Range(t, s0, s_1)  y = Cast<to = 1>(_r)",
    "steps": "_e = Add(t, s1)  _r = Range(s1, _e, s3)  y = Cast<to = 1>(_r)",
    "window": "y = Slice(table, ps, ts)",
    "tail": "_m = Neg(ns)  y = Slice(both, _m, far, v1)",
    "last": "y = Gather<axis = 1>(both, s_1)",
    "newest": "_i = Sub(n, s1)  y = Gather<axis = 1>(x, _i)",
    "ends": "_i = Concat<axis = 0>(v_1, v0)  y = Gather<axis = 1>(both, _i)",
    "stride": "y = Slice(both, v0, far, v1, v2)",
    "reverse": "y = Slice(both, v_1, back, v1, v_2)",
    "split": "_s = Concat<axis = 0>(ps, ns)  _a, y = Split<axis = 1>(both, _s)",
    "tile": "_s = Concat<axis = 0>(v2, bs, v1)  y = Tile(x, _s)",
    "pad": "_s = Concat<axis = 0>(v0, v2, v_1, v0, v1, v3)  y = Pad(x, _s, two)",
    "pad_by_size": "_s = Concat<axis = 0>(v0, ps, v0, bs, v0, v0)  y = Pad(x, _s)",
    "edge": '_s = Concat<axis = 0>(v0, v2, v0, v0, v1, v0)  y = Pad<mode = "edge">(x, _s)',
    "causal": """_k = Transpose<perm = [0, 2, 1]>(both)  _s = MatMul(x, _k)
        y = Trilu<upper = 0>(_s, p)""",
    "triangle": "_k = Transpose<perm = [0, 2, 1]>(x)  _s = MatMul(x, _k)  y = Trilu(_s, s1)",
    "mean": "_s = ReduceSum(both, v1)  _c = Cast<to = 1>(t)  y = Div(_s, _c)",
    "halved": """_c = Cast<to = 1>(ts)  _h = Div(_c, two)  _r = Ceil(_h)  _e = Cast<to = 7>(_r)
        y = Slice(both, v0, _e, v1)""",
    "least": "_e = Min(ns, ts)  _a = Slice(both, v0, _e, v1)  y = Max(_a, x, two)",
    "clipped_size": "_e = Min(ns, v3)  _c = Cast<to = 1>(_e)  y = Mul(x, _c)",
    "shape": "_s = Shape(both)  y = Cast<to = 1>(_s)",
    "branch": """_c = Greater(t, s0)  y = If(_c) <
        then_branch = a () => (float[] _a) { _a = Relu(x) },
        else_branch = b () => (float[] _b) { _b = Neg(x) }>""",
}


def write(folder, *bodies, inputs=INPUTS, prelude=PRELUDE):
    """A model with an output for each body."""
    own = [re.sub(r"\b(_[a-z]|y)\b", rf"c{n}\1", body) for n, body in enumerate(bodies)]
    outputs = ", ".join(f"float[] c{n}y" for n in range(len(bodies)))
    signature = f"({inputs}) => ({outputs})"
    return onnx_models.write(folder / "m.onnx", signature, "\n".join([prelude, *own]), CONSTANTS)


def source_of(folder, path, sizes=SIZES, **keys):
    return Source(folder, onnx=path, sizes=sizes, point=POINT, **keys)


@pytest.mark.slow
def test_every_operator_agrees_with_onnxruntime_across_the_ranges(tmp_path):
    path = write(tmp_path, *CASES.values())
    run = in_float64(import_onnx(source_of(tmp_path, path), tmp_path))
    session, rng = onnx_session(str(path), 1, optimised=False), np.random.default_rng(0)
    for point in POINTS:
        shapes = ("x", (BATCH, LENGTH, 6)), ("cache", (BATCH, PAST, 6))
        case = {name: rng.standard_normal(at(shape, point), "f") for name, shape in shapes}
        for name, ours, theirs in zip(CASES, run(case), session.run(None, case), strict=True):
            assert ours.shape == theirs.shape, (name, point)
            np.testing.assert_allclose(ours, theirs, atol=1e-5, err_msg=f"{name} at {point}")


def test_a_slice_picks_what_python_does_or_is_undecided():
    rng, decided = np.random.default_rng(0), 0
    ends = [0, 1, -1, 2, -30, 30, LENGTH, -LENGTH, PAST, -PAST, PAST + LENGTH, LENGTH - 1]
    for _ in range(600):
        length = [LENGTH, LENGTH + PAST, 21][rng.integers(3)]
        start, end = (ends[n] for n in rng.integers(len(ends), size=2))
        step = int(rng.choice([1, 1, 2, -1, -3]))
        try:
            found = picked(length, start, end, step)
        except Undecided:
            continue
        decided += 1
        for point in POINTS:
            n, a, b, (first, count) = at((length, start, end, found), point)
            assert range(n)[a:b:step] == range(first, first + count * step, step)
    assert decided > 300


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "_r = Range(s0, t, s1)  _a = Add(_r, s3)  y = Gather(table, _a)",
            r"Gather node .* length is from 1 to 9, or if past is from 0 to 6\.",
        ),
        ("_e = Add(ts, v1)  y = Slice(table, v0, _e)", "Slice node .* length is from 1 to 11"),
        ("y = Gather<axis = 1>(x, s2)", "length is from 3 to 12"),
        ("y = Squeeze(x)", "batch is from 2 to 3"),
        ("_s = Concat<axis = 0>(v_1, v2, v2)  y = Reshape(x, _s)", r"4 to divide 6\*batch\*length"),
        ("_e = Min(ns, v3)  y = Slice(x, v0, _e, v1)", "Slice node .* which of .*length"),
        ("_i = NonZero(x)  y = Cast<to = 1>(_i)", "NonZero node .* the data decide"),
        ("y = MatMul(table, x)", "MatMul node .* 6 to equal length"),
        (CASES["branch"].replace("t, s0", "n, s1"), "If node .* which of length and 1"),
    ],
)
def test_what_changes_within_a_range_is_refused_by_name(body, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare(source_of(tmp_path, write(tmp_path, body)), tmp_path)


MASKINGS = {
    "added": "_m = Unsqueeze(mask, v2)  y = Add(both, _m)",
    "sliced": "y = Slice(mask, v0, ts, v1)",
    "looked up": "_r = Range(s0, t, s1)  y = Gather<axis = 1>(mask, _r)",
}


@pytest.mark.parametrize(
    ("use", "name", "more"),
    [
        *((use, "total", {}) for use in MASKINGS),
        ("added", "past + 1", {}),
        ("added", "past + length", {}),
        ("added", "total", {"total": Symbol("total", 1, 21).size}),
    ],
)
def test_a_mask_is_tied_to_the_cache_and_the_new_tokens(use, name, more, tmp_path):
    path = write(tmp_path, MASKINGS[use], inputs=f'{INPUTS}, float[batch, "{name}"] mask')
    np.savez(sample := tmp_path / "s.npz", mask=np.ones((1, 1 if use == "added" else 4), "f"))
    model, _ = prepare(source_of(tmp_path, path, SIZES | more, sample=sample), tmp_path)
    assert model.ranged[2].shape == (BATCH, LENGTH + PAST)
    assert model.inputs[2].shape == (2, 8) and dict(model.point) == POINT


def test_a_size_that_the_spec_fixes_is_not_tied_and_the_error_has_the_formula(tmp_path):
    path = write(tmp_path, MASKINGS["added"], inputs=f"{INPUTS}, float[batch, total] mask")
    with pytest.raises(InputError, match=r"Write sizes: \{total: length\+past\}"):
        prepare(source_of(tmp_path, path, SIZES | {"total": 8}), tmp_path)


def test_a_size_that_the_spec_leaves_out_stays_as_the_sample_has_it(tmp_path):
    np.savez(sample := tmp_path / "s.npz", cache=np.zeros((1, 0, 6), "f"))
    path, sizes = write(tmp_path, "y = Squeeze(both, v0)"), {"length": LENGTH, "past": PAST}
    model, _ = prepare(source_of(tmp_path, path, sizes, sample=sample), tmp_path)
    assert model.ranged[1].shape == (1, PAST, 6) and model.case(0)[0][1].all()


def test_a_size_that_no_axis_has_alone_is_refused(tmp_path):
    path = write(tmp_path, "y = Relu(x)", inputs="float[even] x", prelude="")
    with pytest.raises(InputError, match="no input has an axis whose length is length"):
        prepare(source_of(tmp_path, path, {"even": 2 * LENGTH}), tmp_path)


def test_an_axis_that_the_file_fixes_takes_a_range_unless_the_graph_needs_it(tmp_path):
    path = write(tmp_path, "y = Relu(x)", inputs="float[21, 6] x", prelude="")
    model, _ = prepare(source_of(tmp_path, path, {}, inputs={"x": (LENGTH, 6)}), tmp_path)
    assert [each.shape for each in model.ranged] == [(LENGTH, 6)] * 2
    path = write(tmp_path, "y = Add(x, table)", inputs="float[21, 6] x", prelude="")
    with pytest.raises(InputError, match=r"Add node .* length to equal 21"):
        prepare(source_of(tmp_path, path, {}, inputs={"x": (LENGTH, 6)}), tmp_path)


def test_an_encoder_has_the_graph_that_it_has_at_fixed_sizes_and_cases_at_any_point(tmp_path):
    path = onnx_models.write_encoder(tmp_path / "m.onnx")
    mask = np.array([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0]])
    np.savez(sample := tmp_path / "s.npz", ids=mask + np.arange(5), mask=mask)
    found = []
    for sizes in ({}, {"batch": BATCH, "length": LENGTH}):
        (folder := tmp_path / str(len(sizes))).mkdir()
        model, outline = prepare(source_of(folder, path, sizes, sample=sample), folder)
        graph = graph_of(folder, Variant(outline.branches[0].layers))
        own = (n for n in graph.nodes.values() if n.kind in (Kind.MATMUL, Kind.ROW, Kind.MAP))
        found.append((model, Counter((n.op, at(n.shape, POINT)) for n in own)))
    (fixed, fixed_nodes), (ranged, ranged_nodes) = found
    assert fixed_nodes == ranged_nodes and fixed.arguments == ranged.arguments
    assert fixed.digest != ranged.digest
    for model, point in zip(models_at(ranged, POINTS), POINTS, strict=True):
        for (ids, mask), (answer,) in map(model.case, range(2)):
            assert answer.shape == (*ids.shape, 16) == (point["batch"], point["length"], 16)
            assert mask[:, 0].all() and ids.max() <= 5 and np.isfinite(answer).all()


@pytest.mark.parametrize(
    "body",
    [
        CASES["positions"],
        """_a = Range(s0, b, s1)  _b = Mul(_a, t)  _c = Unsqueeze(_b, v1)  _d = Range(s0, t, s1)
        _i = Add(_c, _d)  _f = Flatten<axis = 2>(both)  y = Gather(_f, _i)""",
        """_s = Concat<axis = 0>(bs, ns, v1)  _a = Range(s0, b, s1)  _r = Range(p, t, s1)
        _t = Concat<axis = 0>(v1, v2)  _b = Unsqueeze(_a, _t)  _c = Expand(_b, _s)
        _d = Unsqueeze(_r, v1)  _e = Expand(_d, _s)  _i = Concat<axis = -1>(_c, _e)
        y = GatherND(both, _i)""",
    ],
    ids=["positions", "flattened", "pairs"],
)
def test_a_lookup_whose_indices_count_up_is_a_view(body, tmp_path):
    model, _ = prepare(source_of(tmp_path, write(tmp_path, body)), tmp_path)
    nodes = graph_of(tmp_path, Variant()).nodes
    (x, cache), (expected,) = model.case(0)
    values = {"x": x, "cache": cache}
    for name, node in nodes.items():
        given = [values[each] for each in node.inputs]
        if node.kind is Kind.VIEW:
            layout = at(Layout.dense(nodes[node.inputs[0]].shape).after(node.moves), POINT)
            axes = (
                address(runs, np.arange(n))
                for runs, n in zip(layout.axes, layout.shape, strict=True)
            )
            places = sum(np.ix_(*map(np.broadcast_to, axes, layout.shape))) + layout.offset
            values[name] = given[0].ravel()[places]
        elif node.computed:
            assert node.op == "concat"
            values[name] = np.concatenate(given, 1)
        elif node.file:
            values[name] = np.fromfile(node.file, node.dtype)
    np.testing.assert_array_equal(values[name], expected)


def job_of(folder, fork_server, keys):
    (folder / "spec.yaml").write_text(
        f"workload: {{op: graph, {keys}}}\ntarget: {{kind: cpu, threads: 1}}"
    )
    (job,) = read_plan(folder / "spec.yaml", fork_server=fork_server).jobs
    return job


RANGES = "sizes: {batch: {max: 3}, length: {max: 12, typical: 5}, past: {min: 0, max: 9}}"
RELAX = """
from tvm import relax, tirx
from tvm.relax import op as R

def build():
    batch, length, past = (tirx.Var(name, "int64") for name in ("batch", "length", "past"))
    shapes = {"x": length, "cache": past, "bias": past + length}
    x, cache, bias = params = [
        relax.Var(name, relax.TensorType((batch, size, 2, 4), "float32"))
        for name, size in shapes.items()
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        keys = builder.emit(R.add(builder.emit(R.concat([cache, x], 1)), bias))
        seen = builder.emit(R.nn.attention(x, keys, keys, causal_mask="BottomRight"))
        rows = builder.emit(R.reshape(seen, (batch, -1, 8)))
        last = R.strided_slice(rows, [1], [-1], [2**31])
        builder.emit_func_output(builder.emit(last))
    return builder.get()
"""


@pytest.mark.slow
def test_a_relax_model_is_right_across_its_ranges(tmp_path, fork_server):
    (tmp_path / "model.py").write_text(RELAX)
    job = job_of(tmp_path, fork_server, f"relax: 'model.py:build', {RANGES}")
    assert job.decisions.model.ranged[-1].shape == (BATCH, 1, 8)
    check_model(job, POINTS, tmp_path)


@pytest.mark.slow
def test_sizes_are_data_and_settings_in_kernels(tmp_path, fork_server):
    write(tmp_path, *(CASES[name] for name in ("positions", "window", "tail", "mean", "causal")))
    check_model(job_of(tmp_path, fork_server, f"onnx: m.onnx, {RANGES}"), POINTS, tmp_path)
