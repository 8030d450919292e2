"""CUDA kernels whose sizes vary: a config from one point of the range must be right at others."""

import os
import random
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi

from fusetune.devices.cuda.driver import find_gpu
from fusetune.errors import CandidateError
from fusetune.operators.attention.workload import Attention
from fusetune.operators.gemm.workload import Gemm
from fusetune.operators.registry import FAMILIES
from fusetune.operators.rows.kernel import RowKernel
from fusetune.runners import stub
from fusetune.runners.workers import ForkServer
from fusetune.sizes import Symbol, at, symbols_of
from fusetune.spec.plan import read_plan
from fusetune.workloads.graph.formula import Formula, Operand, Term, Value
from fusetune.workloads.graph.layout import Layout
from fusetune.workloads.pieces import joined
from tests.operators.conv.test_conv_cuda import random_conv
from tests.operators.gemm.draws import any_gemm
from tests.support import onnx_models, ranges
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
    if gemm.dtype == "int8" and rng.random() < 0.5:
        scaled = {"out_dtype": "float16", "epilogue": ("row_scale", "column_scale")}
        gemm = replace(gemm, dtype=rng.choice(["int8", "uint8"]), **scaled)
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


NAMES = ("simt", "mma_schedule", "wgmma", "flash", "conv_mma", "rows")
if len(SEEDS) > 1:
    NAMES += ("mma", "flash_simt", "conv_depthwise", "conv_simt", "conv_wgmma")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", NAMES)
def test_a_config_from_any_point_is_right_at_every_size(gpu, name, seed):
    rng, family = random.Random(f"{name} {seed}"), FAMILIES[name]
    workload, config = drawn(rng, family, gpu.target)
    program = family.lower(workload, gpu.target, config)
    ends = [{s.name: getattr(s, end) for s in symbols_of(workload)} for end in ("least", "most")]
    for point in (*ends, any_point(rng)):
        failure = gpu.failure(workload.at_sizes(point), at(program, point))
        assert failure is None, (workload, config, point)


def _through_the_driver():
    target, rows = find_gpu(), Symbol("m", 0, 200)
    gemm = Gemm(rows.size, 64, 256, **HALF, epilogue=("bias",))

    def config(m, **pins):
        return ranges.space_at(gemm, target, {"m": m}, pins).default

    tma, plain = config(200, family="wgmma", split_k=2), config(1, family="simt", split_k=2)
    pieces = joined([(0, tma), (at(gemm.deciding_size, {"m": 132}), plain)])
    library = ranges.built(gemm, target, pieces, Path.cwd())
    for m in (1, 131, 132):
        ranges.check_at(library, gemm, target, {"m": m})
    # With no rows, the driver would refuse both the grid and the tensor maps.
    room = tvm.runtime.empty((2**16,), "float16", tvm.cuda())
    arrays = (room._create_view(each.shape) for each in gemm.at_sizes({"m": 0}).arguments)
    tvm_ffi.load_module(str(library.path))["gemm"](*arrays)
    with pytest.raises(Exception, match="m must be from 0 to 200"):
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


DECODER = """
    heads = Constant<value = int64[4] {0, 0, 2, 16}>()  scale = Constant<value = float {0.25}>()
    low = Constant<value = float {-3.4e38}>()  zero = Constant<value = float {0}>()
    first = Constant<value = int64 {0}>()  one = Constant<value = int64 {1}>()
    two = Constant<value = int64 {2}>()  across = Constant<value = int64[1] {1}>()
    x = Gather(words, ids)  whole = Shape(x)
    q0 = MatMul(x, query)  q1 = Reshape(q0, heads)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
    k0 = MatMul(x, key)  k1 = Reshape(k0, heads)  k = Transpose<perm = [0, 2, 1, 3]>(k1)
    v0 = MatMul(x, value)  v1 = Reshape(v0, heads)  v = Transpose<perm = [0, 2, 1, 3]>(v1)
    keys = Concat<axis = 2>(old_keys, k)  values = Concat<axis = 2>(old_values, v)
    before = Shape(old_keys)  after = Shape(keys)
    start = Gather(before, two)  end = Gather(after, two)
    own = Range(start, end, one)  rows = Unsqueeze(own, across)  columns = Range(first, end, one)
    later = Less(rows, columns)  mask = Where(later, low, zero)
    turned = Transpose<perm = [0, 1, 3, 2]>(keys)
    s = MatMul(q, turned)  s1 = Mul(s, scale)  s2 = Add(s1, mask)  p = Softmax(s2)
    m = MatMul(p, values)  m1 = Transpose<perm = [0, 2, 1, 3]>(m)  m2 = Reshape(m1, whole)
    d = MatMul(m2, dense)  r = Add(d, x)  y = LayerNormalization(r, gain, shift)
"""


def _decoder_on_a_gpu():
    old, new = (f"float[batch, 2, {each}, 16]" for each in ("past", "total"))
    inputs = f"int64[batch, length] ids, {old} old_keys, {old} old_values"
    signature = f"({inputs}) => (float[batch, length, 32] y, {new} keys, {new} values)"
    weights = dict.fromkeys(("query", "key", "value", "dense"), (32, 32))
    weights |= {"words": (50, 32), "gain": (32,), "shift": (32,)}
    onnx_models.write("model.onnx", signature, DECODER, weights)
    rng = np.random.default_rng(0)
    keys, values = rng.standard_normal((2, 2, 2, 3, 16), "float32")
    np.savez("sample.npz", ids=rng.integers(50, size=(2, 5)), old_keys=keys, old_values=values)
    sizes = "{batch: {max: 2}, length: {max: 20}, past: {min: 0, max: 70}}"
    workload = f"{{op: graph, onnx: model.onnx, sample: sample.npz, sizes: {sizes}}}"
    Path("spec.yaml").write_text(f"workload: {workload}\ntarget: cuda\n")
    points = [(1, 7, 0), (1, 1, 37), (2, 20, 70)]
    named = [dict(zip(("batch", "length", "past"), each, strict=True)) for each in points]
    with closing(ForkServer()) as fork_server:
        (job,) = read_plan(Path("spec.yaml").resolve(), fork_server=fork_server).jobs
        (folder := Path("library").resolve()).mkdir()
        return {step.kernel.op for step in ranges.check_model(job, named, folder).steps}


@pytest.mark.slow
def test_a_decoder_starts_from_an_empty_cache(on_stand_in, tmp_path):
    assert {"gemm", "attention", "rows"} <= on_stand_in(_decoder_on_a_gpu, folder=tmp_path)
