"""Tensor-core kernels: compiled for real, and run under emulation."""

import math
import random
import re
import shutil
import subprocess

import numpy as np
import pytest
import tvm
from tvm import te

import fusetune
from fusetune.cuda.compiler import compile_cubin
from fusetune.runners import reference
from fusetune.spaces.mma.factors import Launch, MmaShape
from fusetune.spaces.mma.schedule import gemm_function
from fusetune.spaces.mma.space import MMA
from fusetune.target import CudaTarget
from fusetune.workload import Gemm, numpy_dtype
from tests.support import emulator

H100 = CudaTarget.from_arch("sm_90")
KINDS = [
    (dtype, out_dtype, transposed)
    for dtype, out_dtype in [("float16", "float32"), ("float16", "float16"), ("int8", "int32")]
    for transposed in (False, True)
]


def source_of(module):
    return tvm.tirx.build(module, H100.tvm_target()).imports[0].inspect_source()


def launch_of(gemm, config):
    shape = MmaShape(gemm.m, gemm.n, gemm.k, gemm.dtype, gemm.sum_dtype, gemm.b_transposed)
    return Launch.of(shape, config)


def error_under_emulation(source, gemm, config, folder, tolerance=None):
    emulator.compile_for_cpu(source, folder / "emulated.so")
    a, b = reference.random_inputs(gemm, 0)
    c = np.full(gemm.output.shape, 99, numpy_dtype(gemm.out_dtype))
    parameters = re.search(r"__launch_bounds__.*?\) \w+\((.*?)\)", source)[1]
    arrays = [{"a": a, "b": b}.get(name, c) for name in re.findall(r"(\w+)_ptr", parameters)]
    launch = launch_of(gemm, config)
    dynamic_bytes = launch.shared_bytes * (config["shared_scope"] == "shared.dyn")
    emulator.launch(
        folder / "emulated.so", launch.grid, launch.threads // 32, dynamic_bytes, arrays
    )
    expected = reference.compute(gemm, [a, b], "float64")
    return reference.mismatch(c, expected, *(tolerance or reference.tolerance(gemm, True)))


def random_case(seed, sizes):
    rng = random.Random(seed)
    dtype, out_dtype, transposed = KINDS[seed % len(KINDS)]
    m, n = rng.choice(sizes), rng.choice(sizes)
    k = rng.choice([size for size in sizes if size % 32 == 0])
    gemm = Gemm(m, n, k, dtype=dtype, out_dtype=out_dtype, b_transposed=transposed)
    space = MMA.space(gemm, H100)
    assert all(config in space for config in (space.default, *space.guesses))
    return gemm, next(filter(space.valid, iter(lambda: space.draw(rng), None)))


@pytest.mark.parametrize("seed", range(18))
def test_any_valid_config_is_correct_under_emulation(seed, tmp_path):
    gemm, config = random_case(seed, [16, 32, 48, 64, 96, 128])
    source = source_of(MMA.lower(gemm, H100, config).module)
    assert error_under_emulation(source, gemm, config, tmp_path) is None, (gemm, config)


@pytest.mark.parametrize("seed", range(12))
def test_valid_configs_compile_within_the_predicted_shared_memory(seed, tmp_path):
    gemm, config = random_case(seed, [768, 1024, 4096])
    source = source_of(MMA.lower(gemm, H100, config).module)
    (tmp_path / "kernel.cu").write_text(source)
    assert compile_cubin(tmp_path / "kernel.cu", "sm_80", "nvrtc").startswith(b"\x7fELF")
    if config["shared_scope"] == "shared":
        items = map(int, re.findall(r"__shared__ .*\[(\d+)\]", source))
        assert sum(items) * numpy_dtype(gemm.dtype).itemsize == launch_of(gemm, config).shared_bytes


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_builds_the_first_guess_with_no_local_memory(tmp_path):
    gemm = Gemm(4096, 4096, 4096, dtype="float16")
    path = tmp_path / "kernel.cu"
    path.write_text(source_of(MMA.lower(gemm, H100, MMA.space(gemm, H100).default).module))
    assert compile_cubin(path, "sm_90a", "nvcc").startswith(b"\x7fELF")
    command = ["nvcc", "--cubin", "-arch=sm_90", "-Xptxas", "-v", path.name]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert " 0 bytes stack frame" in report


SMALL = Gemm(64, 64, 64, dtype="float16")
FACTORS = {"i_factors": (1, 1, 2, 1, 2), "j_factors": (2, 1, 2, 1, 1), "k_factors": (2, 2, 1)}
CONFIG = {**FACTORS, "shared_scope": "shared"}


def test_the_emulator_notices_a_missing_barrier(tmp_path):
    source = source_of(MMA.lower(SMALL, H100, CONFIG).module).replace("__syncthreads();", "", 1)
    assert "wrong" in error_under_emulation(source, SMALL, CONFIG, tmp_path)


def test_mma_schedule_sums_in_float16_when_the_workload_does(tmp_path):
    a, b = (te.placeholder((64, 64), "float16", name=name) for name in "ab")
    k = te.reduce_axis((0, 64))
    c = te.compute((64, 64), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="C")
    factors = [[None, 1, 2, 1, 2], [2, 1, 2, 1, 1], [None, 2, 1]]
    schedule = fusetune.mma_schedule(te.create_prim_func([a, b, c]), 16, "float16", False, *factors)
    source = source_of(schedule.mod)
    assert "f16.f16.f16.f16" in source
    gemm = Gemm(64, 64, 64, dtype="float16", out_dtype="float16")
    assert error_under_emulation(source, gemm, CONFIG, tmp_path, tolerance=(5e-3, 0)) is None


def test_mma_schedule_takes_tvms_own_maps_and_intrinsics(tmp_path):
    """TVM's intrinsics are known to be right on hardware, so this also vouches for the emulator."""
    from tvm.s_tir.tensor_intrin import cuda

    def index_map(i, j):
        return i // 16, j // 16, *cuda.shared_16x16_to_ldmatrix_32x8_layout(i % 16, j % 16)

    theirs = [
        cuda.LDMATRIX_f16_A_INTRIN,
        cuda.LDMATRIX_f16_B_INTRIN,
        cuda.MMA_f16f16f32_INTRIN,
        cuda.MMA_fill_16x16_f32_INTRIN,
        cuda.MMA_store_16x16_f32_global_INTRIN,
    ]
    arguments = [gemm_function(SMALL), 16, "float16", False, *FACTORS.values(), *[index_map] * 3]
    for intrinsics in (theirs, []):
        folder = tmp_path / str(len(intrinsics))
        folder.mkdir()
        source = source_of(fusetune.mma_schedule(*arguments, *intrinsics).mod)
        assert ("fusetune_" in source) == (not intrinsics)
        assert error_under_emulation(source, SMALL, CONFIG, folder) is None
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
