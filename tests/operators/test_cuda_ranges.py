"""CUDA kernels whose sizes vary: a config from one point of the range must be right at others."""

import os
import random
from dataclasses import replace
from pathlib import Path

import pytest

from fusetune.devices.cuda.driver import find_gpu
from fusetune.errors import CandidateError
from fusetune.operators.attention.workload import Attention
from fusetune.operators.gemm.workload import Gemm
from fusetune.operators.registry import FAMILIES
from fusetune.operators.rows.kernel import RowKernel
from fusetune.runners import stub
from fusetune.sizes import Symbol, at, symbols_of
from fusetune.workloads.graph.formula import Formula, Operand, Term, Value
from fusetune.workloads.graph.layout import Layout
from fusetune.workloads.pieces import joined
from tests.operators.conv.test_conv_cuda import random_conv
from tests.operators.gemm.draws import any_gemm
from tests.support import ranges
from tests.support.cases import random_config
from tests.support.gpus import H100

SEEDS = range(*map(int, os.environ.get("RANGE_SEEDS", "0 1").split()))
BATCH, LENGTH, PAST = Symbol("batch", 1, 3), Symbol("length", 1, 72), Symbol("past", 0, 150)
batch, length, past = BATCH.size, LENGTH.size, PAST.size
HALF = {"dtype": "float16", "out_dtype": "float16"}


def any_ranged_gemm(rng):
    m = rng.choice([length, batch * length, 8 * length])
    n, k = (rng.choice([48, 64, 136, 17, past + length, 16 * batch, 96]) for _ in "nk")
    gemm = any_gemm(rng, m, n, k)
    return replace(gemm, batch=rng.choice([1, 1, 2, batch]))


def any_ranged_attention(rng):
    kv_heads, group = rng.choice([1, 2]), rng.choice([1, 1, 3])
    axes = [axis for axis in ("batch", "head", "query") if rng.random() < 0.6]
    return Attention(
        *(rng.choice([1, batch]), kv_heads * group, kv_heads, rng.choice([1, length, length])),
        kv_length=rng.choice([length, past + length, 2 * past + 2]),
        head_size=rng.choice([8, 17, 24, 64]),
        dtype=rng.choice(["float16", "bfloat16", "float32"]),
        causal=rng.choice(["", "top_left", "bottom_right"]),
        mask=rng.choice([(), (*axes, "key")]),
    )


def any_ranged_rows(rng):
    """x plus a row of another array for each entry of the batch, and then perhaps less its sum."""
    columns, dtype = rng.choice([past + length, 4 * length, 24]), rng.choice(["float32", "float16"])
    domain = (batch * length, columns)
    shared = Layout.dense(rng.choice([(batch, 1, columns), (1, length, columns)]))
    whole = Operand(dtype, Layout.dense(domain))
    other = Operand(dtype, shared.broadcast((batch, length, columns)).reshape(domain))
    terms = {}
    x = Value(terms, Term("load")).apply("add", Value(terms, Term("load", number=1)))
    if rng.random() < 0.6:
        x.apply("subtract", x.apply("max"))
    return RowKernel(Formula(tuple(terms), (whole, other)), whole)


def any_ranged(rng, family):
    if family.operator == "conv2d":
        conv = random_conv(rng, family)
        return None if conv.problems() or conv.flops > 1e6 else replace(conv, batch=batch)
    draws = {"gemm": any_ranged_gemm, "attention": any_ranged_attention, "rows": any_ranged_rows}
    return draws[family.operator](rng)


def any_point(rng):
    return {
        "batch": rng.randint(1, 3),
        "length": rng.choice([1, 2, 7, 16, 31, 32, 64, 67]),
        "past": rng.choice([0, 0, 16, 37, 64, 128]),
    }


def drawn(rng, family, target):
    """A ranged workload, and a config that is valid at one of its points."""
    for _ in range(5000):
        workload = any_ranged(rng, family)
        if workload and not family.declines(fixed := workload.at_sizes(any_point(rng)), target):
            return workload, random_config(rng, family.space(fixed, target))
    pytest.skip("this GPU is not of the family's architecture")


QUICK = ("simt", "rows")
SLOW = ("mma", "mma_schedule", "wgmma", "flash", "flash_simt", "conv_mma", "conv_depthwise")
OTHERS = ("conv_simt", "conv_wgmma") if len(SEEDS) > 1 else ()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW + OTHERS)]
)
def test_a_config_from_any_point_is_right_at_every_size(gpu, name, seed):
    rng, family = random.Random(f"{name} {seed}"), FAMILIES[name]
    workload, config = drawn(rng, family, gpu.target)
    program = family.lower(workload, gpu.target, config)
    ends = [{s.name: getattr(s, end) for s in symbols_of(workload)} for end in ("least", "most")]
    for point in (*ends, any_point(rng)):
        failure = gpu.failure(workload.at_sizes(point), at(program, point))
        assert failure is None, (workload, config, point)


def _through_the_driver():
    """Runs in a worker. Gives the message for a size that is out of range."""
    target, rows = find_gpu(), Symbol("m", 1, 200)
    gemm = Gemm(rows.size, 64, 256, **HALF, epilogue=("bias",))

    def config(m, **pins):
        return ranges.space_at(gemm, target, {"m": m}, pins).default

    few, many = config(1, family="simt", split_k=2), config(200, family="wgmma", split_k=2)
    library = ranges.built(gemm, target, joined([(0, few), (64 * 8, many)]), Path.cwd())
    for m in (1, 7, 8, 131):
        ranges.check_at(library, gemm, target, {"m": m})
    with pytest.raises(Exception, match="m must be from 1 to 200"):
        ranges.check_at(library, gemm, target, {"m": 201})


@pytest.mark.slow
def test_the_host_function_sizes_grids_maps_and_workspaces(on_stand_in, tmp_path):
    on_stand_in(_through_the_driver, folder=tmp_path)


def test_a_grid_that_outgrows_its_limit_within_the_range_is_refused():
    gemm = Gemm(Symbol("m", 1, 2**30).size, 4096, 64)
    config = FAMILIES["simt"].space(gemm.at_sizes({"m": 1}), H100).default
    program = FAMILIES["simt"].lower(gemm, H100, config)
    with pytest.raises(CandidateError, match="the blocks of multiply_tiles can reach"):
        stub.host_module("gemm", gemm.arguments, program)
