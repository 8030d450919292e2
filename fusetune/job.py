"""One workload on one device, with everything needed to tune it."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from importlib import metadata

from fusetune.results.record import Identity
from fusetune.runners.local import LocalRunner
from fusetune.runners.protocol import Limits, Recipe, Setup
from fusetune.runners.workers import Nursery
from fusetune.spaces.family import Family
from fusetune.spaces.space import Space


@dataclass(frozen=True)
class Job:
    setup: Setup
    families: tuple[Family, ...]  # all of the target's, whether or not the space draws on them
    space: Space
    limits: Limits

    @property
    def identity(self) -> Identity:
        return Identity(
            workload=self.setup.gemm.name,
            device=self.setup.target.name,
            timing=self.setup.cache,
            tvm_version=metadata.version("apache-tvm"),
            family_versions={family.name: family.version for family in self.families},
        )

    def runner(self, nursery: Nursery) -> closing[LocalRunner]:
        recipe = Recipe(
            "fusetune.runners.build:build", (self.families, self.setup.gemm, self.setup.target)
        )
        return closing(LocalRunner(nursery, recipe, self.setup, self.limits))
