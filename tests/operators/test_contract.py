"""Every registered operator takes every route, side by side in one spec."""

import json
import re
from dataclasses import asdict, replace

import numpy as np
import pytest
from ruamel.yaml import YAML

import fusetune as ft
from fusetune.arrays import mismatch, numpy_dtype
from fusetune.errors import InputError
from fusetune.operators.registry import WORKLOADS, workload_named
from fusetune.spec.document import read_document
from fusetune.spec.plan import read_plan
from tests.support.commands import Project
from tests.support.servers import Servers

# For each operator: a small workload, a change to a size, and a change that makes it impossible.
CASES = {
    "gemm": (
        {"m": 9, "n": 33, "k": 17, "b_constant": True, "a_transposed": True}
        | {"epilogue": ["scale", "bias", "gelu_tanh", "residual"], "scale": 0.5},
        {"m": 18},
        {"out_dtype": "int32"},
    ),
    "conv2d": (
        {"height": 9, "width": 7, "in_channels": 6, "out_channels": 19, "kernel": [3, 2]}
        | {"stride": 2, "padding": [1, 0, 0, 1], "epilogue": ["bias", "residual", "relu"]},
        {"height": 18},
        {"groups": 4},
    ),
    "attention": (
        {"heads": 4, "kv_heads": 2, "length": 5, "kv_length": 19, "head_size": 24}
        | {"causal": "bottom_right", "mask": ["query", "key"], "scale": 0.25},
        {"length": 10},
        {"kv_heads": 3},
    ),
    "elementwise": ({"fn": "add", "n": 1001}, {"n": 2002}, {"n": 0}),
}
ENTRIES = [{"name": op, "op": op, **keys} for op, (keys, _, _) in CASES.items()]
SPEC = {"workload": ENTRIES, "target": {"kind": "cpu", "threads": 1}}
each_operator = pytest.mark.parametrize("op", WORKLOADS)


def jobs_of(**changes):
    return read_plan(read_document(SPEC | changes), needs_device=False).jobs


def wrong_outputs(folder, jobs):
    """Call each entry of an export, with its weight unbound and bound, on arrays of a new seed."""
    layer, found = ft.load(folder), []
    for job in jobs:
        workload, kernel = job.setup.workload, layer[job.names[0]]
        arrays, (expected,) = workload.case(5)
        pairs = zip(workload.inputs, arrays, strict=True)
        given = {each.name: array.view(numpy_dtype(each.dtype)) for each, array in pairs}
        scope = {"kernel": kernel, **given}
        exec(workload.usage().format(kernel="kernel"), scope)
        (output,) = workload.outputs
        allowed = workload.allowed_error(output, expected, job.setup.target, False)
        results = scope[output.name], kernel(**given), layer(*given.values())
        found += [mismatch(each, expected, *allowed) for each in results]
    return [*filter(None, found)]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("layer"))
    project.write(json.dumps(SPEC | {"search": {"total_trials": len(ENTRIES)}}))
    return project, project.json("run", "spec.yaml")


@each_operator
def test_a_workload_comes_back_from_its_name_its_fields_and_its_keys(op):
    keys, larger, _ = CASES[op]
    ((size, value),) = larger.items()
    first, second = jobs_of(workload={"op": op, **keys, size: [keys[size], value]})
    workload = first.setup.workload
    assert workload.slug != second.setup.workload.slug
    assert workload_named(workload.name) == workload
    assert WORKLOADS[op].from_json(json.loads(json.dumps(asdict(workload)))) == workload


@each_operator
def test_an_impossible_shape_is_refused_on_its_line(op, tmp_path):
    keys, _, impossible = CASES[op]
    spec = json.dumps(SPEC | {"workload": [*ENTRIES, {"op": op, **keys, **impossible}]}, indent=1)
    (tmp_path / "s.json").write_text(spec)
    line = spec.count("\n", 0, spec.rindex(f'"{min(impossible)}"')) + 1
    with pytest.raises(InputError, match=rf"s\.json:{line}: "):
        read_plan(tmp_path / "s.json")


def test_each_is_checked_timed_beside_a_baseline_and_exported(tuned):
    project, summaries = tuned
    assert [each["names"] for each in summaries] == [[op] for op in CASES]
    for each in summaries:
        assert (each["trials"], each["failures"]) == (1, {})
        assert each["best"]["confirmed"] and each["baseline"]["time_ms"], each
    out, _ = project.tune("export", "spec.yaml", "--out", "out")
    assert all(f"kernel['{op}']" in out for op in CASES)
    assert not wrong_outputs(project.folder / "out", jobs_of())


def test_results_have_its_sizes_and_serve_a_shape_that_was_never_timed(tuned):
    project, _ = tuned
    frame, results = project.results(), project.folder / "results"
    others = jobs_of(workload=[each | CASES[each["op"]][1] for each in ENTRIES])
    model = ft.CostModel.fit(results)
    for job, other in zip(jobs_of(), others, strict=True):
        keys, larger, _ = CASES[job.names[0]]
        rows = frame[frame.workload == job.identity.workload]
        assert [*rows[min(larger)]] == [keys[min(larger)]]
        nearest = ft.best(results, workload=other.identity.workload)
        assert (nearest.workload, nearest.exact) == (job.identity.workload, False)
        row = {"workload": other.identity.workload, "device": other.identity.device}
        assert 0 < model.predict([row | {"config": other.space.default}])[0] < np.inf
    assert all(each["configs"] for each in project.json("predict", "spec.yaml"))


def test_the_report_gives_a_spec_that_reproduces_each_winner(tuned):
    project, summaries = tuned
    project.tune("report")
    page = (project.folder / "report.html").read_text()
    found = {}
    for text in re.findall(r"(?s)\n(workload: \{op: .*?)\nEND", page):
        (job,) = read_plan(read_document(YAML(typ="safe").load(text))).jobs
        found[job.identity.workload] = json.loads(json.dumps(job.space.default))
    assert found == {each["workload"]: each["best"]["config"] for each in summaries}


@pytest.mark.slow
@pytest.mark.parametrize("make", ["ours", "stock"])
def test_each_passes_its_check_on_a_server(fork_server, tmp_path, make):
    with Servers(tmp_path) as servers:
        remote = getattr(servers, make)().remote()
        for job in jobs_of():
            with replace(job, remote=remote).runner(fork_server) as runner:
                assert runner.measure(runner.build(job.space.default).result()).error is None


@pytest.mark.slow
def test_one_bundle_measures_them_all_with_no_tvm(project, bare_python):
    project.write(json.dumps(SPEC))
    project.tune("bundle", "pack", "spec.yaml", "--candidates", "1")
    project.finish(
        project.start("spec.pyz", python=bare_python, program=(), PYTHONPATH="", PATH="")
    )
    project.tune("bundle", "import", "spec-results")
    rows = project.results()
    assert [*rows.workload] == [job.identity.workload for job in jobs_of()]
    assert set(rows.status) == {"ok"}
