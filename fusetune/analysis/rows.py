"""Load a results folder's rows, and group those that may be ranked together."""

from __future__ import annotations

from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from fusetune.analysis.groups import NONE, at, encode, last_of, together
from fusetune.analysis.limits import Limits, judged_again
from fusetune.analysis.selection import Selection, matching
from fusetune.arrays import Array
from fusetune.errors import InputError, Status
from fusetune.results.goal import TIME
from fusetune.results.parts import (
    SCHEMA,
    concatenated,
    existing,
    list_parts,
    oldest_first,
    read_each,
    withdrawn,
)
from fusetune.results.record import CUSTOM, GRAPH, IDENTITY_COLUMNS, Role

# No winner depends on these columns, so they are read only with `whole`.
_DETAILS = ("build_ms", "propose_ms", "measure_ms", "predicted_ms", "contention", "traceback")


class Rows:
    """The measurements of a results folder, without duplicates or withdrawn failures.

    Every array here has a cell for each measurement, oldest first. The table itself stays in its
    files' order, since moving a million rows' text takes longer than finding their winners.

    Rows whose `measure` gave numbers but no time are left out. A model that has `max_error` is
    judged by the limit of its latest run, or by the one in `limits`. `as_stored` turns both off.
    """

    def __init__(
        self,
        folder: str | Path,
        whole: bool = True,
        as_stored: bool = False,
        limits: Limits | None = None,
    ) -> None:
        self.folder = existing(folder)
        columns = [name for name in SCHEMA.names if whole or name not in _DETAILS]
        tables = read_each(self.folder, columns)
        self.skipped = [path for path in list_parts(self.folder) if path not in tables]
        self._table = concatenated([*tables.values()], columns)
        order = oldest_first(self._table)
        left_out = self._untimed() & (not as_stored)
        self._order = order[~(withdrawn(self._table) | left_out)[order]]
        if left_out.any() and not len(self._order):
            raise InputError(
                f"No measurement in {folder} has a {TIME}, and winners here go by time. "
                "`ft.load_results` and `tune dump --out FILE.csv` give all their numbers."
            )
        self.limits: Limits = {}
        if not as_stored:
            self._table, self.limits = judged_again(self._table, self._order, limits or {})
        self.coded, self.sound = cache(self._coded), cache(self._sound)

    def _untimed(self) -> Array:
        """Return a mask of the rows of searches whose `measure` gave named numbers but no time."""
        metrics = self._table["metrics"]
        has_time = pc.match_substring(metrics, f'"{TIME}":').fill_null(True)
        return ~has_time.to_numpy()

    def __len__(self) -> int:
        return len(self._order)

    def _coded(self, column: str) -> tuple[Array, list[Any]]:
        """Return a column as a code for each row, and the distinct values that the codes index."""
        codes, values = encode(self._table[column])
        return codes[self._order], values

    def numbers(self, column: str) -> Array:
        return self._table[column].to_numpy()[self._order]

    def take(self, positions: Array, *columns: str) -> Any:
        """Return the rows at `positions` as an Arrow table, with these columns or else all."""
        table = self._table.select(columns) if columns else self._table
        return table.take(self._order[positions])

    def having(self, column: str, *values: Any) -> Array:
        """Return a mask of the rows whose `column` holds one of these values."""
        codes, known = self.coded(column)
        wanted = set(values)
        return np.array([value in wanted for value in known], bool)[codes]

    @cached_property
    def identity(self) -> Array:
        """A code for each row's workload, device, timing mode and TVM version."""
        return together(*(self.coded(column)[0] for column in IDENTITY_COLUMNS))

    @cached_property
    def _code_scope(self) -> Array:
        """A code for the scope within which equal `program` hashes mean the same kernel.

        The scope is the identity. For a custom or graph row it includes the family's version, since
        only their hashes can stay the same when the code changes.
        """
        versions = self.coded("family_version")[0] + 1
        return together(self.identity, np.where(self.having("family", CUSTOM, GRAPH), versions, 0))

    @cached_property
    def times_ms(self) -> Array:
        """Each row's time, or NaN for a failure."""
        times_ms = self.numbers("time_ms")
        timed = self.having("status", Status.OK) & (times_ms > 0) & (times_ms < np.inf)
        return np.where(timed, times_ms, np.nan)

    def _sound(self, within_run: bool) -> Array:
        """Return a mask of the timed rows that no failure disqualifies, as in `History.sound`.

        With `within_run`, only the failures of a row's own run count.
        """
        sound, failed = ~np.isnan(self.times_ms), ~self.having("status", Status.OK)
        in_confirmation = failed & self.having("role", Role.CONFIRM)
        in_confirmation &= ~self.having("status", Status.BUILD_TIMEOUT)
        for column, failures in (("program", failed), ("config", in_confirmation)):
            values = pc.unique(self.take(np.flatnonzero(failures), column)[column]).drop_null()
            suspects, keys = self._holding(column, values)
            keys = np.unique(keys, return_inverse=True)[1]
            if within_run:
                keys = together(keys, self.coded("run_id")[0][suspects])
            # A wrong answer counts only against rows whose check was at least as strict.
            own = np.nan_to_num(self.take(suspects, "tolerance")["tolerance"].to_numpy())
            reach = np.where(self.having("status", Status.WRONG)[suspects], own, np.inf)
            furthest = np.full(len(suspects), -np.inf)
            np.maximum.at(furthest, keys[failures[suspects]], reach[failures[suspects]])
            sound[suspects[furthest[keys] >= own]] = False
        return sound

    @cached_property
    def steady_ms(self) -> Array:
        """Each row's drift-corrected time, as in `History.steady_ms`, or NaN if it isn't sound."""
        references = pc.unique(self._table["yardstick"]).drop_null()
        own, own_keys = self._holding("program", references)
        users, keys = self._holding("yardstick", references)
        timed = ~np.isnan(self.times_ms[own])
        own, own_keys = own[timed][::-1], own_keys[timed][::-1]  # so that the last is the oldest
        codes = np.unique(np.concatenate([own_keys, keys]), return_inverse=True)[1]
        first = last_of(codes[: len(own)], len(codes))[codes[len(own) :]]
        scaled_ms = at(self.times_ms[own], first, np.nan) * self.numbers("relative_time")[users]
        steady_ms = self.times_ms.copy()
        steady_ms[users] = np.where(scaled_ms > 0, scaled_ms, steady_ms[users])
        return np.where(self.sound(False), steady_ms, np.nan)

    def _holding(self, column: str, values: Any) -> tuple[Array, Array]:
        """Return the rows that hold one of these values, and a key for each value and scope."""
        if not len(values):
            return np.zeros(0, int), np.zeros(0, int)
        places = pc.index_in(self._table[column], values).fill_null(NONE).to_numpy()[self._order]
        found = np.flatnonzero(places != NONE)
        return found, self._code_scope[found].astype(np.int64) * len(values) + places[found]

    def selected(self, selection: Selection) -> Array:
        """Return the positions of the rows that match. A family's baselines come with it."""
        chosen = np.ones(len(self), bool)
        for key, words in vars(selection).items():
            if words is not None:
                column = "run_id" if key == "run" else key
                names = [name for name in self.coded(column)[1] if name is not None]
                chosen &= self.having(column, *matching(words, names, key))
        if len(self) and not chosen.any():
            raise InputError(f"No measurement in {self.folder} has all of: {selection}.")
        if selection.family:
            runs = together(self.identity, self.coded("run_id")[0])
            chosen |= self.having("family", None) & np.isin(runs, runs[chosen])
        return np.flatnonzero(chosen)

    def grouped(self, selection: Selection, by_run: bool = False) -> tuple[Array, Array]:
        """Return the positions of the selected rows, and the group that each is ranked in.

        Only the rows of each family's most recently measured version are kept.
        """
        positions = self.selected(selection)
        runs = self.coded("run_id")[0][positions] if by_run else np.zeros(len(positions), int)
        groups = together(self.identity[positions], runs)
        families = together(groups, self.coded("family")[0][positions])
        versions = self.coded("family_version")[0][positions]
        current = versions == versions[last_of(families)[families]]
        return positions[current], groups[current]
