import random

import numpy as np
import pytest
import tvm

from fusetune.arrays import mismatch
from fusetune.devices import host
from fusetune.devices.target import CpuTarget
from fusetune.export import tensors
from fusetune.operators.conv.cpu.space import CONV
from fusetune.operators.conv.cpu.tiling import Tiling
from fusetune.operators.conv.keys import EPILOGUES
from fusetune.operators.conv.onnx_model import onnx_model
from fusetune.operators.conv.workload import Conv
from fusetune.search.encoding import Encoding
from fusetune.spaces.union import family_space
from fusetune.workloads.onnx_baseline import onnx_session
from tests.operators.gemm.test_cpu import fenced

HOST = host.host_cpu(1)
KINDS = ("any", "3x3", "depthwise", "small groups", "wide")


def random_conv(rng, kind):
    rank = 2 if kind == "3x3" else rng.choice([1, 2, 2, 3])

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    def channels():
        return rng.choice([1, 3, 16, rng.randint(2, 40), rng.choice([32, 64, 100])])

    size = each(1, rng.randint(2, 9), rng.randint(2, 9 if rank == 3 else 40))
    padding = rng.choice([each(0, 1, 2) + each(0, 1, 2, 11), (0, 0) * rank])
    window, groups = (each(1, 2, 3, 5), each(1, 1, 2, 3), padding, each(1, 1, 2)), rng.randint(1, 3)
    inputs, outputs = channels() * groups, channels() * groups
    if kind == "3x3":
        window, groups = ((3, 3), (1, 1), each(0, 1, 2) + each(0, 1, 2), (1, 1)), 1
        inputs, outputs = 8 + channels(), 8 + channels()
    elif kind == "wide":  # these read zeros in place of a padded copy
        inputs, outputs = groups * rng.choice([32, 37, 64]), groups * rng.choice([50, 64])
    elif kind == "depthwise":
        groups = inputs = outputs = channels()
    elif kind == "small groups":
        groups = rng.randint(2, 12)
        inputs, outputs = groups * rng.randint(1, 4), groups * rng.choice([2, 4, 8])
    types = rng.choice(["float32"] * 4 + ["float16", "bfloat16"]), rng.choice(["nhwc", "nchw"])
    epilogue = tuple(rng.sample(EPILOGUES, rng.randint(0, 3)))
    conv = Conv(rng.randint(1, 3), size, inputs, outputs, *window, groups, *types, epilogue)
    return random_conv(rng, kind) if conv.problems() else conv


def random_target(rng):
    return CpuTarget("any", rng.choice(["avx512", "avx512", "avx2", "neon"]), rng.randint(1, 4))


def complaint(conv, target, config):
    """Any vector width runs on any host: LLVM splits what is too wide."""
    program, (inputs, (expected,)) = CONV.lower(conv, target, config), conv.case(0)
    module = tvm.tirx.build(program.module, HOST.tvm_target(), pipeline=program.pipeline)
    x, w, *others = (
        tensors.host_tensor(fenced(*pair)) for pair in zip(conv.inputs, inputs, strict=True)
    )
    packed, y = fenced(program.packed_b), fenced(conv.output)
    module["pack_b"](w, packed)
    module["conv2d"](x, packed, *others, tensors.host_tensor(y))
    if (conv.layout, conv.dtype) == ("nhwc", "float32"):
        np.testing.assert_allclose(
            program.pack(inputs[1].ravel()).ravel(), packed.ravel(), atol=1e-6
        )
    tolerance = conv.allowed_error(conv.output, expected, target, False)
    return mismatch(y.view("uint16") if conv.dtype == "bfloat16" else y, expected, *tolerance)


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 22))]
)
def test_any_config_is_right_and_stays_within_its_arrays(seed):
    rng = random.Random(seed)
    conv, target = random_conv(rng, KINDS[seed % len(KINDS)]), random_target(rng)
    assert not complaint(conv, target, CONV.space(conv, target).draw(rng))


@pytest.mark.parametrize("algorithm", ["winograd2", "winograd4"])
def test_winograd_stays_within_the_tolerance_of_a_direct_sum(algorithm):
    conv = Conv(1, (14, 14), 256, 32, (3, 3), (1, 1), (1, 1, 1, 1), (1, 1))
    space, _ = family_space([CONV], conv, HOST, {"algorithm": algorithm})
    assert space.default["algorithm"] == algorithm
    assert not complaint(conv, HOST, space.default)


@pytest.mark.parametrize("in_block", [32, 64])
def test_a_tap_in_the_padding_reads_zeros(in_block):
    conv = Conv(2, (5, 6), 128, 100, (3, 2), (2, 1), (2, 1, 1, 3), (1, 2), 2, epilogue=("relu",))
    config = {**CONV.space(conv, HOST).default, "register_tile": (5, 2), "in_block": in_block}
    assert Tiling.fit(conv, HOST.unit.lanes, config).pads_by_pointer
    assert not complaint(conv, HOST, config)


def test_every_convolution_has_its_name_and_valid_first_guesses():
    rng = random.Random(0)
    for kind in KINDS * 25:
        conv, target = random_conv(rng, kind), random_target(rng)
        assert Conv.from_name(conv.name) == conv
        space, _ = family_space([CONV], conv, target, {})
        assert all(each in space and space.estimate_ms(each) > 0 for each in space.starts)
        assert Encoding(space).defaults.min() >= 0


def test_the_reference_agrees_with_onnxruntime():
    rng = random.Random(1)
    convs = (random_conv(rng, kind) for kind in KINDS * 15)
    for conv in (each for each in convs if each.dtype == "float32"):
        inputs, (expected,) = conv.case(0)
        arrays = dict(zip((each.name for each in conv.inputs), inputs, strict=True))
        weights = {name: arrays.pop(name) for name in ("w", "bias") if name in arrays}
        session = onnx_session(onnx_model(conv, weights).SerializeToString(), 1)
        tolerance = conv.allowed_error(conv.output, expected, HOST, True)
        assert not mismatch(session.run(None, arrays)[0], expected, *tolerance), conv.name
