"""Two sets of inputs, and what the untransformed model gives for them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op as R

from fusetune.errors import InputError
from fusetune.passes.importing import Imported
from fusetune.passes.indices import clip_indices
from fusetune.passes.normalising import over_last_axis
from fusetune.passes.rewriting import (
    Expr,
    Writer,
    bindings,
    dtype_of,
    is_tensor,
    op_of,
    rewrite,
    shape_of,
    substitute,
)
from fusetune.runners import reference
from fusetune.runners.baselines import onnx_session
from fusetune.workload import Argument, Array, IndexLimit, numpy_dtype

Arrays = dict[str, Array]
_ROW_NORMS = ("layer_norm", "rms_norm")
_KEEP_VALUES = ("reshape", "expand_dims", "squeeze", "flatten", "permute_dims", "astype")


def _origin(values: Mapping[Any, Expr], variable: Expr) -> Expr:
    """What this is a mere rearrangement of."""
    while op_of(values.get(variable)) in _KEEP_VALUES:
        variable = values[variable].args[0]
    return variable


def index_limits(function: Any) -> tuple[IndexLimit, ...]:
    """For inputs that pick rows of a table, such as token ids."""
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
            limit = IndexLimit(indices.name, -count * wraps, count - 1)
            limits[limit.name] = min(limits.get(limit.name, limit), limit, key=lambda x: x.most)
    return tuple(limits.values())


def store_cases(imported: Imported, inputs: Sequence[Argument], folder: Path) -> None:
    function, rng = imported.module["main"], np.random.default_rng(0)
    for limit in index_limits(function):
        if limit.name in imported.sample and (
            complaint := limit.complaint(imported.sample[limit.name])
        ):
            raise InputError(f"In workload.sample, {complaint}")
    values = dict(bindings(function))
    products = [value for value in values.values() if op_of(value) == "matmul"]
    depths = {
        getattr(_origin(values, each.args[1]), "name", ""): shape_of(each.args[0])[-1]
        for each in products
    }

    def draw(vary: Callable[[Array, np.random.Generator], Array]) -> Arrays:
        return {
            each.name: vary(imported.sample[each.name], rng)
            if each.name in imported.sample
            else _random(each, depths.get(each.name, 1), rng)
            for each in inputs
        }

    def stored(number: int, case: Arrays) -> bool:
        expected = [a.astype("float64" if "float" in a.dtype.name else "int64") for a in run(case)]
        held = (a.view(reference.held_dtype(a.dtype.name)) for a in case.values())
        np.savez(folder / f"{number}.npz", *held, *expected)
        return not any(np.isnan(each).any() for each in expected)

    case = draw(_unchanged)
    run = _onnxruntime(imported, case) or _in_float64(imported)
    if not stored(0, case):
        raise InputError(
            f"The model gives NaN on {'the sample' if imported.sample else 'random inputs'}, so "
            "nothing can be checked. Give a sample with values that suit it."
        )
    # Where columns mean different things, a model may refuse their values in other places.
    for vary in (_shuffled, _with_rows_shuffled):
        with contextlib.suppress(Exception):
            if stored(1, draw(vary)):
                return
    stored(1, case)


def _random(argument: Argument, depth: int, rng: np.random.Generator) -> Array:
    """A matmul's right side is scaled as a weight would be, so that sums stay near 1."""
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
    """The same values in another order, so that indices, masks and signs stay valid."""
    varied = rng.permutation(array.reshape(-1)).reshape(array.shape)
    if "float" in array.dtype.name and np.array_equal(varied, array):
        return np.asarray(array * rng.uniform(0.5, 1, array.shape)).astype(array.dtype)
    return varied


def _onnxruntime(imported: Imported, case: Arrays) -> Callable[[Arrays], list[Array]] | None:
    """It reads the file itself, so it is a witness against TVM's importer too."""
    if not imported.onnx:
        return None
    try:
        session = onnx_session(str(imported.onnx), 1, optimised=False)
        session.run(None, case)
    except Exception:  # it lacks a type or a version that TVM has
        return None
    return lambda case: session.run(None, case)


def _norm(writer: Writer, epsilon: float, x: Expr, scale: Expr, shift: Expr = None) -> Expr:
    """Layer norm, or without a shift RMS norm. TVM's own lack float64, or fail on one row."""
    emit = writer.emit
    x = x if shift is None else emit(R.subtract(x, emit(R.mean(x, -1, True))))
    square = emit(R.mean(emit(R.multiply(x, x)), -1, True))
    root = emit(R.sqrt(emit(R.add(square, relax.const(epsilon, "float64")))))
    scaled = emit(R.multiply(emit(R.divide(x, root)), scale))
    return scaled if shift is None else R.add(scaled, shift)


def _in_float64(imported: Imported) -> Callable[[Arrays], list[Array]]:
    """TVM's plain build of the model as it was written, with its arithmetic widened."""
    written = rewrite(imported.module, clip_indices)
    function = written["main"]

    def is_float(value: Expr) -> bool:
        return is_tensor(value) and "float" in dtype_of(value)

    def widen(writer: Writer, variable: Any, value: Expr) -> Expr:
        def cast(operand: Expr, dtype: str) -> Expr:
            changes = is_float(operand) and dtype_of(operand) != dtype
            return writer.emit(R.astype(operand, dtype)) if changes else operand

        if op_of(value) == "call_tir":  # written for its own types
            dtypes = iter(map(dtype_of, originals[variable].args[1].fields))
            return substitute(value, lambda operand: cast(operand, next(dtypes)))
        if op_of(value) in _ROW_NORMS and over_last_axis(value.attrs.axes, value.args[0]):
            return _norm(writer, value.attrs.epsilon, *(cast(x, "float64") for x in value.args))
        # TVM has these norms in no wider type.
        widest = (
            "float32"
            if op_of(value) in ("layer_norm", "group_norm", "instance_norm")
            else "float64"
        )
        value = substitute(value, lambda operand: cast(operand, widest))
        return R.matmul(*value.args) if op_of(value) == "matmul" and is_float(variable) else value

    originals = dict(bindings(function))
    wide = {
        p: relax.Var(p.name, relax.TensorType(shape_of(p), "float64"))
        for p in function.params
        if is_float(p)
    }
    module = relax.transform.DecomposeOpsForInference()(rewrite(written, widen, wide))
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())

    def run(case: Arrays) -> list[Array]:
        given = [(imported.weights | case)[param.name] for param in function.params]
        arrays = (each.astype("float64") if "float" in each.dtype.name else each for each in given)
        return [each.numpy() for each in machine["main"](*map(tvm.runtime.tensor, arrays))]

    return run
