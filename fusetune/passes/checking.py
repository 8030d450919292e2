"""Make a model's test cases: inputs, and what the untransformed model gives for them."""

from __future__ import annotations

import contextlib
import itertools
import math
import shutil
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fusetune.arrays import Argument, Array, held_dtype, numpy_dtype
from fusetune.errors import InputError
from fusetune.passes.importing import Imported
from fusetune.passes.references import Arrays, Reference, Run, find_reference
from fusetune.passes.rewriting import Expr, bindings, op_of, outputs_of, shape_of
from fusetune.passes.samples import distinct_samples, fitted, with_open_rows
from fusetune.sizes import Point, at, is_varying, symbols_of
from fusetune.workloads.accuracy import Accuracy, relative_error
from fusetune.workloads.cases import read_case_file
from fusetune.workloads.graph.kernels import digest_of
from fusetune.workloads.graph.outline import Source
from fusetune.workloads.model import IndexLimit, sample_file
from fusetune.workloads.workload import CASE_FILES

_KEEP_VALUES = ("reshape", "expand_dims", "squeeze", "flatten", "permute_dims", "astype")
_RANDOM_SAMPLES = 3  # that the error is measured on, if an input has no sample
_DRAWS, _MARGIN = 8, 2  # the least count of nudged runs, and the limit over their greatest drift
_NUDGES = (0.1, 1, 10)  # the sizes of noise that are tried, as multiples of the tolerance
_UNMEASURED_LIMIT = 0.05  # for a quantised model that onnxruntime can't run


def _origin(values: Mapping[Any, Expr], variable: Expr) -> Expr:
    """Follow a variable back through reshapes, transposes and casts to its source."""
    while op_of(values.get(variable)) in _KEEP_VALUES:
        variable = values[variable].args[0]
    return variable


def index_limits(function: Any) -> tuple[IndexLimit, ...]:
    """Return the valid range of each input that picks rows of a table, such as token ids."""
    values, limits = dict(bindings(function)), dict[str, IndexLimit]()
    for take in (v for v in values.values() if op_of(v) == "take" and v.attrs.mode == "fast"):
        shape, indices = shape_of(take.args[0]), _origin(values, take.args[1])
        count = math.prod(shape) if take.attrs.axis is None else shape[take.attrs.axis]
        choice: Expr = values.get(indices)
        if wraps := op_of(choice) == "where":  # ONNX counts negative ones back from the end
            test: Expr = values.get(choice.args[0])
            plain = op_of(test) == "less" and test.args[0].same_as(choice.args[2])
            indices = _origin(values, choice.args[2]) if plain else None
        if any(param.same_as(indices) for param in function.params) and not is_varying(count):
            limit = IndexLimit(indices.name, -count if wraps else 0, count - 1)
            limits[limit.name] = min(limits.get(limit.name, limit), limit, key=lambda x: x.most)
    return tuple(limits.values())


class Cases(NamedTuple):
    reference: Reference  # which gave their answers
    accuracy: Accuracy | None
    digest: str  # of the samples that the error is measured on


