"""A new GEMM shape in 12 trials beside tuned ones, and from nothing, against its 64-trial best."""

from __future__ import annotations

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import operands, parse_shape, race, tune

import fusetune as ft

TUNED = ("512x512x512", "128x1536x384", "16x4096x1024")
NEW = ("384x640x448", "96x1024x512", "24x2048x768", "200x333x777")
FEW, MANY = 12, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuned", nargs="+", default=TUNED, metavar="MxNxK")
    parser.add_argument("--new", nargs="+", default=NEW, metavar="MxNxK")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for shape in options.tuned:
            tune(root / shape, parse_shape(shape), 1, MANY, results=root / "tuned")
        print(f"| shape | {FEW} trials beside them | {FEW} from nothing |")
        for shape in map(parse_shape, options.new):
            (folder := root / "new-{}-{}-{}".format(*shape)).mkdir()
            beside = shutil.copytree(root / "tuned", folder / "results")
            tune(folder / "beside", shape, 1, FEW, results=beside)
            tune(folder / "alone", shape, 1, FEW)
            tune(folder / "best", shape, 1, MANY)
            a, b = operands(shape)
            ways = ("beside", "alone", "best")
            calls = {way: partial(ft.load(folder / way / "out"), a, b) for way in ways}
            times = race(calls, a @ b, threads=1, rounds=101)
            ratios = (f"{np.median(times['best'] / times[way]):.3f}" for way in ways[:2])
            print(f"| {' × '.join(map(str, shape))} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
