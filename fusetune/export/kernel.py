"""A loaded export, which chooses a kernel for the caller's arrays, places them and calls it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fusetune.arrays import Argument
from fusetune.errors import InputError
from fusetune.export.arrays import Device, HostMemory, Memory, check_type, has_type, overlap
from fusetune.export.dispatch import on_threads
from fusetune.export.manifest import Entry
from fusetune.export.variant import Variant, shortcut
from fusetune.parsing import plain


@dataclass(frozen=True)
class Origin:
    """What is needed to load a pickled kernel again in another process."""

    load: Callable[[Path], Kernel]
    folder: Path
    bound: Mapping[str, Any] = field(default_factory=dict)


class Kernel:
    """An exported kernel. With several in the export, the arguments choose among them."""

    def __init__(
        self, variants: Sequence[Variant], device: Device, threads: int, origin: Origin
    ) -> None:
        self._variants, self._device, self._threads = variants, device, threads
        self._origin = origin
        self._names = [a.name for a in variants[0].entry.inputs if a.name not in variants[0].bound]
        self._by_shapes: dict[tuple[tuple[int, ...], ...], list[Variant]] = {}
        for variant in variants:
            shapes = tuple(a.shape for a in variant.entry.inputs if a.name in self._names)
            self._by_shapes.setdefault(shapes, []).append(variant)
        self._shortcut = shortcut(variants if isinstance(device, HostMemory) else (), threads)

    @property
    def variants(self) -> tuple[Kernel, ...]:
        """A kernel for each shape and type that this one takes."""
        return tuple(Kernel([v], self._device, self._threads, self._origin) for v in self._variants)

    @property
    def inputs(self) -> tuple[Argument, ...]:
        """The inputs that aren't bound, each with its `name`, `shape` and `dtype`."""
        return tuple(each for each in self._only("inputs").inputs if each.name in self._names)

    @property
    def outputs(self) -> tuple[Argument, ...]:
        return self._only("outputs").outputs

    @property
    def config(self) -> dict[str, Any]:
        """The knob values of the exported winner."""
        return plain(self._only("config").config)

    def _only(self, wanted: str) -> Entry:
        """Return the only entry. With several, raise an error about the attribute `wanted`."""
        if len(self._variants) > 1:
            count = len(self._variants)
            raise AttributeError(f"This export has {count} kernels. See `variants[i].{wanted}`.")
        return self._variants[0].entry

    def __repr__(self) -> str:
        workloads = "; ".join(variant.entry.workload for variant in self._variants)
        return f"<kernel({', '.join(self._names)}): {workloads}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the export's path and the bound arrays. Unpickling loads the export again."""
        return _unpickled, (self._origin, [each.entry for each in self._variants])

    def __call__(self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        """Compute the output from the inputs that aren't bound, into `out` if that is given.

        The output is a numpy array, or a DLPack array if the inputs were on a GPU. Several outputs
        come as a tuple, and a model's always do. A CUDA export runs on `stream`, or else on the
        caller's current stream, and doesn't wait for the GPU unless it is given a numpy array.
        """
        if out is not None and "out" in self._names[len(inputs) :]:  # a model's input named out
            named, out = {**named, "out": out}, None
        if stream is not None and "stream" in self._names[len(inputs) :]:
            named, stream = {**named, "stream": stream}, None
        if not named and stream is None and (c := self._shortcut(inputs, out)) is not None:
            return c
        given = dict(zip(self._names, inputs, strict=False), **named)
        if len(inputs) + len(named) != len(self._names) or given.keys() != set(self._names):
            listed = f" and {', '.join(named)}" if named else ""
            raise InputError(
                f"This kernel takes ({', '.join(self._names)}), not {len(inputs)} arrays{listed}."
            )
        outs = out if isinstance(out, tuple) else (out,)
        with self._device.memory_for([*given.values(), *outs], stream, False) as memory:
            return self._call(memory, given, out)

    def _call(self, memory: Memory, given: Mapping[str, Any], out: Any) -> Any:
        arrays = {name: memory.accept(name, given[name]) for name in self._names}
        variants = self._by_shapes.get(tuple([tuple(array.shape) for array in arrays.values()]))
        if variants is None:
            raise self._shape_error(arrays)
        variant = _matching_types(variants, arrays)[0]
        entry = variant.entry
        callers = _callers_outputs(entry, out, given)
        targets = _targets(variant, memory, callers, arrays)
        results = {}
        for each in entry.outputs:
            if (target := targets.get(each.name)) is not None and memory.holds(target):
                results[each.name] = target
            else:
                results[each.name] = (
                    memory.copy_of(arrays[each.name]) if each.name in arrays else memory.empty(each)
                )
        placed = {
            each.name: variant.bound[each.name]
            if each.name in variant.bound
            else memory.place(each.name, results[each.name])
            if each.name in results
            else _place(memory, variant, each, arrays[each.name], self._threads)
            for each in entry.inputs
        }
        placed |= {n: memory.place(n, result) for n, result in results.items() if n not in placed}
        on_threads(self._threads, memory.run, variant, [*placed.values()], [*results.values()])

        from_numpy = all(isinstance(array, np.ndarray) for array in arrays.values())
        for each in entry.outputs:
            if (target := targets.get(each.name)) is None and from_numpy:
                results[each.name] = memory.to_numpy(each, results[each.name])
            elif target is not None and target is not results[each.name]:
                target[...] = memory.to_numpy(each, results[each.name])
        if out is not None and len(results) == 1 and not entry.model:
            return out
        # Where numpy can't describe an output, return the caller's object, which knows its stream.
        results |= callers | {n: t for n, t in targets.items() if isinstance(t, np.ndarray)}
        first, *others = results.values()
        return (first, *others) if others or entry.model else first

    def bind(self, /, **constants: Any) -> Kernel:
        """Return a kernel with these inputs fixed.

        A constant weight is packed, or sent to the GPU, only once. Don't change the arrays afterwards:
        the kernel may hold them or copies of them.
        """
        if unknown := constants.keys() - set(self._names):
            raise InputError(f"Can't bind {min(unknown)}: the inputs are {', '.join(self._names)}.")
        if updated := constants.keys() & {each.name for each in self._variants[0].entry.outputs}:
            raise InputError(f"Can't bind {min(updated)}: the kernel updates it.")
        with self._device.memory_for([*constants.values()], None, True) as memory:
            arrays = {name: memory.accept(name, value) for name, value in constants.items()}
            fitting = [
                variant
                for variant in self._variants
                if all(
                    tuple(arrays[a.name].shape) == a.shape for a in _given_inputs(variant, arrays)
                )
            ]
            if not fitting:
                raise self._shape_error(arrays)
            variants = []
            for each in _matching_types(fitting, arrays):
                new = {
                    a.name: _place(memory, each, a, arrays[a.name], self._threads)
                    for a in _given_inputs(each, arrays)
                }
                variants.append(replace(each, bound={**each.bound, **new}, replays={}))
        origin = replace(self._origin, bound={**self._origin.bound, **constants})
        return Kernel(variants, self._device, self._threads, origin)

    def _shape_error(self, arrays: Mapping[str, Any]) -> InputError:
        def shapes(variant: Variant) -> str:
            return ", ".join(f"{a.name} {a.shape}" for a in _given_inputs(variant, arrays))

        given = ", ".join(f"{name} {tuple(array.shape)}" for name, array in arrays.items())
        expected = "; or ".join(dict.fromkeys(map(shapes, self._variants)))
        return InputError(f"Wrong shape: got {given}. This kernel takes {expected}.")


def _unpickled(origin: Origin, entries: Sequence[Entry]) -> Kernel:
    whole = origin.load(origin.folder)
    variants = [each for each in whole._variants if each.entry in entries]
    if len(variants) < len(entries):
        raise InputError(f"{origin.folder} has been exported again since this kernel was pickled.")
    kernel = Kernel(variants, whole._device, whole._threads, whole._origin)
    return kernel.bind(**origin.bound) if origin.bound else kernel


def _given_inputs(variant: Variant, arrays: Mapping[str, Any]) -> list[Argument]:
    """Return those of the variant's inputs that `arrays` has a value for."""
    return [each for each in variant.entry.inputs if each.name in arrays]


def _matching_types(variants: list[Variant], arrays: Mapping[str, Any]) -> list[Variant]:
    """Return the variants that take the arrays' types.

    If all variants take the same types, all are returned, and the later check of each array reports
    a mismatch.
    """
    if len(variants) == 1 or len({each.entry.inputs[0].dtype for each in variants}) == 1:
        return variants
    if found := [
        v for v in variants if all(has_type(a, arrays[a.name]) for a in _given_inputs(v, arrays))
    ]:
        return found
    given = ", ".join(f"{name} {array.dtype}" for name, array in arrays.items())
    types = (", ".join(f"{a.name} {a.dtype}" for a in _given_inputs(v, arrays)) for v in variants)
    raise InputError(
        f"Wrong type: got {given}. This kernel takes {'; or '.join(dict.fromkeys(types))}."
    )


def _place(memory: Memory, variant: Variant, argument: Argument, array: Any, threads: int) -> Any:
    """Check an input and return it as the kernel takes it, packed if it must be."""
    check_type(argument, array)
    for limit in variant.entry.model.limits if variant.entry.model else ():
        on_host = limit.name == argument.name and isinstance(array, np.ndarray)
        if on_host and (complaint := limit.complaint(array)):
            raise InputError(complaint)
    tensor = memory.place(argument.name, array)
    if not variant.entry.packed_b or argument.name != variant.entry.packed_input:
        return tensor
    packed = memory.place(argument.name, memory.empty(variant.entry.packed_b))
    on_threads(threads, variant.pack_b, tensor, packed)
    return packed


def _callers_outputs(entry: Entry, out: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the caller's arrays that receive outputs: inputs that are updated, and `out`."""
    found = {each.name: inputs[each.name] for each in entry.outputs if each.name in inputs}
    if out is None:
        return found
    names = [each.name for each in entry.outputs if each.name not in inputs]
    if len(given := out if isinstance(out, tuple) else (out,)) != len(names):
        raise InputError(f"out takes ({', '.join(names)}), not {len(given)} arrays.")
    return found | dict(zip(names, given, strict=True))


def _targets(
    variant: Variant, memory: Memory, callers: Mapping[str, Any], inputs: Mapping[str, Any]
) -> dict[str, Any]:
    """Accept the caller's output arrays, and check their shape, type, writability and overlap."""
    targets = {
        name: inputs[name] if name in inputs else memory.accept("out", array)
        for name, array in callers.items()
    }
    for output in (each for each in variant.entry.outputs if each.name in targets):
        target, label = targets[output.name], output.name if output.name in inputs else "out"
        if (shape := tuple(target.shape)) != output.shape:
            raise InputError(
                f"Wrong shape: {label} is {shape}, and {output.name} is {output.shape}."
            )
        check_type(output, target)
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise InputError(f"{label} is read-only.")
        for name, array in {**variant.bound, **inputs, **targets}.items():
            if name != output.name and overlap(target, array):
                raise InputError(f"{label} overlaps {name}. Give it memory of its own.")
    return targets
