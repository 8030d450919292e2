"""A run of nodes as a module that holds its weights, and takes and gives contiguous tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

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

    def stored(self, inputs: Sequence[Any]) -> list[Any]:
        return [as_stored(inputs[place], order) for place, order in self.tensors.items()]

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


class Frozen(torch.nn.Module):  # type: ignore[misc]
    """A run with its weights and numbers fixed, except for those that are an axis's length."""

    def __init__(
        self, run: Any, signature: Signature, inputs: Sequence[Any], ranges: Ranges | None
    ) -> None:
        super().__init__()
        self.training, self._run, self._signature = False, run, signature
        self._numbers = {place: inputs[place] for place in signature.numbers}
        self._lengths = ranges.numbers if ranges else {}
        self._paths = {
            place: self._hold(n, inputs[place]) for place, n in signature.weights.items()
        }

    def _hold(self, name: str, weight: Any) -> str:
        """Keep a weight in nested modules, so that the exporter gives it this dotted name."""
        *parents, last = name.split(".")
        holder, path = self, []
        for word in parents:
            while hasattr(holder, word) and word not in holder._modules:
                word += "_"
            if word not in holder._modules:
                holder.add_module(word, torch.nn.Module().eval())
            holder = holder._modules[word]
            path.append(word)
        while hasattr(holder, last):
            last += "_"
        holder.register_buffer(last, weight.detach())
        return ".".join([*path, last])

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        given = self._numbers | {place: self.get_buffer(p) for place, p in self._paths.items()}
        for (place, order), tensor in zip(self._signature.tensors.items(), tensors, strict=True):
            given[place] = as_written(tensor, order)
        given |= {place: given[n].shape[axis] for place, (n, axis) in self._lengths.items()}
        outputs = self._run(*(given[place] for place in sorted(given)))
        return tuple(map(as_stored, outputs, self._signature.outputs))
