import math
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import tvm

from fusetune.arrays import mismatch
from fusetune.devices import host
from fusetune.devices.target import EXTENSIONS, VECTOR_UNITS, CpuTarget
from fusetune.export import tensors
from fusetune.operators.gemm import quantising, reference
from fusetune.operators.gemm.cpu.space import CPU
from fusetune.operators.gemm.dots.space import CPU_DOT
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.workload import EPILOGUES, INTEGER_EPILOGUES, OUT_DTYPES, Gemm
from fusetune.operators.registry import families_for
from fusetune.spaces.union import family_space
from tests.operators.gemm.test_cpu import SPILL, fenced, inner_loop
from tests.support.cases import random_config

HOST = host.host_cpu(1)
BY_ROW = {"b_dtype": "int8", "compute_dtype": "int8", "b_constant": True}


def runnable_targets():
    """Each level and extension that this processor has. The plain NEON code runs anywhere."""
    found = [CpuTarget("any", "neon", 1)]
    for isa, unit in VECTOR_UNITS.items():
        if unit.machine == HOST.unit.machine and not host.missing_features(isa):
            own = [name for name in host.extensions() if EXTENSIONS[name].isa == isa]
            found += [CpuTarget("any", isa, 1, extensions=x) for x in sorted({(), tuple(own)})]
    return found


def run(kernel, target, config, inputs):
    program = CPU_DOT.lower(kernel, target, config)
    built_for = HOST.tvm_target(program.extensions)
    module = tvm.tirx.build(program.module, built_for, pipeline=program.pipeline)
    *arguments, output = kernel.arguments
    arrays = [fenced(*pair) for pair in zip(arguments, inputs, strict=True)]
    if program.packed_b and isinstance(kernel, FusedGemm):
        arrays[1] = fenced(program.packed_b, program.pack(inputs[1]))
    elif program.packed_b:
        b, arrays[1] = arrays[1], fenced(program.packed_b)
        module["pack_b"](tensors.host_tensor(b), arrays[1])
    c = fenced(output)
    module["gemm"](*map(tensors.host_tensor, (*arrays, c)))
    return c


def random_case(seed):
    rng = random.Random(seed)

    def size():
        return rng.choice([1, rng.randint(2, 9), rng.randint(10, 70), rng.choice([16, 64, 131])])

    def flip():
        return rng.random() < 0.4

    form = [
        {"dtype": "bfloat16", "out_dtype": rng.choice(["float32", "bfloat16"])},
        {"compute_dtype": "bfloat16"},
        {"dtype": "int8", "out_dtype": rng.choice(quantising.OUT_DTYPES)},
        {"dtype": "uint8", "out_dtype": rng.choice(quantising.OUT_DTYPES)},
        BY_ROW,
    ][seed % 5]
    layout = {"a_transposed": flip(), "b_transposed": flip(), "b_constant": flip()}
    batch = 1 if form is BY_ROW else rng.choice([1, 1, 3])
    gemm = Gemm(size(), size(), size(), batch, **layout | form)
    is_whole = gemm.out_dtype == "int32"
    steps = rng.sample(INTEGER_EPILOGUES if is_whole else EPILOGUES, rng.choice([0, 1, 2]))
    if seed % 5 > 1 and not is_whole:
        steps = [*rng.sample(quantising.SCALE_STEPS, rng.choice([1, 2])), *steps]
    gemm = replace(gemm, epilogue=tuple(steps), scale=-0.3 if "scale" in steps else 1.0)
    target = replace(rng.choice(runnable_targets()), threads=rng.choice([1, 2, 6]))
    space = CPU_DOT.space(gemm, target)
    return gemm, target, space, random_config(rng, space)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 10)) for n in range(20)]
)
def test_any_valid_config_is_correct_and_stays_in_bounds(seed):
    gemm, target, _, config = random_case(seed)
    assert not gemm.problems(target)
    inputs, (expected,) = gemm.case(seed)
    allowed = gemm.allowed_error(gemm.output, expected, target, False)
    c = run(gemm, target, config, inputs)
    assert mismatch(c, expected, *allowed) is None, (gemm.name, target, config)


