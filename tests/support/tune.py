"""The `tune` command as the tests run it: with the faulty family on offer, and brief timings."""

from pathlib import Path

from fusetune import cli, tuning
from fusetune.runners import station
from fusetune.spaces.registry import FAMILIES
from tests.support.faulty import FAULTY


def main():
    # Registered, it would join the search of a spec that names no family.
    if any("faulty" in path.read_text() for path in Path().glob("spec.yaml")):
        FAMILIES["faulty"] = FAULTY
    station._TRIAL_S, station._CONFIRM_ROUNDS, tuning.CONFIRM_S = 0.03, 3, 0.2
    cli.main()


if __name__ == "__main__":
    main()
