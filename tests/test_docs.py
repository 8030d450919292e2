"""The docs' examples work, and their links lead somewhere."""

import json
import re
import shlex
import shutil
from contextlib import closing

import jsonschema
import pytest
import typer
from ruamel.yaml import YAML

import fusetune
from fusetune.cli import app
from fusetune.runners.workers import ForkServer
from fusetune.spec.plan import read_plan
from fusetune.spec.schema import schema_text
from tests.support.commands import ROOT
from tests.support.stores import Tune, confirmed, gemm, store

PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    """The words after `tune`, of each command in its shell blocks."""
    lines = re.findall(r"(?m)(?:^|&& |uv run )tune (.*?)(?= &&|$)", "".join(blocks(page, "sh")))
    return [shlex.split(line, comments=True) for line in lines]


def test_every_command_parses_and_every_spec_fits_the_schema():
    schema, parsed = json.loads(schema_text()) | {"required": []}, 0
    for page in PAGES:
        for words in commands(page):
            command = typer.main.get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            parsed += bool(command.make_context("tune", words))
        for block in blocks(page, "yaml") if page != "docs/architecture.md" else ():
            parser = YAML(typ="safe")
            parser.allow_duplicate_keys = True  # a block may show several ways to set one
            jsonschema.validate(parser.load(block) or {}, schema)
    assert parsed > 15


def test_links_lead_somewhere():
    for page in (ROOT / name for name in PAGES):
        prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text())
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (page, file, anchor)


def test_the_spec_pages_example_is_valid(tmp_path):
    (tmp_path / "spec.yaml").write_text(blocks("docs/spec.md", "yaml")[0])
    assert len(read_plan(tmp_path / "spec.yaml").jobs) == 2


def test_the_mma_schedule_example_runs(capsys):
    exec(blocks("docs/cuda.md", "python")[0], {})
    assert "mma.sync" in capsys.readouterr().out


@pytest.mark.parametrize("page", ["docs/api.md", "docs/templates.md"])
@pytest.mark.slow
def test_the_library_pages_examples_run(project, page):
    out, err = project.script("page.py", "\n".join(blocks(page, "python")))
    assert "Warning" not in err
    assert "{'tile': 32, 'unroll': 4}" in out or (project.folder / "out/kernel.so").exists()


def test_the_analysis_examples_run(tmp_path, monkeypatch, capsys):
    store(tmp_path / "results", confirmed(2.0), gemm(1024, 1024, 1024))
    monkeypatch.chdir(tmp_path)
    assert all(Tune(capsys)(*words) for words in commands("docs/analysis.md"))
    exec("".join(blocks("docs/results.md", "python")), {})
    assert "cpu" in capsys.readouterr().out


@pytest.mark.slow
def test_the_tutorial_runs(project):
    page = "docs/tutorial.md"
    (project.folder / "linear.yaml").write_text(blocks(page, "yaml")[0].replace("24}", "1}"))
    code = re.sub(r"trials=\d+", "trials=1", "\n".join(blocks(page, "python")))
    *first, best, report = commands(page)
    for words in first:
        project.tune(*words)
    assert "× onnxruntime" in project.script("page.py", code)[0]
    assert "transpose" in project.tune(*best)[0]
    project.tune(*report)


def test_the_api_page_lists_every_public_name():
    table = (ROOT / "docs/api.md").read_text().split("\n## ")[0]
    assert set(fusetune.__all__) <= set(re.findall(r"`(\w+)`", table))


@pytest.mark.slow
def test_the_architecture_pages_operator_is_tuned_exported_and_bundled(project, monkeypatch):
    package = shutil.copytree(ROOT / "fusetune", project.folder / "fusetune")
    (package / "operators/transpose").mkdir()
    (package / "operators/transpose/__init__.py").touch()
    for block in blocks("docs/architecture.md", "(?:python|yaml)"):
        if named := re.match(r"# ([\w/.]+)", block):
            (project.folder / named[1]).write_text(block)
    with (package / "operators/registry.py").open("a") as registry:
        print("from fusetune.operators.transpose import family, workload", file=registry)
        print("WORKLOADS['transpose'] = workload.Transpose", file=registry)
        print("FAMILIES['blocked'] = family.BLOCKED", file=registry)

    monkeypatch.syspath_prepend(project.folder)
    with closing(ForkServer("tests.support.warm")) as copied:  # which imports the copy, once

        def tune(*words):
            call = "tests.support.warm:run", "tune", words, project.folder, project.environment
            status, out, err = copied.call(*call, limit_s=240)
            assert status == 0, err
            return out

        tune("init", "--op", "transpose")
        assert "× numpy" in tune("run", "transpose.yaml", "--trials", "2")
        tune("export", "transpose.yaml", "--out", "out")
        tune("bundle", "pack", "transpose.yaml", "--candidates", "1")
    project.finish(project.start(program=("transpose.pyz",)))
    project.python(
        "import fusetune as ft, numpy as np; x = np.random.rand(512, 256).astype('float32')\n"
        "assert (ft.load('out')(x) == x.T).all()"
    )
