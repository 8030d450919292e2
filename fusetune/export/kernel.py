"""A loaded export, which chooses a kernel for the caller's arrays, places them and calls it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fusetune.arrays import Argument
from fusetune.errors import InputError
from fusetune.export import choosing, direct
from fusetune.export.arrays import Device, HostMemory, Memory, check_type, overlap
from fusetune.export.dispatch import on_threads
from fusetune.export.manifest import Entry, titled
from fusetune.export.variant import Variant
from fusetune.parsing import plain

_Names = tuple[str, ...]


@dataclass(frozen=True)
class Origin:
    """What was loaded, so that a pickled kernel can be loaded again in another process."""

    load: Callable[[Path], Kernel]
    folder: Path
    manifest_sha256: str
    isa: str
    bound: Mapping[str, Any] = field(default_factory=dict)


class Kernel:
    """An exported kernel. With several in the export, a name or the arguments choose among them."""

    def __init__(
        self, variants: Sequence[Variant], device: Device, threads: int, origin: Origin
    ) -> None:
        self._variants, self._device, self._threads = variants, device, threads
        self._origin = origin
        self._signatures: dict[_Names, list[Variant]] = {}  # by their unbound inputs' names
        for variant in variants:
            self._signatures.setdefault(tuple(a.name for a in variant.unbound), []).append(variant)
        self._by_key: dict[str, Kernel] = {}
        self._direct: direct.Direct = direct.never
        self._by_signature = None
        if isinstance(device, HostMemory) and len(variants) == 1:
            self._direct = direct.direct_call(variants[0], threads)
        elif isinstance(device, HostMemory):
            self._by_signature = direct.BySignature(threads)
            self._direct = self._by_signature.call

    def __getitem__(self, name: str) -> Kernel:
        """Return the kernel of the spec's entry that has this `name`, or of this workload."""
        if not isinstance(name, str) or name not in self._by_key:
            variants = choosing.named(self._variants, name)
            self._by_key[name] = Kernel(variants, self._device, self._threads, self._origin)
        return self._by_key[name]

    def __iter__(self) -> Iterator[str]:
        """Yield the entries' names. An entry with no `name` gives its workloads' names."""
        return iter(choosing.usual_keys(self._variants))

    @property
    def variants(self) -> tuple[Kernel, ...]:
        """A kernel for each shape and type that this one takes."""
        return tuple(Kernel([v], self._device, self._threads, self._origin) for v in self._variants)

    @property
    def inputs(self) -> tuple[Argument, ...]:
        """The inputs that aren't bound, each with its `name`, `shape` and `dtype`.

        An axis that varies is text, such as "past+length".
        """
        return self._shown("inputs").unbound

    @property
    def outputs(self) -> tuple[Argument, ...]:
        return self._shown("outputs").entry.outputs

    @property
    def sizes(self) -> dict[str, tuple[int, int]]:
        """The least and the most of each named size that no bound input has fixed."""
        return {each.name: (each.least, each.most) for each in self._shown("sizes").entry.sizes}

    @property
    def config(self) -> dict[str, Any]:
        """The knob values of the exported winner."""
        return plain(self._only("config").entry.config)

    @property
    def isa(self) -> str:
        """The instruction set that was loaded, such as "avx2", or a GPU's architecture."""
        return self._origin.isa

    def _shown(self, wanted: str) -> Variant:
        """Return the only variant, with its shapes as plain data."""
        variant = self._only(wanted).taking({})
        return replace(variant, entry=variant.entry.as_text())

    def _only(self, wanted: str) -> Variant:
        """Return the only variant. With several, raise an error about the attribute `wanted`."""
        if len(self._variants) > 1:
            count = len(self._variants)
            raise AttributeError(f"This export has {count} kernels. See `variants[i].{wanted}`.")
        return self._variants[0]

    def __repr__(self) -> str:
        entries = [variant.entry for variant in self._variants]
        workloads = "; ".join(titled(each.names, each.workload) for each in entries)
        return f"<kernel{self._takes()}: {workloads}>"

    def _takes(self) -> str:
        return " or ".join(f"({', '.join(names)})" for names in self._signatures)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the export's path and the bound arrays. Unpickling loads the export again."""
        return _unpickled, (self._origin, [each.entry.keys for each in self._variants])

    def __call__(self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        """Compute the output from the inputs that aren't bound, into `out` if that is given.

        The output is a numpy array, or a DLPack array if the inputs were on a GPU. Several outputs
        come as a tuple, and a model's always do. A CUDA export runs on `stream`, or else on the
        caller's current stream, and doesn't wait for the GPU unless it is given a numpy array.
        """
        if stream is None and (result := self._direct(inputs, named, out)) is not None:
            return result
        first = next(iter(self._signatures))
        if out is not None and "out" in first[len(inputs) :]:  # a model's input named out
            named, out = {**named, "out": out}, None
        if stream is not None and "stream" in first[len(inputs) :]:
            named, stream = {**named, "stream": stream}, None
        signatures = [
            names
            for names in self._signatures
            if len(names) == len(inputs) + len(named) and named.keys() == {*names[len(inputs) :]}
        ]
        if not signatures:
            listed = f" and {', '.join(named)}" if named else ""
            raise InputError(
                f"This kernel takes {self._takes()}, not {len(inputs)} arrays{listed}."
            )
        outs = out if isinstance(out, tuple) else (out,)
        with self._device.memory_for([*inputs, *named.values(), *outs], stream, False) as memory:
            variant, arrays = self._choose(memory, signatures, inputs, named)
            if self._by_signature:
                self._by_signature.remember(inputs, named, variant)
            given = dict(zip(arrays, inputs, strict=False), **named)
            if variant.entry.sizes:
                variant = variant.taking(choosing.shapes_of(arrays))
            return self._call(memory, variant, given, arrays, out)

    def _choose(
        self,
        memory: Memory,
        signatures: Sequence[_Names],
        inputs: Sequence[Any],
        named: Mapping[str, Any],
    ) -> choosing.Offer:
        """Accept the caller's arrays, and return them with the one variant that takes them."""
        positional = [*map(memory.accept, signatures[0], inputs)]
        keywords = {name: memory.accept(name, value) for name, value in named.items()}
        offers = list[choosing.Offer]()
        for names in signatures:
            values = [*positional, *(keywords[name] for name in names[len(inputs) :])]
            arrays = dict(zip(names, values, strict=True))
            offers += [(each, arrays) for each in self._signatures[names]]
        offers = choosing.of_right_shapes(offers)
        return offers[0] if len(offers) == 1 else choosing.the_only(offers)

    def _call(
        self,
        memory: Memory,
        variant: Variant,
        given: Mapping[str, Any],
        arrays: Mapping[str, Any],
        out: Any,
    ) -> Any:
        """Run a variant. `given` holds the caller's inputs, and `arrays` the accepted views."""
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

        A constant weight is packed, or sent to the GPU, only once. Don't change the arrays
        afterwards: the kernel may hold them or copies of them.
        """
        having = [v for v in self._variants if constants.keys() <= {a.name for a in v.unbound}]
        if not having:
            unknown = constants.keys() - {name for names in self._signatures for name in names}
            inputs = "; or ".join(map(", ".join, self._signatures))
            what = min(unknown) if unknown else " with ".join(constants)
            raise InputError(f"Can't bind {what}: the inputs are {inputs}.")
        if updated := constants.keys() & {a.name for v in having for a in v.entry.outputs}:
            raise InputError(f"Can't bind {min(updated)}: the kernel updates it.")
        with self._device.memory_for([*constants.values()], None, True) as memory:
            arrays = {name: memory.accept(name, value) for name, value in constants.items()}
            fitting = choosing.of_right_shapes([(variant, arrays) for variant in having])
            variants = []
            for offer in choosing.of_right_types(fitting):
                each = offer[0]
                new = {
                    a.name: _place(memory, each, a, arrays[a.name], self._threads)
                    for a in choosing.given_inputs(offer)
                }
                shapes = {**each.bound_shapes, **choosing.shapes_of(arrays)}
                bound = {**each.bound, **new}
                variants.append(replace(each, bound=bound, bound_shapes=shapes, replays={}))
        origin = replace(self._origin, bound={**self._origin.bound, **constants})
        return Kernel(variants, self._device, self._threads, origin)


def _unpickled(origin: Origin, keys: Sequence[tuple[str, ...]]) -> Kernel:
    whole = origin.load(origin.folder)
    variants = [each for each in whole._variants if each.entry.keys in keys]
    if whole._origin.manifest_sha256 != origin.manifest_sha256:
        raise InputError(f"{origin.folder} has been exported again since this kernel was pickled.")
    kernel = Kernel(variants, whole._device, whole._threads, whole._origin)
    return kernel.bind(**origin.bound) if origin.bound else kernel


def _place(memory: Memory, variant: Variant, argument: Argument, array: Any, threads: int) -> Any:
    """Check an input and return it as the kernel takes it, packed if it must be."""
    check_type(argument, array)
    for limit in variant.entry.input_limits:
        on_host = limit.name == argument.name and isinstance(array, np.ndarray)
        if on_host and array.size and (complaint := limit.complaint(array)):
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
