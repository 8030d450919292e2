"""Every CUDA family's generated source, run and compared with numpy."""

import random
from dataclasses import replace

import pytest

from fusetune.operators.gemm.mma.space import MMA, is_plain
from fusetune.operators.gemm.simt.space import SIMT
from fusetune.operators.gemm.wgmma.space import WGMMA
from fusetune.operators.gemm.workload import Gemm
from tests.operators.gemm.draws import any_gemm
from tests.support.cases import random_config


def small_case(family, seed, target):
    rng = random.Random(f"{family.name} {seed}")

    def size(*round_ones):
        return rng.choice(
            [rng.randint(1, 20), rng.randint(21, 150), 8 * rng.randint(1, 36), *round_ones]
        )

    while True:
        gemm = any_gemm(rng, size(128, 256), size(128, 256), size(128, 8 * rng.randint(30, 70)))
        if gemm.flops < 4e7 and not family.declines(gemm, target):
            config = random_config(rng, family.space(gemm, target))
            if family is not MMA or not is_plain(gemm, config):  # those are in test_mma.py
                return gemm, config


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 2)) for n in range(6)]
)
@pytest.mark.parametrize("family", [MMA, WGMMA, SIMT], ids=lambda family: family.name)
def test_any_valid_config_is_correct_and_stays_in_bounds(gpu, family, seed):
    if family.declines(Gemm(64, 64, 64, dtype="float16"), gpu.target):
        pytest.skip("this GPU is not of the family's architecture")
    gemm, config = small_case(family, seed, gpu.target)
    assert gpu.failure(gemm, family.lower(gemm, gpu.target, config)) is None, (gemm, config)


# Ragged at every edge, with more steps than stages and more tiles than blocks.
GEMM = Gemm(200, 136, 328, dtype="float16", out_dtype="float16", epilogue=("bias", "gelu"))
ORDER = {"raster": 2, "split_k": 1}
FACTORS = {"i_factors": (4, 1, 2, 1, 2), "j_factors": (3, 1, 2, 1, 2), "k_factors": (11, 2, 1)}
PIPELINE = {"shared_scope": "shared.dyn", "stages": 3, "swizzle": True}
RING = {"tile": (128, 128), "consumers": 2, "stages": 3, "persistent": True, "cluster": (2, 1)}
THREADS = {"thread_tile": (4, 4), "threads": (16, 8), "depth": 16}
KERNELS = {
    "mma": (MMA, FACTORS | PIPELINE | ORDER),
    "wgmma": (WGMMA, RING | ORDER),
    "tiled": (SIMT, {"method": "tiled"} | THREADS | ORDER),
    "stream": (SIMT, {"method": "stream"} | THREADS | ORDER),
}


def program_of(kernel, target):
    family, config = KERNELS[kernel]
    gemm = replace(GEMM, m=7) if kernel == "stream" else GEMM
    assert family.space(gemm, target).valid(config)
    return gemm, family.lower(gemm, target, config)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_kernels_that_faults_are_planted_in_are_sound(emulated, kernel):
    assert emulated.failure(*program_of(kernel, emulated.target)) is None


@pytest.mark.parametrize(
    ("kernel", "sound", "faulty", "symptom"),
    [
        # A missing barrier.
        ("mma", '"n"(UNFINISHED) : "memory");\n  __syncthreads();', '"n"(UNFINISHED));', "wrong"),
        ("mma", "    }\n    __syncwarp();\n#pragma", "    }\n#pragma", "wrong"),
        ("tiled", "__syncthreads();", "", "wrong"),
        ("stream", "__syncthreads();", "", "wrong"),
        ("wgmma", "wait_for(slot.full(), slot.parity);", "", "wrong|mbarrier|deadlock|TMA"),
        (
            "wgmma",
            "wait_for(slot.empty(), slot.parity ^ 1);\n      arrive",
            "arrive",
            "wrong|mbarrier",
        ),
        ("wgmma", "sync_cluster();\n", "__syncthreads();\n", "before its init"),
        ("wgmma", "stage < STAGES; ++stage, slot", "stage < 0; ++stage, slot", "has ended"),
        ("wgmma", "publish_shared();\n      __syncwarp", "__syncwarp", "proxy fence"),
        # A wrong count.
        ("mma", "STAGES - 2 : 0", "STAGES - 1 : 0", "wrong"),
        ("wgmma", "wait_for_products<1>", "wait_for_products<2>", "wrong"),
        ("wgmma", "wait_for_stores<1>", "wait_for_stores<2>", "wrong"),
        ("wgmma", "wait_for_stores<0>", "wait_for_stores<1>", "still reads"),
        (
            "wgmma",
            "expecting(slot.full(), STAGE_BYTES",
            "expecting(slot.full(), 2 * STAGE_BYTES",
            "deadlock",
        ),
        # Out of bounds.
        ("mma", "== 0 || row < M)", "== 0 || row <= M)", "past the end of c"),
        ("mma", "down < matrix.rows()", "down <= matrix.rows()", "SIGSEGV"),
        (
            "tiled",
            "if (row < M && column + start < N)",
            "if (column + start < N)",
            "past the end of c",
        ),
        ("tiled", "step % 2 * STAGE", "step % 3 * STAGE", "out of bounds"),
        (
            "stream",
            "Sum sums[ROWS]",
            "((Item*)a_array)[1] = a_array[0];\n  Sum sums[ROWS]",
            "changes its input a",
        ),
        # Misaligned.
        ("wgmma", "unaligned) % 1024", "unaligned) % 128", "not aligned"),
        ("mma", "PITCH = WIDTH + 8", "PITCH = WIDTH + 2", "SIGILL|SIGTRAP"),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_is_caught(emulated, kernel, sound, faulty, symptom):
    gemm, program = program_of(kernel, emulated.target)
    assert program.source.count(sound) == 1
    failure = emulated.failure(gemm, replace(program, source=program.source.replace(sound, faulty)))
    assert any(each in str(failure) for each in symptom.split("|")), failure


@pytest.mark.parametrize("out_dtype", ["float32", "float16", "bfloat16", "int32"])
@pytest.mark.parametrize("value", ["1", "0.0f / 0"])
def test_one_wrong_corner_is_found_on_the_device(gpu, out_dtype, value):
    gemm = Gemm(3, 5, 2, dtype="int8" if out_dtype == "int32" else out_dtype, out_dtype=out_dtype)
    program = SIMT.lower(gemm, gpu.target, SIMT.space(gemm, gpu.target).default)
    sound = "Pack<Stored, RUN> run;"
    planted = f"{sound} if (row == 2 && column + start == 4) ((Sum*)sums)[start] += {value};"
    failure = gpu.failure(gemm, replace(program, source=program.source.replace(sound, planted)))
    assert "1 of 15 outputs are wrong: c[2, 4]" in failure
