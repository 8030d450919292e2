"""Make the workload of a PrimFunc, from its arguments and its loops. Runs in a worker."""

from __future__ import annotations

import contextlib
import hashlib
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from fusetune.arrays import Argument
from fusetune.devices.target import Target
from fusetune.errors import InputError
from fusetune.operators.tir.blocks import Blocks, with_unit_reductions_initialised
from fusetune.operators.tir.schedule import scheduled
from fusetune.operators.tir.space import space_of
from fusetune.operators.tir.varying import is_named_size
from fusetune.operators.tir.workload import Tir


def describe(function: Any, slug: str, arguments: tuple[Argument, ...], target: Target) -> Tir:
    """Return the function's workload. It has a nest only if the family can schedule that."""
    function = _at_no_offset(function.without_attr("global_symbol"))
    arrays = function.params[: len(arguments)]  # any others are named sizes
    roles = dict(zip(arguments, (_role(function, each) for each in arrays), strict=True))
    if not (outputs := tuple(each for each in arguments if "written" in roles[each])):
        raise InputError(f"{slug} writes none of its arguments, so it has no result.")
    inputs = tuple(each for each in arguments if "read" in roles[each] or not roles[each])
    digest = hashlib.sha256(function.script().encode()).hexdigest()[:8]
    opaque = Tir(slug, digest, arguments, inputs, outputs, None, tvm.ir.save_json(function))
    with contextlib.suppress(s_tir.ScheduleError, ValueError):
        workload = replace(opaque, nest=Blocks(with_unit_reductions_initialised(function)).nest())
        scheduled(workload, target, space_of(workload, target).default)
        return workload
    return opaque


def _at_no_offset(function: Any) -> Any:
    """Fix at zero each argument's offset that is left open, as `te.extern` leaves them."""
    arrays = (each for each in function.params if not is_named_size(each))
    open_ = (each for each in arrays if isinstance(each.elem_offset, tirx.Var))
    fixed = {each: tirx.decl_buffer(each.shape, each.dtype, each.name) for each in open_}
    return function.specialize(fixed) if fixed else function


def _role(function: Any, parameter: Any) -> set[str]:
    """Say whether a parameter is "written", and whether it is "read" before that."""
    blocks: list[Any] = []
    tvm_ffi.structural_walk(function.body, (s_tir.SBlock, blocks.append))
    starts = [each.init for each in blocks if each.init is not None]
    if any(_accesses(start, parameter)[:1] == ["written"] for start in starts):
        return {"written"}
    accesses = _accesses(function.body, parameter)
    return {"written"} if accesses[:1] == ["written"] else set(accesses)


def _accesses(statement: Any, buffer: Any) -> list[str]:
    """List the reads and writes of a buffer, in the order in which they run."""
    found: list[Any] = []
    kinds = (tvm.ir.TensorLoad, tirx.BufferStore)
    tvm_ffi.structural_walk(statement, (kinds, found.append), order="post")
    accesses = (
        (each.buffer, "written") if isinstance(each, tirx.BufferStore) else (each.source, "read")
        for each in found
    )
    return [kind for accessed, kind in accesses if accessed.same_as(buffer)]
