"""The runner for this machine's device."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future

from fusetune.arrays import Array
from fusetune.errors import CandidateError
from fusetune.results.record import Measurement
from fusetune.runners.builder import Builder
from fusetune.runners.measurer import HarnessWorker, Measurer
from fusetune.runners.protocol import Candidate, Setup, finished
from fusetune.runners.workers import ForkServer
from fusetune.spaces.space import Config


class LocalRunner:
    """Measures one candidate at a time on this machine's device."""

    slots = 1

    def __init__(
        self, fork_server: ForkServer, builder: Builder, setup: Setup, limit_s: float
    ) -> None:
        self._builder = builder
        self._measurer = Measurer(HarnessWorker(fork_server), setup, limit_s)
        self._on_gpu = setup.target.kind == "cuda"
        self.builders = builder.width
        self.batch_size, self.build_ahead = builder.pace(
            8 if self._on_gpu else 4, overlap=self._on_gpu or builder.elsewhere
        )

    def close(self) -> None:
        self._builder.close()
        self._measurer.close()

    def build(self, config: Config, sources: bool = False) -> Future[Candidate]:
        return self._builder.submit(config, sources)

    def submit(
        self, candidate: Candidate, reference: Candidate | None, best: Measurement | None
    ) -> Future[Measurement | None]:
        return finished(self.measure(candidate, reference, best))

    def measure(
        self,
        candidate: Candidate,
        reference: Candidate | None = None,
        best: Measurement | None = None,
    ) -> Measurement:
        return self._undisturbed().measure(candidate, reference, best)

    def check(self, candidate: Candidate) -> list[CandidateError]:
        return self._measurer.check(candidate)

    def compare(self, finalists: Sequence[Candidate], seconds: float) -> list[Measurement]:
        return self._undisturbed().compare(finalists, seconds)

    def profile(self, models: Sequence[Candidate], seconds: float) -> list[Array | CandidateError]:
        return self._undisturbed().profile(models, seconds)

    def _undisturbed(self) -> Measurer:
        """Return the measurer, first waiting for any builds that would disturb its timings."""
        if not self._on_gpu:
            self._builder.wait_until_idle()
        return self._measurer
