"""A user's own TVM schedule: from a script, a notebook and a spec."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import fusetune as ft
from fusetune.spec.plan import read_plan
from fusetune.tuning.custom.fingerprint import fingerprint
from tests.support.commands import ROOT
from tests.support.templates import AXPY, CALL, SPEC, write_spec


@pytest.mark.slow
def test_a_notebook_gets_isolation_checking_the_store_and_an_export(project):
    cells = [AXPY, 'run = ft.tune(axpy, trials=100, results="results")', 'run.export("out")']
    project.python(
        "from IPython import InteractiveShell\n"
        f"for cell in {cells!r}:\n"
        "    InteractiveShell.instance().run_cell(cell).raise_error()",
        IPYTHONDIR=str(project.scratch),
    )
    outcomes = {(json.loads(r.config)["fault"], r.status) for r in project.results().itertuples()}
    assert outcomes == {
        ("none", "ok"),
        ("wrong", "wrong"),
        ("crash", "build_error"),
        ("decline", "build_error"),
    }
    project.python(CALL)


@pytest.mark.slow
def test_a_spec_names_it_and_only_a_change_of_code_starts_afresh(project):
    write_spec(project)
    (report,) = project.json("check", "spec.yaml")
    assert report["knobs"] == {"custom": {"fault": ["none", "wrong"], "width": [32, 96]}}
    assert report["workload"] == "axpy x=float32[1001] y=float32[1001] s=int8[1001]"
    project.tune("run", "spec.yaml", "--trials", "3")
    source = project.folder / "kernels/axpy.py"
    source.write_text("# A comment.\n" + source.read_text().replace("[32, 96]", "[32, 96, 64]"))
    assert "resuming after 3 trials" in project.tune("run", "spec.yaml")[1]
    assert len(project.results()) == 6
    project.tune("export", "spec.yaml", "--out", "out")
    project.python(CALL)
    source.write_text(source.read_text().replace("1001, 3.0", "1001, 4.0"))
    assert (
        "no correct candidate" in project.tune("export", "spec.yaml", "--out", "out", status=1)[1]
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (SPEC.replace("axpy.py", "other.py"), "spec.yaml:1: workload.template names"),
        (SPEC.replace(":axpy", ":axby"), "Did you mean 'axpy'?"),
        (SPEC.replace(":axpy", ""), "Give a file and a name"),
        (SPEC.replace("{fault", "{faults"), "spec.yaml:2: 'faults' is not a knob"),
        (SPEC + "target: cuda", "spec.yaml:3: the template is written for cpu"),
        (SPEC.replace("[none, wrong]", "decline"), "each of 2 configs. The commonest cause: sch"),
    ],
)
def test_a_bad_spec_names_its_cause(tmp_path, project, spec, message):
    write_spec(project)
    project.write(spec)
    with pytest.raises(ValueError, match=re.escape(message)):
        read_plan(tmp_path / "spec.yaml")


def gather(config):
    from tvm import te

    values, at = te.placeholder((9,), "float64", name="values"), te.placeholder((5,), "int64", "at")
    return te.create_prim_func([values, at, te.compute((5,), lambda i: values[at[i]], name="out")])


GATHER = ft.Template(
    "gather",
    ft.Space({"family": ["only"]}),
    gather,
    lambda values, at: values[at],
    inputs=lambda rng: (rng.random(9), rng.integers(9, size=5)),
)


@pytest.mark.slow
def test_inputs_of_ones_own_and_no_results_folder(tmp_path):
    run = ft.tune(GATHER, target={"threads": 1}, runner={"timeout": "20s"})
    run.export(tmp_path)
    values, at = np.arange(9.0), np.array([8, 0, 3, 3, 1])
    assert list(ft.load(tmp_path)(values, at=at)) == [8, 0, 3, 3, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": None}, "at is int64 and may hold indices"),
        ({"reference": lambda values, at: values}, "must return out (5,), and it returned"),
        ({"reference": lambda values, at: values[at + 9]}, "reference raised IndexError"),
        ({"reference": lambda values, at: np.nan * at}, "holds NaN"),
        ({"reference": lambda values, at, out: out, "inputs": None}, "leaves no output"),
    ],
)
@pytest.mark.slow
def test_a_bad_reference_is_no_configs_fault(change, message, tmp_path):
    with pytest.raises(ValueError, match=re.escape(message)):
        ft.tune(replace(GATHER, **change), results=tmp_path)
    assert ft.load_results(tmp_path).empty


def test_a_fingerprint_follows_helpers_and_data_but_not_comments(tmp_path):
    def of(source):
        path = tmp_path / f"{len([*tmp_path.iterdir()])}.py"
        path.write_text(source)
        exec(compile(source, path, "exec"), names := {})
        return fingerprint(names["main"])

    source = (
        "SIZES = {'n': 4}\ndef helper(): return SIZES['n']\ndef main(x=1): return helper() + x\n"
    )
    assert of(source) == of(f"# Why.\nunused = 1\n{source}".replace("+ x", "+x  # So."))
    edits = [("4", "5"), ("return S", "return -S"), ("x=1", "x=2"), ("+ x", "- x")]
    assert len({of(source), *(of(source.replace(*edit)) for edit in edits)}) == 5


@pytest.mark.parametrize("example", ["softmax", "c_defines", "optuna_study"])
@pytest.mark.slow
def test_the_examples_run(project, example):
    shutil.copytree(ROOT / "examples", project.folder, dirs_exist_ok=True)
    for path in project.folder.glob(f"{example}.*"):
        path.write_text(re.sub(r"(trials[=:] ?)\d+", r"\g<1>3", path.read_text()))
    out, _ = project.script(f"{example}.py")
    assert re.search(r"best \d.* ms with", out)
    assert "failed" not in out.replace("0 failed", "")
    if example == "softmax":  # the spec takes up where the script left off
        assert "resuming after 3 trials" in project.tune("run", "softmax.yaml")[1]
