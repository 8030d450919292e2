"""8-bit GEMMs with a float32 epilogue, on every CUDA family."""

import os
import random
from dataclasses import replace

import pytest

from fusetune.devices.cuda.compiler import compile_cubin
from fusetune.devices.target import CudaTarget
from fusetune.operators.gemm.quantising import SCALE_STEPS
from fusetune.operators.gemm.workload import Gemm
from fusetune.operators.registry import FAMILIES, families_for
from fusetune.spaces.union import family_space
from tests.support.cases import random_config
from tests.support.gpus import H100

SEEDS = range(*map(int, os.environ.get("NARROW_SEEDS", "0 1").split()))
OUT_DTYPES = ("int8", "float16", "uint8", "float32", "bfloat16", "int32")
SCALED = Gemm(4096, 4096, 4096, 1, "int8", "int8", True, epilogue=(*SCALE_STEPS, "bias", "gelu"))


def small_case(family, seed, target):
    rng, out_dtype = random.Random(f"{family.name} {seed}"), OUT_DTYPES[seed % len(OUT_DTYPES)]

    def size(most):
        return rng.choice([rng.randint(1, 20), rng.randint(21, 150), 16 * rng.randint(1, most)])

    steps = rng.sample(SCALE_STEPS, rng.choice([1, 2]))
    steps += rng.sample(["bias", "residual", "gate", "relu", "gelu", "silu"], rng.choice([0, 1, 2]))
    steps = ("bias", "relu") if out_dtype == "int32" else tuple(steps)
    while True:
        sizes = size(18), size(18), size(50), rng.choice([1, 1, 2])
        types, flips = (rng.choice(["int8", "uint8"]), out_dtype), rng.choices([False, True], k=2)
        gemm = Gemm(*sizes, *types, flips[0], epilogue=steps, a_transposed=flips[1])
        if gemm.flops < 2e7 and not family.declines(gemm, target):
            return gemm, random_config(rng, family.space(gemm, target))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["wgmma", "mma", "simt"])
def test_any_valid_config_is_correct_and_stays_in_bounds(gpu, name, seed):
    if (family := FAMILIES[name]).declines(SCALED, gpu.target):
        pytest.skip("this GPU is not of the family's architecture")
    gemm, config = small_case(family, seed, gpu.target)
    assert gpu.failure(gemm, family.lower(gemm, gpu.target, config)) is None, (gemm.name, config)


@pytest.mark.parametrize(
    ("arch", "family"), [("sm_75", "simt"), ("sm_80", "mma"), ("sm_90a", "wgmma")]
)
def test_the_first_guess_suits_the_gpu_and_compiles_cleanly(arch, family, tmp_path):
    target = CudaTarget.from_arch(arch)
    config = family_space(families_for("gemm", "cuda"), SCALED, target, {})[0].default
    assert config["family"] == family
    cubin = compile_cubin(FAMILIES[family].lower(SCALED, target, config).source, arch, tmp_path)
    assert (cubin.local_bytes, "Performance Loss" in cubin.report) == (0, False)


@pytest.mark.parametrize(
    ("family", "gemm", "message"),
    [
        ("wgmma", replace(SCALED, b_transposed=False), "It needs b_transposed"),
        ("wgmma", replace(SCALED, n=4104), "n to be a multiple of 16"),
        ("mma_schedule", replace(SCALED, epilogue=()), "only to give int32"),
        ("simt", Gemm(8, 8, 64, b_dtype="int4", group_size=32), "takes no b_dtype"),
        ("simt", Gemm(8, 8, 64, compute_dtype="bfloat16"), "takes no compute_dtype"),
        ("tiled", SCALED, "only to give int32"),
    ],
)
def test_a_family_declines_a_form_that_it_does_not_compute(family, gemm, message):
    assert message in " ".join(each.message for each in FAMILIES[family].declines(gemm, H100))
