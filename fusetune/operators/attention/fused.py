"""Attention with the strides and the scores that fusion, or a spec, gives it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal

from fusetune.arrays import Argument, Array, Bounds
from fusetune.operators.attention.bounds import attention_bounds
from fusetune.operators.attention.workload import Attention
from fusetune.sizes import is_varying
from fusetune.workloads.graph.formula import Formula, Operand, Term, Value
from fusetune.workloads.graph.kernels import flat_arguments
from fusetune.workloads.graph.layout import Layout
from fusetune.workloads.workload import Kernel

Guard = Literal["none", "masked", "nan", "flagged"]
"""The rows of a softmax whose weights become zeros, where they would be NaN: none, those whose
scores are all minus infinity, or also those with a score of NaN or plus infinity. With "flagged",
which no GPU gets, the scores are where(flag, -inf, ...), and the rows are those with the flag."""
TAME = 1e24
"""Keys that a formula hides are skipped only if the squares of a head's q, of its k and of its v
each add up to less than this. No product of q and k is then larger."""
NO_WEIGHT = 200  # exp(-200) is zero in float32


@dataclass(frozen=True)
class FusedAttention(Kernel):
    """A kernel y = softmax(scores(q kᵀ)) v. `attention` gives the sizes, and is what gets tuned.

    The axes of the four layouts are (batch, head, position, feature), and the last two have one
    stride each. k and v have `kv_heads` heads.

    `scores` is a formula of the term "product", the unscaled q·k. It holds the scale and any masks,
    so a kernel reads neither from `attention`. Its operands' rows are (batch, head, query) as one
    axis, and their columns are the keys. A score may be as low as float32's least number.

    The keys past `attention.diagonal` have no weight. If `scores_are_causal`, the formula itself
    hides them, and a kernel may skip them only if q, k and v are within `TAME`. The flag is never
    set for a GPU. If it also `checks_diagonal`, that is only a guess, which each call must test
    against its operands. The scores then never fall as the product rises.
    """

    op: ClassVar[str] = "attention"
    function: ClassVar[str] = "attention"

    attention: Attention
    q: Layout
    k: Layout
    v: Layout
    y: Layout
    scores: Formula
    guard: Guard = "masked"
    scores_are_causal: bool = False
    checks_diagonal: bool = field(default=False, metadata={"added_later": True})

    @classmethod
    def of(cls, kernel: Attention | FusedAttention) -> FusedAttention:
        """Return a model's kernel as it is, or a spec's attention in the same form."""
        if isinstance(kernel, FusedAttention):
            return kernel
        terms: dict[Term, int] = {}
        scaled, operands = Value(terms, Term("product")) * kernel.factor, []
        if kernel.mask:
            scaled.apply("add", Value(terms, Term("load")))
            domain = (kernel.batch * kernel.heads * kernel.length, kernel.kv_length)
            mask = Layout.dense(kernel.mask_shape).broadcast(kernel.scores_shape).reshape(domain)
            operands.append(Operand(kernel.dtype, mask))
        q, k, v = (Layout.dense(each.shape) for each in kernel.inputs[:3])
        return cls(kernel, q, k, v, q, Formula(tuple(terms), tuple(operands)))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        """q, k, v, the operands of the scores and y, as flat arrays."""
        layouts = self.q, self.k, self.v, self.y
        q, k, v, y = (Operand(self.attention.dtype, each) for each in layouts)
        return flat_arguments(q, k, v, *self.scores.operands, y)

    @property
    def operand_layouts(self) -> list[Layout]:
        """The layouts of the scores' operands, with the axes (batch, head, query, key)."""
        return [each.layout.reshape(self.attention.scores_shape) for each in self.scores.operands]

    def takes_its_ranges(self, on_gpu: bool) -> bool:
        return self.attention.takes_its_ranges(on_gpu)

    @property
    def deciding_size(self) -> int:
        return self.attention.deciding_size

    def bounds(self, inputs: Sequence[Array]) -> Bounds:
        return attention_bounds(self, inputs)

    @property
    def plain_scale(self) -> float | None:
        """The factor, if the scores are the product times a constant of an ordinary size."""
        terms = self.scores.terms
        ops = sorted(term.op for term in terms)
        if ops == ["product"]:
            return 1.0
        if ops != ["constant", "multiply", "product"]:
            return None
        factor = next(term.number for term in terms if term.op == "constant")
        return factor if not is_varying(factor) and 1e-6 <= factor <= 1e6 else None

    @property
    def tuned_as(self) -> Attention:
        return self.attention

    @property
    def sizes(self) -> tuple[int, ...]:
        batch, heads, length, kv_length = self.attention.scores_shape
        return (batch * heads, length, kv_length, self.attention.head_size)
