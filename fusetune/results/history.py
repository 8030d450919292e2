"""What the measurements of one identity add up to."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from fusetune.results.record import Measurement, Role
from fusetune.spaces.space import Config, Space, parse_config

_PROGRESS = 0.99


class History:
    """Measurements, oldest first. Only the configs that `space` holds today can win."""

    def __init__(self, space: Space, rows: Iterable[Measurement] = ()) -> None:
        self.space = space
        self.rows: list[Measurement] = []
        self.trials: list[Measurement] = []
        self._eligible: list[Measurement] = []
        self._program_ms: dict[str | None, float] = {}
        self.add(rows)

    def add(self, rows: Iterable[Measurement]) -> None:
        for row in rows:
            self.rows.append(row)
            if row.role != Role.SEARCH:
                continue
            self.trials.append(row)
            if self.may_win(row):
                self._eligible.append(row)
            if row.time_ms is not None:
                self._program_ms.setdefault(row.program, row.time_ms)

    def config(self, row: Measurement) -> Config | None:
        """The row's config in today's knobs, if the family can still build it."""
        config = self.space.adopt(parse_config(row.config))
        return config if config is not None and self.space.valid(config) else None

    def configs(self, rows: Iterable[Measurement]) -> list[Config]:
        return [config for config in map(self.config, rows) if config is not None]

    def may_win(self, row: Measurement) -> bool:
        return (config := self.config(row)) is not None and config in self.space

    def steady_ms(self, row: Measurement) -> float | None:
        """The time with the machine's drift taken out: as if measured when its yardstick was."""
        if row.relative_time is not None and row.yardstick in self._program_ms:
            return row.relative_time * self._program_ms[row.yardstick]
        return row.time_ms

    def lessons(self) -> list[tuple[Config, float | None]]:
        """Each trial that today's knobs can express, with its steady time or None."""
        sound = {row.measurement_id for row in self.sound(self.trials)}
        return [
            (config, self.steady_ms(row) if row.measurement_id in sound else None)
            for row in self.trials
            if (config := self.config(row)) is not None
        ]

    def stale_trials(self) -> int:
        """How many have passed since the best time last fell by more than noise."""
        best_ms, stale = math.inf, 0
        for row in self.trials:
            time_ms = self.steady_ms(row) or math.inf
            best_ms, stale = (time_ms, 0) if time_ms < _PROGRESS * best_ms else (best_ms, stale + 1)
        return stale if best_ms < math.inf else 0

    def commonest_failure(self) -> str:
        failed = [row for row in self.rows if not row.ok and row.role != Role.BASELINE]
        status, count = Counter(row.status for row in failed).most_common(1)[0]
        example = next(row.error for row in reversed(failed) if row.status == status)
        return (
            f"The commonest cause, {count} of {len(failed)}, is {status}. The last such: {example}"
        )

    def failures(self) -> Counter[str]:
        return Counter(row.status for row in self.trials if not row.ok)

    def eligible(self) -> list[Measurement]:
        """The trials, failed ones too, of configs that may win."""
        return self._eligible

    def sound(self, rows: Iterable[Measurement]) -> list[Measurement]:
        """Those of `rows` whose program has never failed."""
        failed = {row.program for row in self.rows if not row.ok and row.program}
        return [row for row in rows if row.ok and row.program not in failed]

    def ranked(self) -> list[Measurement]:
        """The trials that may win, fastest first."""
        return sorted(self.sound(self._eligible), key=lambda row: self.steady_ms(row) or 0.0)

    def winner(self) -> Measurement | None:
        """The fastest of the latest confirmation, or the fastest trial if there has been none."""
        confirmed = self.sound(
            row for row in self.rows if row.role == Role.CONFIRM and self.may_win(row)
        )
        if not confirmed:
            return next(iter(self.ranked()), None)
        latest = [row for row in confirmed if row.run_id == confirmed[-1].run_id]
        return min(latest, key=lambda row: row.time_ms or 0.0)

    def best_so_far(self) -> Measurement | None:
        """The winner, unless the search has gone past its confirmation."""
        winner = self.winner()
        if winner and self.trials and self.trials[-1].created_at > winner.created_at:
            return next(iter(self.ranked()), winner)
        return winner

    def baseline(self, run_id: str) -> Measurement | None:
        timed = (row for row in self.rows if row.role == Role.BASELINE and row.run_id == run_id)
        return next(timed, None)
