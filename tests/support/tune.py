"""The `tune` command as the tests run it: with the faulty family on offer, and brief timings."""

from pathlib import Path

from fusetune import cli
from fusetune.operators.registry import FAMILIES
from fusetune.runners import measurer
from fusetune.tuning import tasks
from fusetune.tuning.bundles import archive
from tests.support.faulty import FAULTY


def time_briefly():
    measurer._TRIAL_S, measurer.CONFIRM_ROUNDS, tasks.CONFIRM_S = 0.03, 3, 0.2
    measurer._PROFILE_ROUNDS, archive._XZ_PRESET = 3, 0


def main():
    # Registered, it would join the search of a spec that names no family.
    if any("faulty" in path.read_text() for path in Path().glob("spec.yaml")):
        FAMILIES["faulty"] = FAULTY
    time_briefly()
    cli.main()


if __name__ == "__main__":
    main()
