"""A template's source, a spec that names it, and a call of its export."""

# TVMScript, which parses its own source, with a fault for each way that a candidate can fail.
AXPY = """
import ctypes, time
import tvm, fusetune as ft
from tvm.script import tirx as T

N, SCALE = 1001, 3.0

def schedule(config):
    if config["fault"] == "crash":
        ctypes.string_at(0)
    if config["fault"] == "decline":
        return None
    scale, width = SCALE + (config["fault"] == "wrong") / 100, config["width"]

    @T.prim_func(s_tir=True)
    def axpy(x: T.Buffer((N,), "float32"), y: T.Buffer((N,), "float32"), s: T.Buffer((N,), "int8")):
        for block in loop((N + width - 1) // width, "blockIdx.x"):
            for lane in loop(width, "threadIdx.x"):
                if block * width + lane < N:
                    with T.sblock("y"):
                        v = T.axis.spatial(N, block * width + lane)
                        y[v] = y[v] + T.float32(scale) * x[v]
                        s[v] = T.Cast("int8", x[v] > T.float32(0))

    return axpy

def loop(extent, axis):
    return T.thread_binding(extent, thread=axis) if TARGET != "cpu" else T.serial(extent)

TARGET = "cpu"
space = ft.Space({"fault": ["none", "wrong", "crash", "decline"], "width": [32, 96]})
axpy = ft.Template(
    "axpy", space, schedule, lambda x, y: (y + SCALE * x, x > 0), updates=["y"], target=TARGET
)
"""
CALL = """
import numpy as np, fusetune as ft
x, y = np.random.randn(2, 1002).astype("float32")[:, 1:]  # neither is aligned
expected = y + 3 * x
updated, signs = ft.load("out")(x, y)
assert updated is y
np.testing.assert_allclose(y, expected, atol=1e-5)
assert np.array_equal(signs, x > 0)
"""
SPEC = "workload: {op: custom, template: kernels/axpy.py:axpy}\nspace: {fault: [none, wrong]}\n"


def write_spec(project, target="cpu"):
    (project.folder / "kernels").mkdir(exist_ok=True)
    (project.folder / "kernels/axpy.py").write_text(AXPY.replace('T = "cpu"', f'T = "{target}"'))
    project.write(SPEC)
