"""Compile one of a model's kernels to an object file, once for all candidates. Runs in a worker."""

from __future__ import annotations

import contextlib
import pickle
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from fusetune.arrays import ITEM_BYTES, Argument, Array
from fusetune.devices.cuda.compiler import compile_cubin
from fusetune.devices.cuda.program import DeviceProgram
from fusetune.devices.target import CudaTarget, Target
from fusetune.passes.fallback import as_workload
from fusetune.runners import stub
from fusetune.sizes import Symbol, symbols_of, variable_of
from fusetune.spaces.codegen.bindings import check_bindings
from fusetune.spaces.family import Family, Program, lower
from fusetune.spaces.space import Config
from fusetune.workloads.graph.kernels import Fallback, digest_of
from fusetune.workloads.pieces import Piece, pieces_of
from fusetune.workloads.workload import Kernel


@dataclass(frozen=True)
class Packing:
    """How a kernel wants its second argument, a constant, laid out."""

    of: str  # the name of the workload that it is an argument of
    layout: Argument
    pack: Callable[[Array], Array]


@dataclass(frozen=True)
class Object:
    """A compiled kernel: a folder with host.o, kernel.tir and, for a GPU, kernel.cu and .cubin."""

    function: str
    arguments: tuple[Argument, ...]
    packing: Packing | None = None
    kernel_table: bytes = b""
    extensions: tuple[str, ...] = ()
    symbols: tuple[Symbol, ...] = ()  # the sizes that its function takes after the arrays

    def copy_sources(self, cache: Path, folder: Path) -> None:
        (folder / "kernels").mkdir(exist_ok=True)
        for file in (cache / self.function).glob("kernel.*"):
            shutil.copy(file, folder / "kernels" / f"{self.function}{file.suffix}")


Compiled = list[tuple[Piece, Object]]
"""A kernel's compiled form for each piece of its range. One of fixed sizes has a single piece."""


def compile_pieces(
    kernel: Kernel, config: Config, families: Sequence[Family], target: Target, cache: Path
) -> Compiled:
    pieces = pieces_of(config)
    return [(each, compile_kernel(kernel, each.config, families, target, cache)) for each in pieces]


def compile_kernel(
    kernel: Kernel, config: Config, families: Sequence[Family], target: Target, cache: Path
) -> Object:
    """Compile a kernel into its own folder of `cache`, unless it is there already.

    The folder has the name of the compiled function, which holds a hash of the kernel and config.
    """
    name = f"{kernel.function}_{digest_of((kernel, sorted(config.items())))}"
    if not (cache / name).exists():
        folder, symbols = Path(tempfile.mkdtemp(dir=cache)), symbols_of(kernel)
        kernel = kernel.lowered_as(target)
        kernel = as_workload(kernel, target) if isinstance(kernel, Fallback) else kernel
        lowered = lower(families, kernel, target, config)
        if isinstance(lowered, DeviceProgram):
            assert isinstance(target, CudaTarget)
            built = _from_cuda_source(lowered, kernel, target, name, folder, symbols)
        else:
            assert isinstance(lowered, Program)
            built = _from_tir(lowered, kernel, target, name, folder, symbols)
        (folder / "object").write_bytes(pickle.dumps(replace(built, symbols=symbols)))
        with contextlib.suppress(OSError):  # another worker got there first
            folder.rename(cache / name)
        shutil.rmtree(folder, ignore_errors=True)
    return pickle.loads((cache / name / "object").read_bytes())


def _write(program: Program, target: Target, folder: Path) -> Any:
    """Build a module, write its host.o and kernel.tir into `folder`, and return it built."""
    built = tvm.tirx.build(program.module, program.tvm_target(target), pipeline=program.pipeline)
    built.write_to_file(str(folder / "host.o"))
    (folder / "kernel.tir").write_text(program.module.script())
    return built


def _taking(function: Any, symbols: Sequence[Symbol]) -> Any:
    """Return the function with an int64 parameter for each named size, after its arrays."""
    if not symbols:
        return function
    parameters = [*function.params, *map(variable_of, symbols)]
    return tvm.tirx.PrimFunc(parameters, function.body, function.ret_type, function.attrs)


def _at_any_address(function: Any) -> Any:
    """Drop TVM's promise that arrays are 64-byte aligned, so that a caller's need no copy."""

    def loosened(buffer: Any) -> Any:
        old, name = buffer.ty, buffer.name
        item_bytes = ITEM_BYTES[str(old.dtype)]
        if old.data_alignment <= item_bytes:
            return buffer
        options = {"strides": old.strides, "layout": old.layout}
        return tvm.tirx.decl_buffer(
            old.shape, old.dtype, name, data_alignment=item_bytes, **options
        )

    new = {each: loosened(each) for each in function.params}
    if all(old.same_as(each) for old, each in new.items()):
        return function
    return tvm_ffi.structural_map(function, (tvm.tirx.Var, lambda v: new.get(v, v)), order="post")


def _from_tir(
    program: Program,
    kernel: Kernel,
    target: Target,
    name: str,
    folder: Path,
    symbols: Sequence[Symbol],
) -> Object:
    functions = [*program.module.functions.values()]
    (function,) = (each for each in functions if each.attrs["global_symbol"] == kernel.function)
    function = function if isinstance(target, CudaTarget) else _at_any_address(function)
    module = tvm.IRModule({name: _taking(function, symbols).with_attr("global_symbol", name)})
    for packer in (each for each in functions if each.attrs["global_symbol"] == "pack_b"):
        module[f"{name}_pack_b"] = packer.with_attr("global_symbol", f"{name}_pack_b")
    program = replace(program, module=module)
    if isinstance(target, CudaTarget):
        check_bindings(module, target)
        built = _write(program, target, folder)
        compile_cubin(built.imports[0].inspect_source(), target.build_arch, folder)
        return Object(name, kernel.arguments, kernel_table=stub.kernel_table_of(built))
    _write(program, target, folder)
    if not (program.packed_b and program.pack and kernel.tuned_as):
        return Object(name, kernel.arguments, extensions=program.extensions)
    first, _, *others = kernel.arguments
    packing = Packing(kernel.tuned_as.name, program.packed_b, program.pack)
    return Object(name, (first, program.packed_b, *others), packing, extensions=program.extensions)


def _from_cuda_source(
    program: DeviceProgram,
    kernel: Kernel,
    target: CudaTarget,
    name: str,
    folder: Path,
    symbols: Sequence[Symbol],
) -> Object:
    # A library finds a launch's kernel by name among all its cubins, so each name must be unique.
    names = "|".join(launch.kernel for launch in program.launches)
    launches = tuple(replace(each, kernel=f"{name}_{each.kernel}") for each in program.launches)
    source = re.sub(rf"\b({names})(?=\()", rf"{name}_\1", program.source)
    program = replace(program, source=source, launches=launches)
    compile_cubin(source, target.build_arch, folder)
    host = _taking(stub.host_module(name, kernel.arguments, program)[name], symbols)
    _write(Program(tvm.IRModule({name: host}), "tirx"), target, folder)
    return Object(name, kernel.arguments, kernel_table=stub.kernel_table(program))
