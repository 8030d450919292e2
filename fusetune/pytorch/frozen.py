"""A run of nodes as a module that holds its weights, and takes and gives contiguous tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fusetune.pytorch.fused_layers import SPELLED_OUT
from fusetune.pytorch.ranges import Ranges

Order = tuple[int, ...] | None


def order_of(tensor: Any) -> Order:
    """Return a tensor's axes in the order of its memory, or None if that is their own order."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return None
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis)))


def as_stored(tensor: Any, order: Order) -> Any:
    """Return a tensor with its axes in this order. Only one that has gaps or repeats is copied."""
    return (tensor if order is None else tensor.permute(order)).contiguous()


def as_written(tensor: Any, order: Order) -> Any:
    """Undo `as_stored`, with a view."""
    return tensor if order is None else tensor.permute([*map(order.index, range(len(order)))])


@dataclass(frozen=True)
class Signature:
    """What each of a run's inputs is, by its place, and how its tensors lie in memory."""

    weights: Mapping[int, str]  # with their names
    tensors: Mapping[int, Order]
    numbers: tuple[int, ...]
    outputs: tuple[Order, ...]
    scopes: tuple[str, ...]  # the module of each node

    def stored(self, inputs: Sequence[Any]) -> list[Any]:
        return [as_stored(inputs[place], order) for place, order in self.tensors.items()]

    def fixed(self, inputs: Sequence[Any], ranges: Ranges | None) -> tuple[Any, ...]:
        """Return the numbers and the sizes that an export for these inputs would hold fixed."""
        if not ranges:
            return *(repr(inputs[n]) for n in self.numbers), *(
                inputs[n].shape for n in self.tensors
            )
        lengths = (((n, a), size) for n in self.tensors for a, size in enumerate(inputs[n].shape))
        return (
            *(repr(inputs[n]) for n in self.numbers if n not in ranges.numbers),
            *(None if axis in ranges.axes else size for axis, size in lengths),
        )

    def named_shapes(self, inputs: Sequence[Any], ranges: Ranges) -> dict[str, list[int | str]]:
        """Return a spec's `inputs`, with a name for each axis that varies."""
        return {
            f"input{number}": [
                ranges.axes[place, a].name if (place, a) in ranges.axes else inputs[place].shape[a]
                for a in order or range(inputs[place].ndim)
            ]
            for number, (place, order) in enumerate(self.tensors.items())
            if inputs[place].ndim
        }


class _Scope(torch.nn.Module):  # type: ignore[misc]
    """Stands for one of the model's modules. The exporter gives its name to what it runs."""

    def __init__(self) -> None:
        super().__init__()
        self.training = False

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class Frozen(torch.nn.Module):  # type: ignore[misc]
    """A run with its weights and numbers fixed, except for those that are an axis's length."""

    def __init__(
        self, run: Any, signature: Signature, inputs: Sequence[Any], ranges: Ranges | None
    ) -> None:
        super().__init__()
        self.training, self._signature = False, signature
        self._numbers = {place: inputs[place] for place in signature.numbers}
        self._lengths = ranges.numbers if ranges else {}
        computing = (node for node in run.graph.nodes if node.op.startswith("call"))
        paths = dict(zip(computing, signature.scopes, strict=True))
        self._scopes = {
            node.name: self._nested(path.split(".")) for node, path in paths.items() if path
        }
        self._weights = {n: self._hold(name, inputs[n]) for n, name in signature.weights.items()}
        self._interpreter = partial(_InScopes, run)

    def _nested(self, words: Sequence[str]) -> list[str]:
        """Add the modules along a path, and return the path with the names that were free."""
        holder, path = self, []
        for word in words:
            while hasattr(holder, word) and word not in holder._modules:
                word += "_"
            if word not in holder._modules:
                holder.add_module(word, _Scope())
            holder = holder._modules[word]
            path.append(word)
        return path

    def _hold(self, name: str, weight: Any) -> str:
        *parents, last = name.split(".")
        holder = self.get_submodule(".".join(path := self._nested(parents)))
        while hasattr(holder, last):
            last += "_"
        holder.register_buffer(last, weight.detach())
        return ".".join([*path, last])

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        given = self._numbers | {place: self.get_buffer(p) for place, p in self._weights.items()}
        for (place, order), tensor in zip(self._signature.tensors.items(), tensors, strict=True):
            given[place] = as_written(tensor, order)
        given |= {place: given[n].shape[axis] for place, (n, axis) in self._lengths.items()}
        scopes = {name: self.get_submodule(".".join(path)) for name, path in self._scopes.items()}
        outputs = self._interpreter(scopes).run(*(given[place] for place in sorted(given)))
        return tuple(map(as_stored, outputs, self._signature.outputs))


class _InScopes(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs each of a graph's nodes within its module."""

    def __init__(self, run: Any, scopes: Mapping[str, _Scope]) -> None:
        super().__init__(run)
        self._scopes, self.extra_traceback = scopes, False

    def run_node(self, node: Any) -> Any:
        compute = partial(super().run_node, node)
        return self._scopes[node.name](compute) if node.name in self._scopes else compute()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        # The export is still held to the answers of PyTorch's own operators.
        if torch.compiler.is_exporting():
            target = SPELLED_OUT.get(target, target)
        return target(*args, **kwargs)