@pytest.mark.parametrize("form", [BY_ROW, {"compute_dtype": "bfloat16", "b_constant": True}])
def test_a_models_kernel_meets_its_bounds_and_keeps_nan_to_its_row(form):
    gemm = Gemm(9, 37, 83, epilogue=("bias", "gelu"), **form)
    kernel = replace(FusedGemm.plain(gemm), smooths=form is BY_ROW)
    (a, b, bias), _ = gemm.case(0)
    a[0], a[1], a[2] = 0, abs(a[1]), -abs(a[2])
    a[3, 82], a[4, 0], a[5, 7] = np.nan, -np.nan, np.inf
    smoothing = [np.linspace(0.5, 2, gemm.k, dtype=np.float32)] * kernel.smooths
    inputs = [each.reshape(-1) for each in (a, b, *smoothing, bias)]
    c = run(kernel, HOST, CPU_DOT.space(kernel.gemm, HOST).default, inputs)
    assert kernel.bounds(inputs).complaint(c) is None
    is_nan = np.isnan(c.reshape(gemm.m, gemm.n)).all(axis=1)
    assert [*np.flatnonzero(is_nan)] == ([3, 4, 5] if form is BY_ROW else [3, 4])


def test_gelu_holds_over_the_whole_range():
    values = np.r_[np.linspace(-12, 12, 20001), -1e38, -200, 1e-20, 88, 1e38, np.inf, np.nan]
    gemm = Gemm(1, len(values), 1, dtype="uint8", epilogue=("column_scale", "gelu"))
    inputs = [np.ones((1, 1), np.uint8), np.ones((1, gemm.n), np.int8), values.astype(np.float32)]
    c = run(gemm, HOST, CPU_DOT.space(gemm, HOST).default, inputs)
    np.testing.assert_allclose(c, reference.compute(gemm, inputs, "float64"), rtol=1e-6, atol=5e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("isa", "extension", "form", "instruction"),
    [
        ("avx512", "avx512_bf16", {"dtype": "bfloat16"}, r"vdpbf16ps.*zmm"),
        ("avx512", "avx512_vnni", BY_ROW, r"vpdpbusd.*zmm"),
        ("avx2", "avx_vnni", BY_ROW, r"\{vex\}\s+vpdpbusd.*ymm"),
        ("avx2", None, BY_ROW, r"vpmaddwd.*ymm"),
        ("neon", "dotprod", BY_ROW, r"sdot\s+v"),
    ],
)
def test_the_first_guess_keeps_its_sums_in_registers(isa, extension, form, instruction):
    gemm = Gemm(240, 960, 960, **{"b_constant": True} | form)
    target = CpuTarget("any", isa, 1, extensions=(extension,) if extension else ())
    config = CPU_DOT.space(gemm, target).default
    program = CPU_DOT.lower(FusedGemm.plain(gemm), target, config)
    inner, _ = inner_loop(program, target, instruction)
    assert len(re.findall(instruction, inner)) == math.prod(config["tile"]) * config["unroll"]
    assert not re.search(SPILL, inner)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_a_search_starts_in_the_faster_family_and_keeps_the_other_ones_knobs(dtype):
    target = CpuTarget("any", "avx512", 1, extensions=("avx512_vnni", "avx512_bf16"))
    gemm = Gemm(96, 384, 384, dtype=dtype, out_dtype=OUT_DTYPES[dtype][0], b_constant=True)
    families = families_for("gemm", "cpu")
    space, _ = family_space(families, gemm, target, {})
    assert space.default["family"] == "cpu_dot"
    one_row = replace(gemm, m=1, b_constant=False)
    assert family_space(families, one_row, target, {})[0].default["family"] == "cpu"
    stored = {"family": "cpu", **CPU.space(gemm, target).default}
    assert space.adopt(stored) == stored
    pinned, problems = family_space(families, gemm, target, {"k_block": 64, "tile": [4, 4]})
    assert (pinned.default["family"], problems) == ("cpu", [])


def test_every_space_starts_from_valid_guesses():
    rng = random.Random(0)
    for seed in range(40):
        gemm, target, space, _ = random_case(seed)
        large = replace(gemm, **{size: rng.randint(1, 5000) for size in "mnk"})
        for each in (space, CPU_DOT.space(large, target)):
            assert all(config in each and each.estimate_ms(config) > 0 for config in each.starts)
