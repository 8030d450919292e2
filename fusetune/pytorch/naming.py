"""Name a run's weights and nodes by their paths in the model, as its decisions are then named.

Layers are numbered from 0 in each run, so that runs which are alike are tuned once.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from fusetune.pytorch.observing import Node

# The words of dynamo's expressions, such as L['self']._modules['fc'], that are no part of a path.
_SYNTAX = ("L", "G", "getattr", "slice", "None", "_modules", "_parameters", "_buffers")


def weight_names(nodes: Sequence[Node]) -> list[str]:
    """Return a dotted name for each of these inputs, which dynamo spells with underscores."""
    paths = (
        re.sub(r"^[LG]_(self(?=_))?|_(modules|parameters|buffers)_", ".", str(n.target))
        for n in nodes
    )
    return [name or "weight" for name in _renumbered(paths)]


def scopes_of(nodes: Sequence[Node]) -> tuple[str, ...]:
    """Return the path of the module that each node belongs to, or "" for the outermost."""
    stacks = ([*(node.meta.get("nn_module_stack") or {}).values()] for node in nodes)
    paths = (stack[-1][0].replace("L['self']", "") if stack else "" for stack in stacks)
    return tuple(_renumbered(paths))


def _renumbered(paths: Iterable[str]) -> list[str]:
    ranks: dict[tuple[str, ...], dict[str, int]] = {}
    names = []
    for path in paths:
        words: list[str] = []
        for word in (w.strip("_") for w in re.findall(r"\w+", path) if w not in _SYNTAX):
            if word.isdigit():
                seen = ranks.setdefault(tuple(words), {})
                word = str(seen.setdefault(word, len(seen)))
            words += [word] if word else []
        names.append(".".join(words))
    return names
