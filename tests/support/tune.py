"""The `tune` command as the tests run it: with the faulty family on offer, and brief timings."""

import importlib
import sys
from pathlib import Path

from fusetune import cli
from fusetune.operators.registry import FAMILIES
from tests.support.brief import time_briefly
from tests.support.faulty import FAULTY
from tests.support.remembering import remember


def main():
    # Registered, it would join the search of a spec that names no family.
    if any("faulty" in path.read_text() for path in Path().glob("spec.yaml")):
        FAMILIES["faulty"] = FAULTY
    time_briefly()
    cli.main()


if __name__ == "__main__":
    if sys.argv[1] == "run":
        remember(importlib.import_module("fusetune.search.learned.predictor"), "shipped_trees")
    main()
