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
from fusetune.passes.samples import distinct_samples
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
        if any(param.same_as(indices) for param in function.params):
            limit = IndexLimit(indices.name, -count if wraps else 0, count - 1)
            limits[limit.name] = min(limits.get(limit.name, limit), limit, key=lambda x: x.most)
    return tuple(limits.values())


class Cases(NamedTuple):
    reference: Reference  # which gave their answers
    accuracy: Accuracy | None
    digest: str  # of the samples that the error is measured on


def store_cases(
    imported: Imported,
    source: Source,
    inputs: Sequence[Argument],
    outputs: Sequence[Argument],
    tolerance: float,
    folder: Path,
) -> Cases:
    """Write two cases, and under a limit on the error one for each distinct sample.

    The first uses the spec's first sample, and random values for inputs that it lacks. The second
    uses its last, or else shuffles its only one, and draws the rest again.
    """
    function, rng = imported.module["main"], np.random.default_rng(0)
    values = dict(bindings(function))
    matmuls = [value for value in values.values() if op_of(value) == "matmul"]
    depths = {
        getattr(_origin(values, each.args[1]), "name", ""): shape_of(each.args[0])[-1]
        for each in matmuls
    }

    def draw(sample: Arrays, vary: Callable[[Array, np.random.Generator], Array]) -> Arrays:
        return {
            each.name: vary(sample[each.name], rng)
            if each.name in sample
            else _random(each, depths.get(each.name, 1), rng)
            for each in inputs
        }

    def stored(name: str, case: Arrays, answers: Sequence[Array]) -> bool:
        """Write a case, and return whether its answers can be checked.

        An unwritten output is NaN too. So only the sample's own NaN may reach one, and in part.
        """
        expected = [a.astype("float64" if "float" in a.dtype.name else "int64") for a in answers]
        held = (a.view(held_dtype(a.dtype.name)) for a in case.values())
        np.savez(folder / name, *held, *expected)
        is_spoilt = np.all if any((a != a).any() for a in case.values()) else np.any
        return not any(is_spoilt(np.isnan(each)) for each in expected)

    def require_stored(name: str, case: Arrays, answers: Sequence[Array], what: str) -> None:
        if not stored(name, case, answers):
            raise InputError(
                f"The model gives NaN on {what}, so nothing can be checked. "
                "Give a sample with values that suit it."
            )

    samples = distinct_samples(imported.sample, source, index_limits(function))
    first = next(samples)
    case = draw(first.arrays, _unchanged)
    reference, answers = find_reference(imported, case)
    if imported.onnx:
        _require_same_signature(imported, outputs, answers, reference)
    require_stored(
        CASE_FILES[0], case, answers, "the sample" if imported.sample else "random inputs"
    )

    is_random = any(each.name not in imported.sample for each in inputs)
    has_limit = source.max_error is not None or imported.is_quantised
    if is_random and not source.more_samples and has_limit:
        samples = itertools.repeat(first, _RANDOM_SAMPLES - 1)
    digests, is_constant = [first.digest], first.is_constant
    if has_limit:
        shutil.copyfile(folder / CASE_FILES[0], folder / sample_file(0))
    for sample in samples if has_limit else deque(samples, maxlen=1):
        other = draw(sample.arrays, _unchanged)
        try:
            results = reference.run(other)
        except Exception as error:
            cause = " ".join(str(error).split())[-300:]
            raise InputError(
                f"workload.sample: the model can't run on {sample.name} ({cause})."
            ) from None
        require_stored(sample_file(len(digests)), other, results, sample.name)
        digests.append(sample.digest)
        is_constant &= sample.is_constant

    if source.max_error is not None and is_constant and not is_random:
        raise InputError(
            "workload.sample: every input holds one value throughout, so the scales and the error "
            "would say nothing of real inputs. Give real ones."
        )

    def store_shuffled() -> None:
        # If columns mean different things, the model may refuse a full shuffle. Then shuffle rows.
        for vary in (_shuffled, _with_rows_shuffled):
            with contextlib.suppress(Exception):
                varied = draw(first.arrays, vary)
                if stored(CASE_FILES[1], varied, reference.run(varied)):
                    return
        stored(CASE_FILES[1], case, answers)

    if digests[1:]:
        shutil.copyfile(folder / sample_file(len(digests) - 1), folder / CASE_FILES[1])
    else:
        store_shuffled()
    limit = source.max_error
    if limit is None and imported.is_quantised:
        files = [folder / sample_file(number) for number in range(len(digests))]
        limit = _default_limit(reference, files, inputs, tolerance)
    accuracy = (
        None
        if limit is None
        else Accuracy.over(len(digests), limit, is_random, source.max_error is not None)
    )
    return Cases(reference, accuracy, digest_of(digests))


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
