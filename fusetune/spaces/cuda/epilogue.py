"""The epilogue of a sum of products, as CUDA C++ that is generated from its formula."""

from __future__ import annotations

import math

from fusetune.arrays import GPU_ALIGNMENT_BYTES, ITEM_BYTES
from fusetune.devices.cuda.ranges import sure_factor
from fusetune.devices.cuda.source import source_beside
from fusetune.spaces.cuda.formula import SPELLINGS, TYPES, address, expression
from fusetune.workloads.graph.formula import Formula, Operand
from fusetune.workloads.graph.layout import is_flat

# An exact division calls a subroutine, for which a tile's sums leave no registers.
_SPELLINGS = SPELLINGS | {"sigmoid": "reciprocal(1 + power_of_two(-1.44269504f * {}))"}


def epilogue_source(formula: Formula, output: Operand, width: int) -> str:
    """Return the C++ that finishes the sums of a result with two axes, rows and columns.

    Every array must start at a multiple of 16 bytes, and `Sum` and `Sizes` must be defined. The
    columns come in groups of `width`, which no run of sums crosses. The source defines:

    - `OPERAND_PARAMETERS` and `OPERANDS`, which declare a kernel's operands and list them.
    - `Epilogue`, which is made from the sizes and `OPERANDS`. Its `apply` finishes a run of sums at
      a `Place`.
    - `output_offset`, and `OUTPUT_RUN`, the columns that one instruction can store.
    """
    pointers = [f"const {TYPES[each.dtype]}*" for each in formula.operands]
    parameters = "".join(f"{kind} __restrict__ operand{n}, " for n, kind in enumerate(pointers))
    loads, prefetches = [], []
    for n, operand in enumerate(formula.operands):
        rows, columns = operand.layout.axes
        run = f"gcd(COUNT, {aligned_run(operand, width)})"
        offset = f"[&](unsigned column) {{ return {_offset(operand, 'column')}; }}"
        loads.append(f"Sum run{n}[COUNT];")
        loads.append(f"load_operand<{run}>(run{n}, operand{n}, place, {offset});")
        if not is_flat(columns):
            fetch = f"prefetch_line(operand{n} + {_offset(operand, 'place.column')});"
            prefetches.append(f"if (is_top) {fetch}" if is_flat(rows) else fetch)
    reads_rows = any(not any(map(is_flat, each.layout.axes)) for each in formula.operands)
    return f"""{source_beside(__file__, "epilogue.cuh")}
#define OPERAND_PARAMETERS {parameters}
#define OPERANDS {", ".join(f"operand{n}" for n in range(len(pointers)))}

struct Epilogue {{
  Sizes sizes;
  {" ".join(f"{kind} operand{n};" for n, kind in enumerate(pointers))}
  static constexpr bool PREFETCHES = {bool(prefetches):d}, READS_EACH_ROW = {reads_rows:d};

  template <unsigned COUNT> DEVICE void apply(Sum (&sums)[COUNT], const Place& place) const {{
{_indented(4, loads)}
#pragma unroll
    for (unsigned i = 0; i < COUNT; ++i) {{
{_indented(6, _terms(formula))}
    }}
  }}

  DEVICE void prefetch(const Place& place, bool is_top) const {{
{_indented(4, prefetches)}
  }}
}};

constexpr unsigned OUTPUT_RUN = {output_run(output, width)};
DEVICE Size output_offset(Sizes sizes, const Place& place) {{
  return {_offset(output, "place.column")};
}}
"""


def aligned_run(array: Operand, width: int) -> int:
    """Return the most columns of an array that are always adjacent and aligned, up to 16 bytes."""
    rows, columns = array.layout.axes
    if not columns or columns[-1][1] != 1:
        return 1
    strides = (stride for _, stride in (*rows, *columns[:-1]))
    factors = map(sure_factor, (width, columns[-1][0], *strides))
    return math.gcd(GPU_ALIGNMENT_BYTES // ITEM_BYTES[array.dtype], *factors)


def output_run(output: Operand, width: int) -> int:
    """Return the columns that a thread stores at once. A warp has only 8 of a fragment for each."""
    return math.gcd(aligned_run(output, width), 8)


def _offset(array: Operand, column: str) -> str:
    rows, columns = array.layout.axes
    return f"{address(rows, 'place.row')} + {address(columns, f'(Size){column}')}"


def _terms(formula: Formula) -> list[str]:
    """Return the statements that replace `sums[i]` with the formula's result."""
    lines = []
    for place, term in enumerate(formula.terms):
        if term.op == "product":
            value = "sums[i]"
        elif term.op == "load":
            value = f"run{term.number}[i]"
        else:
            value = expression(term, _SPELLINGS)
        lines.append(f"const Sum t{place} = {value};")
    return [*lines, f"sums[i] = t{len(lines) - 1};"]


def _indented(spaces: int, lines: list[str]) -> str:
    return "\n".join(" " * spaces + line for line in lines)
