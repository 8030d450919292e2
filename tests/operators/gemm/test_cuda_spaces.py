"""The CUDA families as one space: where it starts, and what the compiler makes of it."""

import random
import shutil
from dataclasses import replace

import pytest

from fusetune.devices.cuda.compiler import compile_cubin
from fusetune.devices.cuda.program import DeviceProgram
from fusetune.devices.target import CudaTarget
from fusetune.errors import CandidateError
from fusetune.operators.gemm.workload import Gemm
from fusetune.operators.registry import FAMILIES, families_for
from fusetune.runners.cubins import build_cubin
from fusetune.search.sampler import Sampler
from fusetune.spaces.union import family_space
from tests.operators.gemm.draws import any_gemm
from tests.support.cases import random_config
from tests.support.gpus import H100

HALF = Gemm(4096, 4096, 4096, dtype="float16", out_dtype="float16")


def space_of(gemm, target=H100, **pins):
    space, problems = family_space(families_for("gemm", "cuda"), gemm, target, pins)
    assert not problems
    return space


def program_of(gemm, target, config):
    return FAMILIES[config["family"]].lower(gemm, target, config)


def test_no_workload_on_any_gpu_is_left_without_a_valid_start():
    rng = random.Random(0)
    for _ in range(40):
        sizes = [rng.choice([1, rng.randint(2, 99), rng.randint(100, 70_000)]) for _ in "mnk"]
        gemm = any_gemm(rng, *sizes)
        target = CudaTarget.from_arch(rng.choice(["sm_75", "sm_80", "sm_89", "sm_90", "sm_121"]))
        space = space_of(gemm, target)
        assert all(config in space for config in (space.default, *space.guesses)), (gemm, target)
        program = program_of(gemm, target, space.default)
        assert DeviceProgram.from_json(program.to_json()) == program


@pytest.mark.parametrize(
    ("gemm", "arch", "expected"),
    [
        (HALF, "sm_90a", {"family": "wgmma", "consumers": 2, "persistent": True, "split_k": 1}),
        (replace(HALF, epilogue=("bias", "gelu")), "sm_90a", {"family": "wgmma"}),
        (
            replace(HALF, a_transposed=True, epilogue=("bias", "residual")),
            "sm_90a",
            {"family": "wgmma"},
        ),
        (replace(HALF, k=4099), "sm_90a", {"family": "mma"}),
        (replace(HALF, epilogue=("bias", "gelu")), "sm_80", {"family": "mma", "swizzle": True}),
        (HALF, "sm_75", {"family": "simt", "method": "tiled"}),
        (Gemm(4096, 4096, 4096), "sm_90a", {"family": "simt", "method": "tiled"}),
        (Gemm(1, 4096, 4096), "sm_90a", {"family": "simt", "method": "stream"}),
    ],
)
def test_the_first_guess_suits_the_gpu_and_compiles_cleanly(gemm, arch, expected, tmp_path):
    target = CudaTarget.from_arch(arch)
    space = space_of(gemm, target)
    assert expected.items() <= space.default.items()
    assert space.features(space.default)["busy_share"] > 0.9
    cubin = compile_cubin(program_of(gemm, target, space.default).source, arch, tmp_path)
    assert (cubin.local_bytes, "Performance Loss" in cubin.report) == (0, False)


@pytest.mark.parametrize("sizes", [(4096, 4096, 4096), (128, 128, 65536), (16, 4096, 4096)])
def test_an_early_guess_has_no_cluster_and_no_split(sizes):
    gemm = Gemm(*sizes, dtype="float16")
    early = FAMILIES["wgmma"].space(gemm, H100).starts[:2]
    assert ((1, 1), 1) in [(each["cluster"], each["split_k"]) for each in early]
    assert any(each["family"] == "mma_schedule" for each in space_of(gemm).guesses[:4])


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90"])
def test_int8_tries_deeper_tiles(arch):
    gemm = replace(HALF, dtype="int8", out_dtype="int32", b_transposed=True)
    space = FAMILIES["mma"].space(gemm, CudaTarget.from_arch(arch))
    depths = [each["k_factors"][1] for each in space.starts]
    assert max(depths) > depths[0]


def test_the_model_knows_an_h200s_memory_by_its_name():
    gemm, names = replace(HALF, m=16, k=65536), ("H100 80GB HBM3", "H200")
    spaces = [space_of(gemm, CudaTarget.from_name(f"cuda NVIDIA {name} sm_90")) for name in names]
    slower, faster = (space.estimate_ms(spaces[0].default) for space in spaces)
    assert 1.2 < slower / faster < 4.0 / 2.9


def test_a_deep_narrow_gemm_starts_with_its_k_split():
    assert space_of(replace(HALF, m=128, n=128, k=65536)).default["split_k"] >= 16


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.slow
def test_valid_configs_compile_with_no_local_memory(arch, tmp_path):
    """benchmarks/cuda_compile.py does this with 200."""
    rng, target, local_bytes = random.Random(arch), CudaTarget.from_arch(arch), []
    for _ in range(20):
        gemm = any_gemm(rng, *rng.choices([16, 1000, 1021, 4096], k=3))
        program = program_of(gemm, target, random_config(rng, space_of(gemm, target)))
        local_bytes.append(compile_cubin(program.source, arch, tmp_path).local_bytes)
    assert local_bytes.count(0) >= 19


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("pins", [{"cluster": [2, 1]}, {"swizzle": True}, {"method": "tiled"}])
def test_nvcc_compiles_each_family_too(pins, tmp_path):
    program = program_of(HALF, H100, space_of(HALF, split_k=2, **pins).default)
    cubin = compile_cubin(program.source, "sm_90a", tmp_path, "nvcc")
    assert (cubin.local_bytes, cubin.registers > 100) == (0, True)


def test_a_kernel_with_local_memory_is_dropped_before_it_is_timed(tmp_path):
    too_many_sums = {**space_of(HALF, method="tiled").default, "thread_tile": (16, 16), "depth": 4}
    with pytest.raises(CandidateError, match="bytes of local memory") as failure:
        build_cubin(program_of(HALF, H100, too_many_sums), H100, tmp_path)
    assert failure.value.status == "local_memory"


def test_the_search_leaves_a_family_that_the_estimate_overrates():
    space = space_of(HALF)
    sampler, tried = Sampler(space, 0), []
    for _ in range(6):
        for config in sampler.ask(8):
            assert config in space
            sampler.tell(
                config, space.estimate_ms(config) * (9 if config["family"] == "wgmma" else 1)
            )
            tried.append(config["family"])
    assert set(tried[:4]) == {"wgmma", "mma", "mma_schedule", "simt"}
    assert tried[24:].count("mma") >= 18


def test_equal_signatures_are_equal_kernels():
    rng, gemm, sources = random.Random(0), Gemm(40, 72, 136, dtype="bfloat16"), {}
    space = space_of(gemm, shared_scope="shared.dyn")
    for config in (random_config(rng, space) for _ in range(1500)):
        source = program_of(gemm, H100, config).source
        assert sources.setdefault(space.signature(config), source) == source
    assert len(sources) < 1500  # so some were compared
