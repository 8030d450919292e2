"""A PyTorch module with its example inputs, as a function of named tensors."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fusetune.arrays import ITEM_BYTES, Array, numpy_dtype
from fusetune.errors import InputError, summary_of

Tensors = dict[str, Any]


@dataclass(frozen=True)
class Example:
    """A module, and the arguments of one call. Each is a tensor or None."""

    module: Any
    positional: Tensors
    keywords: Tensors

    @property
    def inputs(self) -> Tensors:
        given = self.positional | self.keywords
        return {name: each.detach() for name, each in given.items() if each is not None}

    def call(self, inputs: Mapping[str, Any]) -> Tensors:
        """Call the module, and name its outputs.

        Each tensor takes the place of the example's input, or the parameter, of its name.
        """
        positional = tuple(map(inputs.get, self.positional))
        keywords = {name: inputs.get(name) for name in self.keywords}
        if weights := {n: t for n, t in inputs.items() if n not in self.positional | keywords}:
            result = torch.func.functional_call(self.module, weights, positional, keywords)
        else:
            result = self.module(*positional, **keywords)
        return _named_outputs(result, inputs)

    def answers(self, inputs: Mapping[str, Any]) -> Tensors:
        """Return the module's own outputs. Raise if it fails, or changes an input or a buffer."""
        copies = {name: each.clone() for name, each in inputs.items()}
        watched = copies | dict(self.module.named_buffers())
        versions = {name: t._version for name, t in watched.items() if not t.is_inference()}
        try:
            with torch.no_grad():
                outputs = self.call(copies)
        except InputError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {[*each.shape]}" for name, each in inputs.items())
            raise InputError(f"on {shapes}, the module raises {summary_of(error)}") from error
        for name in (name for name in versions if watched[name]._version != versions[name]):
            raise InputError(
                f"the module changes {name} in place, and an export changes neither its inputs nor "
                "its weights. Return the new value as an output."
            )
        return outputs


def read_example(given: Any) -> Example:
    """Read a module followed by its inputs: tensors, a tuple of them, a dict, or both of those."""
    module, *rest = given if isinstance(given, tuple | list) and given else [given]
    module = getattr(module, "_orig_mod", module)  # as torch.compile wraps it
    if not isinstance(module, torch.nn.Module) or not rest:
        found = f"a {type(module).__name__}" + " alone" * (not rest)
        raise InputError(f"it takes a torch.nn.Module and its example inputs, and has {found}.")
    if training := [name for name, each in module.named_modules() if each.training]:
        which = f"the module's {training[0]}" if training[0] else "the module"
        raise InputError(f"{which} is in training mode. Call .eval() on the module first.")
    keywords = dict(rest.pop()) if isinstance(rest[-1], Mapping) else {}
    values = rest[0] if len(rest) == 1 and isinstance(rest[0], tuple | list) else rest
    names = _parameter_names(module, len(values))
    example = Example(module, dict(zip(names, values, strict=True)), keywords)
    for name, value in (*example.positional.items(), *keywords.items()):
        if value is not None:
            _require_tensor(f"input {name}", value, "Fix it in a module that wraps this one")
    if not example.inputs:
        raise InputError("the example has no input. Give a tensor for each of the module's.")
    return example


def _parameter_names(module: Any, count: int) -> list[str]:
    """Name positional inputs after the parameters of `forward`, or else by their places."""
    parameters = inspect.signature(module.forward).parameters.values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*named[:count], *(f"input{place}" for place in range(len(named), count))]


def _named_outputs(result: Any, inputs: Mapping[str, Any]) -> Tensors:
    if isinstance(result, Mapping) or hasattr(result, "_asdict"):
        found = dict(result) if isinstance(result, Mapping) else result._asdict()
    elif isinstance(result, tuple | list):
        found = {f"output{place}": each for place, each in enumerate(result)}
    else:
        found = {"output": result}
    outputs = {f"{n}{'_out' * (n in inputs)}": t for n, t in found.items() if t is not None}
    for name, value in outputs.items():
        _require_tensor(f"result {name}", value, "Wrap the module to return a flat tuple or dict")
    if not outputs:
        raise InputError("the module returns no tensor.")
    return outputs


def _require_tensor(what: str, value: Any, remedy: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise InputError(f"the {what} is of type {type(value).__name__}, not a tensor. {remedy}.")
    if dtype_name(value) not in ITEM_BYTES or value.layout != torch.strided:
        raise InputError(
            f"the {what} is {value.dtype} and {value.layout}. It must be a dense tensor of: "
            f"{', '.join(ITEM_BYTES)}."
        )


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_array(tensor: Any) -> Array:
    """Return a tensor's values in C order, with no copy if they lie so on the host."""
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    content = np.from_dlpack(flat.as_strided(flat.shape, (1,)).view(torch.uint8))
    return content.view(numpy_dtype(dtype_name(tensor))).reshape(tuple(tensor.shape))


def tensor_like(example: Any, array: Array) -> Any:
    """Return an array's values as a tensor of the example's type, on its device."""
    content = torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
    return content.view(example.dtype).reshape(array.shape).to(example.device)


def resized(tensor: Any, shape: Sequence[int]) -> Any:
    """Cut or repeat a tensor along each axis, which keeps indices and masks valid."""
    if not tensor.numel():
        return tensor.new_zeros(shape)
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            tensor = tensor.index_select(axis, torch.arange(new, device=tensor.device) % old)
    return tensor.contiguous()
