"""The CUDA convolutions, run on the emulator and compared with numpy."""

import os
import random
from dataclasses import replace
from functools import partial

import pytest
from tvm.relax import op as R

from fusetune.devices.cuda.compiler import compile_cubin
from fusetune.devices.cuda.libraries import header_folder
from fusetune.devices.target import CudaTarget
from fusetune.operators.conv import reference
from fusetune.operators.conv.cuda.depthwise import CONV_DEPTHWISE
from fusetune.operators.conv.cuda.families import CUDA_FAMILIES
from fusetune.operators.conv.cuda.implicit import CONV_WGMMA
from fusetune.operators.conv.keys import EPILOGUES
from fusetune.operators.conv.workload import Conv
from fusetune.operators.registry import FAMILIES
from fusetune.spaces.union import family_space
from tests.support.cases import random_config
from tests.support.commands import ROOT
from tests.support.graphs import Sketch

BENCHMARK = [ROOT / "benchmarks/gpu_convolution.py"]
SEEDS = range(*map(int, os.environ.get("CONV_SEEDS", "0 3").split()))
NARROW_SEEDS = range(*map(int, os.environ.get("NARROW_SEEDS", "0 1").split()))


def random_conv(rng, family=None, scale=1):
    rank = rng.choice([1, 2, 2, 3])

    def each_axis(*choices, count=rank):
        return tuple(rng.choices(choices, k=count))

    groups = rng.choice([1, 1, 2, 3])
    inputs, outputs = rng.choices([1, 2, 3, 4, 8, 12, 16, 17, 40, 72], k=2)
    if family is CONV_DEPTHWISE or rng.random() < 0.1:
        groups, inputs, outputs = inputs, 1, rng.choice([1, 1, 1, 2, 8])
    size = each_axis(*(n * scale for n in (1, 2, 4, 5, 8, 11, 30)[: 8 - rank]))
    kernel = each_axis(1, 2, 3, 3, 5, 11)
    window = (
        kernel,
        each_axis(1, 1, 2, 3),
        each_axis(0, 0, 1, 2, 5, count=2 * rank),
        each_axis(1, 1, 2),
    )
    if family is CONV_WGMMA or rng.random() < 0.15:
        window = (1,) * rank, (1,) * rank, (0, 0) * rank, (1,) * rank
    return Conv(
        *(rng.choice([1, 2, 3]), size, groups * inputs, groups * outputs, *window, groups),
        rng.choice(["float32", "float16", "bfloat16"]),
        rng.choice(["nhwc", "nhwc", "nchw"]),
        tuple(rng.sample(EPILOGUES, rng.choice([0, 1, 2, 3]))),
    )


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n == 2)) for n in SEEDS]
)
@pytest.mark.parametrize("family", CUDA_FAMILIES, ids=lambda family: family.name)
def test_any_valid_config_is_correct_and_stays_in_bounds(gpu, family, seed):
    rng = random.Random(f"{family.name} {seed}")
    convs = (random_conv(rng, family) for _ in range(5000))
    small = (each for each in convs if not each.problems() and each.flops < 3e6)
    if not (conv := next((each for each in small if not family.declines(each, gpu.target)), None)):
        pytest.skip("this GPU is not of the family's architecture")
    config = random_config(rng, family.space(conv, gpu.target))
    assert gpu.failure(conv, family.lower(conv, gpu.target, config)) is None, (conv.name, config)


@pytest.mark.parametrize("seed", NARROW_SEEDS)
@pytest.mark.parametrize("family", CUDA_FAMILIES, ids=lambda family: family.name)
def test_y_may_have_another_type_than_x(gpu, family, seed):
    rng = random.Random(f"{family.name} {seed}")

    def mixed(conv):
        if family is CONV_DEPTHWISE or seed % 3 == 2:
            return replace(conv, dtype=rng.choice(["float16", "bfloat16"]), out_dtype="float32")
        out_dtype = rng.choice(["", "uint8", "float32", "float16", "bfloat16"])
        steps = ("column_scale", *conv.epilogue)
        return replace(conv, dtype="int8", out_dtype=out_dtype, epilogue=steps)

    convs = (mixed(random_conv(rng, family)) for _ in range(5000))
    small = (each for each in convs if not each.problems() and each.flops < 3e6)
    if not (conv := next((each for each in small if not family.declines(each, gpu.target)), None)):
        pytest.skip("this GPU is not of the family's architecture")
    config = random_config(rng, family.space(conv, gpu.target))
    assert gpu.failure(conv, family.lower(conv, gpu.target, config)) is None, (conv.name, config)


