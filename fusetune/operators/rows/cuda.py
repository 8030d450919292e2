"""Row kernels in CUDA: softmax, norms, elementwise chains and copies.

Memory moves in runs of up to 16 bytes. If the formula has a reduction, each warp takes a row.
Otherwise each thread takes one run.
"""

from __future__ import annotations

import math

from fusetune.devices.cuda.program import DeviceProgram, Launch
from fusetune.devices.cuda.ranges import (
    MOST_COUNT,
    c_size,
    sizes_source,
    steps_over,
    sure_factor,
    with_sizes,
)
from fusetune.devices.cuda.source import WARP_SIZE, source_beside
from fusetune.operators.rows.kernel import RowKernel
from fusetune.sizes import is_varying, most, symbols_of
from fusetune.spaces.cuda.formula import (
    SPELLINGS,
    TYPES,
    address,
    constant,
    expression,
    formula_source,
)
from fusetune.workloads.graph.formula import Formula, Operand
from fusetune.workloads.graph.layout import comes_in_runs, is_flat

_JOINS = {"sum": SPELLINGS["add"], "max": SPELLINGS["maximum"], "max_number": "fmaxf({}, {})"}


def row_program(kernel: RowKernel, threads: int, run: int) -> DeviceProgram:
    """Generate the kernel's CUDA source and its launch.

    `run` is the elements in one load, or fewer if the rows aren't multiples of it at every size.
    """
    formula, (rows, columns), symbols = kernel.formula, kernel.shape, symbols_of(kernel)
    run = math.gcd(run, sure_factor(columns))
    arrays, reductions = (*formula.operands, kernel.output), formula.reductions()
    threads_per_row = WARP_SIZE if reductions else columns // run
    names = tuple(each.name for each in kernel.arguments)
    parameters = [f"const {TYPES[a.dtype]}* {n}" for a, n in zip(arrays, names, strict=True)]
    parameters[-1] = parameters[-1].removeprefix("const ")
    preamble = [formula_source(kernel.output.dtype), source_beside(__file__, "rows.cuh")]
    lanes, all_threads = c_size(threads_per_row), rows * threads_per_row
    narrows = is_varying(threads_per_row) and most(all_threads) <= MOST_COUNT
    thread = "(unsigned)thread" if narrows else "thread"  # which is quicker to divide
    body = [
        f"constexpr unsigned RUN = {run};",
        f"const Size thread = (Size)blockIdx.x * {threads} + threadIdx.x;",
        f"const Size row = {thread} / {lanes};",
        f"const unsigned lane = {thread} % {lanes};",
        f"if (row >= {c_size(rows)}) return;",
    ]
    if symbols:
        preamble.append(sizes_source(symbols))
        parameters[0] = f"SIZE_PARAMETERS {parameters[0]}"
        body.insert(0, "const Sizes sizes = SIZES;")
    body += [
        f"{n} += {address(a.layout.axes[0], 'row')};" for a, n in zip(arrays, names, strict=True)
    ]
    sweep = f"for (Size column = lane * RUN; column < {c_size(columns)}; column += {lanes} * RUN)"
    known: set[int] = set()
    for place in reductions:
        op, (argument,), _ = formula.terms[place]
        join = f"t{place} = " + _JOINS[op]
        body.append(f"float t{place} = {constant(0 if op == 'sum' else -math.inf)};")
        use = join.format(f"t{place}", f"t{argument}") + ";"
        body += _pass(formula, argument, known, run, sweep, use, "")
        other = f"__shfl_xor_sync(~0u, t{place}, span)"
        body.append(
            f"for (unsigned span = 1; span < 32; span *= 2) {join.format(f't{place}', other)};"
        )
        known.add(place)

    result, output = len(formula.terms) - 1, names[-1]
    if is_flat(kernel.output.layout.axes[1]):
        body += [_term(formula, each) for each in formula.needs(result, known)]
        body.append(f"if (lane == 0) narrow(*{output}, t{result});")
    else:
        body.append(f"Pack<{TYPES[kernel.output.dtype]}, RUN> run;")
        store = f"write_run({output} + column, run);"
        body += _pass(formula, result, known, run, sweep, f"narrow(run.at[i], t{result});", store)
    head = f'extern "C" __global__ void __launch_bounds__({threads}) rows({", ".join(parameters)})'
    source = "\n".join([*preamble, head + " {", *(f"  {line}" for line in body), "}\n"])
    arguments, grid = with_sizes(symbols, *names), (steps_over(all_threads, threads), 1)
    return DeviceProgram(source, (Launch("rows", arguments, grid, (threads, 1)),))


def _pass(
    formula: Formula, place: int, known: set[int], run: int, sweep: str, use: str, finish: str
) -> list[str]:
    """Return the source lines of one pass along a row, which computes term `place`.

    The terms that are constant along the row come first, and are added to `known`. A loop then runs
    the statement `use` for each element, and `finish` for each run.
    """
    needed, varying = formula.needs(place, known), formula.varying()
    lines = [_term(formula, each) for each in needed if each not in varying]
    known.update(set(needed) - varying)
    lines.append(sweep + " {")
    for op, _, number in (formula.terms[each] for each in needed if each in varying):
        if op == "load":
            lines.append(f"  {_fetch(int(number), formula.operands[int(number)], run)}")
    lines += ["  #pragma unroll", "  for (unsigned i = 0; i < RUN; ++i) {"]
    lines += [f"    {_term(formula, each)}" for each in needed if each in varying]
    lines += [f"    {use}", "  }"]
    if finish:
        lines.append(f"  {finish}")
    return [*lines, "}"]


def _fetch(number: int, operand: Operand, run: int) -> str:
    """Return the statement that loads a run of an operand, at once if it is contiguous."""
    runs = operand.layout.axes[1]
    if comes_in_runs(runs, run):
        return f"const auto run{number} = read_run<RUN>(array{number} + {address(runs, 'column')});"
    return (
        f"Pack<{TYPES[operand.dtype]}, RUN> run{number}; for (unsigned i = 0; i < RUN; ++i) "
        f"run{number}.at[i] = array{number}[{address(runs, '(column + i)')}];"
    )


def _term(formula: Formula, place: int) -> str:
    """Return the statement that defines term `place` as the variable `t<place>`."""
    op, _, number = term = formula.terms[place]
    if op != "load":
        value = expression(term)
    elif is_flat(formula.operands[int(number)].layout.axes[1]):
        value = f"as_float(*array{number})"
    else:
        value = f"as_float(run{number}.at[i])"
    return f"const float t{place} = {value};"
