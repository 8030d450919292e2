"""Row kernels and concatenations that are built once, and run at many sizes."""

import numpy as np
import pytest

from fusetune.devices.host import host_cpu
from fusetune.sizes import Symbol
from tests.support.ranged_steps import Nodes, check_bounds, compiled, drawn, result

BATCH, LENGTH = Symbol("batch", 0, 4).size, Symbol("length", 1, 300).size
PAST = Symbol("past", 0, 40_000).size
POINTS = [
    {"batch": batch, "length": length, "past": past}
    for batch, length, past in [(1, 1, 0), (0, 5, 3), (2, 17, 0), (3, 16, 48), (4, 37, 301)]
]


def masked_softmax(n):
    scores, mask = n.input(BATCH, 3, LENGTH, PAST + LENGTH), n.input(BATCH, 1, 1, PAST + LENGTH)
    n.row("softmax", n.map("add", scores, mask))


def mean_over_length(n):
    n.row("mean", n.permute(n.input(BATCH, LENGTH, 5), 0, 2, 1), keeps_shape=False)


def split_heads(n):
    n.map("multiply", n.permute(n.input(BATCH, LENGTH, 3, 20), 0, 2, 1, 3), n.input(LENGTH, 20))


def rotary(n):
    x = n.permute(n.input(BATCH, LENGTH, 3, 24), 0, 2, 1, 3)
    turned = n.concat(n.map("negative", n.slice(x, 3, 12, 12)), n.slice(x, 3, 0, 12), 3)
    n.map("multiply", turned, n.input(LENGTH, 24))


@pytest.mark.parametrize(
    ("write", "dtype"),
    [
        (masked_softmax, "float32"),
        (mean_over_length, "bfloat16"),
        (split_heads, "float16"),
        (rotary, "float32"),
    ],
)
def test_the_default_is_right_at_every_size(write, dtype):
    write(nodes := Nodes(dtype))
    kernel = nodes.kernel()
    assert kernel.op in ("rows", "concat")
    function = compiled(kernel, host_cpu(2), {})
    for point in POINTS:
        check_bounds(function, kernel, point)


def test_a_cache_grows_from_nothing():
    n = Nodes()
    n.concat(n.input(BATCH, 3, PAST, 16), n.permute(n.input(BATCH, LENGTH, 3, 16), 0, 2, 1, 3), 2)
    kernel = n.kernel()
    function = compiled(kernel, host_cpu(2), {})
    for point in POINTS:
        old, new = inputs = drawn(kernel, point)
        old = old.reshape(point["batch"], 3, point["past"], 16)
        new = new.reshape(point["batch"], point["length"], 3, 16).transpose(0, 2, 1, 3)
        expected = np.concatenate([old, new], 2)
        np.testing.assert_array_equal(result(function, kernel, point, inputs), expected.flat)
        check_bounds(function, kernel, point)
