"""Which way imports point."""

import ast
import re

from tests.support.commands import ROOT


def imports(path):
    """The names of the package's own modules that it imports, or takes names from."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, path
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name for name in names if name.startswith("fusetune."))


def test_imports_follow_the_table_in_the_architecture_page():
    table = (ROOT / "docs/architecture.md").read_text().split("## Layout")[1].split("## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    layer = {name: n for n, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    used = set()
    for path in (ROOT / "fusetune").rglob("*.py"):
        own = path.relative_to(ROOT / "fusetune").parts[0].removesuffix(".py")
        for name in imports(path) if own != "__init__" else ():
            other = name.split(".")[1]
            assert layer[other] <= layer[own], (path, name)
            used.add((own, other))
    assert not [(a, b) for a, b in used if a != b and (b, a) in used]
