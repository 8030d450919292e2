"""One workload on one device, with everything needed to tune it."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from importlib import metadata

from fusetune.results.record import Identity
from fusetune.runners.local import LocalRunner
from fusetune.runners.protocol import Limits, Setup
from fusetune.runners.workers import Nursery
from fusetune.spaces.family import Family
from fusetune.spaces.space import Space


@dataclass(frozen=True)
class Job:
    setup: Setup
    family: Family
    space: Space
    limits: Limits

    @property
    def identity(self) -> Identity:
        return Identity(
            workload=self.setup.gemm.name,
            device=self.setup.target.name,
            timing=self.setup.cache,
            tvm_version=metadata.version("apache-tvm"),
            family=self.family.name,
            family_version=self.family.version,
        )

    def runner(self, nursery: Nursery) -> closing[LocalRunner]:
        return closing(LocalRunner(nursery, self.family, self.setup, self.limits))
