"""The formula of an attention's scores, as CUDA C++."""

from __future__ import annotations

import math
from collections.abc import Iterable

from fusetune.arrays import GPU_ALIGNMENT_BYTES, ITEM_BYTES
from fusetune.devices.cuda.ranges import c_size, sure_factor
from fusetune.operators.attention.fused import FusedAttention
from fusetune.sizes import exact_quotient, is_varying
from fusetune.spaces.cuda.formula import TYPES, address, constant, expression
from fusetune.workloads.graph.formula import Formula, Operand, Term
from fusetune.workloads.graph.layout import Runs

# Wider operands would hold too many registers while the keys are multiplied.
_MOST_EARLY_BYTES = 2


def _spacings(last: Runs, *others: Runs) -> list[int]:
    """Return the sizes that a run along an array's last axis must divide, to be aligned."""
    if not last or last[-1][1] != 1:
        return [1]
    return [last[-1][0], *(stride for runs in (last[:-1], *others) for _, stride in runs)]


def _longest_run(dtype: str, spacings: Iterable[int]) -> int:
    return math.gcd(8, GPU_ALIGNMENT_BYTES // ITEM_BYTES[dtype], *spacings)


def aligned_run(dtype: str, last: Runs, *others: Runs) -> int:
    """Return the most elements along an array's last axis that are always adjacent and aligned.

    They are at most eight, and at most 16 bytes.
    """
    return _longest_run(dtype, map(sure_factor, _spacings(last, *others)))


def scores_source(kernel: FusedAttention) -> str:
    """Return the C++ that turns products into scores. It defines:

    - `OPERAND_PARAMETERS` and `OPERANDS`, which declare the formula's operands and list them.
    - `Scores`, which is made from the sizes and `OPERANDS`. Its `fetch` loads them at eight keys of
      a row, and its `of` gives the score at one of those keys.
    - `EXPONENT_FACTOR`, which makes a difference of scores a power of two.
    """
    # A scale with nothing else costs no instruction, since it joins the exponent's factor.
    scale = kernel.plain_scale
    formula = Formula((Term("product"),), kernel.scores.operands) if scale else kernel.scores
    operands = [(n, TYPES[each.dtype], each) for n, each in enumerate(formula.operands)]
    matrix_rows = kernel.attention.group * kernel.attention.length
    loads, alignments = [], list[str]()
    for n, _, operand in operands:
        rows, keys = operand.layout.axes
        # Loads are wide at the sizes that align them, which `are_aligned` tests for.
        spacings = _spacings(keys, rows)
        run = _longest_run(operand.dtype, (each for each in spacings if not is_varying(each)))
        alignments += (f"{c_size(each)} % {run} == 0" for each in spacings if is_varying(each))
        # At one address, the compiler loads an operand once for all of a thread's rows.
        row = address(rows, "first_row" if _repeats_over(operand, matrix_rows) else "row")
        offset = f"[&](Size key) {{ return {address(keys, 'key')}; }}"
        load = f"load<ALIGNED ? {run} : 1>(sizes, operand{n} + {row}, key, {offset})"
        loads.append(f"to.run{n}.{load};")
        alignments.append(f"is_aligned(operand{n}, {run * ITEM_BYTES[operand.dtype]})")
    is_early = sum(ITEM_BYTES[each.dtype] for each in formula.operands) <= _MOST_EARLY_BYTES
    terms = (f"const float t{n} = {_value(term)};" for n, term in enumerate(formula.terms))
    parameters = (f"const {kind}* __restrict__ operand{n}, " for n, kind, _ in operands)
    lines = "\n    ".join
    return f"""#define OPERAND_PARAMETERS {"".join(parameters)}
#define OPERANDS {", ".join(f"operand{n}" for n, _, _ in operands)}
#define EXPONENT_FACTOR {constant((scale or 1) * math.log2(math.e))}

struct Scores {{
  Sizes sizes;
  {" ".join(f"const {kind}* operand{n};" for n, kind, _ in operands)}
  struct Fetched {{ {" ".join(f"EightKeys<{kind}> run{n};" for n, kind, _ in operands)} }};
  static constexpr bool FETCHES_EARLY = {is_early:d};

  DEVICE bool are_aligned() const {{ return {" && ".join(alignments) or "true"}; }}

  template <bool ALIGNED>
  DEVICE void fetch(Fetched& to, Size first_row, Size row, unsigned key) const {{
    {lines(loads)}
  }}

  static DEVICE float of(float product, const Fetched& fetched, unsigned i) {{
    {lines(terms)}
    return t{len(formula.terms) - 1};
  }}
}};
"""


def _repeats_over(operand: Operand, count: int) -> bool:
    """Return whether an operand is the same in the `count` rows from any multiple of `count`."""
    rows = operand.layout.axes[0]
    return not rows or (rows[-1][1] == 0 and exact_quotient(rows[-1][0], count) is not None)


def _value(term: Term) -> str:
    if term.op == "product":
        return "product"
    if term.op == "load":
        return f"as_float(fetched.run{int(term.number)}.at[i])"
    return expression(term)
