"""`torch.compile(model, backend="fusetune")`: replace what we can of each graph with exports."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusetune.devices.requirements import require_torch
from fusetune.errors import InputError
from fusetune.formatting import counted
from fusetune.pytorch import cutting
from fusetune.pytorch.frozen import Signature, order_of
from fusetune.pytorch.naming import scopes_of, weight_names
from fusetune.pytorch.observing import Node, Note, Observer
from fusetune.pytorch.options import Notices, Options, read_options
from fusetune.pytorch.part import Part
from fusetune.pytorch.ranges import bounded_symbols, find_ranges, varies
from fusetune.pytorch.weights import is_weight

_NAMES_SHOWN = 4


def backend(
    graph: Any,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Return the function that dynamo calls in place of a graph that it captured."""
    require_torch()
    if mode:
        raise InputError(f"fusetune has no mode '{mode}'. Give options={{'time_budget': SECONDS}}.")
    return _Compiled(graph, read_options(options or {})).call


class _Compiled:
    """A graph of dynamo's. PyTorch runs its first call, whose values are the samples to tune on."""

    def __init__(self, whole: Any, options: Options) -> None:
        cutting.drop_idle_nodes(whole.graph)
        self._constants = cutting.hoist_constants(whole.graph)
        self._whole, self._options, self._notices = whole, options, Notices()
        self._function: Callable[..., Any] | None = None
        self._lock = threading.Lock()

    def call(self, *inputs: Any) -> Any:
        if self._function is None:
            with self._lock:
                if self._function is None:
                    observer = Observer(self._whole)
                    outputs = observer.run(*inputs)
                    self._function = self._with_parts(observer).forward
                    return outputs
        return self._function(*inputs)

    def _with_parts(self, observer: Observer) -> Any:
        notes, left = observer.notes, dict[str, list[Node]]()
        if observer.reshaper:
            why = f"{_name(observer.reshaper)} changes a tensor's shape in place."
            self._notices.leave("a whole graph", why)
            return self._whole
        for node in self._constants:
            notes[node].refusal = ""
        cuts = [*cutting.find_cuts(notes, lambda node, why: left.setdefault(why, []).append(node))]
        for why, nodes in left.items():
            self._notices.leave(_listed(nodes), f"{why}.")
        written = {cutting.owner(each, notes) for note in notes.values() for each in note.writes}
        bounds, calls = bounded_symbols(self._whole.graph, self._options), []
        for cut in cuts:
            signature = self._signature(cut, notes, written)
            if not signature.tensors:
                self._notices.leave(_listed(cut.nodes), "no input reaches there.")
                continue
            name, ranges = _listed(cut.nodes), find_ranges(cut.inputs, bounds)
            if varies(cut.inputs) and not ranges:
                self._notices.leave(
                    "each new size's first call",
                    "sizes vary with no known bound, so each is tuned when it comes again. For "
                    "one export, give the option max_sizes, or a max to mark_dynamic.",
                )
            share = (cut.products + 1) / sum(each.products + 1 for each in cuts)
            run = cutting.as_module(cut)
            part = Part(run, name, signature, ranges, share, self._options, self._notices)
            if ranges or not varies(cut.inputs):
                part.prepare([notes[each].value for each in cut.inputs])
            calls.append((cut, _as_function(part)))
        return cutting.with_calls(self._whole, calls, notes) if calls else self._whole

    def _signature(
        self, cut: cutting.Cut, notes: Mapping[Node, Note], written: set[Node]
    ) -> Signature:
        values = [notes[each].value for each in cut.inputs]
        weights = {
            place: node
            for place, node in enumerate(cut.inputs)
            if is_weight(node, values[place]) and node not in written and not varies([node])
        }
        if uncounted := [place for place in weights if values[place].is_inference()]:
            self._notices.leave(
                "the keeping of some weights",
                "they were made in inference mode, so a change to them can't be seen. They are "
                "passed on every call, which is slower. Make the model outside that mode.",
            )
            weights = {place: node for place, node in weights.items() if place not in uncounted}
        numbers = tuple(place for place, node in enumerate(cut.inputs) if notes[node].is_number)
        return Signature(
            dict(zip(weights, weight_names([*weights.values()]), strict=True)),
            {n: order_of(v) for n, v in enumerate(values) if n not in weights and n not in numbers},
            numbers,
            tuple(order_of(notes[each].value) for each in cut.outputs),
            scopes_of(cut.nodes),
        )


def _as_function(part: Part) -> Callable[..., Any]:
    def fusetune_part(*inputs: Any) -> Any:  # a graph's node can call only a named function
        return part.call(inputs)

    return fusetune_part


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _listed(nodes: Sequence[Node]) -> str:
    names = [*dict.fromkeys(map(_name, nodes))]
    shown = ", ".join([*names[:_NAMES_SHOWN], *["…"] * (len(names) > _NAMES_SHOWN)])
    return f"{counted(len(nodes), 'operation')} ({shown})"
