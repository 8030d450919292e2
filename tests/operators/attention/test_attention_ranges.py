"""Attention on the CPU that is built once, with a config from one size, and run at many."""

import random

import numpy as np
import pytest

from fusetune.devices.host import host_cpu
from fusetune.operators.attention.fused import FusedAttention
from fusetune.operators.attention.workload import Attention
from fusetune.sizes import Symbol
from fusetune.workloads.graph.nodes import Kind
from tests.support.cases import random_config
from tests.support.ranged_steps import Nodes, check_bounds, compiled, drawn, result
from tests.support.ranges import space_at

BATCH, LENGTH = Symbol("batch", 0, 4).size, Symbol("length", 0, 300).size
PAST = Symbol("past", 0, 2000).size
POINTS = [
    {"batch": batch, "length": length, "past": past}
    for batch, length, past in [
        *[(1, 1, 0), (0, 5, 3), (2, 0, 3), (1, 2, 0), (1, 3, 2), (3, 1, 131)],
        *[(2, 17, 0), (1, 37, 70), (1, 48, 16), (1, 131, 0)],
    ]
]


def check_everywhere(kernel, target, config):
    function = compiled(kernel, target, config)
    for point in POINTS:
        check_bounds(function, kernel, point)


def decoder(mask_rows):
    """Six heads over two, with the views that a model has around them."""
    n, keys = Nodes(), PAST + LENGTH
    q = n.permute(n.input(BATCH, LENGTH, 6, 24), 0, 2, 1, 3)
    k, v = (n.input(BATCH, 2, 1, keys, 24) for _ in "kv")
    mask, repeated = n.input(BATCH, 1, mask_rows, keys), (BATCH, 2, 3, keys, 24)
    k, v = (n.view(each, repeated, ("broadcast", repeated)) for each in (k, v))
    k, v = (n.view(each, (BATCH, 6, keys, 24)) for each in (k, v))
    scores = n.map("multiply", n.matmul(q, n.permute(k, 0, 1, 3, 2)), n.scalar(0.2))
    n.permute(n.matmul(n.row("softmax", n.map("add", scores, mask)), v), 0, 2, 1, 3)
    return n.kernel()


@pytest.mark.slow
def test_a_step_of_decoding_is_one_kernel_for_every_size():
    kernel, target = decoder(mask_rows=1), host_cpu(2)
    assert kernel.tuned_as.scores_shape == (BATCH, 6, LENGTH, PAST + LENGTH)
    assert (kernel.tuned_as.kv_heads, kernel.deciding_size) == (2, LENGTH)
    config = space_at(kernel.tuned_as, target, {"batch": 1, "length": 1, "past": 99}).default
    check_everywhere(kernel, target, {**config, "vectors_along": "features", "thread_count": 2})


@pytest.mark.slow
def test_keys_are_skipped_only_if_the_mask_of_that_call_hides_them():
    kernel, target, point = decoder(LENGTH), host_cpu(2), {"batch": 2, "length": 53, "past": 9}
    assert kernel.checks_diagonal
    config = space_at(kernel.tuned_as, target, point).default
    tile = {"score_tile": (6, 2), "tile_unroll": 1, "thread_count": 2}
    function = compiled(kernel, target, {**config, **tile})
    for each in POINTS:
        check_bounds(function, kernel, each)
    q, k, v, _ = drawn(kernel, point)
    for hidden in (-np.inf, np.finfo("float32").min, -5):
        causal = np.where([np.tri(53, 62, 9)] * 2, 0, hidden).astype("float32")
        peeking, padded = causal.copy(), causal.copy()
        peeking[1, 2, 61], padded[1, :, :12] = 3, np.finfo("float32").min
        for mask in (causal, peeking, padded):
            check_bounds(function, kernel, point, [q, k, v, mask.ravel()])
        spoilt = np.append(v[:-1], np.float32("nan"))  # which even a weight of zero passes on
        y = result(function, kernel, point, [q, k, spoilt, causal.ravel()])
        assert np.isnan(y.reshape(2, 53, 6, 24)[1, :, 3:, -1]).all()


