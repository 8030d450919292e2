"""One workload on one device, with everything needed to tune it."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from importlib import metadata

from fusetune.results.record import CUSTOM, Identity, Measurement
from fusetune.runners.local import LocalRunner
from fusetune.runners.protocol import Limits, Recipe, Setup
from fusetune.runners.workers import Nursery
from fusetune.spaces.family import Family
from fusetune.spaces.space import Config, Space, parse_config
from fusetune.spaces.union import FAMILY
from fusetune.workload import Custom


@dataclass(frozen=True)
class Job:
    setup: Setup
    families: tuple[Family, ...]  # all of the target's, searched or not; none for a template
    space: Space
    limits: Limits
    example: Config | None = None  # one that builds, where the space has no guess

    @property
    def identity(self) -> Identity:
        versions = {family.name: family.version for family in self.families}
        if isinstance(workload := self.setup.workload, Custom):
            versions = {CUSTOM: workload.version}
        return Identity(
            workload=workload.name,
            device=self.setup.target.name,
            timing=self.setup.cache,
            tvm_version=metadata.version("apache-tvm"),
            family_versions=versions,
        )

    def family(self, config: Config) -> str:
        return config[FAMILY] if self.families else CUSTOM

    def built_as(self, row: Measurement) -> Config:
        """The config that builds a row's program again."""
        config = self.space.adopt(parse_config(row.config))
        assert config is not None
        return config

    def runner(self, nursery: Nursery) -> closing[LocalRunner]:
        recipe = Recipe(
            "fusetune.runners.build:build", (self.families, self.setup.workload, self.setup.target)
        )
        return closing(LocalRunner(nursery, recipe, self.setup, self.limits))
