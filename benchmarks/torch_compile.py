"""Time `torch.compile` with fusetune against Inductor with freezing on, on models of the zoo.

It needs torch, its extra and transformers. Both rivals run in turn in one process, on the same
tensors. Tuning resumes from `--results`, and Inductor's compiled code is cached beside it.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zoo import ZOO, module_of

TARGET = 1.15
_TURN_S = 0.25
_REST_S = 0.1  # for the threads of the rival before to stop spinning


def median_ms(call: Callable[[], Any]) -> float:
    time.sleep(_REST_S)
    call()
    times, end = [], time.perf_counter() + _TURN_S
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def compare(name: str, threads: int, options: argparse.Namespace) -> None:
    import torch
    import torch._inductor.config

    torch.compiler.reset()
    torch.set_num_threads(threads)
    torch._inductor.config.freezing = True  # which packs the weights and folds the constants
    module, arrays = module_of(name, small=False)
    inputs = [*map(torch.from_numpy, arrays.values())]
    ours = {"results": options.results, "time_budget": options.budget}
    inductor = {"cpp_wrapper": True, "max_autotune": options.max_autotune}
    rivals = {
        "fusetune": torch.compile(module, backend="fusetune", options=ours),
        "inductor": torch.compile(module, options=inductor),
    }
    rivals = {each: rivals[each] for each in rivals if options.only in (None, each)}
    with torch.no_grad():
        expected = module(*inputs)
        for rival, compiled in rivals.items():
            start = time.perf_counter()
            compiled(*inputs)
            first_s = time.perf_counter() - start
            error = float((compiled(*inputs) - expected).norm() / expected.norm())
            print(f"  {rival}: first call {first_s:.1f} s, error {error:.1e}", flush=True)
            assert error < 1e-3, f"{rival} is wrong"
        rivals["eager"] = module
        rounds = [
            {rival: median_ms(lambda f=f: f(*inputs)) for rival, f in rivals.items()}
            for _ in range(options.rounds)
        ]
    row = [f"{rival} {statistics.median(r[rival] for r in rounds):.2f} ms" for rival in rivals]
    if not options.only:
        ratios = sorted(each["inductor"] / each["fusetune"] for each in rounds)
        speed = statistics.median(ratios)
        verdict = "met" if speed >= TARGET else "missed"
        row.append(f"{speed:.2f}× Inductor ({ratios[0]:.2f} to {ratios[-1]:.2f}): {verdict}")
    print(f"{name}, threads={threads}: {', '.join(row)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = ["minilm", "resnet50", "vit"]
    parser.add_argument("names", nargs="*", default=models, help=", ".join(ZOO))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--budget", type=float, default=120, help="seconds of tuning for each")
    parser.add_argument("--results", type=Path, default=Path("results"))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--max-autotune", action="store_true", help="let Inductor tune its GEMMs")
    parser.add_argument("--only", choices=["fusetune", "inductor"], help="to fill one's cache")
    options = parser.parse_args()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{options.results.absolute()}-inductor")
    for name in options.names:
        for threads in options.threads:
            compare(name, threads, options)


if __name__ == "__main__":
    main()
