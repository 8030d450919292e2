"""Wrap a cubin as a TVM library: a host function that checks its arguments and launches."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from fusetune.arrays import GPU_ALIGNMENT_BYTES, Argument
from fusetune.devices.cuda.program import (
    TENSOR_MAP_OPTIONS,
    WORKSPACE,
    DeviceProgram,
    Launch,
    TensorMap,
)
from fusetune.devices.cuda.ranges import require_countable
from fusetune.devices.linker import IMPORTS, KEPT
from fusetune.sizes import evaluate, is_varying, least, most, variable_of

_AXES = ("blockIdx.x", "blockIdx.y", "threadIdx.x", "threadIdx.y")
_DYNAMIC_SHARED = "tirx.use_dyn_shared_memory"
_HANDLE, _INT64 = (struct.pack("<BBH", code, 64, 1) for code in (3, 0))  # as DLDataTypes
_SMALLEST_WORKSPACE = 2**16  # elements
_MULTIPROCESSORS = (2, 0, 7)  # kDLCUDA, the first GPU, and kMultiProcessorCount


def _launch_params(launch: Launch) -> list[str]:
    """Return TVM's names for a launch's parameters: grid, block and any dynamic shared memory."""
    return [*_AXES, _DYNAMIC_SHARED] if launch.shared_bytes else [*_AXES]


def _sizes(values: Iterable[int]) -> list[Any]:
    return [
        evaluate(each, variable_of) if is_varying(each) else tirx.const(each, "int64")
        for each in values
    ]


def _capacity(size: int) -> Any:
    """Return the elements to allocate for a workspace.

    A pool keeps a block of each size that it is asked for. So a size that varies is rounded up to
    its largest value, halved as often as still holds it.
    """
    needed, capacity = _sizes([size, room := most(size)])
    while is_varying(size) and (room := room // 2) >= max(_SMALLEST_WORKSPACE, least(size)):
        capacity = tirx.Select(needed <= room, tirx.const(room, "int64"), capacity)
    return capacity


@contextlib.contextmanager
def _unless_empty(launch: Launch) -> Iterator[None]:
    """Skip what is emitted within if the grid is empty, as the driver refuses that and its maps."""
    blocks = launch.grid[0]
    require_countable(f"the blocks of {launch.kernel}", blocks)
    if least(blocks) > 0:
        yield
    else:
        with T.If(_sizes([blocks])[0] > 0), T.Then():
            yield


def host_module(function: str, arguments: Sequence[Argument], program: DeviceProgram) -> Any:
    """Build the TIR host function that launches the program's kernels.

    It reads the GPU's multiprocessor count at run time, so it suits any card of the architecture.
    The variables of any named sizes are left free, for the caller to make parameters of.
    """

    def operand(argument: str | TensorMap | int) -> Any:
        if isinstance(argument, str):
            return arrays[argument].data
        if not isinstance(argument, TensorMap):
            return _sizes([argument])[0]
        encoded = T.Bind(tirx.tvm_stack_alloca("tensormap", 1))
        layout = _sizes([*argument.sizes, *argument.strides_bytes, *argument.box, 1, 1, 1])
        data = arrays[argument.array].data
        name = "runtime.cuTensorMapEncodeTiled"
        T.evaluate(
            tirx.call_packed(name, encoded, argument.dtype, 3, data, *layout, *TENSOR_MAP_OPTIONS)
        )
        return encoded

    def emit(launch: Launch) -> None:
        count = None
        if launch.resident_blocks:
            count = T.Bind(tirx.call_packed("runtime.GetDeviceAttr", *_MULTIPROCESSORS))
        extents = [*launch.grid_on(count, tirx.min, tirx.max), *launch.block, launch.shared_bytes]
        operands = [*map(operand, launch.arguments), *extents[: len(_launch_params(launch))]]
        T.evaluate(
            tirx.call_ffi_kernel(launch.kernel, *operands, launch_params=_launch_params(launch))
        )

    with IRBuilder() as builder, T.prim_func():
        T.func_attr({"global_symbol": function, "tirx.noalias": True})
        arrays = {
            each.name: T.arg(
                each.name,
                T.buffer(_sizes(each.shape), each.dtype, align=GPU_ALIGNMENT_BYTES, layout=None),
            )
            for each in arguments
        }
        if workspace := program.workspace:
            shape = [_capacity(workspace.size)]
            arrays[WORKSPACE] = T.alloc_buffer(shape, workspace.dtype, layout=None)
        for launch in program.launches:
            with _unless_empty(launch):
                emit(launch)
    return tvm.IRModule({function: builder.get()})


def _sized(content: bytes | str) -> bytes:
    """Serialise bytes or a string as TVM does, with the length first."""
    return (
        struct.pack("<Q", len(raw := content.encode() if isinstance(content, str) else content))
        + raw
    )


def _listed(items: Iterable[bytes]) -> bytes:
    """Serialise a list as TVM does, with the count first."""
    return struct.pack("<Q", len(every := list(items))) + b"".join(every)


def _numbers(*values: int, form: str = "<Q") -> bytes:
    return _listed(struct.pack(form, value) for value in values)


def _import_tree(count: int) -> bytes:
    """Serialise the import tree of a library with `count` imports, which import nothing."""
    return _numbers(0, *[count] * (count + 1)) + _numbers(*range(1, count + 1)) + _sized("_lib")


def kernel_table(program: DeviceProgram) -> bytes:
    """Serialise each kernel's name, argument types and launch parameters, as TVM does."""

    def entry(launch: Launch) -> bytes:
        is_map = _numbers(*(isinstance(each, TensorMap) for each in launch.arguments), form="<i")
        types = _listed(
            _HANDLE if isinstance(each, str | TensorMap) else _INT64 for each in launch.arguments
        )
        return (
            2 * _sized(launch.kernel)
            + types
            + _listed(map(_sized, _launch_params(launch)))
            + is_map
        )

    return _listed(map(entry, program.launches))


def kernel_table_of(module: Any) -> bytes:
    """Extract the kernel table from a module that TVM has built.

    In the serialised module, the table comes just before the CUDA source.
    """
    packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
    start = len(_sized(_import_tree(1) + _sized("cuda") + _sized(_sized("cuda"))))
    return packed[start : -len(_sized(module.imports[0].inspect_source()))]


def write_imports(cubins: Sequence[tuple[bytes, Path]], folder: Path) -> Path:
    """Write an assembly file that embeds cubins and their tables where TVM's runtime looks.

    Without a driver TVM itself can only embed source, which would need a compiler wherever the
    library is loaded. So this follows its serialisation of a library with CUDA imports.
    """
    blob = folder / KEPT / IMPORTS
    blob.parent.mkdir(exist_ok=True)
    modules = (_sized("cubin") + table + _sized(cubin.read_bytes()) for table, cubin in cubins)
    imports = b"".join(_sized("cuda") + _sized(module) for module in modules)
    blob.write_bytes(_sized(_import_tree(len(cubins)) + imports))
    symbol = tvm.get_global_func("runtime.ModuleImportsBlobName")()
    assembly = folder / "imports.s"
    assembly.write_text(
        f'.section .rodata\n.balign 64\n.globl {symbol}\n{symbol}:\n.incbin "{KEPT}/{IMPORTS}"\n'
        '.section .note.GNU-stack,"",%progbits\n'
    )
    return assembly
