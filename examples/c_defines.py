"""Tune anything that can be timed: here a C kernel, through its compiler's defines and flags."""

import subprocess
import tempfile
from pathlib import Path

import fusetune as ft

SOURCE = Path(__file__).with_name("transpose.c")
SIZES = [2, 4, 8, 16, 32, 64, 128]

space = ft.Space(
    {
        "TILE_ROWS": SIZES,
        "TILE_COLUMNS": SIZES,
        "level": ft.Knob(["-O1", "-O2", "-O3"], ordered=True),
        "UNROLL": ft.Knob([1, 2, 4, 8], when={"level": ["-O2", "-O3"]}),
    },
    valid=lambda config: config.get("UNROLL", 1) <= config["TILE_COLUMNS"],
)


def transpose_ms(config):
    """A failed build, a wrong result and a hang all raise, and each costs one trial."""
    level = config.pop("level")
    defines = [f"-D{name}={value}" for name, value in config.items()]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "transpose")
        subprocess.run(["cc", level, *defines, SOURCE, "-o", program], check=True)
        return float(subprocess.check_output(program, timeout=10))


def report(run, trial):
    if run.best and trial.config == run.best.config:
        print(f"trial {len(run.trials)}: {trial.time_ms:.3f} ms")


print(ft.tune(space, measure=transpose_ms, trials=30, repeats=3, callbacks=[report]))
