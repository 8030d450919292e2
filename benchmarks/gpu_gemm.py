"""Tuned kernels against cuBLAS, Triton and TVM's plain mma_schedule. See docs/benchmarks.md.

It packs bundles, runs them, and races the winners. Only packing needs TVM, and only the rest a GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import math
import statistics
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # on a host where fusetune can't be installed

from fusetune import host
from fusetune.bundle.bootstrap import PAYLOAD
from fusetune.bundle.contents import FILE_NAME
from fusetune.cuda.driver import find_gpu
from fusetune.cuda.launcher import Module
from fusetune.cuda.program import DeviceProgram
from fusetune.results.parts import read_parts
from fusetune.runners.baselines import find_baseline
from fusetune.runners.bench import Bench
from fusetune.runners.protocol import Setup
from fusetune.runners.timing import summarise, take_turns
from fusetune.spaces.mma.factors import MmaShape, factor_space
from fusetune.spaces.mma.space import PLAIN
from fusetune.target import CudaTarget
from fusetune.workload import Gemm

SHAPES = (
    "1024x1024x1024",
    "4096x4096x4096",
    "8192x8192x8192",
    "4096x11008x4096",
    "16x4096x4096",
    "128x4096x14336",
    "4096x4096x4096+bias+gelu",
)
_TUNE = (sys.executable, "-c", "from fusetune.cli import main; main()")
PEERS = ("cuBLAS", "Triton")
_HANG_S = 3  # so that one hang doesn't use up a bundle's time


def parse_gemm(text: str) -> Gemm:
    sizes, *epilogue = text.split("+")
    m, n, k = map(int, sizes.split("x"))
    return Gemm(m, n, k, dtype="float16", out_dtype="float16", epilogue=tuple(epilogue))


def spaces(gemm: Gemm) -> dict[str, dict[str, Any]]:
    """What each contender may search. The plain schedule also gets both levels within a warp."""

    def sensible(f: tuple[int, ...]) -> bool:
        return len(f) == 3 or (f[1] == 1 and f[2] <= 4 and f[3] * f[4] <= 8)

    found: dict[str, dict[str, Any]] = {"all": {}, "mma": {"family": "mma"}}
    if not gemm.epilogue:
        knobs = factor_space(MmaShape.of(gemm), 0).knobs[:3]
        factors = {knob.name: [*filter(sensible, knob.choices)] for knob in knobs}
        found["plain"] = {"family": "mma", **PLAIN, **factors}
    return found


def pack(folder: Path, arch: str, candidates: int, shape: str) -> None:
    gemm = parse_gemm(shape)
    keys = ("m", "n", "k", "dtype", "out_dtype", "epilogue")
    workload = {"op": "gemm", **{key: getattr(gemm, key) for key in keys}}
    for name, space in spaces(gemm).items():
        spec = folder / f"{shape}-{name}.yaml"
        content = {"workload": workload, "space": space, "results": f"results/{name}"}
        spec.write_text(json.dumps({**content, "runner": {"timeout": _HANG_S}}))
        command = [*_TUNE, "bundle", "pack", spec, "--arch", arch]
        command += ["--candidates", str(candidates), "--out", spec.with_suffix(".pyz")]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def tuned_program(folder: Path, shape: str, name: str, seconds: float) -> DeviceProgram | None:
    """Run one bundle, and take its winner out of it."""
    bundle, results = folder / f"{shape}-{name}.pyz", folder / "results" / name
    options = ["--results", results, "--time-limit", f"{seconds:.0f}s"]
    subprocess.run([sys.executable, bundle, *options], stdout=sys.stderr)
    with (
        zipfile.ZipFile(bundle) as outer,
        tarfile.open(fileobj=outer.open(PAYLOAD), mode="r|xz") as inner,
    ):
        files = {each.name: inner.extractfile(each).read() for each in inner}
    packed, workload = (
        json.loads(files[FILE_NAME])["batches"][0]["candidates"],
        parse_gemm(shape).name,
    )
    rows = [row for row in read_parts(results).to_pylist() if row["workload"] == workload]
    rows = [row for row in rows if row["config"] in packed and row["time_ms"]]
    if not rows:
        return None
    # If time ran out before the confirmation, the best trial stands in.
    confirmed = [r for r in rows if r["role"] == "confirm" and r["run_id"] == rows[-1]["run_id"]]
    config = min(confirmed or rows, key=lambda row: row["time_ms"])["config"]
    print(f"{shape}, {name}: {config}", file=sys.stderr)
    return DeviceProgram.from_json(files[packed[config]["file"]].decode())


def best_triton(bench: Bench, gpu: CudaTarget) -> tuple[str, Callable[[], Any]]:
    import triton
    import triton_gemm

    arrays = {
        name: triton_gemm.on_gpu(each.address, each.argument.shape)
        for name, each in bench.buffers.items()
    }
    calls = triton_gemm.candidates(*map(arrays.get, ("a", "b", "bias", "c")), gpu.multiprocessors)
    with ThreadPoolExecutor() as pool:  # a first call compiles. One that fails shows again below.
        for call in calls.values():
            pool.submit(call)
    times_ms = {}
    for name, call in calls.items():
        with contextlib.suppress(triton.OutOfResources):
            bench.check_call(call, ours=False)
            times_ms[name] = statistics.median(
                bench.device.time_ms(call, 4, True) for _ in range(5)
            )
    name = min(times_ms, key=times_ms.__getitem__)
    return name, calls[name]


def race(
    folder: Path, shape: str, gpu: CudaTarget, seconds: float, rounds: int
) -> dict[str, float]:
    """Each contender's ms: checked on the same arrays, and timed in turn from a cold cache."""
    gemm = parse_gemm(shape)
    programs = {name: tuned_program(folder, shape, name, seconds) for name in spaces(gemm)}
    bench = Bench(Setup(gemm, gpu, "cold"))
    calls = {
        name: bench.device.bind_program(Module.compile(each.source, gpu), each, bench.buffers)
        for name, each in programs.items()
        if each
    }
    if baseline := find_baseline(gemm, gpu, bench.device, bench.buffers):
        calls["cuBLAS"] = baseline.call
    if importlib.util.find_spec("triton"):
        try:
            config, calls["Triton"] = best_triton(bench, gpu)
            print(f"{shape}, Triton: {config}", file=sys.stderr)
        except Exception as error:  # a peer's failure mustn't cost the other figures
            print(f"{shape}, Triton failed: {error!r}", file=sys.stderr)
    for name, call in calls.items():
        bench.check_call(call, ours=name not in PEERS)
    samplers = [partial(bench.device.time_ms, call, 4, True) for call in calls.values()]
    timings = summarise(take_turns(samplers, 1.0, rounds))
    return {name: timing.time_ms for name, timing in zip(calls, timings, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the bundles and their results")
    parser.add_argument(
        "--only", choices=("pack", "run"), help="when the two happen on different machines"
    )
    parser.add_argument("--arch", help="to pack for, when no GPU is here")
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="MxNxK[+STEP...]")
    parser.add_argument("--candidates", type=int, default=64, help="in each bundle")
    parser.add_argument("--seconds", type=float, default=330, help="for running all the bundles")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    gpu = find_gpu()
    if not gpu and not (options.only == "pack" and options.arch):
        sys.exit("No GPU is visible. To pack for another machine: --only pack --arch sm_90")
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.only != "run":
        packer = partial(pack, options.folder, options.arch or gpu.arch, options.candidates)
        with ThreadPoolExecutor(host.usable_threads()) as pool:
            list(pool.map(packer, options.shapes))
    if options.only == "pack":
        return

    # The float64 reference of a large shape takes as long as many trials.
    weights = {shape: 1 + parse_gemm(shape).flops / 1e12 for shape in options.shapes}
    total = sum(weight * len(spaces(parse_gemm(shape))) for shape, weight in weights.items())
    pairs = {
        "of cuBLAS": ("all", "cuBLAS"),
        "of Triton": ("all", "Triton"),
        "mma over plain": ("mma", "plain"),
    }
    ratios: dict[str, list[float]] = {name: [] for name in pairs}
    print(f"{gpu.name}\n| M × N × K | TFLOP/s | {' | '.join(pairs)} |\n{'|---' * 5}|", flush=True)
    for shape, weight in weights.items():
        times_ms = race(
            options.folder, shape, gpu, options.seconds * weight / total, options.rounds
        )
        cells = [shape, f"{parse_gemm(shape).flops / times_ms.get('all', math.nan) / 1e9:.1f}"]
        for name, (ours, peer) in pairs.items():
            both = {ours, peer} <= times_ms.keys()
            ratios[name] += [times_ms[peer] / times_ms[ours]] if both else []
            cells.append(f"{ratios[name][-1]:.3f}" if both else "not run")
        print(f"| {' | '.join(cells)} |", flush=True)
    means = (
        f"{np.exp(np.log(each).mean()):.3f}" if each else "not run" for each in ratios.values()
    )
    print(f"| geometric mean | | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
