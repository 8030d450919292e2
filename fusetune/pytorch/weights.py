"""Find the inputs of dynamo's graph that are weights, and notice when they change."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Sequence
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


def digest_of(weights: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for each in weights:
        digest.update(as_array(each).reshape(-1).view("uint8").data)
    return digest.hexdigest()[:16]


class Watch:
    """Tells whether weights still have the values that they had when it was made.

    PyTorch counts the writes to a tensor, but not those through `.data` or numpy. Most of those
    change a whole tensor, so a few bytes at its start, middle and end are compared as well.
    """

    def __init__(self, weights: Sequence[Any], forget: Callable[[Any], object]) -> None:
        """`forget` is called once any of the weights is gone, before its `id` is used again."""
        self._references = [weakref.ref(each, forget) for each in weights]
        self._memory = [each.detach() for each in weights]  # so that no address is used again
        self._probes = [probe for each in self._memory for probe in _probes(each)]
        self._marks, self._bytes = _marks(weights), b"".join(self._probes)

    def is_unchanged(self, weights: Sequence[Any]) -> bool:
        return _marks(weights) == self._marks and b"".join(self._probes) == self._bytes


def _marks(weights: Sequence[Any]) -> list[int]:
    return [*map(_address, weights), *map(_version, weights)]


def _probes(tensor: Any) -> list[memoryview]:
    dense = tensor.permute(tensor.dim_order())
    if not (dense.is_cpu and dense.is_contiguous()):
        return []
    content = as_array(dense).reshape(-1).view("uint8").data
    starts = (0, len(content) // 2, max(len(content) - _PROBE_BYTES, 0))
    return [content[start : start + _PROBE_BYTES] for start in starts]