class CaseWriter:
    """Writes a model's cases at any point of its ranges, all with one reference.

    The first case uses the spec's first sample, and random values for inputs that it lacks. The
    second uses its last, or else shuffles its only one, and draws the rest again. Under a limit on
    the error, each distinct sample gives a case too.
    """

    def __init__(
        self,
        imported: Imported,
        source: Source,
        inputs: Sequence[Argument],
        outputs: Sequence[Argument],
    ) -> None:
        self.imported, self.source, self.inputs, self.outputs = imported, source, inputs, outputs
        values = dict(bindings(function := imported.module["main"]))
        self._limits = index_limits(function)
        self._depths = {
            getattr(_origin(values, each.args[1]), "name", ""): shape_of(each.args[0])[-1]
            for each in values.values()
            if op_of(each) == "matmul"
        }
        self._is_random = any(each.name not in imported.sample for each in inputs)
        self._has_limit = source.max_error is not None or imported.is_quantised
        self._reference: Reference | None = None
        self._point: Point = {}
        self._rng = np.random.default_rng(0)

    def write(self, point: Point, folder: Path) -> list[str]:
        """Write the cases at a point, and return the digests of the samples that they use."""
        self._point, self._rng = point, np.random.default_rng(0)
        samples = distinct_samples(self.imported.sample, self.source, self._limits, self.inputs)
        first = next(samples)
        case = self._draw(first.arrays, _unchanged)
        what = "the sample" if self.imported.sample else "random inputs"
        if self._reference:
            answers = self._run(case, what)
        else:
            self._reference, answers = find_reference(self.imported, case)
        if self.imported.onnx:
            outputs = at(tuple(self.outputs), point)
            _require_same_signature(self.imported, outputs, answers, self._reference)
        self._require_stored(folder / CASE_FILES[0], case, answers, what)

        if self._is_random and not self.source.more_samples and self._has_limit:
            samples = itertools.repeat(first, _RANDOM_SAMPLES - 1)
        digests, is_constant = [first.digest], first.is_constant
        if self._has_limit:
            shutil.copyfile(folder / CASE_FILES[0], folder / sample_file(0))
        for sample in samples if self._has_limit else deque(samples, maxlen=1):
            other, file = self._draw(sample.arrays, _unchanged), folder / sample_file(len(digests))
            self._require_stored(file, other, self._run(other, sample.name), sample.name)
            digests.append(sample.digest)
            is_constant &= sample.is_constant
        if self.source.max_error is not None and is_constant and not self._is_random:
            raise InputError(
                "workload.sample: every input holds one value throughout, so the scales and the "
                "error would say nothing of real inputs. Give real ones."
            )

        if digests[1:]:
            shutil.copyfile(folder / sample_file(len(digests) - 1), folder / CASE_FILES[1])
        elif not self._store_shuffled(first.arrays, folder / CASE_FILES[1]):
            _store(folder / CASE_FILES[1], case, answers)
        return digests

    def write_first(self, tolerance: float, folder: Path) -> Cases:
        """Write the cases at the source's own point, and settle the limit on the error there."""
        digests, limit = self.write(self.source.point, folder), self.source.max_error
        assert self._reference
        if limit is None and self.imported.is_quantised:
            files = [folder / sample_file(number) for number in range(len(digests))]
            limit = _default_limit(self._reference, files, self.inputs, tolerance)
        kind = self._is_random, self.source.max_error is not None
        accuracy = None if limit is None else Accuracy.over(len(digests), limit, *kind)
        return Cases(self._reference, accuracy, digest_of(digests))

    def _draw(self, sample: Arrays, vary: Callable[[Array, np.random.Generator], Array]) -> Arrays:
        case = {}
        for ranged in self.inputs:
            name, argument = ranged.name, at(ranged, self._point)
            array = fitted(sample[name], argument.shape) if name in sample else None
            if array is None:
                depth = max(at(self._depths.get(name, 1), self._point), 1)
                case[name] = _random(argument, depth, self._rng)
                continue
            case[name] = vary(array, self._rng) if array.size else array
            if argument != ranged and not np.array_equal(case[name], sample[name]):
                case[name] = with_open_rows(case[name], sample[name])
        return case

    def _where(self, what: str) -> str:
        """Add the sizes to the name of a case, if they vary."""
        sizes = [f"{each} = {self._point[each.name]}" for each in symbols_of(self.inputs)]
        return f"{what} at {', '.join(sizes)}" if sizes else what

    def _run(self, case: Arrays, what: str) -> Sequence[Array]:
        assert self._reference
        try:
            return self._reference.run(case)
        except Exception as error:
            cause = " ".join(str(error).split())[-300:]
            raise InputError(
                f"workload.sample: the model can't run on {self._where(what)} ({cause})."
            ) from None

    def _require_stored(
        self, file: Path, case: Arrays, answers: Sequence[Array], what: str
    ) -> None:
        if not _store(file, case, answers):
            raise InputError(
                f"The model gives NaN on {self._where(what)}, so nothing can be checked. "
                "Give a sample with values that suit it."
            )

    def _store_shuffled(self, sample: Arrays, file: Path) -> bool:
        # If columns mean different things, the model may refuse a full shuffle. Then shuffle rows.
        for vary in (_shuffled, _with_rows_shuffled):
            with contextlib.suppress(Exception):
                varied = self._draw(sample, vary)
                if _store(file, varied, self._run(varied, "")):
                    return True
        return False


