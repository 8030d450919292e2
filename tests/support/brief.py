"""Brief timings. As a Python's sitecustomize, it sets them in the code that a bundle carries."""

import os
import sys
from importlib.machinery import PathFinder

SETTINGS = {
    "fusetune.runners.harness": {"_CHOOSING_S": 0.03},
    "fusetune.runners.measurer": {"_TRIAL_S": 0.03, "CONFIRM_ROUNDS": 3, "_PROFILE_ROUNDS": 3},
    "fusetune.tuning.tasks": {"CONFIRM_S": 0.2},
    "fusetune.tuning.ranges.stages": {"_POINT_S": 0.02},
    "fusetune.tuning.bundles.archive": {"_XZ_PRESET": 0},
    "fusetune.tuning.models.pacing": {
        "_PROFILE_S": 0.1,
        "_PICK_S": 0.1,
        "CONFIRM_S": 0.2,
        "CONFIRM_ROUNDS": 3,
    },
}


class _OnImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in SETTINGS or not (spec := PathFinder.find_spec(name, path)):
            return None
        run = spec.loader.exec_module

        def exec_module(module):
            run(module)
            vars(module).update(SETTINGS[name])

        spec.loader.exec_module = exec_module
        return spec


def time_briefly():
    """For the modules that are imported already, and those that will be."""
    for name in SETTINGS.keys() & sys.modules.keys():
        vars(sys.modules[name]).update(SETTINGS[name])
    sys.meta_path.insert(0, _OnImport)


if __name__ == "sitecustomize" and "FULL_TIMINGS" not in os.environ:
    time_briefly()
