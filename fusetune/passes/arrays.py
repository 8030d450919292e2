"""The arrays and sizes that a spec gives, checked against what the model declares."""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fusetune.arrays import Array, numpy_dtype
from fusetune.errors import InputError, suggest
from fusetune.sizes import is_varying, parse_size
from fusetune.workloads.graph.layout import Shape
from fusetune.workloads.graph.outline import Source


@dataclass(frozen=True)
class Declared:
    """The shape and type that a model declares for an input.

    A size is a number, a name, or None if it is neither. `sizes` is None for any rank.
    """

    sizes: Sequence[int | str | None] | None
    dtype: str


def read_npz(path: Path | None, key: str) -> dict[str, Array]:
    if path is None:
        return {}
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as stored:
            return {name: np.asarray(array) for name, array in stored.items()}
    except OSError as error:
        raise InputError(f"workload.{key}: {error.strerror or error}: {path}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"workload.{key}: {path} is not a whole .npz of plain arrays ({error}). "
            "Write it with numpy.savez(path, name=array)."
        ) from None


def require_known(key: str, names: Iterable[str], known: Iterable[str], what: str) -> None:
    """Raise if the spec's `key` lists a name that isn't among `known`."""
    known = list(known)
    for name in names:
        if name not in known:
            remedy = suggest(name, known) if known else ""
            remedy = remedy if len(remedy) < 400 else f"It has {len(known)}, such as {known[0]}."
            raise InputError(f"workload.{key} has '{name}', which is not {what}. {remedy}".strip())


def typed(key: str, name: str, array: Array, dtype: str) -> Array:
    """Return the array in C order, after checking that it has the model's `dtype`.

    An .npz holds bfloat16 as bare pairs of bytes, so those are reinterpreted.
    """
    if dtype == "bfloat16" and array.dtype == np.dtype("V2"):
        return array.view(numpy_dtype(dtype))
    if array.dtype.name != dtype:
        raise InputError(
            f"workload.{key} has {name} as {array.dtype}, and the model takes {dtype}. "
            f"Save it with .astype('{dtype}')."
        )
    return array.astype(numpy_dtype(dtype), order="C", copy=False)


def fix_sizes(
    declared: Mapping[str, Declared], source: Source, **given: Mapping[str, Array]
) -> tuple[dict[str, Shape], dict[str, int]]:
    """Return each input's shape and each named size.

    They come from the spec, and from the arrays `given` under each of its keys. Raise if these
    disagree or leave a size open. An array may have any length along an axis that varies.
    """
    named = [size for each in declared.values() for size in each.sizes or () if type(size) is str]
    require_known("sizes", source.sizes, sorted({*named}), "a size that the model names")
    sizes = {name: (size, "workload.sizes") for name, size in source.sizes.items()}
    shapes: dict[str, Shape] = {}
    sources = {key: {n: a.shape for n, a in arrays.items()} for key, arrays in given.items()}
    for key, entries in {"inputs": source.inputs, **sources}.items():
        require_known(key, entries, declared, "an input of the model")
        for name, shape in entries.items():
            wanted, where = shapes.get(name, declared[name].sizes), f"{name} in workload.{key}"
            pairs = list(zip(wanted or (), shape, strict=False))
            differs = any(
                type(size) is type(actual) is int and size != actual for size, actual in pairs
            )
            if differs or (wanted is not None and len(wanted) != len(shape)):
                expected = _spell(wanted or ())
                raise InputError(f"{where} is {_spell(shape)}, and the model takes {expected}.")
            for size, actual in pairs:
                if type(size) is str and sizes.setdefault(size, (actual, where))[0] != actual:
                    other, there = sizes[size]
                    if key == "inputs" or not is_varying(other):
                        raise InputError(
                            f"{size} is {other} for {there}, but {actual} for {where}."
                        )
            shapes.setdefault(name, shape)
    fixed = {name: size for name, (size, _) in sizes.items()}
    for name in (each for each in named if each not in source.sizes and not each.isidentifier()):
        with contextlib.suppress(ValueError):  # it may be an expression, such as "past + 1"
            size = parse_size(name, fixed)
            if name not in fixed or (is_varying(size) and not is_varying(fixed[name])):
                fixed[name] = size
    found = {}
    for name, each in declared.items():
        if name in shapes and each.sizes is not None:
            axes = zip(each.sizes, shapes[name], strict=True)
            shapes[name] = tuple(fixed[size] if type(size) is str else n for size, n in axes)
        found[name] = shapes[name] if name in shapes else _shape(name, each, fixed)
    for key, entries in {"inputs": source.inputs, **sources}.items():
        for name in (name for name in entries if 0 in found[name]):
            raise InputError(
                f"{name} in workload.{key} is {_spell(entries[name])}, and a model of fixed sizes "
                "takes no empty axis. Give that size a range from 0, as in {min: 0, max: 512}."
            )
    return found, {name: fixed[name] for name in named if name in fixed}


def _shape(name: str, declared: Declared, fixed: Mapping[str, int]) -> Shape:
    """Fill in a declared shape's named sizes. Raise if any size is still open."""
    shape = [fixed.get(s, s) if type(s) is str else s for s in declared.sizes or ()]
    if unknown := [size for size in shape if type(size) is str]:
        example = ", ".join(f"{size}: 1" for size in dict.fromkeys(unknown))
        raise InputError(
            f"Input {name} is {_spell(shape)}, and nothing fixes {' or '.join(unknown)}. "
            f"Add sizes: {{{example}}} to the workload, or a sample."
        )
    if None in shape or declared.sizes is None:
        raise InputError(
            f"Input {name} has a size that the model leaves open. "
            f"Add inputs: {{{name}: [...]}} to the workload, or a sample."
        )
    return tuple(size for size in shape if not isinstance(size, str | None))


def _spell(sizes: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in sizes)}]"
