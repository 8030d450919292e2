"""Generate the code that cuts heads into panels and threads' shares, as `Blocking` does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from fusetune.operators.attention.cpu.blocking import PANEL_COST, Blocking
from fusetune.sizes import is_varying, symbols_of
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    branch,
    choose,
    index,
    larger,
    let,
    loop,
    opaque,
    share,
    smaller,
)


class Panels:
    """The panels of one head. Their sizes are computed once, where this is made.

    `may_skip` says whether a panel is likely to leave out the keys past the diagonal.
    """

    def __init__(self, blocking: Blocking, may_skip: Expr) -> None:
        self._blocking, self.count, self._width = blocking, blocking.panels, blocking.width
        self._may_skip = may_skip
        if is_varying(blocking.steps):
            self.count = opaque(blocking.panels)
            self._width = opaque((self.count + blocking.steps - 1) // self.count)
        self._wide = opaque(blocking.steps - self.count * (self._width - 1))

    def emit(self, panel: Expr, body: Callable[[Expr, Expr], None]) -> None:
        """Emit `body(first row, width)`. The width is a constant unless the length varies."""
        width, wide, step = self._width, self._wide, self._blocking.step
        if isinstance(width, int):
            whole = partial(body, panel * width * step, width)
            slim = partial(body, (panel * (width - 1) + wide) * step, width - 1)
            branch(wide == self.count or panel < wide, whole, slim)
            return
        first, end = (opaque(self._steps_before(panel + n)) for n in range(2))
        body(first * step, let(end - first))

    def share(self, thread: Expr) -> Sequence[Expr]:
        """Return a thread's first panel, counted through all heads, and the one after its last."""
        blocking = self._blocking
        if blocking.threads == 1:
            return 0, let(blocking.heads * self.count)
        if symbols_of(blocking.attention):
            if self.shares_whole_heads:
                return [
                    opaque(n * self.count) for n in share(blocking.heads, blocking.threads, thread)
                ]
            return [self._first_of(thread + n) for n in range(2)]
        shares = Memory.stack(len(blocking.shares), "int64", 1)
        for place, first in enumerate(blocking.shares):
            shares.store_scalar(place, index(first))
        return [let(shares.scalar(thread + n)) for n in range(2)]

    @property
    def shares_whole_heads(self) -> bool:
        """Whether each thread is known to take all of a head's panels or none."""
        blocking = self._blocking
        if symbols_of(blocking.attention):
            return blocking.threads == 1 or blocking.heads % blocking.threads == 0
        return not any(first % blocking.panels for first in blocking.shares)

    def _first_of(self, thread: Expr) -> Expr:
        """Return the start of the panel that is nearest to a thread's even share of the work."""
        threads, mark = self._blocking.threads, let(thread * self._blocking.heads)
        total, done, before = (Memory.stack(1, "int64", 1) for _ in range(3))
        for memory in (total, done, before):
            memory.store_scalar(0, index(0))
        with loop(0, self.count) as panel:
            total.store_scalar(0, total.scalar(0) + self._cost(panel))
        with loop(0, self.count) as panel:
            cost = let(self._cost(panel))
            is_before = (done.scalar(0) * 2 + cost) * threads < total.scalar(0) * (
                mark % threads
            ) * 2
            before.store_scalar(0, before.scalar(0) + is_before.astype("int64"))
            done.store_scalar(0, done.scalar(0) + cost)
        return opaque(mark // threads * self.count + before.scalar(0))

    def _cost(self, panel: Expr) -> Expr:
        attention, step = self._blocking.attention, self._blocking.step
        first, end = (self._steps_before(panel + n) for n in range(2))
        keys = attention.kv_length
        if attention.diagonal is not None:
            last = (smaller(end * step, self._blocking.rows) - 1) // attention.group
            keys = choose(
                self._may_skip, larger(smaller(last + attention.diagonal + 1, keys), 0), keys
            )
        return index(end - first) * (keys + PANEL_COST)

    def _steps_before(self, panel: Expr) -> Expr:
        return panel * (self._width - 1) + smaller(panel, self._wide)
