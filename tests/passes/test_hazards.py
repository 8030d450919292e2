"""What TVM's passes miscompile, skip or raise on. Each is right here, or isn't offered."""

import numpy as np
import pytest
from scipy import special
from tvm.relax import op as R

from tests.support.graphs import Sketch, failures

ONES = np.linspace(-1, 1, 48).reshape(6, 8)


def pair(s, name, x=(4, 6), weights=((6, 8), (6, 8)), biases=(None, None), bound=True):
    """Two matmuls on an input of their own, which makes the knob combine.NAME."""
    x, results = s.input(f"x_{name}", *x), []
    for label, shape, bias in zip("ab", weights, biases, strict=True):
        y = s.matmul(x, s.weight(f"{name}.{label}", *shape, bound=bound))
        results.append(y if bias is None else s.add(y, s.weight(f"{name}.{label}.bias", *bias)))
    return results


def combined_by_tvm(s):
    first, second = pair(s, "activations", biases=((8,), (8,)))
    x = s.input("x_permuted", 4, 6)
    return {
        "widths": pair(s, "widths", weights=((6, 8), (6, 5))),
        "some_bias": pair(s, "some_bias", biases=((8,), None)),
        "activations": [s.relu(first), s.gelu(second)],
        "batched": pair(s, "batched", (3, 4, 6), ((3, 6, 8), (3, 6, 8))),
        "permuted": [s.matmul(x, s.permute(s.weight(f"permuted.{n}", 8, 6))) for n in "ab"],
        "unbound": pair(s, "unbound", bound=False),
    }


def skipped_by_tvm(s):
    x, shared = s.input("x_constants", 4, 6), s.weight("shared", 8)
    first = [s.add(s.weight(f"w{n}", 8), y) for n, y in enumerate(pair(s, "bias_first"))]
    return {
        "x_constants": [s.matmul(x, s.constant(ONES * n)) for n in (1, 2)],
        "constant_bias": [s.add(y, s.constant(ONES[0])) for y in pair(s, "constant_bias")],
        "bias_first": first,
        "shared_bias": [s.add(y, shared) for y in pair(s, "shared_bias")],
    }


def mangled_by_tvm(s):
    """It raises on the first three, and gives wrong values for the rest."""
    cases = {
        "scalar": {"biases": ((), ())},
        "one": {"biases": ((1,), (1,))},
        "column": {"biases": ((4, 1), (4, 1))},
        "higher_rank": {"biases": ((2, 4, 8), (2, 4, 8))},
        "widening": {"x": (1, 6), "biases": ((4, 8), (4, 8))},
        "unlike": {"x": (2, 3), "weights": ((3, 4), (3, 5)), "biases": ((1, 4), (2, 5))},
    }
    return {name: pair(s, name, **case) for name, case in cases.items()}


def knobs(job):
    return [each.knob for each in job.decisions.outline.branches]


def products(job, config):
    return len(job.decisions.program(config).main_kernels())


@pytest.mark.parametrize("hazards", [combined_by_tvm, skipped_by_tvm, mangled_by_tvm])
def test_these_combine_and_are_right(tmp_path, fork_server, hazards):
    cases = hazards(s := Sketch())
    job = s.gives(*(y for each in cases.values() for y in each)).job(tmp_path, fork_server)
    assert sorted(knobs(job)) == sorted(f"combine.{name}" for name in cases)
    combined = job.space.default | {k.name: k.choices[-1] for k in job.space.knobs[: len(cases)]}
    assert (products(job, job.space.default), products(job, combined)) == (
        2 * len(cases),
        len(cases),
    )
    assert not failures(job, fork_server, [combined])


def test_these_run_uncombined(tmp_path, fork_server):
    s = Sketch()
    x = s.input("x", 6, 6)
    sibling = s.matmul(x, s.weight("w", 6, 6))
    outputs = [
        *pair(s, "vector_lhs", (16,), ((16, 32), (16, 32))),
        *pair(s, "vector_rhs", (8, 16), ((16,), (16,))),
        s.matmul(x, s.tanh(sibling)),
    ]
    job = s.gives(*outputs).job(tmp_path, fork_server)
    assert (knobs(job), products(job, job.space.default)) == ([], 6)
    assert not failures(job, fork_server, [job.space.default])


