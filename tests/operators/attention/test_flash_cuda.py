"""Attention's CUDA families: their source, run and compared with numpy, and their spaces."""

import math
import random
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest

from fusetune.arrays import narrow, widen
from fusetune.devices.cuda.compiler import compile_cubin
from fusetune.devices.target import CudaTarget
from fusetune.operators.attention.cuda.mma import FLASH
from fusetune.operators.attention.cuda.simt import FLASH_SIMT
from fusetune.operators.attention.fused import FusedAttention
from fusetune.operators.attention.reference import compute
from fusetune.operators.attention.workload import Attention
from fusetune.operators.gemm.workload import Gemm
from fusetune.operators.registry import families_for
from fusetune.runners.workers import ForkServer
from fusetune.spaces.union import family_space
from fusetune.workloads.graph.formula import Formula, Operand, Term, Value
from fusetune.workloads.graph.layout import Layout, address
from fusetune.workloads.workload import Workload
from tests.support import edges, onnx_models
from tests.support.cases import random_config

both_families = pytest.mark.parametrize("family", [FLASH, FLASH_SIMT], ids=lambda each: each.name)


def seeds(quick, slow):
    marked = [pytest.param(n, marks=[pytest.mark.slow] * (n >= quick)) for n in range(quick + slow)]
    return pytest.mark.parametrize("seed", marked)


def small_attention(rng, family, target):
    if family.declines(Attention(1, 1, 1, 1, 1, 64, "float16"), target):
        pytest.skip("this GPU is not of the family's architecture")
    while True:
        kv_heads, group = rng.choice([1, 2, 3]), rng.choice([1, 1, 2, 3])
        length = rng.choice([1, rng.randint(2, 20), rng.randint(21, 140), 64])
        kv_length = rng.choice([length, rng.randint(1, 40), rng.randint(41, 400), 128, 200])
        head_size = rng.choice([rng.randint(1, 40), rng.randint(41, 300), 32, 64, 64, 80, 128])
        axes = [axis for axis in ("batch", "head", "query") if rng.random() < 0.6]
        attention = Attention(
            *(rng.choice([1, 1, 2]), kv_heads * group, kv_heads, length, kv_length, head_size),
            dtype=rng.choice(["float16", "bfloat16", "float32"]),
            causal=rng.choice(["", "top_left", "bottom_right"]),
            mask=rng.choice([(), (*axes, "key")]),
            scale=rng.choice([None, 0.37]),
        )
        work = attention.batch * kv_heads * max(64, group * length) * kv_length * head_size
        if work < 2.5e6 and not family.declines(attention, target):
            return attention


@seeds(3, 2)
@both_families
def test_any_valid_config_is_correct_and_stays_in_bounds(gpu, family, seed):
    rng = random.Random(f"{family.name} {seed}")
    attention = small_attention(rng, family, gpu.target)
    config = random_config(rng, family.space(attention, gpu.target))
    program = family.lower(attention, gpu.target, config)
    assert gpu.failure(attention, program) is None, (attention, config)


def places(layout):
    indices = np.indices(layout.shape, sparse=True)
    return np.broadcast_to(sum(map(address, layout.axes, indices)), layout.shape)


@dataclass(frozen=True)
class InModel(Workload):
    """A model's kernel whose scores are where(keep, q·k × scale + bias, -inf).

    Each input starts at one of `offsets` in its array.
    """

    op = function = name = "attention"
    fused: FusedAttention
    offsets: tuple[int, ...]

    @cached_property
    def inputs(self):
        pairs = zip(self.fused.arguments, self.offsets, strict=False)
        return tuple(replace(each, shape=(each.size + offset,)) for each, offset in pairs)

    @property
    def outputs(self):
        return self.fused.arguments[-1:]

    def case(self, seed):
        rng, fused, attention = np.random.default_rng(seed), self.fused, self.fused.attention
        drawn = [rng.uniform(-1, 1, each.size) for each in self.inputs]
        drawn[4] = drawn[4] > -0.5
        layouts = fused.q, fused.k, fused.v, *(each.layout for each in fused.scores.operands)
        at = [places(each) + offset for each, offset in zip(layouts, self.offsets, strict=True)]
        if fused.guard != "none":
            drawn[4][at[4][-1]] = False
        if fused.guard == "nan":
            drawn[0][at[0][0, 0, 0]] = np.nan
        inputs = [narrow(x, each.dtype) for x, each in zip(drawn, self.inputs, strict=True)]
        q, k, v, bias, keep = (widen(x, "float64")[i] for x, i in zip(inputs, at, strict=True))
        k, v = (np.repeat(each, attention.group, axis=1) for each in (k, v))
        scores = (q @ k.swapaxes(2, 3)).reshape(bias.shape) * attention.factor + bias
        weights = np.where(keep, np.exp(scores), 0).reshape(attention.scores_shape)
        with np.errstate(invalid="ignore"):
            weights /= weights.sum(axis=3, keepdims=True)
        y = np.empty(fused.y.span)
        y[places(fused.y)] = (weights if fused.guard == "none" else np.nan_to_num(weights)) @ v
        return inputs, [y]

    def allowed_error(self, *arguments):
        return self.fused.attention.allowed_error(*arguments)

    def program(self, family, target, config):
        program = family.lower(self.fused, target, config)
        names, start = (
            ("q", "k", "v", "operand0", "operand1"),
            "const Work work(",
        )
        moves = "".join(f"{name} += {n}; " for name, n in zip(names, self.offsets, strict=True))
        return replace(program, source=program.source.replace(start, moves + start))


