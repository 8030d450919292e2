"""The CPU's GEMM families, with sizes that are known only at run time."""

import random
from dataclasses import replace

import numpy as np
import pytest
import tvm
import tvm_ffi

from fusetune.arrays import mismatch
from fusetune.devices import host
from fusetune.devices.target import CpuTarget
from fusetune.export import tensors
from fusetune.operators.gemm import reference
from fusetune.operators.gemm.cpu.space import CPU
from fusetune.operators.gemm.cpu.tiling import Tiling
from fusetune.operators.gemm.dots.space import CPU_DOT
from fusetune.operators.gemm.dots.tiling import DotTiling
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.grouped.blocking import Blocking
from fusetune.operators.gemm.grouped.space import CPU_GROUPED
from fusetune.operators.gemm.workload import Gemm
from fusetune.sizes import Symbol, at, is_varying, symbols_of
from fusetune.spaces.family import FAMILY
from fusetune.spaces.pins import narrow
from fusetune.tuning.models.objects import _taking
from tests.operators.gemm import test_cpu, test_dots, test_grouped
from tests.operators.gemm.test_cpu import fenced
from tests.passes import test_ranges
from tests.support import onnx_models, ranges
from tests.support.cases import random_config

HOST = host.host_cpu(1)
FAMILIES = {
    "cpu": (CPU, test_cpu, lambda gemm, target, c: Tiling.fit(gemm, target.unit.lanes, c)),
    "cpu_dot": (CPU_DOT, test_dots, DotTiling.of),
    "cpu_grouped": (CPU_GROUPED, test_grouped, Blocking.fit),
}
M = Symbol("m", 0, 200).size


def any_point(rng, gemm, least=0):
    def value(symbol):
        wanted = rng.choice([0, 1, rng.randint(2, 15), rng.randint(2, 70), 64, symbol.most])
        return min(max(wanted, symbol.least, least), symbol.most)

    return {each.name: value(each) for each in symbols_of(gemm)}


def ranged_case(name, seed, varying):
    """A GEMM of the family's own tests with some sizes opened, and a config from some point."""
    family, tests, _ = FAMILIES[name]
    gemm, target, *_ = tests.random_case(seed)
    rng = random.Random(seed)
    sizes = {key: Symbol(key, rng.choice([0, 1, 3]), rng.choice([5, 150])).size for key in varying}
    if "batch" in varying:
        sizes["batch"] = Symbol("batch", 0, 9).size
    gemm = replace(gemm, **sizes, b_constant=gemm.b_constant and varying == ["m"])
    assert gemm.takes_its_ranges(on_gpu=False)
    space = family.space(gemm.at_sizes(any_point(rng, gemm, least=1)), target)
    return rng, family, gemm, target, random_config(rng, space)


def as_tensor(array):
    """numpy gives an empty array strides that TVM takes for gaps."""
    flat = tvm_ffi.from_dlpack(array.reshape(-1).view(np.uint8))
    return tensors.view(flat, array.shape, array.dtype.name)


def check_at(points, family, gemm, target, config, seed=0):
    program, symbols = family.lower(gemm, target, config), symbols_of(gemm)
    function = tvm.IRModule({"gemm": _taking(program.module["gemm"], symbols)})
    module = tvm.tirx.build(function, HOST.tvm_target(program.extensions), pipeline="tirx")
    for point in points:
        fixed, (*arguments, output) = gemm.at_sizes(point), at(gemm.arguments, point)
        drawn = replace(fixed, k=max(1, fixed.k))  # an empty sum has no typical size
        inputs = [
            content.ravel()[: each.size].reshape(each.shape)
            for each, content in zip(arguments, reference.random_inputs(drawn, seed), strict=True)
        ]
        arrays, c = [*map(fenced, arguments, inputs)], fenced(output)
        if program.packed_b:
            arrays[1] = fenced(program.packed_b, program.pack(arrays[1].ravel()))
        module["gemm"](*map(as_tensor, (*arrays, c)), *(point[s.name] for s in symbols))
        if output.size:
            expected = reference.compute(fixed, inputs, "float64")
            allowed = drawn.allowed_error(drawn.output, expected, target, False)
            assert mismatch(c, expected, *allowed) is None, (gemm.name, target, config, point)


def check_everywhere(name, seed, varying, points=8):
    rng, family, gemm, target, config = ranged_case(name, seed, varying)
    check_at([any_point(rng, gemm) for _ in range(points)], family, gemm, target, config, seed)


def case(name, seed, varying, slow=True):
    return pytest.param(name, seed, varying.split(), marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("name", "seed", "varying"),
    [
        case("cpu", 0, "m", slow=False),
        case("cpu", 1, "m n k", slow=False),
        case("cpu_dot", 4, "m", slow=False),
        case("cpu_grouped", 2, "m", slow=False),
        *(case("cpu", seed, "m batch") for seed in (2, 3)),
        *(case("cpu", seed, "n k") for seed in (4, 5, 6)),
        case("cpu_dot", 0, "m n k"),
        case("cpu_dot", 2, "m batch"),
        case("cpu_grouped", 1, "m"),
    ],
)
def test_a_config_from_any_point_is_right_at_every_size(name, seed, varying):
    check_everywhere(name, seed, varying)


