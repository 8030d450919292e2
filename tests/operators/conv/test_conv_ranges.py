"""Convolutions and poolings that are built once, and run at many sizes between unreadable pages."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest

from fusetune.arrays import mismatch, widen
from fusetune.export import tensors
from fusetune.operators.conv.cpu.output import BARE
from fusetune.operators.conv.cpu.tiling import Tiling
from fusetune.operators.conv.cpu.weights import Weights
from fusetune.operators.conv.dots.tiling import DotTiling
from fusetune.operators.conv.dots.weights import DotWeights
from fusetune.operators.conv.workload import Conv
from fusetune.operators.pooling.kernel import POOL, Pool
from fusetune.sizes import Symbol, symbols_of
from fusetune.spaces.family import lower
from fusetune.spaces.union import family_space
from tests.operators.conv.test_conv_cpu import HOST, KINDS, random_conv
from tests.operators.conv.test_conv_dots import FAMILIES, narrow_conv, random_target
from tests.operators.gemm.test_cpu import fenced
from tests.support.symbolic import taking_sizes

SEEDS = range(*map(int, os.environ.get("SEEDS", "0 5").split()))


def ranged(conv, rng):
    """Let its batch, some of its axes, or both vary, from the least that gives a result."""
    varies = [rng.random() < 0.6 for _ in conv.size]
    spare = (padded - reach for padded, reach in zip(conv.padded_size, conv.reach, strict=True))
    size = tuple(
        Symbol(f"axis{axis}", max(1, n - more), n + 9).size if varies[axis] else n
        for axis, (n, more) in enumerate(zip(conv.size, spare, strict=True))
    )
    is_fixed = any(varies) and rng.random() < 0.5
    return replace(conv, size=size, batch=conv.batch if is_fixed else Symbol("batch", 1, 5).size)


def points(kernel, rng):
    symbols = symbols_of(kernel)
    yield {each.name: each.least for each in symbols}
    for _ in range(5):
        yield {each.name: rng.randint(each.least, each.most) for each in symbols}


def runner(program, kernel, target):
    built = taking_sizes(program, kernel, HOST if target.isa == "neon" else target)
    symbols = symbols_of(kernel)
    return lambda point, *arrays: built(
        *map(tensors.host_tensor, arrays), *(point[each.name] for each in symbols)
    )


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n in (1, 4))) for n in SEEDS]
)
def test_a_config_from_one_size_is_right_at_every_size(seed):
    rng = random.Random(seed)
    make = narrow_conv if seed % 3 == 1 else random_conv
    conv, target = ranged(make(rng, KINDS[seed % len(KINDS)]), rng), random_target(rng)
    assert conv.takes_its_ranges(False) and not conv.problems()
    tuned_at = rng.choice([*points(conv, rng)])
    config = family_space(FAMILIES, conv.at_sizes(tuned_at), target, {})[0].draw(rng)
    program = lower(FAMILIES, conv, target, config)
    run = runner(program, conv, target)
    for point in points(conv, rng):
        fixed = conv.at_sizes(point)
        inputs, (expected,) = fixed.case(0)
        x, _, *others = (fenced(*pair) for pair in zip(fixed.inputs, inputs, strict=True))
        w = np.moveaxis(inputs[1], 1, -1) if conv.layout == "nchw" else inputs[1]
        w = widen(w, "float32") if program.packed_b.dtype == "float32" else w
        y = fenced(fixed.output)
        run(point, x, fenced(program.packed_b, program.pack(w.ravel())), *others, y)
        tolerance = fixed.allowed_error(fixed.output, expected, target, False)
        found = y.view("uint16") if y.dtype == "bfloat16" else y
        assert not mismatch(found, expected, *tolerance), (conv.name, point, config)


def test_the_packing_pins_keep_one_layout_at_every_size():
    rng = random.Random(0)
    for kind in KINDS:
        make = rng.choice([narrow_conv, random_conv])
        conv, target = ranged(make(rng, kind), rng), random_target(rng)
        first, second = map(conv.at_sizes, rng.sample([*points(conv, rng)], 2))
        config = family_space(FAMILIES, first, target, {})[0].draw(rng)
        (family,) = (each for each in FAMILIES if each.name == config["family"])
        pins = family.packing_pins(conv, target, config)
        space, problems = family_space([family], second, target, pins)
        assert not problems
        packings = {
            _packing(conv, target, each) for each in (config, *(space.draw(rng) for _ in range(9)))
        }
        assert len(packings) == 1


def _packing(conv, target, config):
    if "algorithm" in config:
        return Weights(Tiling.fit(conv, target.unit.lanes, config)).argument
    return DotWeights(DotTiling.of(conv, target, config)).argument


def test_a_range_must_give_a_result_at_its_least_size():
    conv = Conv(1, (Symbol("length", 2, 9).size,), 4, 4, (3,), (1,), (0, 0), (1,))
    assert not conv.takes_its_ranges(False)
    assert "is only 2" in conv.problems()[0].message


@pytest.mark.parametrize("averages", [False, True])
def test_pooling_is_right_at_every_size(averages):
    rng, target = random.Random(averages), replace(HOST, threads=3)
    batch, height, width = (
        Symbol(name, 1, most).size for name, most in (("b", 3), ("h", 40), ("w", 40))
    )
    y = (batch, (height + 1) // 2, width if averages else (width + 2) // 3, 70)
    window = (3, 2), (2, 1 if averages else 3), (1, 0, 1, 1)
    pool = Pool((batch, height, width, 70), y, "float32", averages, False, *window, BARE)
    run = runner(POOL.lower(pool, target, {}), pool, target)
    for point in points(pool, rng):
        fixed = pool.at_sizes(point)
        x = np.random.default_rng(0).standard_normal(fixed.arguments[0].size, "float32")
        run(point, fenced(fixed.arguments[0], x), result := fenced(fixed.arguments[1]))
        low, high = fixed.bounds([x])[-2:]
        assert np.all((low.ravel() <= result) & (result <= high.ravel()))