def in_model(rng, attention):
    def view(shape, padding):
        order = rng.choice([(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
        stored = [shape[axis] for axis in order]
        whole = Layout.dense((*stored[:3], stored[3] + padding))
        return whole.slice(3, 0, stored[3], 1).permute(tuple(map(order.index, range(4))))

    def operand(dtype):
        shape = [rng.choice([size, size, 1]) for size in attention.scores_shape]
        domain = math.prod(attention.scores_shape[:3]), attention.kv_length
        return Operand(dtype, view(shape, 0).broadcast(attention.scores_shape).reshape(domain))

    terms = {}
    scores = Value(terms, Term("product")) * attention.factor + Value(terms, Term("load", (), 0))
    Value(terms, Term("load", (), 1)).apply("where", scores, -math.inf)
    operands = (
        operand(rng.choice([attention.dtype, "float32"])),
        operand(rng.choice(["bool", "bool", "int64"])),
    )
    q, k, v = (view(each.shape, rng.choice([0, 0, 1, 8])) for each in attention.inputs[:3])
    y, guard = view(attention.output.shape, 0), rng.choice(["none", "masked", "nan"])
    fused = FusedAttention(attention, q, k, v, y, Formula(tuple(terms), operands), guard)
    return InModel(fused, tuple(rng.choice([0, 0, 8, 1, 2]) for _ in range(5)))


@seeds(2, 1)
@both_families
def test_a_models_strides_offsets_formula_and_guard_are_followed(gpu, family, seed):
    rng = random.Random(f"{family.name} in a model {seed}")
    attention = replace(small_attention(rng, family, gpu.target), causal="", scale=None)
    kernel, config = (
        in_model(rng, attention),
        random_config(rng, family.space(attention, gpu.target)),
    )
    assert gpu.failure(kernel, kernel.program(family, gpu.target, config)) is None, (kernel, config)


# Four heads of q, and two each of k and v, lie side by side in x, after one unused feature.
LAYER = """
    cuts = Constant<value = int64[4] {1, 64, 32, 32}>()
    unused, q0, k0, v0 = Split<axis = 2>(x, cuts)
    heads = Constant<value = int64[4] {1, 37, 4, 16}>()
    pairs = Constant<value = int64[5] {1, 37, 2, 1, 16}>()
    twice = Constant<value = int64[5] {1, 37, 2, 2, 16}>()
    scale = Constant<value = float16 {13312}>()  zero = Constant<value = float16 {0}>()
    k1 = Reshape(k0, pairs)  k2 = Expand(k1, twice)  v1 = Reshape(v0, pairs)  v2 = Expand(v1, twice)
    q3 = Reshape(q0, heads)  q = Transpose<perm = [0, 2, 1, 3]>(q3)
    k3 = Reshape(k2, heads)  k = Transpose<perm = [0, 2, 3, 1]>(k3)
    v3 = Reshape(v2, heads)  v = Transpose<perm = [0, 2, 1, 3]>(v3)
    s = MatMul(q, k)  scaled = Mul(s, scale)  masked = Add(scaled, mask)  p = Softmax(masked)
    void = IsNaN(p)  weights = Where(void, zero, p)
    mixed = MatMul(weights, v)  y = Transpose<perm = [0, 2, 1, 3]>(mixed)
"""


def _layer_on_a_gpu():
    signature = "(float16[1, 37, 129] x, float16[37, 37] mask) => (float16[1, 37, 4, 16] y)"
    onnx_models.write("model.onnx", signature, LAYER)
    rng = np.random.default_rng(0)
    x, mask = (rng.standard_normal(each).astype("float16") for each in ((1, 37, 129), (37, 37)))
    with closing(ForkServer()) as fork_server:
        model = edges.exported(Path.cwd(), fork_server, {"x": x, "mask": mask}, "cuda")
    mask[~np.tri(37, k=-2, dtype=bool)] = -np.inf  # which leaves two rows with no key
    (y,) = model(x=x, mask=mask)
    q, k, v = np.split(x[:, :, 1:].reshape(1, 37, 8, 16).swapaxes(1, 2), [4, 6], axis=1)
    attention = Attention(1, 4, 2, 37, 37, 16, "float16", mask=("query", "key"))
    sources = [each.read_text() for each in Path("out").rglob("*.cu")]
    return abs(y.swapaxes(1, 2) - compute(attention, [q, k, v, mask])).max(), sources


@pytest.mark.slow
def test_a_models_attention_is_exported_as_one_kernel_on_tensor_cores(on_stand_in, tmp_path):
    error, (source,) = on_stand_in(_layer_on_a_gpu, folder=tmp_path)
    assert error < 4e-3
    assert "heads=4 kv_heads=2" in source and "mma.sync" in source


# Ragged at every edge, with more steps than stages.
RAGGED = Attention(1, 2, 1, 21, 140, 24, "float16", "bottom_right", ("query", "key"))
TILES = {"query_warps": 2, "warp_queries": 16, "key_tile": 32, "key_splits": 1}


@pytest.mark.parametrize(
    ("stages", "sound", "faulty", "symptom"),
    [
        (1, "      wait_for_copies<0>();\n      load_step", "      load_step", "wrong"),
        (3, "STAGES - 2 : 0", "STAGES - 1 : 0", "wrong"),
        (2, "+ DIAGONAL + 1;", "+ DIAGONAL;", "wrong"),
        (2, "largest == minus_infinity() ? 0 : largest", "largest", "wrong"),
        (2, "== 0 || row < ROWS)", "== 0 || row <= ROWS + 1)", "past the end of y"),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_is_caught(emulated, stages, sound, faulty, symptom):
    config = TILES | {"key_stages": stages, "hold_queries": False}
    program = FLASH.lower(RAGGED, emulated.target, config)
    assert program.source.count(sound) == 1
    planted = replace(program, source=program.source.replace(sound, faulty))
    assert symptom in str(emulated.failure(RAGGED, planted))


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_120"])
def test_every_attention_has_valid_first_guesses(arch):
    rng, target = random.Random(arch), CudaTarget.from_arch(arch)
    for head_size in (1, 72, 128, 256, 257, 1024):
        lengths, dtype = rng.choices([1, 77, 4096, 2**20], k=2), rng.choice(["float16", "float32"])
        causal, mask = rng.choice(["", "top_left", "bottom_right"]), rng.choice([(), ("key",)])
        attention = Attention(2, 8, rng.choice([1, 8]), *lengths, head_size, dtype, causal, mask)
        space, problems = family_space(families_for("attention", "cuda"), attention, target, {})
        assert not problems
        for config in space.starts:
            assert config in space, attention
            assert all(map(math.isfinite, space.features(config).values()))


def test_a_long_cache_is_split_among_blocks_and_a_long_prompt_is_not():
    target, prompt = CudaTarget.from_arch("sm_80"), Attention(1, 32, 8, 8192, 8192, 128, "float16")
    assert FLASH.space(prompt, target).default["key_splits"] == 1
    assert FLASH.space(replace(prompt, length=1), target).default["key_splits"] >= 8


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"key_tile": 48}, "key_tile is 48, and must be one of: 32, 64, 96, 128"),
        ({"key_tile": 128, "key_stages": 3}, "bytes of shared memory"),
        ({"key_tile": 128, "warp_queries": 32}, "registers in each of"),
        ({"key_splits": 100}, "steps of keys"),
    ],
)
def test_pins_that_cannot_work_are_refused_with_the_cause(pins, message):
    attention = Attention(1, 8, 8, 512, 512, 128, "float16")
    _, problems = family_space([FLASH], attention, CudaTarget.from_arch("sm_86"), pins)
    assert message in " ".join(each.message for each in problems)


def test_no_knob_has_the_name_of_a_gemms():
    """A pin on a model applies to every operator that has the knob."""

    def names(workload):
        target = CudaTarget.from_arch("sm_90")
        space, _ = family_space(families_for(workload.op, "cuda"), workload, target, {})
        return {knob.name for knob in space.knobs}

    assert names(RAGGED) & names(Gemm(256, 256, 256, dtype="float16")) == {"family"}


@pytest.mark.parametrize(
    ("arch", "attention"),
    [
        ("sm_75", Attention(1, 8, 8, 500, 500, 64, "bfloat16", mask=("query", "key"))),
        ("sm_80", Attention(4, 32, 32, 2048, 2048, 64, "float16")),
        ("sm_90a", Attention(4, 32, 8, 2048, 2048, 128, "bfloat16", "top_left")),
    ],
)
@pytest.mark.slow
def test_the_first_guess_compiles_with_no_local_memory(arch, attention, tmp_path):
    target = CudaTarget.from_arch(arch)
    family = FLASH_SIMT if FLASH.declines(attention, target) else FLASH
    program = family.lower(attention, target, family.space(attention, target).default)
    assert compile_cubin(program.source, arch, tmp_path).local_bytes == 0
