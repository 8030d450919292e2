import random

import pytest
import tvm

from fusetune.arrays import mismatch
from fusetune.devices import host
from fusetune.devices.target import VECTOR_UNITS, CpuTarget
from fusetune.export import tensors
from fusetune.operators.attention.cpu.space import ATTENTION_CPU
from fusetune.operators.attention.workload import Attention
from fusetune.workloads.graph.nodes import FLOATS
from tests.operators.gemm.test_cpu import fenced
from tests.support.cases import random_config

HOST = host.host_cpu(1)
MASKS = [(), (), ("key",), ("batch", "key"), ("query", "key"), ("batch", "head", "query", "key")]


def run(kernel, target, config, inputs):
    """Any vector width runs on any host: LLVM splits what is too wide."""
    program = ATTENTION_CPU.lower(kernel, target, config)
    module = tvm.tirx.build(program.module, HOST.tvm_target(), pipeline=program.pipeline)
    arrays = [fenced(*pair) for pair in zip(kernel.arguments, [*inputs, None], strict=True)]
    module["attention"](*map(tensors.host_tensor, arrays))
    return arrays[-1].astype("float32")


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
    target = CpuTarget("any", rng.choice(list(VECTOR_UNITS)), rng.choice([1, 2, 5]))
    return attention, target, random_config(rng, ATTENTION_CPU.space(attention, target))


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 8)) for n in range(16)]
)
def test_any_valid_config_is_correct_and_stays_in_bounds(seed):
    attention, target, config = random_case(seed)
    inputs, (expected,) = attention.case(seed)
    tolerance = attention.allowed_error(attention.output, expected, target, False)
    assert not mismatch(run(attention, target, config, inputs), expected, *tolerance)
