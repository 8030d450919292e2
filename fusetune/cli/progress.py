"""Live progress on stderr: one redrawn line on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import math
import sys
import time

from rich.console import Console
from rich.live import Live
from rich.text import Text

from fusetune.cli import text
from fusetune.results.history import History
from fusetune.search.loop import Budget

_PLAIN_EVERY_S = 5.0
_BAR_WIDTH = 12


class Progress:
    def __init__(self, history: History, budget: Budget) -> None:
        self._history, self._budget = history, budget
        self._start = time.monotonic()
        self._resumed = len(history.trials)
        self._first_trial_at: float | None = None
        self._printed_at = -math.inf
        console = Console(stderr=True)
        # Redrawn between measurements only: a refresh thread would run beside the timed kernel.
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._plain = not console.is_terminal

    def __enter__(self) -> Progress:
        if not self._plain:
            self._live.start()
            self._show("starting workers")
        return self

    def __exit__(self, *_: object) -> None:
        if not self._plain:
            self._live.stop()

    def searching(self) -> None:
        now = time.monotonic()
        self._first_trial_at = self._first_trial_at or now
        if self._plain and now - self._printed_at < _PLAIN_EVERY_S:
            return
        self._printed_at = now
        left_s = self._budget.deadline - now
        if (paced := len(self._history.trials) - self._resumed - 1) >= 4:
            trials_left = self._budget.trials - len(self._history.trials)
            left_s = min(left_s, trials_left * (now - self._first_trial_at) / paced)
        self._show(f"{text.duration(max(0, left_s))} left" if left_s < math.inf else "")

    def confirming(self) -> None:
        self._show("confirming the finalists")

    def _show(self, doing: str) -> None:
        history, limit = self._history, self._budget.trials
        parts = [
            f"trial {len(history.trials)}"
            + (f"/{limit}" if len(history.trials) <= limit < math.inf else "")
        ]
        if (ranked := history.ranked()) and (best_ms := history.steady_ms(ranked[0])):
            parts.append(f"best {text.milliseconds(best_ms)}")
        parts.append(f"failed: {text.counts(history.failures()) or 'none'}")
        line = " | ".join(filter(None, [*parts, doing]))
        if self._plain:
            print(line, file=sys.stderr, flush=True)
            return
        by_time = (time.monotonic() - self._start) / max(self._budget.deadline - self._start, 1e-9)
        filled = round(_BAR_WIDTH * min(1, max(len(history.trials) / limit, by_time)))
        bar = (("━" * filled, "green"), ("━" * (_BAR_WIDTH - filled), "bright_black"))
        self._live.update(Text.assemble(*bar, " ", line), refresh=True)
