import ctypes
import mmap
import random
import re

import numpy as np
import pytest
import tvm

from fusetune.arrays import mismatch, numpy_dtype
from fusetune.devices import host
from fusetune.devices.target import VECTOR_UNITS, CpuTarget
from fusetune.export import tensors
from fusetune.operators.gemm import reference
from fusetune.operators.gemm.cpu.space import CPU
from fusetune.operators.gemm.workload import Gemm
from tests.operators.gemm.draws import any_gemm
from tests.support.cases import random_config

HOST = host.host_cpu(1)
SPILL = r"mm.*\(%rsp\)|\(%rsp\).*mm|q\d+, \[sp"


def fenced(argument, content=None):
    """An array that ends where an unreadable page begins, and is only element-aligned."""
    pages = -(-argument.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 1) * mmap.PAGESIZE), np.uint8)
    end = pages * mmap.PAGESIZE
    assert not ctypes.CDLL(None).mprotect(
        ctypes.c_void_p(memory.ctypes.data + end), mmap.PAGESIZE, 0
    )
    raw = memory[end - argument.nbytes : end]
    raw[:] = 0xFF
    array = raw.view(numpy_dtype(argument.dtype)).reshape(argument.shape)
    if content is not None:
        array[...] = content.view(array.dtype)
    return array


def run(gemm, target, config, inputs):
    """Any vector width runs on any host: LLVM splits what is too wide."""
    program = CPU.lower(gemm, target, config)
    module = tvm.tirx.build(program.module, HOST.tvm_target(), pipeline=program.pipeline)
    a, b, *operands = (
        tensors.host_tensor(fenced(*pair)) for pair in zip(gemm.inputs, inputs, strict=True)
    )
    if program.packed_b:
        packed = fenced(program.packed_b)
        module["pack_b"](b, packed)
        b = packed
    c = fenced(gemm.output)
    module["gemm"](a, b, *operands, tensors.host_tensor(c))
    return c


def inner_loop(program, target, instruction):
    """The block of assembly that has the most of an instruction, and the whole assembly."""
    cross = {**program.tvm_target(target), "mtriple": f"{target.unit.machine}-linux-gnu"}
    assembly = tvm.tirx.build(program.module, cross, pipeline=program.pipeline).inspect_source("s")
    blocks = re.split(r"\n\.LBB\w+:", assembly)
    inner = max(blocks, key=lambda block: len(re.findall(instruction, block)))
    return re.split(r"\n\s+(?:j|b\.|cbn?z)", inner)[0], assembly


def random_case(seed):
    rng = random.Random(seed)

    def size():
        return rng.choice([1, rng.randint(2, 9), rng.randint(10, 70), rng.choice([16, 64, 131])])

    gemm = any_gemm(rng, size(), size(), size())
    target = CpuTarget("any", rng.choice(list(VECTOR_UNITS)), rng.choice([1, 2, 6]))
    space = CPU.space(gemm, target)
    return gemm, target, space, random_config(rng, space)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 30)) for n in range(45)]
)
def test_any_valid_config_is_correct_and_stays_in_bounds(seed):
    gemm, target, _, config = random_case(seed)
    inputs = reference.random_inputs(gemm, seed)
    expected = reference.compute(gemm, inputs, "float64")
    c = run(gemm, target, config, inputs)
    assert mismatch(c, expected, *reference.tolerance(gemm, False)) is None, (
        gemm,
        config,
    )


def test_every_space_starts_from_valid_guesses():
    rng = random.Random(0)
    for seed in range(60):
        gemm, target, space, _ = random_case(seed)
        large = CPU.space(Gemm(*(rng.randint(1, 5000) for _ in range(3))), target)
        for each in (space, large):
            assert all(config in each for config in (each.default, *each.guesses)), gemm


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_hold_over_the_whole_range(name):
    values = np.r_[np.linspace(-12, 12, 2001), -1e38, -200, -87, 88, 1e38, np.inf, np.nan]
    gemm = Gemm(1, len(values), 1, epilogue=(name,))
    inputs = [np.ones((1, 1), np.float32), values[None].astype(np.float32)]
    c = run(gemm, HOST, CPU.space(gemm, HOST).default, inputs)
    np.testing.assert_allclose(c, reference.compute(gemm, inputs, "float64"), rtol=1e-6, atol=5e-7)


@pytest.mark.parametrize(
    ("isa", "fma"), [("avx2", r"vfmadd.*ymm"), ("avx512", r"vfmadd.*zmm"), ("neon", r"fmla\s+v")]
)
def test_the_first_guess_keeps_its_sums_in_registers(isa, fma):
    gemm, target = Gemm(960, 960, 960), CpuTarget("any", isa, 1)
    config = CPU.space(gemm, target).default
    program = CPU.lower(gemm, target, config)
    inner, assembly = inner_loop(program, target, fma)
    rows, width = config["tile"]
    assert len(re.findall(fma, inner)) == rows * width * config["unroll"]
    assert rows * width >= target.unit.registers // 2
    assert not re.search(SPILL, inner)
    assert assembly.count("__TVMBackendAllocWorkspace@") <= 1  # for B's block, and not for a tile