def test_a_constant_lhs_combines(tmp_path, fork_server):
    s = Sketch()
    lhs = s.constant(ONES)
    job = s.gives(*(s.matmul(lhs, s.input(n, 8, 5)) for n in "ab")).job(tmp_path, fork_server)
    combined = job.space.default | dict.fromkeys(knobs(job), "a+b")
    assert products(job, combined) == 1
    assert not failures(job, fork_server, [combined])


def test_unlike_result_types_are_kept_and_leave_one_program(tmp_path, fork_server):
    s = Sketch(dtype="float16")
    x = s.input("x", 4, 16)
    wide = s.apply(lambda a, b: R.matmul(a, b, "float32"), np.matmul, x, s.weight("b", 16, 8))
    job = s.gives(s.matmul(x, s.weight("a", 16, 8)), wide).job(tmp_path, fork_server)
    assert [each.dtype for each in job.setup.workload.outputs] == ["float16", "float32"]
    assert job.space.size == 1
    assert not failures(job, fork_server, [job.space.default])


@pytest.mark.slow
def test_all_15_partitions_of_four_branches(tmp_path, fork_server):
    s = Sketch()
    x = s.input("x", 3, 8)
    sums = (s.add(s.matmul(x, s.weight(n, 8, 16)), s.weight(f"{n}.bias", 16)) for n in "abcd")
    job = s.gives(*map(s.relu, sums)).job(tmp_path, fork_server)
    configs = [job.space.default | {"combine.x": text} for text in job.space.knobs[0].choices]
    assert sorted(products(job, each) for each in configs) == [1, *[2] * 7, *[3] * 6, 4]
    assert len(set(map(job.space.signature, configs))) == 15
    assert not failures(job, fork_server, configs)


def test_a_combined_matmuls_split_costs_no_copy(tmp_path, fork_server):
    s = Sketch()
    gate, up = pair(s, "mlp", weights=((6, 20), (6, 20)))
    job = s.gives(s.multiply(s.silu(gate), up)).job(tmp_path, fork_server)
    program = job.decisions.program(combined := job.space.default | {"combine.mlp": "a+b"})
    assert [*map(program.label, program.steps)] == ["matmul 4×40×6", "silu+multiply 4×20"]
    assert not failures(job, fork_server, [combined])


def test_each_boundary_around_a_split_builds(tmp_path, fork_server):
    s = Sketch()
    y = s.exp(s.input("x", 6, 8))
    left, right = (s.piece(y, 2, n, 1) for n in (0, 1))
    job = s.gives(s.add(s.tanh(left), right), right).job(tmp_path, fork_server)
    start = job.space.default
    assert len(start) >= 3
    cuts = [start | {knob: False} for knob in start] + [dict.fromkeys(start, False)]
    assert not failures(job, fork_server, cuts)


def test_a_reduction_of_one_element_and_a_norm_of_one_row(tmp_path, fork_server):
    s = Sketch()
    x, row = s.input("x", 1, 17), s.input("row", 9)
    normed = s.apply(
        lambda x, scale: R.nn.rms_norm(x, scale, -1, 1e-2),
        lambda x, scale: x / np.sqrt(np.mean(x * x) + 1e-2) * scale,
        *(row, s.weight("scale", 9)),
    )
    job = s.gives(s.add(x, s.mean(x, 0, True)), normed).job(tmp_path, fork_server)
    assert not failures(job, fork_server, [job.space.default])


def test_attention_and_einsum_go_through_their_own_families(tmp_path, fork_server):
    def attend(q, k, v, bias):
        scores = np.einsum("bqhd,bkhd->bhqk", q, k) / 2 + bias
        weights = special.softmax(np.where(np.tri(5, 7, 2), scores, -np.inf), -1)
        return np.einsum("bhqk,bkhd->bqhd", weights, v)

    s = Sketch()
    given = [s.input(n, 1, 5 if n == "q" else 7, 2, 4) for n in "qkv"] + [s.input("b", 1, 2, 5, 7)]
    mixed = s.apply(lambda *x: R.nn.attention(*x, causal_mask="BottomRight"), attend, *given)
    y = s.apply(
        lambda *x: R.einsum(x, "bqhd,dnh->nbq"),
        lambda *x: np.einsum("bqhd,dnh->nbq", *x),
        *(mixed, s.weight("w", 4, 3, 2)),
    )
    job = s.gives(y).job(tmp_path, fork_server)
    assert products(job, job.space.default) == 2
    assert not failures(job, fork_server, [job.space.default])
