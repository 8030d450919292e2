"""Run dynamo's graph once in PyTorch, and note what each node does.

Dynamo's guards hold the types, devices, strides and gradient mode of every later call to those of
this one, so the notes stay true.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Interpreter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fusetune.arrays import ITEM_BYTES
from fusetune.passes.from_torch.examples import dtype_name
from fusetune.pytorch.operators import PRODUCTS, TAKEN

Node = Any
_OWN_MODULES = ("torch", "_operator", "operator", "builtins", "math")
_NUMBERS = (int, float, bool)


@dataclass
class Note:
    """What one node did."""

    value: Any
    refusal: str | None = None  # why PyTorch must run it, which is empty if that goes unsaid
    shares: Node = None  # the operand whose memory its value lies in
    writes: list[Node] = field(default_factory=list)  # the operands that it changes
    products: int = 0

    @property
    def is_number(self) -> bool:
        return all(isinstance(each, _NUMBERS) for each in _leaves(self.value))

    @property
    def is_light(self) -> bool:
        """Whether it is a view or a size, which PyTorch gives without computing."""
        return not self.writes and (self.shares is not None or self.is_number)


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Lists the ATen operators that are called, and the tensors that they change."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.written: list[Any] = []
        self.reshapes_in_place = self.is_training = self.picks_by_mask = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if name.removesuffix("_") not in TAKEN:
            with self:  # in inference mode, such operators as `linear` arrive whole
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if torch.Tag.inplace_view in op.tags:  # as some operators do to a tensor of their own
            self.reshapes_in_place = True
        else:
            self.names.append(name.removesuffix("_") if op.namespace == "aten" else str(op))
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        for each in op._schema.arguments:
            if each.alias_info and each.alias_info.is_write:
                self.written += _tensors(given.get(each.name))
        learns = given.get("training") and given.get("running_mean") is not None
        self.is_training |= bool(given.get("dropout_p") or learns)
        indices = _tensors(given.get("indices")) if name == "index" else ()
        self.picks_by_mask |= any(each.dtype in (torch.bool, torch.uint8) for each in indices)
        return op(*args, **kwargs)


class Observer(Interpreter):  # type: ignore[misc]
    """Runs a graph, and keeps a note on each node."""

    def __init__(self, graph: Any) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback = False
        self.notes: dict[Node, Note] = {}
        self.reshaper: Node = None  # one that changes an existing tensor's shape or strides

    def run_node(self, node: Node) -> Any:
        if not _is_pytorchs_own(node):
            is_call = node.op.startswith("call")
            note = Note(super().run_node(node), "it has no kernel for that" if is_call else "")
            self.notes[node] = note
            return note.value
        operands = {each: _tensors(self.env[each]) for each in node.all_input_nodes}
        with _Recorder() as calls:
            value = super().run_node(node)

        def holding(tensors: list[Any]) -> list[Node]:
            storages = {*map(_storage, tensors)}
            return [each for each, own in operands.items() if storages & {*map(_storage, own)}]

        made = _tensors(value)
        note = Note(value, writes=holding(calls.written))
        note.products = sum(name in PRODUCTS for name in calls.names)
        note.shares = next(iter(holding(made)), None)
        if node.target in (operator.getitem, getattr) and not calls.names and made:
            whole = self.notes[node.args[0]]  # one of several new tensors has memory of its own
            if whole.shares is None and isinstance(whole.value, tuple | list):
                note.shares = None
        if calls.reshapes_in_place and note.writes:
            self.reshaper = node
        note.refusal = _refusal(note, calls, [t for own in operands.values() for t in own])
        self.notes[node] = note
        return value


def _is_pytorchs_own(node: Node) -> bool:
    """Return whether a node's name says what it computes, as that of a user's function doesn't."""
    if node.op != "call_function":
        return bool(node.op == "call_method")
    module = getattr(node.target, "__module__", None) or "torch"
    is_custom = module.startswith("torch._ops.") and module != "torch._ops.aten"
    has_graphs = isinstance(node.target, torch._ops.HigherOrderOperator)
    return module.partition(".")[0] in _OWN_MODULES and not is_custom and not has_graphs


def _refusal(note: Note, calls: _Recorder, operands: list[Any]) -> str | None:
    made = _tensors(note.value)
    tensors = [*operands, *made]
    if not tensors:  # arithmetic on sizes, or a switch of one of PyTorch's modes
        return None if note.is_number else ""
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return "gradients are needed. For inference, call the model under torch.no_grad()"
    for each in tensors:
        if type(each) not in (torch.Tensor, torch.nn.Parameter):
            return f"it takes no {type(each).__name__}"
        if each.layout != torch.strided or each.is_nested or not each.numel():
            return "it takes no sparse, nested or empty tensor"
        if dtype_name(each) not in ITEM_BYTES:
            return f"it has no kernels for {each.dtype}"
        if each.device.type not in ("cpu", "cuda") or each.device.index:
            return f"it has no kernels for the device {each.device}"
        if each.device != tensors[0].device:
            return "tensors move between devices there"
        if torch.is_autocast_enabled(each.device.type):
            return "autocast is on. Use the options dtype or max_error in its place"
    if calls.is_training:
        return "it runs as in training. Call .eval() on the model"
    if calls.picks_by_mask or "_local_scalar_dense" in calls.names:
        return "its result's size or value must be known to Python"
    if unknown := [name for name in calls.names if name not in TAKEN]:
        return f"it has no kernel for {unknown[0]}"
    is_mixed = note.shares is not None and len({*map(_storage, made)}) > 1
    return "" if is_mixed or not (made or note.writes or note.is_number) else None


def _leaves(value: Any) -> list[Any]:
    return [*value] if isinstance(value, torch.Size) else tree_leaves(value)


def _tensors(value: Any) -> list[Any]:
    return [each for each in _leaves(value) if isinstance(each, torch.Tensor)]


def _storage(tensor: Any) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)
