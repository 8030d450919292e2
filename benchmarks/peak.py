"""One core's peak in float32, from multiply-adds that never leave the registers."""

from __future__ import annotations

import functools
import timeit

import numpy as np
import tvm

from fusetune.arrays import Argument
from fusetune.devices import host
from fusetune.spaces.codegen.vector import Memory, function, let, loop

_SUMS, _STEPS = 12, 1_000_000  # enough sums to hide the latency of two units


@functools.cache
def core_gflops() -> float:
    target = host.host_cpu(1)
    lanes = target.unit.lanes
    size = _SUMS * lanes
    with function("peak") as builder:
        (array,) = Memory.parameters([Argument("sums", (size,), "float32")], "float32", lanes)
        sums, factor = Memory.stack(size, "float32", lanes), let(array.load(0))
        for at in range(0, size, lanes):
            sums.store(at, array.load(at))
        with loop(0, _STEPS):
            for at in range(0, size, lanes):
                sums.store(at, sums.load(at) * factor + factor)
        for at in range(0, size, lanes):
            array.store(at, sums.load(at))
    module = tvm.tirx.build(tvm.IRModule({"peak": builder.get()}), target.tvm_target(), "tirx")
    call = functools.partial(module["peak"], np.zeros(size, "float32"))
    return 2 * size * _STEPS / min(timeit.repeat(call, number=1, repeat=200)) / 1e9


if __name__ == "__main__":
    print(f"{host.host_cpu().name}: {core_gflops():.0f} GFLOP/s on one core")