@pytest.mark.parametrize("m", [M, 1, 9])
def test_a_streamed_weight_is_right_in_streams_in_slices_and_whole(m):
    gemm = Gemm(m, 128, 303, b_constant=True, epilogue=("bias", "relu"))
    target = CpuTarget("any", "avx512", 2)
    config = {
        **CPU.space(gemm.at_sizes({"m": 9}), target).default,
        "tile": (3, 4),
        "k_block": 256,
        "split": (1, 1, 2),
    }
    assert config["prefetch"] == "stream"
    assert 0 < Tiling.fit(gemm, target.unit.lanes, config).slice_depth < 128
    check_at([{"m": each} for each in (0, 1, 2, 4, 12, 13)], CPU, gemm, target, config)


def check_pins(name, seed):
    rng, family, gemm, target, _ = ranged_case(name, seed, ["m"])
    gemm = replace(gemm, m=M, k=rng.choice([gemm.k, rng.randint(100, 700)]), b_constant=True)
    b = reference.random_inputs(gemm.at_sizes({"m": 1}), seed)[1].ravel()

    def packed(config):
        tiles = FAMILIES[name][2](gemm, target, config)
        return tiles.packed_b and (tiles.packed_b, tiles.pack(b).tobytes())

    spaces = [family.space(gemm.at_sizes({"m": m}), target) for m in (1, rng.randint(2, 200))]
    chosen = random_config(rng, rng.choice(spaces))
    pins = dict(family.packing_pins(gemm, target, chosen))
    assert pins.pop(FAMILY) == name
    for space in spaces:
        pinned, problems = narrow(space, pins)
        assert not problems and pinned.valid(pinned.default), (gemm.name, target, chosen)
        for config in (*pinned.starts, *(random_config(rng, pinned) for _ in range(4))):
            assert packed(config) == packed(chosen), (gemm.name, target, chosen, config)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_config_under_the_pins_packs_alike(name):
    for seed in range(12):
        check_pins(name, seed)


def test_tiles_have_even_heights_and_only_those_are_built():
    def heights(least, most):
        gemm = Gemm(Symbol("m", least, most).size, 64, 64)
        config = {**CPU.space(Gemm(60, 64, 64), HOST).default, "tile": (6, 1)}
        return Tiling.fit(gemm, HOST.unit.lanes, config).heights

    assert heights(0, 1000) == [1, 2, 3, 4, 5, 6]
    assert heights(7, 12) == [3, 4, 5, 6]
    assert heights(25, 1000) == [5, 6]
    assert heights(1, 3) == [1, 2, 3]


def test_only_a_plain_product_of_two_activations_may_vary_in_n_or_k():
    assert FusedGemm.plain(Gemm(4, M, M)).takes_its_ranges(on_gpu=False)
    assert not Gemm(4, M, 8, b_constant=True).takes_its_ranges(on_gpu=False)
    assert not Gemm(4, 8, M, dtype="uint8").takes_its_ranges(on_gpu=False)


def test_a_library_packs_its_weight_once_for_every_size(tmp_path):
    gemm, target = Gemm(M, 40, 24, b_constant=True, epilogue=("bias",)), HOST
    config = {**ranges.space_at(gemm, target, {"m": 4}).default, "method": "packed"}
    library = ranges.built(gemm, target, config, tmp_path)
    assert library.packed_b
    for m in (1, 7, 200):
        ranges.check_at(library, gemm, target, {"m": m})


@pytest.mark.slow
def test_a_models_products_of_strided_activations_stay_gemms(tmp_path, fork_server):
    body = """
        heads = Constant<value = int64[4] {0, 0, 2, 8}>()
        keys = Concat<axis = 1>(cache, x)  q0 = Reshape(x, heads)  k0 = Reshape(keys, heads)
        q = Transpose<perm = [0, 2, 1, 3]>(q0)  k = Transpose<perm = [0, 2, 3, 1]>(k0)
        v = Transpose<perm = [0, 2, 1, 3]>(k0)  scores = MatMul(q, k)  kept = Relu(scores)
        mixed = MatMul(kept, v)  y = Transpose<perm = [0, 2, 1, 3]>(mixed)"""
    signature = "(float[batch, length, 16] x, float[batch, past, 16] cache) => (float[] y)"
    onnx_models.write(tmp_path / "m.onnx", signature, body)
    job = test_ranges.job_of(tmp_path, fork_server, f"onnx: m.onnx, {test_ranges.RANGES}")
    program = ranges.check_model(job, test_ranges.POINTS, tmp_path)
    gemms = [step.kernel.gemm for step in program.steps if isinstance(step.kernel, FusedGemm)]
    assert [(is_varying(each.n), is_varying(each.k)) for each in gemms] == [(1, 0), (0, 1)]


def test_an_empty_sum_is_zero():
    gemm = Gemm(2, 5, 16 * Symbol("k", 0, 3).size, epilogue=("bias",))
    config = {**CPU.space(gemm.at_sizes({"k": 1}), HOST).default, "k_block": 16}
    check_at([{"k": 0}, {"k": 2}], CPU, gemm, HOST, config)
