"""The tiled family's knobs, rules and source. It takes every GEMM whose a and b have one type."""

from __future__ import annotations

from functools import partial

from fusetune.arrays import ceil_div
from fusetune.devices.cuda.source import source_beside
from fusetune.devices.opencl.program import Launch, OpenClProgram
from fusetune.devices.target import OpenClTarget
from fusetune.errors import Problem
from fusetune.operators.gemm.workload import Gemm
from fusetune.spaces.family import Family
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Config, Space

_TYPES = {
    "float32": "float",
    "float16": "half",
    "bfloat16": "ushort",
    "int8": "char",
    "int32": "int",
}
_WIDTHS = (1, 2, 4, 8, 16)
# The sums that fit a work-item's registers, by whether the device is a CPU.
_MOST_SUMS = {False: 128, True: 512}
_MOST_UNROLLED = 1024  # with more unrolled multiply-adds, the driver takes many seconds to compile


def _space(gemm: Gemm, target: OpenClTarget) -> Space:
    def knob(name: str, choices: tuple[int, ...], extent: int, likely: int) -> Knob:
        useful = tuple(each for each in choices if each < 2 * extent)
        return Knob(name, useful, min(likely, useful[-1]))

    def features(config: Config) -> dict[str, float]:
        rows, columns = _block(config)
        covered = ceil_div(gemm.m, rows) * rows * ceil_div(gemm.n, columns) * columns
        return {
            "block_m": rows,
            "block_n": columns,
            "sums": config["rows"] * config["vectors"] * config["width"],
            "threads": config["down"] * config["across"],
            "waste": covered / (gemm.m * gemm.n),
        }

    rows, width, across = (8, 16, 4) if target.is_cpu else (4, 4, 16)
    knobs = (
        knob("rows", (1, 2, 4, 8), gemm.m, rows),
        knob("vectors", (1, 2, 4), gemm.n, 1),
        knob("width", _WIDTHS, gemm.n, width),
        knob("down", (1, 2, 4, 8, 16, 32), gemm.m, max(1, min(16, target.max_threads // across))),
        knob("across", (1, 2, 4, 8, 16, 32, 64), gemm.n, min(across, target.max_threads)),
        knob("depth", (1, 4, 8, 16, 32, 64), gemm.k, 16),
    )
    return Space(knobs, partial(_problems, target), features)


def _block(config: Config) -> tuple[int, int]:
    """Return the rows and columns of C that one work-group computes."""
    return config["down"] * config["rows"], config["across"] * config["vectors"] * config["width"]


def _problems(target: OpenClTarget, config: Config) -> list[Problem]:
    if config["width"] not in _WIDTHS:
        return [Problem("width", f"width must be one of {', '.join(map(str, _WIDTHS))}.")]
    vectors, depth = config["rows"] * config["vectors"], config["depth"]
    needs = (
        ("across", "work-items", config["down"] * config["across"], target.max_threads),
        ("depth", "bytes of local memory", 4 * depth * sum(_block(config)), target.shared_bytes),
        ("rows", "sums in a work-item", vectors * config["width"], _MOST_SUMS[target.is_cpu]),
        ("depth", "unrolled multiply-adds", vectors * depth, _MOST_UNROLLED),
    )
    return [
        Problem(knob, f"that takes {needed} {what}, and the most is {most}.")
        for knob, what, needed, most in needs
        if needed > most
    ]


def _epilogue(gemm: Gemm) -> str:
    """Return the epilogue as a C expression of the sum `x`, its `column` and its offset `at`."""
    steps = {
        "bias": "({} + LOAD_OUT(bias, column))",
        "residual": "({} + LOAD_OUT(residual, at))",
        "gate": "({} * LOAD_OUT(gate, at))",
        "scale": f"({{}} * {gemm.scale:.9e}f)",
    }
    text = "x"
    for step in gemm.epilogue:
        text = steps.get(step, step + "({})").format(text)
    return text


def _lower(gemm: Gemm, target: OpenClTarget, config: Config) -> OpenClProgram:
    width, total = config["width"], _TYPES[gemm.sum_dtype]
    is_large = max(each.size for each in gemm.arguments) > 2**30
    whole_vectors = gemm.dtype == "float32" and not gemm.b_transposed and gemm.n % width == 0
    definitions = {
        **{name.upper(): value for name, value in config.items() if name != "family"},
        "M": gemm.m,
        "N": gemm.n,
        "K": gemm.k,
        "A_TRANSPOSED": int(gemm.a_transposed),
        "B_TRANSPOSED": int(gemm.b_transposed),
        "WHOLE_VECTORS": int(whole_vectors),
        "Item": _TYPES[gemm.dtype],
        "Out": _TYPES[gemm.out_dtype],
        "Sum": total,
        "Vector": f"{total}{width}" if width > 1 else total,
        "Index": "long" if is_large else "int",
        "LOAD_ITEM": f"load_{gemm.dtype}",
        "LOAD_OUT": f"load_{gemm.out_dtype}",
        "STORE_OUT": f"store_{gemm.out_dtype}",
        "LOAD_VECTOR(at)": f"vload{width}(0, at)" if width > 1 else "*(at)",
        "STORE_VECTOR(x, at)": f"vstore{width}(x, 0, at)" if width > 1 else "*(at) = (x)",
        "OPERAND_PARAMETERS": "".join(f"global const Out* {o.name}, " for o in gemm.inputs[2:]),
        "EPILOGUE(x, column, at)": _epilogue(gemm),
    }
    lines = [f"// {gemm.name}", *(f"#define {name} {value}" for name, value in definitions.items())]
    rows, columns = _block(config)
    groups = ceil_div(gemm.n, columns), ceil_div(gemm.m, rows), gemm.batch
    arguments = tuple(range(len(gemm.arguments)))
    launch = Launch("gemm", arguments, groups, (config["across"], config["down"], 1))
    return OpenClProgram("\n".join([*lines, "", source_beside(__file__, "gemm.cl")]), [launch])


def _declines(gemm: Gemm, target: OpenClTarget) -> list[Problem]:
    if gemm.is_plain:
        return []
    return [Problem("dtype", "tiled takes a and b of one type, and int8 only to give int32.")]


TILED = Family("tiled", 1, "gemm", ("opencl",), _space, _lower, _declines)
