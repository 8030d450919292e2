"""Find the inputs of dynamo's graph that are weights, name them, and notice when they change."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch

from fusetune.passes.from_torch.examples import as_array
from fusetune.pytorch.observing import Node

_PROBE_BYTES = 32
_version, _address = attrgetter("_version"), torch.Tensor.data_ptr


def is_weight(node: Node, value: Any) -> bool:
    """Return whether a node is a constant, or a module's parameter, buffer or other tensor."""
    is_static = "_dynamo_static_input_type" in (node.meta.get("tensor_dict") or {})
    if node.op == "placeholder":
        return is_static or isinstance(value, torch.nn.Parameter)
    return node.op == "get_attr" and isinstance(value, torch.Tensor)


def weight_names(nodes: Sequence[Node]) -> list[str]:
    """Name weights by their paths in the model, after which its decisions are named.

    Layers are numbered from 0 in each run of nodes, so that runs which are alike are tuned once.
    """
    ranks: dict[tuple[str, ...], dict[str, int]] = {}
    names: list[str] = []
    for node in nodes:
        path = re.sub(r"_(modules|parameters|buffers)_", ".", str(node.target))
        words: list[str] = []
        for word in re.sub(r"^[LG]_", "", path).split("."):
            word = re.sub(r"\W", "_", word).strip("_") or "value"
            if word.isdigit():
                seen = ranks.setdefault(tuple(words), {})
                word = str(seen.setdefault(word, len(seen)))
            words.append(word)
        name = ".".join(words)
        while name in names:
            name += "_"
        names.append(name)
    return names


def digest_of(weights: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for each in weights:
        digest.update(as_array(each).reshape(-1).view("uint8").data)
    return digest.hexdigest()[:16]


def identity_of(weights: Sequence[Any]) -> Hashable:
    """Return what tells these tensors from others, for as long as they are kept alive."""
    return (*map(id, weights), *map(_address, weights))


class Watch:
    """Tells whether weights still have the values that they had when it was made.

    PyTorch counts the writes to a tensor, but not those through `.data` or numpy. Most of those
    change a whole tensor, so a few bytes at its start, middle and end are compared as well.
    """

    def __init__(self, weights: Sequence[Any]) -> None:
        self._weights = weights
        self._memory = [each.detach() for each in weights]  # so that no address is used again
        self._probes = [probe for each in self._memory for probe in _probes(each)]
        self._state = self._read()

    def _read(self) -> tuple[list[int], bytes]:
        return [*map(_version, self._weights)], b"".join(self._probes)

    def is_unchanged(self) -> bool:
        return self._read() == self._state


def _probes(tensor: Any) -> list[memoryview]:
    dense = tensor.permute(tensor.dim_order())
    if not (dense.is_cpu and dense.is_contiguous()):
        return []
    content = as_array(dense).reshape(-1).view("uint8").data
    starts = (0, len(content) // 2, max(len(content) - _PROBE_BYTES, 0))
    return [content[start : start + _PROBE_BYTES] for start in starts]
