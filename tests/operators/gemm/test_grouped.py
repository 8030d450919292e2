import random
from dataclasses import replace

import numpy as np
import pytest
import tvm

from fusetune.arrays import mismatch
from fusetune.devices import host
from fusetune.devices.target import EXTENSIONS, VECTOR_UNITS, CpuTarget, Cross
from fusetune.operators.gemm import reference
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.grouped.space import CPU_GROUPED
from fusetune.operators.gemm.quantising import WEIGHT_RANGES
from fusetune.operators.gemm.workload import EPILOGUES, Gemm
from fusetune.workloads.graph.layout import Layout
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


def test_every_space_starts_from_valid_guesses():
    rng = random.Random(0)
    for seed in range(25):
        gemm, target, _ = random_case(seed)
        large = replace(gemm, m=rng.choice([1, 5, 2000]), n=rng.randint(1, 9000), k=4099)
        for space in (CPU_GROUPED.space(each, target) for each in (gemm, large)):
            assert all(config in space for config in space.starts), gemm
            assert all(space.estimate_ms(config) > 0 for config in space.starts)


@pytest.mark.parametrize(("m", "method"), [(1, "direct"), (4, "direct"), (512, "dequantised")])
def test_only_many_rows_start_by_dequantising(m, method):
    assert CPU_GROUPED.space(grouped(m, 2048, 2048), HOST).default["method"] == method


@pytest.mark.parametrize(
    ("compute", "method"), [("", "direct"), ("", "dequantised"), ("int8", "direct")]
)
def test_infinity_nan_zeros_and_ties_stay_in_their_own_rows(compute, method):
    gemm = grouped(7, 19, 70, compute_dtype=compute, b_zero_points=True)
    a, *_ = inputs = reference.random_inputs(gemm, 0)
    a[0, 69], a[1, 3], a[2, 40], a[3], a[4, :32] = np.inf, -np.inf, np.nan, 0, 0
    a[5] = np.where(np.arange(70) % 32, np.arange(70) - 30.5, 127) / 50
    with np.errstate(invalid="ignore"):
        expected = reference.compute(gemm, inputs, "float64")
    c = run(gemm, HOST, {**CPU_GROUPED.space(gemm, HOST).default, "method": method}, inputs)
    assert np.isinf(expected[:2]).any() == (not compute)
    np.testing.assert_allclose(c, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", list(targets()), ids=lambda each: each.isa + "+" * len(each.extensions)
)
@pytest.mark.parametrize("b_dtype", WEIGHT_RANGES)
def test_the_largest_products_do_not_saturate(target, b_dtype):
    gemm = grouped(2, 2, 256, b_dtype, group_size=256, compute_dtype="int8")
    a = np.float32([[127], [-127]]).repeat(256, axis=1)
    b = np.tile(np.int8(WEIGHT_RANGES[b_dtype]), (256, 1))
    c = run(gemm, target, CPU_GROUPED.space(gemm, target).default, [a, b, np.ones((1, 2), "f")])
    np.testing.assert_array_equal(c, a @ b)


def test_arm_multiplies_with_sdot():
    gemm = grouped(1, 64, 64, compute_dtype="int8")
    target = CpuTarget("any", "neon", 1, cross=Cross.usual("aarch64"), extensions=("dotprod",))
    program = CPU_GROUPED.lower(gemm, target, CPU_GROUPED.space(gemm, target).default)
    built = tvm.tirx.build(program.module, program.tvm_target(target), pipeline="tirx")
    assert "sdot" in built.inspect_source("s")


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 103)) for n in range(100, 106)]
)
def test_a_kernel_of_a_model_follows_its_strides_and_lies_within_its_bounds(seed):
    gemm, target, config = random_case(seed)
    plain = FusedGemm.plain(gemm)

    def spaced(layout):
        _, rows, columns = layout.shape
        wide = Layout.dense((1, rows, columns + 3))
        return replace(layout, axes=(*wide.axes[:2], layout.axes[2]))

    b = plain.b if gemm.b_constant else spaced(plain.b)
    kernel = replace(plain, a=spaced(plain.a), b=b, c=spaced(plain.c))
    rng = np.random.default_rng(seed)
    *given, output = kernel.arguments
    inputs = [rng.standard_normal(each.shape, np.float32) for each in given]
    inputs[1] = rng.integers(*WEIGHT_RANGES[gemm.b_dtype], given[1].shape, np.int8, endpoint=True)
    program, module = build(kernel, target, config)
    arrays = [fenced(*pair) for pair in zip(given, inputs, strict=True)]
    if program.packed_b:
        arrays[1] = fenced(program.packed_b, program.pack(inputs[1]))
    module["gemm"](*arrays, c := fenced(output))
    least, most = kernel.bounds(inputs)
    is_written = ~np.isnan(least)
    assert is_written.sum() == gemm.m * gemm.n
    assert ((least <= c) & (c <= most))[is_written].all(), (gemm, target, config)
    assert np.isnan(c[~is_written]).all()