@pytest.mark.parametrize(
    ("past", "diagonal", "is_tested"), [(0, 0, False), (0, 1, True), (3, 0, True)]
)
def test_a_slice_of_a_constant_mask_is_trusted_only_if_every_slice_is_causal(
    tmp_path, past, diagonal, is_tested
):
    n, file, keys = Nodes(), tmp_path / "mask", LENGTH + past
    np.where(np.tri(303, k=diagonal), 0, -np.inf).astype("float32").tofile(file)
    table = n.add("constant", Kind.CONSTANT, (303, 303), file=str(file))
    mask = n.slice(n.slice(table, 0, 0, LENGTH), 1, 0, keys)
    scores = n.matmul(n.input(BATCH, 2, LENGTH, 8), n.input(BATCH, 2, 8, keys))
    n.matmul(n.row("softmax", n.map("add", scores, mask)), n.input(BATCH, 2, keys, 8))
    kernel = n.kernel()
    assert (kernel.scores_are_causal, kernel.checks_diagonal) == (True, is_tested)


def test_heads_that_are_merged_with_the_batch_count_as_the_batch():
    n = Nodes()
    q, k, v = (n.permute(n.input(LENGTH, BATCH * 3, 8), 1, 0, 2) for _ in "qkv")
    n.matmul(n.row("softmax", n.matmul(q, n.permute(k, 0, 2, 1))), v)
    kernel, target = n.kernel(), host_cpu(2)
    assert kernel.tuned_as.scores_shape == (BATCH * 3, 1, LENGTH, LENGTH)
    config = space_at(kernel.tuned_as, target, {"batch": 1, "length": 1}).default
    check_everywhere(kernel, target, {**config, "vectors_along": "features", "thread_count": 2})


def test_a_spec_whose_keys_follow_its_length_is_causal_at_every_size():
    values = {name: key.default for name, key in Attention.keys.items()}
    values |= {"batch": 1, "heads": 2, "length": LENGTH, "head_size": 8, "causal": "true"}
    attention = Attention.from_spec(values, host_cpu(1))
    assert attention.problems() == []
    assert attention.at_sizes({"length": 5}) == Attention(1, 2, 2, 5, 5, 8, causal="top_left")
    values |= {"kv_length": Symbol("kv_length", 1, 2**25).size}
    problems = Attention.from_spec(values, host_cpu(1)).problems()
    assert [each.key for each in problems] == ["kv_length", "causal"]


def random_attention(rng):
    kv_heads, compute_dtype = rng.choice([1, 2, 3]), rng.choice(["", "", "", "bfloat16", "int8"])
    length = rng.choice([LENGTH, LENGTH, LENGTH, 1, 21])
    return Attention(
        rng.choice([BATCH, 1]),
        kv_heads * rng.choice([1, 1, 2, 3]),
        kv_heads,
        length,
        rng.choice([LENGTH, PAST + length, PAST, *([45] if length == LENGTH else [])]),
        rng.choice([8, 20, 32, 64]),
        "float32" if compute_dtype else rng.choice(["float32", "float32", "float16", "bfloat16"]),
        rng.choice(["", "top_left", "bottom_right"]),
        rng.choice([(), ("batch", "key"), ("query", "key"), ("batch", "head", "query", "key")]),
        compute_dtype=compute_dtype,
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", [9, 23])
def test_a_config_from_any_size_is_right_at_every_other(seed):
    rng, target = random.Random(seed), host_cpu(2)
    attention = random_attention(rng)
    point = {"batch": 2, "length": rng.choice([1, 3, 40, 200]), "past": rng.choice([1, 500])}
    config = random_config(rng, space_at(attention, target, point))
    check_everywhere(FusedAttention.of(attention), target, config)
