"""`mma_schedule` and the plain kernels that it gives: compiled for real, and run."""

import ast
import math
import random
import re
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
import tvm
from tvm import te

import fusetune
from fusetune.arrays import ITEM_BYTES
from fusetune.devices.cuda.compiler import compile_cubin, without_unused_traits
from fusetune.operators.gemm.mma.factors import MmaShape, Resources, factor_space
from fusetune.operators.gemm.mma.plain import MMA_SCHEDULE, PLAIN
from fusetune.operators.gemm.mma.schedule import device_program, gemm_function
from fusetune.operators.gemm.mma.space import MMA
from fusetune.operators.gemm.workload import Gemm
from tests.support.cases import random_config
from tests.support.gpus import H100

KINDS = [
    (dtype, out_dtype, transposed)
    for dtype, out_dtype in [("float16", "float32"), ("float16", "float16"), ("int8", "int32")]
    for transposed in (False, True)
]


def random_case(seed, sizes):
    rng = random.Random(seed)
    dtype, out_dtype, transposed = KINDS[seed % len(KINDS)]
    m, n = rng.choice(sizes), rng.choice(sizes)
    k = rng.choice([size for size in sizes if size % 32 == 0])
    gemm = Gemm(m, n, k, dtype=dtype, out_dtype=out_dtype, b_transposed=transposed)
    config = random_config(rng, factor_space(MmaShape.of(gemm), H100.shared_bytes)) | PLAIN
    assert MMA.space(gemm, H100).valid(config)
    program = MMA.lower(gemm, H100, config)
    assert "fusetune_mma" in program.source
    return gemm, config, program


@pytest.mark.parametrize("seed", range(12))
def test_the_family_offers_only_exact_factors_and_builds_what_mma_does_when_plain(seed):
    rng, (dtype, out_dtype, transposed) = random.Random(seed), KINDS[seed % len(KINDS)]
    sizes = (32 * rng.choice([1, 3, 7, 24, 43, 128]) for _ in "mnk")
    gemm = Gemm(*sizes, dtype=dtype, out_dtype=out_dtype, b_transposed=transposed)
    space = MMA_SCHEDULE.space(gemm, H100)
    assert all(config in space for config in space.starts)
    for knob, (_, size, step, _) in zip(space.knobs, MmaShape.of(gemm).axes.values(), strict=False):
        assert {step * math.prod(factors) for factors in knob.choices} == {size}
    if seed < 2:
        config = random_config(rng, space)
        assert MMA_SCHEDULE.lower(gemm, H100, config) == MMA.lower(gemm, H100, config | PLAIN)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 6)) for n in range(10)]
)
def test_any_valid_factors_are_correct(gpu, seed):
    gemm, config, program = random_case(seed, [16, 32, 48, 64, 96, 128])
    assert gpu.failure(gemm, program) is None, (gemm, config)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_valid_factors_compile_within_the_predicted_shared_memory(seed, tmp_path):
    gemm, config, program = random_case(seed, [768, 1024, 4096])
    assert compile_cubin(program.source, "sm_80", tmp_path).registers
    if config["shared_scope"] == "shared":
        items = sum(map(int, re.findall(r"__shared__ .*\[(\d+)\]", program.source)))
        assert (
            items * ITEM_BYTES[gemm.dtype] == Resources.of(MmaShape.of(gemm), config).shared_bytes
        )


SMALL = Gemm(64, 64, 64, dtype="float16")
FACTORS = {"i_factors": (1, 1, 2, 1, 2), "j_factors": (2, 1, 2, 1, 1), "k_factors": (2, 2, 1)}
CONFIG = {**FACTORS, "shared_scope": "shared"}


def program_of(schedule):
    return device_program(schedule, MmaShape.of(SMALL), H100, CONFIG)


def test_tvms_source_loses_the_type_traits_unless_it_uses_them():
    source = MMA.lower(SMALL, H100, CONFIG | PLAIN).source
    assert "cuda/std/type_traits" in source
    assert "cuda/std/type_traits" not in without_unused_traits(source)
    using = f"{source}static_assert(std::is_same_v<int, int>);"
    assert without_unused_traits(using) == using


def test_a_missing_barrier_in_tvms_source_is_caught(emulated):
    program = MMA.lower(SMALL, H100, CONFIG | PLAIN)
    faulty = replace(program, source=program.source.replace("__syncthreads();", "", 1))
    assert "wrong" in emulated.failure(SMALL, faulty)


def test_mma_schedule_sums_in_float16_when_the_workload_does(emulated):
    a, b = (te.placeholder((64, 64), "float16", name=name) for name in "ab")
    k = te.reduce_axis((0, 64))
    c = te.compute((64, 64), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="C")
    factors = [[None, 1, 2, 1, 2], [2, 1, 2, 1, 1], [None, 2, 1]]
    schedule = fusetune.mma_schedule(te.create_prim_func([a, b, c]), 16, "float16", False, *factors)
    program = program_of(schedule)
    assert "f16.f16.f16.f16" in program.source
    gemm = Gemm(64, 64, 64, dtype="float16", out_dtype="float16")
    assert emulated.failure(gemm, program, rounds_early=True) is None