def _store(file: Path, case: Arrays, answers: Sequence[Array]) -> bool:
    """Write a case, and return whether its answers can be checked.

    An unwritten output is NaN too. So only the sample's own NaN may reach one, and in part.
    """
    expected = [a.astype("float64" if "float" in a.dtype.name else "int64") for a in answers]
    held = (a.view(held_dtype(a.dtype.name)) for a in case.values())
    np.savez(file, *held, *expected)
    is_spoilt = np.all if any((a != a).any() for a in case.values()) else np.any
    return not any(each.size and is_spoilt(np.isnan(each)) for each in expected)


def _default_limit(
    reference: Reference, files: Sequence[Path], inputs: Sequence[Argument], tolerance: float
) -> float:
    """Return a quantised model's limit on its error: twice its drift, and at least `tolerance`.

    A small model may have no value near a tie, so the noise grows until most runs drift.
    """
    if not reference.nudged:
        return _UNMEASURED_LIMIT

    def drift(run: Run, file: Path) -> float:
        arrays, answers = read_case_file(file, len(inputs))
        given = zip(inputs, arrays, strict=True)
        results = run({each.name: array.view(numpy_dtype(each.dtype)) for each, array in given})
        return max(map(relative_error, results, answers))

    drifts = [0.0]
    for share in _NUDGES:
        if np.median(drifts) <= tolerance and (
            run := reference.nudged(min(share * tolerance, 0.01))
        ):
            drifts = [drift(run, files[n % len(files)]) for n in range(max(_DRAWS, len(files)))]
    return float(f"{max(min(_MARGIN * max(drifts), 1), tolerance):.2g}")


def _random(argument: Argument, depth: int, rng: np.random.Generator) -> Array:
    """Draw a random input.

    A matmul's right operand is scaled by its `depth` as a weight would be, so that sums stay near
    1.
    """
    if "float" not in argument.dtype:
        raise InputError(
            f"Input {argument.name} is {argument.dtype} and may hold indices, so random values "
            f"won't do. Save real ones with numpy.savez('inputs.npz', {argument.name}=...), and "
            "add sample: inputs.npz to the workload."
        )
    values = np.asarray(rng.standard_normal(argument.shape) / math.sqrt(depth))
    return values.astype(numpy_dtype(argument.dtype))


def _unchanged(array: Array, rng: np.random.Generator) -> Array:
    return array


def _with_rows_shuffled(array: Array, rng: np.random.Generator) -> Array:
    rows = array.reshape(-1, *array.shape[-1:])
    return rng.permutation(rows).reshape(array.shape)


def _shuffled(array: Array, rng: np.random.Generator) -> Array:
    """Shuffle an array's elements, which keeps indices, masks and signs valid.

    Floats that the shuffle leaves unchanged are scaled instead.
    """
    varied = rng.permutation(array.reshape(-1)).reshape(array.shape)
    if "float" in array.dtype.name and np.array_equal(varied, array):
        return np.asarray(array * rng.uniform(0.5, 1, array.shape)).astype(array.dtype)
    return varied


def _require_same_signature(
    imported: Imported, outputs: Sequence[Argument], expected: Sequence[Any], reference: Reference
) -> None:
    """Raise if TVM's importer gives an output another type or shape than the reference does."""
    values = outputs_of(imported.module["main"])
    for ours, array, value in zip(outputs, map(np.asarray, expected), values, strict=True):
        origin = imported.origins.get(getattr(value, "name", ""), "the model")
        if (theirs := Argument(ours.name, array.shape, array.dtype.name)) != ours:
            raise InputError(
                f"From {origin}, TVM's importer gives the output {ours}, and {reference.name} "
                f"gives {theirs}. Take that output out of the model, or compute it another way."
            )
