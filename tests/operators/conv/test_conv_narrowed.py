"""The kernels around a narrowed model's convolutions."""

import math

import numpy as np
import pytest
import tvm

from fusetune.export import tensors
from fusetune.operators.pooling.kernel import POOL, Pool
from fusetune.workloads import epilogues
from tests.operators.conv.test_conv_cpu import HOST
from tests.operators.gemm.test_cpu import fenced
from tests.passes.test_convolutions import job_of
from tests.passes.test_narrowing import everywhere


@pytest.mark.parametrize(
    ("dtype", "averages", "out_dtype"),
    [("int8", False, ""), ("uint8", False, "float32"), ("float32", True, "uint8")],
)
def test_a_pool_of_any_type_is_within_its_bounds(dtype, averages, out_dtype):
    epilogue = epilogues.formula((), {}, out_dtype=out_dtype)
    window = (3, 2), (2, 2), (1, 0, 1, 0)  # the last window of each line hangs over
    shapes = (2, 6, 5, 70), (2, 3, 3, 70)
    pool = Pool(*shapes, dtype, averages, True, *window, epilogue, out_dtype)
    program = POOL.lower(pool, HOST, {})
    module = tvm.tirx.build(program.module, HOST.tvm_target(), pipeline=program.pipeline)
    values = np.random.default_rng(0).integers(-128, 300, math.prod(pool.x)).astype(dtype)
    x, y = fenced(pool.arguments[0], values), fenced(pool.arguments[1])
    module["pool"](*map(tensors.host_tensor, (x, y)))
    assert not pool.bounds([x]).complaint(y)
    assert pool.bounds([x]).complaint(np.roll(y, 1))


def test_each_kernel_writes_what_the_next_reads(tmp_path, fork_server):
    body = """
    low = Constant<value = float {0}>()  high = Constant<value = float {6}>()
    a = Conv(x, stem)  b = Relu(a)  c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv(c, wide)  e = Conv<group = 16>(d, depthwise)  f = Clip(e, low, high)
    g = Conv(f, left)  h = Concat<axis = 1>(g, g)  y = Conv(h, head)
    """
    weights = {"stem": (8, 3, 3, 3), "wide": (16, 8, 1, 1), "depthwise": (16, 1, 3, 3)}
    weights |= {"left": (4, 16, 1, 1), "head": (4, 8, 1, 1)}
    job = job_of(tmp_path, fork_server, (1, 3, 14, 14), body, weights, ", max_error: 1")
    for precision, held in (("bfloat16", "bfloat16"), ("int8", "uint8")):
        kernels = [each.kernel for each in job.decisions.program(everywhere(job, precision)).steps]
        ops = " ".join(each.op + "*" * (each.arguments[-1].dtype == held) for each in kernels)
        assert ops == "rows* conv2d* pool* conv2d conv2d* conv2d concat* conv2d"
        assert kernels[1].x.axes[-1] == ((3, 14 * 14),)  # the input is converted channels first
    assert [kernels[n].zero_point for n in (1, 3, 5)] == [128, 0, 0]
