"""Attention with a compute_dtype does its stated arithmetic, with or without the instructions."""

import random
from dataclasses import replace

import numpy as np
import pytest
import tvm

from fusetune.arrays import mismatch
from fusetune.devices.target import CpuTarget, Cross, CudaTarget
from fusetune.operators.attention import reference
from fusetune.operators.attention.cpu.space import ATTENTION_CPU
from fusetune.operators.attention.workload import Attention
from tests.operators.attention import test_attention_cpu as plain
from tests.operators.attention.test_attention_cpu import HOST, bounds_of, built_once, run
from tests.support.cases import random_config

FORMS = ("int8", "bfloat16")


def random_case(seed):
    rng, (attention, *_) = random.Random(seed), plain.random_case(seed)
    attention = replace(attention, dtype="float32", compute_dtype=FORMS[seed % 2])
    target = replace(HOST, threads=rng.choice([1, 3]))
    if seed % 4 > 1:
        target = CpuTarget("any", rng.choice(["sse4", "avx2", HOST.isa]), target.threads)
    return attention, target, random_config(rng, ATTENTION_CPU.space(attention, target))


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 3)) for n in range(7)]
)
def test_any_valid_config_does_the_stated_arithmetic(seed):
    attention, target, config = random_case(seed)
    inputs, (expected,) = attention.case(seed)
    result = run(attention, target, config, inputs)
    tolerance = attention.allowed_error(attention.output, expected, target, False)
    assert not mismatch(result, expected, *tolerance)
    assert not bounds_of(attention, inputs).complaint(result)


@pytest.mark.parametrize("form", FORMS)
def test_it_is_near_float32_but_its_bounds_tell_them_apart(form):
    attention = Attention(1, 2, 1, 20, 70, 16, mask=("query", "key"), compute_dtype=form)
    inputs, _ = attention.case(0)
    exact = reference.compute(replace(attention, compute_dtype=""), inputs)
    assert 1e-4 < np.abs(built_once(attention)(inputs) - exact).max() < 0.05
    assert bounds_of(attention, inputs).complaint(exact)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("array", range(4))
def test_an_odd_value_is_never_lost(form, value, array):
    attention = Attention(1, 2, 1, 20, 70, 16, mask=("query", "key"), compute_dtype=form)
    inputs, _ = attention.case(0)
    inputs[3][:] = 0
    inputs[array][0, 0, 7, 3] = value
    with np.errstate(all="ignore"):
        exact = reference.compute(replace(attention, compute_dtype=""), inputs)
    result = built_once(attention)(inputs)
    assert not np.isfinite(result[~np.isfinite(exact)]).any()
    assert not mismatch(result[np.isfinite(result)], exact[np.isfinite(result)], 0.05, 0)
    assert not bounds_of(attention, inputs).complaint(result)


def test_int8_loses_nothing_to_an_offset_or_to_the_size_of_a_feature():
    attention = Attention(1, 2, 1, 20, 70, 16, mask=("query", "key"), compute_dtype="int8")
    (q, k, v, mask), _ = attention.case(0)
    mask[:], sizes = 0, np.geomspace(0.01, 100, 16, dtype="float32")
    inputs = [q / sizes, (k + 50) * sizes, v + 50, mask]
    exact = reference.compute(replace(attention, compute_dtype=""), inputs)
    result = built_once(attention)(inputs)
    assert not mismatch(result, exact, 0.05, 0)
    assert not bounds_of(attention, inputs).complaint(result)


@pytest.mark.parametrize("seed", range(12))
def test_first_guesses_are_valid_and_the_name_keeps_the_type(seed):
    attention, target, _ = random_case(seed)
    space = ATTENTION_CPU.space(attention, target)
    assert all(space.valid(each) and each in space for each in space.starts)
    assert space.estimate_ms(space.default) > 0
    assert Attention.from_name(attention.name) == attention


@pytest.mark.parametrize(
    ("dtype", "target"), [("float16", HOST), ("float32", CudaTarget.from_arch("sm_80"))]
)
def test_it_is_only_for_float32_arrays_on_a_cpu(dtype, target):
    attention = Attention(1, 1, 1, 8, 8, 8, dtype, compute_dtype="int8")
    assert [each.key for each in attention.problems(target)] == ["compute_dtype"]


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_it_builds_for_arm(form):
    attention = Attention(1, 2, 1, 9, 21, 6, compute_dtype=form)
    target = CpuTarget("", "neon", 1, cross=Cross.usual("aarch64"), extensions=("dotprod",))
    program = ATTENTION_CPU.lower(attention, target, ATTENTION_CPU.space(attention, target).default)
    built = tvm.tirx.build(program.module, program.tvm_target(target), pipeline=program.pipeline)
    assert "fmla" in built.inspect_source("s")
