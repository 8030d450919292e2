"""The runner that builds here and measures on a device pool."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from fusetune.arrays import Array
from fusetune.errors import CandidateError, DeviceLost
from fusetune.results.record import Measurement
from fusetune.runners.builder import Builder
from fusetune.runners.measurer import build_failure_row
from fusetune.runners.protocol import Candidate, finished
from fusetune.runners.rpc.pool import DevicePool
from fusetune.spaces.space import Config

# A trial that keeps losing its device may be the cause, and the search can do without it.
_TRIAL_TRIES, _TRIES = 3, 10


class RemoteRunner:
    def __init__(self, builder: Builder, pool: DevicePool) -> None:
        self._builder, self._pool, self.builders = builder, pool, builder.width

    @property
    def _takes_turns(self) -> bool:
        """Whether builds and timings share this machine's processors, and so must not overlap."""
        return self._pool.is_here and not self._builder.elsewhere

    def _pace(self) -> tuple[int, int]:
        return self._builder.pace(max(4, self._pool.size), overlap=not self._takes_turns)

    @property
    def batch_size(self) -> int:
        return self._pace()[0]

    @property
    def build_ahead(self) -> int:
        return self._pace()[1]

    @property
    def slots(self) -> int:
        """One for each device, and a few queued so that none is idle while the search proposes."""
        devices = max(1, self._pool.size)
        return 1 if self._takes_turns else devices + 1 + devices // 4

    def close(self) -> None:
        self._builder.close()
        self._pool.close()

    def build(self, config: Config, sources: bool = False) -> Future[Candidate]:
        return self._builder.submit(config, sources)

    def submit(
        self, candidate: Candidate, reference: Candidate | None, best: Measurement | None
    ) -> Future[Measurement | None]:
        if isinstance(candidate.outcome, CandidateError):
            return finished(build_failure_row(candidate))
        return self._send("measure", candidate, reference, best, tries=_TRIAL_TRIES)

    def measure(self, candidate: Candidate) -> Measurement:
        return self._await("measure", candidate)

    def check(self, candidate: Candidate) -> list[CandidateError]:
        return self._await("check", candidate)

    def compare(self, finalists: Sequence[Candidate], seconds: float) -> list[Measurement]:
        return self._await("compare", finalists, seconds)

    def profile(self, models: Sequence[Candidate], seconds: float) -> list[Array | CandidateError]:
        return self._await("profile", models, seconds)

    def _send(self, method: str, *arguments: Any, tries: int) -> Future[Any]:
        if self._takes_turns:
            self._builder.wait_until_idle()
        return self._pool.submit(method, *arguments, tries=tries)

    def _await(self, method: str, *arguments: Any) -> Any:
        if (result := self._send(method, *arguments, tries=_TRIES).result()) is None:
            raise DeviceLost(
                f"A device was lost {_TRIES} times over one measurement. "
                "Everything before it is saved, and the same command resumes."
            )
        return result
