"""Tune a TVM schedule of your own: a softmax over rows. `tune run softmax.yaml` does the same."""

import numpy as np
import tvm
from tvm import te, topi

import fusetune as ft

ROWS, COLUMNS = 256, 1024

space = ft.Space(
    {
        "lanes": [4, 8, 16, 32, 64],
        "rows_per_task": [1, 4, 16, 64],
        "fast_exp": [False, True],
        "unroll": [0, 16, 128],
    }
)


def schedule(config):
    x = te.placeholder((ROWS, COLUMNS), "float32", name="x")
    j, k = (te.reduce_axis((0, COLUMNS), name) for name in "jk")
    peak = te.compute((ROWS,), lambda i: te.max(x[i, j], axis=j), name="peak")
    shifted = te.compute(x.shape, lambda i, c: x[i, c] - peak[i], name="shifted")
    exp = topi.fast_exp(shifted) if config["fast_exp"] else topi.exp(shifted)
    total = te.compute((ROWS,), lambda i: te.sum(exp[i, k], axis=k), name="total")
    y = te.compute(x.shape, lambda i, c: exp[i, c] * (1 / total[i]), name="y")

    sch = tvm.s_tir.Schedule(te.create_prim_func([x, y]))
    sch.compute_inline("shifted")
    # Each lane reduces its own share of a row, and the lanes meet at the end.
    lane_peaks, lane_totals = (
        sch.rfactor(sch.split(sch.get_loops(name)[1], [None, config["lanes"]])[1], 1)
        for name in ("peak", "total")
    )
    task, row = sch.split(sch.get_loops("y")[0], [None, config["rows_per_task"]])
    for stage in ("total", lane_totals, exp.op.name, "peak", lane_peaks):
        sch.compute_at(stage, row)  # a row at a time, while it is in the cache
    for stage in (lane_peaks, lane_totals):
        lanes, steps = sch.get_loops(stage)[-2:]
        sch.reorder(steps, lanes)
        sch.vectorize(lanes)
    for stage in (exp.op.name, "y"):
        sch.vectorize(sch.split(sch.get_loops(stage)[-1], [None, config["lanes"]])[1])
    sch.annotate(row, "pragma_auto_unroll_max_step", config["unroll"])
    sch.parallel(task)
    return sch


def reference(x):
    exp = np.exp(x - x.max(axis=1, keepdims=True))
    return exp / exp.sum(axis=1, keepdims=True)


softmax = ft.Template("softmax", space, schedule, reference)

if __name__ == "__main__":
    run = ft.tune(softmax, trials=16, results="results")
    print(run)
    run.export("out/softmax")
    x = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), "float32")
    np.testing.assert_allclose(ft.load("out/softmax")(x), reference(x), rtol=1e-4)
