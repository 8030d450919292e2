"""The project's own rules: which way imports point, and that the docs' examples work."""

import ast
import re

import pytest

from fusetune.spec.plan import read_plan
from tests.support.commands import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_imports_follow_the_table_in_the_architecture_page():
    table = (ROOT / "docs/architecture.md").read_text().split("## Layout")[1].split("## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    layer = {name: n for n, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    for path in (ROOT / "fusetune").rglob("*.py"):
        own = path.relative_to(ROOT / "fusetune").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if own != "__init__" else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fusetune"):
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert max(layer[name] for name in used) <= layer[own], (path, node.module)


def test_the_spec_pages_example_is_valid(tmp_path):
    (tmp_path / "spec.yaml").write_text(blocks("docs/spec.md", "yaml")[0])
    assert len(read_plan(tmp_path / "spec.yaml").jobs) == 2


def test_the_mma_schedule_example_runs(capsys):
    exec(blocks("docs/cuda.md", "python")[0], {})
    assert "mma.sync" in capsys.readouterr().out


@pytest.mark.parametrize("page", ["docs/library.md", "docs/templates.md"])
def test_the_library_pages_examples_run(project, page):
    (project.folder / "page.py").write_text("\n".join(blocks(page, "python")))
    out, err = project.finish(project.start(program=("page.py",)))
    assert "Warning" not in err
    assert "{'tile': 32, 'unroll': 4}" in out or (project.folder / "out/kernel.so").exists()