def tvms_cuda_intrinsics(names):
    """TVM's module, with only these registered. Parsing them all takes over a minute."""
    path = Path(tvm.__file__).parent / "s_tir/tensor_intrin/cuda.py"
    tree = ast.parse(path.read_text())
    tree.body = [
        node
        for node in tree.body
        if not (text := ast.unparse(node)).startswith(("TensorIntrin.register", "for "))
        or any(f"({name}," in text for name in names)
    ]
    exec(compile(tree, str(path), "exec"), vars(module := ModuleType("intrinsics")))
    return module


def test_mma_schedule_takes_tvms_own_maps_and_intrinsics(emulated):
    """TVM's intrinsics are known to be right on hardware, so this also vouches for the emulator."""
    names = (
        *("LDMATRIX_f16_A_INTRIN", "LDMATRIX_f16_B_INTRIN", "MMA_f16f16f32_INTRIN"),
        *("MMA_fill_16x16_f32_INTRIN", "MMA_store_16x16_f32_global_INTRIN"),
    )
    cuda = tvms_cuda_intrinsics(names)

    def index_map(i, j):
        return i // 16, j // 16, *cuda.shared_16x16_to_ldmatrix_32x8_layout(i % 16, j % 16)

    theirs = [getattr(cuda, name) for name in names]
    arguments = [gemm_function(SMALL), 16, "float16", False, *FACTORS.values(), *[index_map] * 3]
    for intrinsics in (theirs, []):
        program = program_of(fusetune.mma_schedule(*arguments, *intrinsics))
        assert ("fusetune_" in program.source) == (not intrinsics)
        assert emulated.failure(SMALL, program) is None
    with pytest.raises(ValueError, match="all five"):
        fusetune.mma_schedule(*arguments, *theirs[:2])


@pytest.mark.parametrize(
    ("i", "j", "k", "rule"),
    [
        ([8, 4, 2, 16, 16], [8, 1, 2, 2, 2], [32, 2, 1], "multiply to 16384, but m / 16 is 64"),
        ([8, 1, 8, 1, 1], [8, 1, 8, 1, 1], [64, 1, 1], "2048 threads"),
        ([8, 1, 2, 2, 2], [8, 1, 2, 2, 2], [4, 16, 1], "bytes of shared memory"),
        ([8, 1, 1, 4, 2], [8, 1, 1, 4, 2], [64, 1, 1], "512 accumulator registers"),
    ],
)
def test_invalid_factors_are_refused_with_the_rule_and_factors_that_work(i, j, k, rule):
    workload = gemm_function(Gemm(1024, 1024, 1024, dtype="float16"))
    factors = {"i_factors": i, "j_factors": j, "k_factors": k}
    with pytest.raises(ValueError, match=rule) as refusal:
        fusetune.mma_schedule(workload, 16, "float16", False, **factors)
    knob, nearest = re.search(r"Nearest valid ?(\w*): \[(.*)\]", str(refusal.value)).groups()
    knob = knob or ("k_factors" if "shared" in rule else "i_factors")
    factors[knob] = [int(factor) for factor in nearest.split(",")]
    assert math.prod(factors[knob]) == 64
    fusetune.mma_schedule(workload, 16, "float16", False, **factors)


def test_mma_schedule_refuses_a_wrong_layout_and_malformed_factors():
    workload = gemm_function(SMALL)
    with pytest.raises(ValueError, match="b_transposed=True"):
        fusetune.mma_schedule(workload, 16, "float16", True, **FACTORS)
    for factors in ([None, None, 1, 1, 1], [2, 2]):
        with pytest.raises(ValueError, match="5 numbers, of which one may be None"):
            fusetune.mma_schedule(
                workload, 16, "float16", False, **FACTORS | {"i_factors": factors}
            )


@pytest.mark.parametrize(
    ("workload", "k_inner", "dtype", "message"),
    [
        (None, 16, "float16", "must be a PrimFunc"),
        (SMALL, 32, "float16", "k_inner must be 16"),
        (SMALL, 32, "int8", "A is float16"),
        (Gemm(64, 64, 64), 8, "float32", "not float32"),
        (Gemm(60, 64, 64, dtype="float16"), 16, "float16", "multiple of 16"),
    ],
)
def test_mma_schedule_names_what_is_wrong_with_a_workload(workload, k_inner, dtype, message):
    with pytest.raises(ValueError, match=message):
        fusetune.mma_schedule(
            workload and gemm_function(workload), k_inner, dtype, False, **FACTORS
        )
