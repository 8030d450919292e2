import random
from functools import cache

import numpy as np
import pytest
import tvm

from fusetune.arrays import mismatch
from fusetune.devices import host
from fusetune.devices.target import VECTOR_UNITS, CpuTarget, Cross
from fusetune.export import tensors
from fusetune.operators.attention.cpu.blocking import Blocking
from fusetune.operators.attention.cpu.space import ATTENTION_CPU
from fusetune.operators.attention.fused import FusedAttention
from fusetune.operators.attention.workload import Attention
from fusetune.operators.gemm.cpu.space import CPU
from fusetune.operators.gemm.workload import Gemm
from fusetune.workloads.graph.nodes import FLOATS
from tests.operators.gemm.test_cpu import fenced
from tests.support.cases import random_config

HOST = host.host_cpu(1)
UNITS = [isa for isa in VECTOR_UNITS if isa != "avx512" or HOST.isa == isa]
MASKS = [(), (), ("key",), ("batch", "key"), ("query", "key"), ("batch", "head", "query", "key")]


def built(kernel, target, config):
    """LLVM splits vectors that are too wide, so any unit's code runs here but AVX-512's."""
    program = ATTENTION_CPU.lower(kernel, target, config)
    module = tvm.tirx.build(program.module, program.tvm_target(HOST), pipeline=program.pipeline)

    def call(inputs):
        arrays = [fenced(*pair) for pair in zip(kernel.arguments, [*inputs, None], strict=True)]
        module["attention"](*map(tensors.host_tensor, arrays))
        return arrays[-1].astype("float32")

    return call


@cache
def built_once(attention):
    return built(attention, HOST, ATTENTION_CPU.space(attention, HOST).default)


def run(kernel, target, config, inputs):
    return built(kernel, target, config)(inputs)


def bounds_of(attention, inputs):
    return FusedAttention.of(attention).bounds([each.reshape(-1) for each in inputs])


def random_case(seed):
    rng = random.Random(seed)

    def size():
        return rng.choice([1, rng.randint(2, 9), rng.randint(10, 70), rng.choice([16, 64, 131])])

    kv_heads = rng.choice([1, 2, 3])
    attention = Attention(
        *(
            rng.choice([1, 2]),
            kv_heads * rng.choice([1, 1, 2, 3]),
            kv_heads,
            size(),
            size(),
            size(),
        ),
        dtype=rng.choice(["float32", *FLOATS]),
        causal=rng.choice(["", "top_left", "bottom_right"]),
        mask=rng.choice(MASKS),
        scale=rng.choice([None, 1.0, 0.01]),
    )
    target = CpuTarget("any", rng.choice(UNITS), rng.choice([1, 2, 5]))
    return attention, target, random_config(rng, ATTENTION_CPU.space(attention, target))


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 6)) for n in range(10)]
)
def test_any_valid_config_is_correct_and_stays_in_bounds(seed):
    attention, target, config = random_case(seed)
    inputs, (expected,) = attention.case(seed)
    tolerance = attention.allowed_error(attention.output, expected, target, False)
    result = run(attention, target, config, inputs)
    assert not mismatch(result, expected, *tolerance)
    assert not bounds_of(attention, inputs).complaint(result)


@pytest.mark.parametrize("hidden", [-1e4, -1e9, np.finfo("float32").min, -np.inf])
def test_bounds_allow_any_mask_and_show_a_missing_key(hidden):
    attention = Attention(1, 2, 2, 20, 40, 16, mask=("query", "key"))
    inputs, _ = attention.case(0)
    inputs[3][:] = 0
    inputs[3][..., 30:] = inputs[3][..., 5, :] = hidden
    bounds = bounds_of(attention, inputs)
    assert not bounds.complaint(built_once(attention)(inputs))
    assert np.mean(bounds.most - bounds.least < 1e-3) >= 0.95
    inputs[3][..., 29] = hidden
    assert bounds.complaint(built_once(attention)(inputs))


def test_the_knobs_are_not_a_gemms():
    """A model's pin of a GEMM's knob would otherwise bind attention too."""
    spaces = (
        ATTENTION_CPU.space(Attention(1, 2, 2, 4, 64, 16), HOST),
        CPU.space(Gemm(9, 9, 9), HOST),
    )
    ours, theirs = ({knob.name for knob in space.knobs} for space in spaces)
    assert not ours & theirs


@pytest.mark.parametrize("seed", range(40))
def test_first_guesses_are_valid_and_threads_share_every_panel(seed):
    attention, target, config = random_case(seed)
    space = ATTENTION_CPU.space(attention, target)
    assert all(space.valid(each) and each in space for each in space.starts)
    assert space.estimate_ms(config) > 0 and np.isfinite([*space.features(config).values()]).all()
    blocking = Blocking.fit(attention, target, config)
    assert blocking.shares == sorted(blocking.shares)
    assert (blocking.shares[0], blocking.shares[-1]) == (0, blocking.heads * blocking.panels)


def test_causal_work_is_skipped_and_shared_evenly():
    attention, target = (
        Attention(1, 1, 1, 2048, 2048, 64, causal="top_left"),
        CpuTarget("", "avx2", 4),
    )
    blocking = Blocking.fit(attention, target, ATTENTION_CPU.space(attention, target).default)
    assert blocking.keys_seen.mean() < 0.52 * 2048
    assert blocking.busiest_share < 0.27


def test_one_query_takes_vectors_along_its_features():
    attention = Attention(1, 6, 2, 1, 75, 40, mask=("head", "key"))
    config = ATTENTION_CPU.space(attention, CpuTarget("", "avx512", 1)).default
    assert config["vectors_along"] == "features"
    inputs, (expected,) = attention.case(0)
    assert not mismatch(run(attention, HOST, config, inputs), expected, 1e-5, 0)


@pytest.mark.parametrize(
    ("changes", "key"),
    [({"score_tile": (6, 4)}, "score_tile"), ({"thread_count": 2}, "thread_count")],
)
def test_an_impossible_pin_is_refused(changes, key):
    space = ATTENTION_CPU.space(Attention(1, 2, 2, 64, 64, 16), CpuTarget("", "avx2", 1))
    assert [each.key for each in space.problems({**space.default, **changes})] == [key]


@pytest.mark.slow
def test_it_builds_for_arm():
    attention = Attention(1, 2, 1, 33, 21, 20, "float16", "bottom_right", ("query", "key"))
    target = CpuTarget("", "neon", 1, cross=Cross.usual("aarch64"))
    program = ATTENTION_CPU.lower(attention, target, ATTENTION_CPU.space(attention, target).default)
    built = tvm.tirx.build(program.module, target.tvm_target(), pipeline=program.pipeline)
    assert "fmla" in built.inspect_source("s")
