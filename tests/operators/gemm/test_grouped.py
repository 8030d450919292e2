import random
from dataclasses import replace

import numpy as np
import pytest
import tvm

from fusetune.arrays import mismatch
from fusetune.devices import host
from fusetune.devices.target import EXTENSIONS, VECTOR_UNITS, CpuTarget
from fusetune.operators.gemm import reference
from fusetune.operators.gemm.grouped.space import CPU_GROUPED
from fusetune.operators.gemm.workload import EPILOGUES, Gemm
from tests.operators.gemm.test_cpu import fenced
from tests.support.cases import random_config

HOST = host.host_cpu(1)


def grouped(m, n, k, b_dtype="int4", group_size=32, **keys):
    return Gemm(m, n, k, b_constant=True, b_dtype=b_dtype, group_size=group_size, **keys)


def targets(threads=1):
    """Each level that runs here, with and without its extensions. Plain NEON needs no intrinsic."""
    for isa, unit in VECTOR_UNITS.items():
        if isa == "neon" or (unit.machine == HOST.unit.machine and unit.lanes <= HOST.unit.lanes):
            target = CpuTarget("any", isa, threads)
            yield target
            if own := [name for name in HOST.extensions if EXTENSIONS[name].isa == isa]:
                yield replace(target, extensions=tuple(own))


def build(kernel, target, config):
    program = CPU_GROUPED.lower(kernel, target, config)
    level = HOST if target.isa == "neon" else target
    return program, tvm.tirx.build(program.module, program.tvm_target(level), pipeline="tirx")


def run(gemm, target, config, inputs):
    program, module = build(gemm, target, config)
    a, b, *others = (fenced(*pair) for pair in zip(gemm.inputs, inputs, strict=True))
    if program.packed_b:
        b, given = fenced(program.packed_b), b
        module["pack_b"](given, b)
        np.testing.assert_array_equal(b, program.pack(inputs[1].ravel()))
    c = fenced(gemm.output)
    module["gemm"](a, b, *others, c)
    return c


def random_case(seed):
    rng = random.Random(seed)

    def size(*more):
        return rng.choice([1, rng.randint(2, 9), rng.randint(10, 70), rng.choice([16, 131, *more])])

    steps = [step for step in (*EPILOGUES, "row_scale", "column_scale") if step != "scale"]
    gemm = grouped(
        size(401),
        size(64, 300),
        rng.choice([size(), size(), 256, 301]),
        b_dtype=rng.choice(["int4", "int8"]),
        group_size=rng.choice([16, 32, 32, 48, 64, 128, 1024]),
        compute_dtype=rng.choice(["", "int8"]),
        b_zero_points=rng.random() < 0.5,
        a_transposed=rng.random() < 0.3,
        b_transposed=rng.random() < 0.4,
        epilogue=tuple(rng.sample(steps, rng.choice([0, 1, 2]))),
    )
    gemm = replace(gemm, b_constant=rng.random() < 0.9)
    target = rng.choice(list(targets(rng.choice([1, 2, 6]))))
    return gemm, target, random_config(rng, CPU_GROUPED.space(gemm, target))


def check(gemm, target, config, seed=0):
    inputs = reference.random_inputs(gemm, seed)
    if gemm.b_zero_points:
        inputs[3] += np.random.default_rng(seed).random(inputs[3].shape, np.float32)
    expected = reference.compute(gemm, inputs, "float64")
    allowed = gemm.allowed_error(gemm.output, expected, target, is_baseline=False)
    c = run(gemm, target, config, inputs)
    assert mismatch(c, expected, *allowed) is None, (gemm, target, config)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 8)) for n in range(20)]
)
def test_any_valid_config_is_correct_and_stays_in_bounds(seed):
    check(*random_case(seed), seed)


@pytest.mark.parametrize("wide", [8, -9, 127, -128])
def test_pack_b_refuses_a_weight_that_does_not_fit_in_four_bits(wide, small_int4):
    gemm, program, module = small_int4
    b = np.resize(np.arange(-8, 8, dtype=np.int8), (gemm.k, gemm.n))
    module["pack_b"](b, fenced(program.packed_b))
    b.flat[wide] = wide
    with pytest.raises(ValueError, match="b holds a value outside -8 to 7"):
        module["pack_b"](b, fenced(program.packed_b))


@pytest.fixture(scope="module")
def small_int4():
    gemm = grouped(1, 11, 17)
    return gemm, *build(gemm, HOST, CPU_GROUPED.space(gemm, HOST).default)
