"""`ft.run`: a spec from Python."""

import json
import textwrap

import pytest

import fusetune as ft

SPEC = {
    "workload": {"op": "gemm", "m": 24, "n": 40, "k": 32},
    "target": {"kind": "cpu", "threads": 1},
}


@pytest.mark.slow
def test_a_dict_a_file_and_the_command_share_one_search_and_it_exports(project):
    project.write(json.dumps(SPEC))
    code = f"""
        import os, numpy as np, fusetune as ft
        first = ft.run({SPEC}, trials=2)
        run = ft.run("spec.yaml", trials=3)
        assert run.trials[:2] == first.trials and len(run.trials) == 3
        assert run.winners == [run.best] and run.best.confirmed and run.best.speedup > 0
        assert run.best.config in [trial.config for trial in run.trials]
        assert list(run.to_frame().workload) == [run.best.workload] * 3
        assert run.study.best_params == run.best.config and len(run.study.trials) == 3
        os.chdir("scratch")
        run.export("out")
        a, b = np.ones((24, 32), "float32"), np.ones((32, 40), "float32")
        assert (ft.load("out")(a, b) == 32).all()
        print(run)
    """
    assert "× numpy" in project.script("mine.py", textwrap.dedent(code))[0]
    assert project.json("run", "spec.yaml", "--trials", "3")[0]["trials"] == 3
    assert len(project.results()) == 3


@pytest.mark.slow
def test_a_notebook_shows_progress_and_each_shape_has_a_winner(project):
    cell = f"""
        import fusetune as ft
        spec = {SPEC}
        spec["workload"]["m"] = [4, 8]
        spec["search"] = {{"sampler": "Random", "transfer": False}}
        run = ft.run(spec, trials=1, results="elsewhere", target="CPU")
        assert [each.workload[:8] for each in run.winners] == ["gemm m=4", "gemm m=8"]
        assert run.results.name == "elsewhere"
        run
    """
    code = f"""
        from IPython.core.interactiveshell import InteractiveShell
        InteractiveShell().run_cell({textwrap.dedent(cell)!r}).raise_error()
    """
    out, err = project.script("kernel.py", textwrap.dedent(code), IPYTHONDIR=str(project.scratch))
    assert out.count("winner") == 2
    assert "trial 1/1" in err


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("missing.yaml", {}, "missing.yaml"),
        (7, {}, "a path or a dict"),
        ({}, {}, "workload"),
        (SPEC | {"serch": {}}, {}, "Did you mean 'search'"),
        (SPEC, {"trials": 0}, "trials"),
        (SPEC, {"trials": 2, "more_trials": 2}, "Give one"),
        (SPEC, {"target": "gpu"}, "Did you mean 'cuda'"),
        (SPEC, {"results": 3}, "folder's path"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(
    spec, options, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        ft.run(spec, **options)
    assert not [*tmp_path.iterdir()]
