import random
from dataclasses import replace

import numpy as np
import pytest
import tvm

from fusetune.arrays import mismatch, narrow
from fusetune.devices import host
from fusetune.devices.target import EXTENSIONS, VECTOR_UNITS, CpuTarget
from fusetune.export import tensors
from fusetune.operators.conv.fused import FusedConv
from fusetune.operators.conv.keys import EPILOGUES
from fusetune.operators.conv.workload import Conv
from fusetune.operators.registry import families_for
from fusetune.search.encoding import Encoding
from fusetune.spaces.family import lower
from fusetune.spaces.union import family_space
from fusetune.workloads.graph.nodes import BYTES, FLOATS
from tests.operators.conv.test_conv_cpu import HOST, KINDS, random_conv
from tests.operators.gemm.test_cpu import fenced

FAMILIES = families_for("conv2d", "cpu")


def narrow_conv(rng, kind, dtypes=("uint8", "uint8", "int8", "bfloat16")):
    conv, dtype = random_conv(rng, kind), rng.choice(dtypes)
    steps, out_dtype = tuple(rng.sample(EPILOGUES, rng.randint(0, 3))), rng.choice(["", "float32"])
    if dtype in BYTES:
        steps, out_dtype = ("column_scale", *steps), rng.choice([*FLOATS, *BYTES, *BYTES])
    out_dtype = "" if out_dtype == dtype else out_dtype
    return replace(conv, dtype=dtype, epilogue=steps, out_dtype=out_dtype)


def random_target(rng):
    """This processor or a lesser one, or Arm's code with no instruction that only Arm has."""
    levels = [name for name in VECTOR_UNITS if name == "neon" or not host.missing_features(name)]
    isa = rng.choice([HOST.isa, HOST.isa, *levels])
    own = host.extensions()
    extensions = tuple(each for each in own if EXTENSIONS[each].isa == isa and rng.random() < 0.8)
    return CpuTarget("any", isa, rng.randint(1, 4), extensions=extensions)


def built(kernel, target, config):
    program = lower(FAMILIES, kernel, target, config)
    runs_on = HOST if target.isa == "neon" else target
    module = tvm.tirx.build(program.module, program.tvm_target(runs_on), pipeline=program.pipeline)
    return program, module


def random_config(conv, target, rng):
    return family_space(FAMILIES, conv, target, {})[0].draw(rng)


def spec_complaint(conv, target, config):
    (program, module), (inputs, (expected,)) = built(conv, target, config), conv.case(0)
    x, w, *others = (fenced(*pair) for pair in zip(conv.inputs, inputs, strict=True))
    packed, y = fenced(program.packed_b), fenced(conv.output)
    module["pack_b"](*map(tensors.host_tensor, (w, packed)))
    module["conv2d"](*map(tensors.host_tensor, (x, packed, *others, y)))
    tolerance = conv.allowed_error(conv.output, expected, target, False)
    return mismatch(y.view("uint16") if y.dtype == "bfloat16" else y, expected, *tolerance)


def run(fused, target, config, inputs):
    """Run a model's kernel on flat inputs, and return them as it took them, and y."""
    program, module = built(fused, target, config)
    pairs = zip(fused.arguments, inputs, strict=False)
    x, w, *others = given = [fenced(each, array.ravel()) for each, array in pairs]
    packed, y = fenced(program.packed_b, program.pack(w)), fenced(fused.arguments[-1])
    module["conv2d"](*map(tensors.host_tensor, (x, packed, *others, y)))
    return given, y


def in_model(conv, rng):
    """A kernel as a model has it: any zero point, any type of y, and each end in either layout."""
    last, first = (FusedConv.of(replace(conv, layout=each)) for each in ("nhwc", "nchw"))
    fused = replace(rng.choice([last, last, first]), conv=last.conv, x=rng.choice([last, first]).x)
    if conv.is_integer:
        return replace(fused, zero_point=rng.choice([0, *BYTES[conv.dtype], 7, 100]))
    return fused


def model_complaint(conv, target, rng):
    conv = replace(conv, layout="nhwc")
    fused, (inputs, _) = in_model(conv, rng), conv.case(0)
    given, y = run(fused, target, random_config(fused.tuned_as, target, rng), inputs)
    return fused.bounds(given).complaint(y)


def seeds(quick, slow):
    marked = (pytest.param(n, marks=pytest.mark.slow) for n in range(quick, quick + slow))
    return pytest.mark.parametrize("seed", [*range(quick), *marked])


@seeds(2, 3)
def test_any_config_of_a_spec_is_right_and_stays_within_its_arrays(seed):
    rng = random.Random(seed)
    conv, target = narrow_conv(rng, KINDS[seed % len(KINDS)]), random_target(rng)
    assert not spec_complaint(conv, target, random_config(conv, target, rng))


@seeds(4, 5)
def test_any_kernel_of_a_model_is_within_its_bounds(seed):
    rng = random.Random(1000 + seed)
    conv = narrow_conv(rng, KINDS[seed % len(KINDS)])
    if seed % 4 == 3:  # a float32 kernel that converts its result
        conv = replace(random_conv(rng, KINDS[seed % len(KINDS)]), dtype="float32")
        conv = replace(conv, out_dtype=rng.choice([*BYTES, "bfloat16"]))
    assert not model_complaint(conv, random_target(rng), rng)


def test_bounds_refuse_a_wrong_zero_point():
    conv = Conv(1, (5,), 4, 8, (3,), (1,), (1, 1), (1,), 1, "uint8", epilogue=("column_scale",))
    fused, inputs = replace(FusedConv.of(conv), zero_point=3), conv.case(0)[0]
    given, y = run(fused, HOST, random_config(conv, HOST, random.Random(0)), inputs)
    assert not fused.bounds(given).complaint(y)
    assert replace(fused, zero_point=4).bounds(given).complaint(y)


@pytest.mark.parametrize("dtype", BYTES)
def test_an_8_bit_result_saturates_and_takes_nan_as_the_least(dtype):
    conv = Conv(1, (1,), 4, 9, (1,), (1,), (0, 0), (1,), 1, dtype, epilogue=("bias",))
    bias = np.array([np.nan, np.inf, -np.inf, 3e9, -3e9, 40000, 0.5, 1.5, 2.5], "float32")
    inputs = [np.zeros(4, dtype), np.zeros(36, "int8"), bias]
    _, y = run(FusedConv.of(conv), HOST, random_config(conv, HOST, random.Random(0)), inputs)
    least, most = BYTES[dtype]
    assert y.tolist() == [least, most, least, most, least, most, 0, 2, 2]


def test_an_infinity_beside_a_window_stays_out_of_its_sum():
    conv = Conv(1, (2,), 3, 1, (1,), (1,), (0, 0), (1,), 1, "bfloat16", out_dtype="float32")
    inputs = [
        narrow(np.array(e, "float32"), "bfloat16") for e in ([1, 2, 3, np.inf, 0, 0], [1] * 3)
    ]
    config = {**random_config(conv, HOST, random.Random(0)), "family": "conv_dot"}
    assert run(FusedConv.of(conv), HOST, config, inputs)[1].tolist() == [6, np.inf]


def test_every_narrow_convolution_has_its_name_and_valid_first_guesses():
    rng = random.Random(0)
    for kind in KINDS * 10:
        conv, target = narrow_conv(rng, kind), random_target(rng)
        assert Conv.from_name(conv.name) == conv
        space, problems = family_space(FAMILIES, conv, target, {})
        assert not problems
        assert all(each in space and space.estimate_ms(each) > 0 for each in space.starts)
        assert Encoding(space).defaults.min() >= 0
