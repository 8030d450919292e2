"""Call a run of nodes through the export for its weights and sizes, or else through PyTorch."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fusetune.arrays import numpy_dtype
from fusetune.errors import FusetuneError, InputError
from fusetune.pytorch.frozen import Frozen, Signature, as_written
from fusetune.pytorch.options import Notices, Options
from fusetune.pytorch.ranges import Ranges
from fusetune.pytorch.stored import StoredGraph
from fusetune.pytorch.weights import Watch, digest_of

_BFLOAT16 = numpy_dtype("bfloat16")
_MOST_SIZES = 8  # that are tuned one by one, for want of a range
_MOST_EXPORTS = 64  # for all weights and sizes
_MOST_WAITING = 256
_building = threading.RLock()  # PyTorch's exporter changes global state, and timings need quiet


@dataclass
class _Choice:
    """How some weights are served at some sizes."""

    watch: Watch
    kernel: Any = None
    is_settled: bool = False  # whether an export has been sought
    strides: Sequence[tuple[int, ...]] = ()  # of PyTorch's own outputs, if the sizes are fixed


class Part:
    """A run of nodes. Its weights are frozen into an export, so other weights need another.

    The first call's export is made at once. Other weights or sizes get theirs when they come a
    second time, so those that change with every call cost no builds.
    """

    def __init__(
        self,
        run: Any,
        name: str,
        signature: Signature,
        ranges: Ranges | None,
        share: float,
        options: Options,
        notices: Notices,
    ) -> None:
        self._run, self._name, self._signature, self._ranges = run, name, signature, ranges
        self._share, self._options, self._notices = share, options, notices
        self._choices: dict[Hashable, _Choice] = {}
        self._sizes: set[Hashable] = set()
        self._exports = 0

    def prepare(self, inputs: Sequence[Any]) -> None:
        """Find or make the export for the first call's inputs."""
        self._choose(inputs)
        self._choose(inputs)

    def call(self, inputs: Sequence[Any]) -> Sequence[Any]:
        choice = self._choose(inputs)
        if choice.kernel is None:
            return self._run.forward(*inputs)
        tensors = [t.detach() if t.requires_grad else t for t in self._signature.stored(inputs)]
        try:
            results = choice.kernel(*tensors)
        except InputError as error:
            results = self._run.forward(*inputs)  # which has its own error for a bad index
            self._notices.leave(f"a call of {self._name}", str(error))
            return results
        outputs = [*map(as_written, map(_as_tensor, results), self._signature.outputs)]
        for place, strides in enumerate(choice.strides):
            if (output := outputs[place]).stride() != strides:
                outputs[place] = _with_strides(output, strides)
        return outputs

    def _choose(self, inputs: Sequence[Any]) -> _Choice:
        signature, ranges = self._signature, self._ranges
        ranges = ranges if ranges and ranges.hold(inputs) else None
        sizes = signature.fixed(inputs, ranges)
        weights = [inputs[place] for place in signature.weights]
        key = (*map(id, weights),), sizes
        choice = self._choices.get(key)
        if choice is None or not choice.watch.is_unchanged(weights):
            if len(self._choices) > _MOST_WAITING:
                self._choices = {k: c for k, c in [*self._choices.items()] if c.kernel is not None}
            watch = Watch(weights, lambda _: self._choices.pop(key, None))
            choice = self._choices[key] = _Choice(watch)
        elif not choice.is_settled:
            with _building:
                if not choice.is_settled:
                    self._settle(choice, inputs, sizes, ranges)
        return choice

    def _settle(
        self, choice: _Choice, inputs: Sequence[Any], sizes: Hashable, ranges: Ranges | None
    ) -> None:
        if len(self._sizes | {sizes}) > _MOST_SIZES:
            why = f"it has met {_MOST_SIZES} sizes or numbers. The option max_sizes gives a range."
            self._notices.leave(f"further sizes of {self._name}", why)
        elif self._exports == _MOST_EXPORTS:
            why = f"it has made {_MOST_EXPORTS} exports of it."
            self._notices.leave(f"further weights of {self._name}", why)
        else:
            outputs = self._run.forward(*inputs)
            if any(each.isnan().any() for each in outputs):
                why = "they give NaN, so nothing can be checked on them."
                self._notices.leave(f"some inputs of {self._name}", why)
                return
            self._sizes.add(sizes)
            self._exports += 1
            choice.strides = () if ranges else [each.stride() for each in outputs]
            choice.kernel = self._export(inputs, ranges)
        choice.is_settled = True

    def _export(self, inputs: Sequence[Any], ranges: Ranges | None) -> Any:
        """Return the loaded export for these inputs, or None after saying why there is none."""
        signature, tensors = self._signature, self._signature.stored(inputs)
        weights, device = [inputs[place] for place in signature.weights], tensors[0].device.type
        options = keys = self._options.keys_for(device)
        if ranges:
            named = {s.name: {"min": s.least, "max": s.most} for s in ranges.axes.values()}
            keys = options | {"inputs": signature.named_shapes(inputs, ranges), "sizes": named}
        described = (
            *(self._run.code, signature, keys, torch.get_default_dtype()),
            signature.fixed(inputs, ranges),
            [each.dtype for each in tensors],
            [(each.dtype, each.shape) for each in weights],
        )
        stored, digest = StoredGraph(self._options.results, device, described), digest_of(weights)
        if (kernel := stored.find(digest)) is not None:
            return kernel
        from fusetune.pytorch import building

        def build(out: Path, is_tuned: bool) -> None:
            with torch.inference_mode(False):
                module = Frozen(self._run, signature, inputs, ranges)
                examples, results = [each.clone() for each in tensors], self._options.results
                building.build(module, examples, keys, self._share, results, out, is_tuned)

        building.require_valid(options)
        try:
            return stored.make(digest, build)
        except FusetuneError as error:
            what = f"a range of sizes of {self._name}" if ranges else self._name
            self._notices.leave(what, str(error).removeprefix("workload.torch: "))
            if ranges:
                self._ranges = None  # so that each size is tuned alone
            return None


def _as_tensor(result: Any) -> Any:
    """Return an export's result as a tensor, with no copy."""
    if not isinstance(result, np.ndarray):
        return torch.from_dlpack(result)
    if result.dtype == _BFLOAT16:  # which PyTorch doesn't know as one of numpy's types
        return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(result)


def _with_strides(tensor: Any, strides: tuple[int, ...]) -> Any:
    """Give a tensor these strides, by a view if they differ only on axes of length 1."""
    if all(
        n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)
    ):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