def test_no_convolution_on_any_gpu_is_left_without_a_valid_start():
    rng = random.Random(0)
    convs = (random_conv(rng, scale=rng.choice([1, 20])) for _ in range(30))
    for conv in (each for each in convs if not each.problems()):
        target = CudaTarget.from_arch(rng.choice(["sm_75", "sm_80", "sm_90", "sm_121"]))
        space, problems = family_space(CUDA_FAMILIES, conv, target, {})
        assert not problems
        assert all(config in space for config in space.starts), conv.name


RESNET = Conv(
    32, (56, 56), 64, 64, (3, 3), (1, 1), (1,) * 4, (1, 1), 1, "float16", "nhwc", ("bias", "relu")
)


@pytest.mark.parametrize(
    ("conv", "arch", "family"),
    [
        (RESNET, "sm_80", "conv_mma"),
        (replace(RESNET, in_channels=512, kernel=(1, 1), padding=(0,) * 4), "sm_90a", "conv_wgmma"),
        (replace(RESNET, groups=64), "sm_90a", "conv_depthwise"),
        (replace(RESNET, dtype="float32"), "sm_90a", "conv_simt"),
    ],
)
def test_the_first_guess_suits_the_convolution_and_compiles_cleanly(conv, arch, family, tmp_path):
    target = CudaTarget.from_arch(arch)
    config = family_space(CUDA_FAMILIES, conv, target, {})[0].default
    assert config["family"] == family
    program = FAMILIES[family].lower(conv, target, config)
    assert compile_cubin(program.source, arch, tmp_path).local_bytes == 0


@pytest.mark.slow
def test_a_model_runs_its_convolutions_on_these_kernels(gpu_project):
    s, last = Sketch(dtype="float16"), (0, 2, 3, 1)

    def convolve(x, name, outputs, groups):
        w = s.input(name, outputs, x.shape[1] // groups, 3, 3, scale=0.1, bound=True)
        conv = Conv(
            1, (9, 9), x.shape[1], outputs, (3, 3), (1, 1), (1,) * 4, (1, 1), groups, layout="nchw"
        )
        in_relax = partial(R.nn.conv2d, padding=1, groups=groups)
        return s.apply(in_relax, lambda *inputs: reference.compute(conv, inputs), x, w)

    y = s.relu(
        s.add(
            convolve(s.input("x", 1, 3, 9, 9), "stem", 16, 1), s.input("bias", 16, 1, 1, bound=True)
        )
    )
    s.gives(s.permute(s.add(convolve(y, "depthwise", 16, 16), y), last))
    s.write(gpu_project.folder, "space: {'fuse.*': true}", target="cuda")
    (summary,) = gpu_project.json("run", "spec.yaml", "--trials", "1")
    assert (summary["best"]["confirmed"], summary["failures"]) == (True, {})
    kernels = [each["kernel"].split()[0] for each in summary["kernels"]]
    assert sorted(kernels) == ["conv2d+add", "conv2d+add+relu", "copy"]


@pytest.mark.slow
def test_the_benchmark_runs_on_a_host_with_no_tvm(gpu_project, bare_python):
    words = "--shapes", "1x6x8-8k3s2+bias+relu", "--trials", "1"
    host = {"python": bare_python, "PYTHONPATH": "", "CUDA_HOME": str(header_folder().parent)}
    out, err = gpu_project.finish(gpu_project.start(*words, program=BENCHMARK, **host))
    assert "PyTorch is not installed" in err
    assert "| not run |  | {family: conv_" in out


def test_the_benchmark_says_when_there_is_no_gpu(project):
    out, err = project.finish(project.start(program=BENCHMARK, CUDA_VISIBLE_DEVICES=""), status=2)
    assert not out
    assert err.startswith("There is no GPU, so nothing was measured")
