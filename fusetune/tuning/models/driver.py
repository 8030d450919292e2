"""Generate the C source that calls a model's kernels in order."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fusetune.arrays import Argument
from fusetune.devices import native
from fusetune.devices.native import HEADER
from fusetune.sizes import Symbol, c_expression, defining_axes, is_varying
from fusetune.workloads.model import IndexLimit
from fusetune.workloads.pieces import NO_LIMIT


@dataclass(frozen=True)
class Call:
    """The call of a kernel that makes one step, while `deciding_size` is from `least` to `most`.

    Each operand is its argument, the index of the model's parameter that holds it, and its offset
    in bytes within that parameter. The kernel takes the values of `symbols` after those.
    """

    step: int
    label: str
    function: str
    operands: Sequence[tuple[Argument, int, int]]
    symbols: Sequence[Symbol] = ()
    deciding_size: int = 0
    least: int = 0
    most: int = NO_LIMIT


def driver_source(
    function: str,
    parameters: Sequence[Argument],
    calls: Sequence[Call],
    kind: str,
    alignment_bytes: int = native.ALIGNMENT_BYTES,
    outputs: range = range(0),
    limits: Sequence[IndexLimit] = (),
) -> str:
    """Return a function's C source: tables of its parameters and calls, followed by driver.c.

    The parameters that `outputs` numbers may overlap none before them. On the CPU, inputs of whole
    numbers must keep to their `limits`.
    """
    axes = defining_axes([each.shape for each in parameters])
    places = {symbol.size: place for place, symbol in enumerate(axes)}

    def number(size: int) -> int:
        return ~places.setdefault(size, len(places)) if is_varying(size) else size

    def numbers(values: Iterable[int]) -> str:
        return f"(const Number[]){{{', '.join(str(number(each)) for each in values) or 0}}}"

    def array(argument: Argument) -> str:
        code, bits = native.item_type(argument.dtype)
        return f"{{{len(argument.shape)}, {code}, {bits}, {numbers(argument.shape)}}}"

    def step(call: Call) -> str:
        operands = (f"    {{{n}, {number(at)}, {array(e)}}},\n" for e, n, at in call.operands)
        when = f"{number(call.deciding_size)}, {call.least}, {call.most}"
        sizes = (
            f"{len(call.symbols)}, {len(call.operands)}, {numbers(s.size for s in call.symbols)}"
        )
        head = f"  {{{call.step}, __tvm_ffi_{call.function}, {when}, {sizes}, (const Operand[]){{"
        return f"{head}  // {c_string(call.label)}\n{''.join(operands)}  }}}},"

    tables = [
        "static const Array PARAMETERS[] = {",
        *(f"  {array(each)}," for each in parameters),
        "};\nstatic const Step STEPS[] = {",
        *map(step, calls),
        "};\n",
    ]
    arrays = (*parameters, *(each for call in calls for each, _, _ in call.operands))
    definitions = {
        "ENTRY": f"__tvm_ffi_{function}",
        "NAME": c_string(function),
        "SIGNATURE": c_string(", ".join(map(str, parameters))),
        "ALIGNMENT_BYTES": alignment_bytes,
        "DEVICE_TYPE": native.DEVICE_TYPES[kind],
        "MOST_AXES": max(1, *(len(each.shape) for each in arrays)),
        "SIZE_COUNT": len(places),
        "FIRST_OUTPUT": outputs.start,
        "OUTPUTS_END": outputs.stop,
    }
    lines = [
        HEADER.read_text("utf-8"),
        Path(__file__).with_name("driver.h").read_text("utf-8"),
        *(f"#define {name} {value}" for name, value in definitions.items()),
        *(f"Kernel __tvm_ffi_{name};" for name in dict.fromkeys(c.function for c in calls)),
        *tables,
        _size_finder(axes, [*places]),
        _index_checker(parameters, limits if kind == "cpu" else ()),
        Path(__file__).with_name("driver.c").read_text("utf-8"),
    ]
    return "\n".join(lines)


def _size_finder(axes: dict[Symbol, tuple[int, int]], sizes: Sequence[int]) -> str:
    """Return the function that reads the named sizes off the arrays, and works out the others."""
    lines = ["static const char* find_sizes(const Tensor* const* given, int64_t* sizes) {"]
    for symbol, (parameter, axis) in axes.items():
        name, message = f"size_{symbol}", f"{symbol} must be from {symbol.least} to {symbol.most}"
        lines += [
            f"  const int64_t {name} = given[{parameter}]->shape[{axis}];",
            f'  if ({name} < {symbol.least} || {name} > {symbol.most}) return "{message}";',
        ]
    lines += (f"  sizes[{n}] = {c_expression(size, 'size_')};" for n, size in enumerate(sizes))
    return "\n".join([*lines, "  return 0;", "}\n"])


def _index_checker(parameters: Sequence[Argument], limits: Sequence[IndexLimit]) -> str:
    """Return the function that finds an input which holds an index beyond its table."""
    lines = ["static const char* check_indices(char* const* starts, char* const* ends) {"]
    for limit in limits:
        number, array = next((n, e) for n, e in enumerate(parameters) if e.name == limit.name)
        if "int" in array.dtype:
            item, message = f"{array.dtype}_t", f"must be from {limit.least} to {limit.most}"
            lines += [
                f"  for (const char* at = starts[{number}]; at < ends[{number}]; "
                f"at += sizeof({item})) {{",
                f"    {item} value;",
                "    __builtin_memcpy(&value, at, sizeof(value));",
                f"    if ((int64_t)value < {limit.least} || (int64_t)value > {limit.most})",
                f"      return {c_string(f'the values of {limit.name} {message}')};\n  }}",
            ]
    return "\n".join([*lines, "  return 0;", "}\n"])


def c_string(text: str) -> str:
    """Return the text as a C string literal, with octal escapes for any unsafe character."""

    def escaped(found: re.Match[str]) -> str:
        return "".join(f"\\{byte:03o}" for byte in found[0].encode(errors="backslashreplace"))

    return '"' + re.sub(r'[^ -~×]|["\\?]', escaped, text) + '"'
