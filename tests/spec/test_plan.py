import math
import random
import re

import pytest

from fusetune.errors import InputError
from fusetune.spec.plan import read_plan
from tests.support.commands import ROOT

GEMM = "workload: {op: gemm, m: 1024, n: 1024, k: 1024}\n"
CPU = GEMM + "target: cpu\n"
CUDA = GEMM + "target: {kind: cuda, arch: sm_90a}\n"


@pytest.fixture
def plan(tmp_path):
    def read(text, **options):
        (tmp_path / "s.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_plan(tmp_path / "s.yaml", needs_device=False, **options)

    return read


def test_one_spec_serves_both_targets():
    for kind, dtype, family, cache in [
        ("cpu", "float32", "cpu", "warm"),
        ("cuda", "float16", "mma", "cold"),
    ]:
        arch = "sm_80" if kind == "cuda" else None  # whichever GPU is here
        (job,) = read_plan(ROOT / "gemm.yaml", needs_device=False, kind=kind, arch=arch).jobs
        assert (job.setup.workload.dtype, job.space.default["family"], job.setup.cache) == (
            dtype,
            family,
            cache,
        )


def test_budgets_paths_and_lists_of_shapes(plan, tmp_path):
    read = plan("workload: {op: gemm, m: [1, 8], n: [16, 32], k: 1e2}\ntarget: cpu\nresults: r")
    shapes = [job.setup.workload.slug for job in read.jobs]
    assert shapes == ["m1_n16_k100", "m1_n32_k100", "m8_n16_k100", "m8_n32_k100"]
    assert (read.trials, read.seconds, read.results) == (64, math.inf, tmp_path / "r")
    timed = CPU + "search: {time_budget: 1.5m}"
    assert (plan(timed).trials, plan(timed).seconds) == (math.inf, 90)
    assert plan(timed, trials=5).trials == 5


def test_pins_fix_or_narrow_knobs(plan):
    pins = "space: {family: mma, i_factors: [4, 2, 2, 4, 1], k_factors: [[32, 2, 1], [64, 1, 1]]}"
    space = plan(CUDA + pins).jobs[0].space
    choices = {knob.name: knob.choices for knob in space.knobs}
    assert choices["i_factors"] == ((4, 2, 2, 4, 1),)
    assert choices["k_factors"] == ((32, 2, 1), (64, 1, 1))
    assert len(choices["j_factors"]) > 10
    assert space.default in space


@pytest.mark.parametrize(
    ("settings", "space", "families"),
    [
        ("", "{}", ("wgmma", "mma", "mma_schedule", "simt")),
        ("", "{family: [simt, mma]}", ("mma", "simt")),
        ("", "{stages: 4}", ("wgmma", "mma")),
        ("", "{i_factors: [4, 2, 2, 4, 1]}", ("mma", "mma_schedule")),
        ("", "{cluster: [2, 1], split_k: 2}", ("wgmma",)),
        (", dtype: float32", "{}", ("simt",)),
        (", dtype: int8", "{}", ("mma", "mma_schedule", "simt")),
        (", epilogue: relu", "{}", ("wgmma", "mma", "simt")),
        ("", "{family: mma_schedule}", ("mma_schedule",)),
    ],
)
def test_the_families_are_those_that_take_the_workload_and_the_pins(
    plan, settings, space, families
):
    (job,) = plan(CUDA.replace("gemm", f"gemm{settings}") + f"space: {space}").jobs
    assert job.space.knobs[0].choices == families


def test_a_family_that_a_pin_rules_out_is_named(plan):
    with pytest.warns(UserWarning, match="wgmma is left out: .*at least 2 stages"):
        assert plan(CUDA + "space: {stages: 1}").jobs[0].space.knobs[0].choices == ("mma",)


def test_a_target_elsewhere_can_be_described(plan, tmp_path):
    assert plan(GEMM + "target: {arch: sm_86}").target.name == "cuda (no device) sm_86"
    assert plan(GEMM + "target: {kind: cpu, threads: 1000}").target.threads == 1000
    with pytest.raises(InputError, match="can run on the device"):
        read_plan(tmp_path / "s.yaml")


def test_every_error_comes_at_once_with_its_line(plan):
    text = "workload:\n  op: gemm\n  m: 0\n  n: 8\n  dtyp: half\n  n: 9\n"
    text += "search:\n  trials: many\nfoo: 1"
    with pytest.raises(InputError) as refusal:
        plan(text)
    lines = [line.split("s.yaml:")[1] for line in str(refusal.value).splitlines()]
    assert [line.split(". ")[0] for line in lines] == [
        "1: workload.k is missing",
        "3: workload.m can't be 0",
        "5: workload has no key 'dtyp'",
        "6: 'n' is already set on line 4",
        "8: search.trials can't be 'many'",
        "9: a spec has no key 'foo'",
    ]
    assert "Did you mean 'dtype'?" in lines[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", ":1: the spec is empty"),
        ("- 1", "not a mapping"),
        ("workload:\n\top: gemm", ":2: .*Indent with spaces"),
        ("workload: {op: gemm", "not valid YAML"),
        (b"\xff\x00\xfe", "Save it as UTF-8"),
        ("a: &a [*a]", "alias"),
        ("target: cpu", "workload is missing"),
        ("workload: {op: gemm, m: true, n: 1, k: 1}", "m can't be True"),
        ("workload: {op: gemm, m: 1e6, n: 1e6, k: 1e6}\ntarget: cpu", "GB of memory"),
        ("workload: {op: gemm, m: 8, n: 8, k: 8, out_dtype: int32}\ntarget: cpu", "can't give"),
        ("workload: {op: gemm, m: 8, n: 8, k: 8, dtype: int8, epilogue: gelu}", "int8 takes only"),
        (GEMM + "target: {kind: cpu, threads: 9999}", ":2: threads is 9999"),
        (GEMM + "target: {kind: cpu, arch: sm_90}", "only for kind: cuda"),
        (GEMM + "target: {kind: cuda, arch: sm_70}", ":2: .*CUDA 13 builds for: sm_75"),
        (GEMM + "target: {arch: sm_80a}", "CUDA 13 builds for"),
        (GEMM + "target: gpu", "Did you mean 'cuda'"),
        (CUDA.replace("1024", "1e7"), ":1: .*which no GPU has"),
        (CPU + "space: {unroll: 17}", "Nearest valid: 16"),
        (CUDA + "space: {tile: [256, 256], consumers: 1}", "with tile: .*each of 160 threads"),
        (CUDA + "space: {family: wgmma, stages: [3, 99]}", "with stages: 99, .*bytes of shared"),
        (CUDA.replace("m: 1024", "m: [16, 64]") + "space: {i_factors: [2, 1, 2, 1, 1]}", "m=16"),
        (
            CUDA + "space: {i_factors: [4, 8, 2, 4, 1]}",
            r"Nearest valid: \[(4|1), (2|8), 2, (1|4), 1\]",
        ),
        (CUDA.replace("90a", "75") + "space: {family: mma}", ":3: mma needs sm_80"),
        (CUDA.replace("90a", "80") + "space: {family: wgmma}", ":3: wgmma needs sm_90a"),
        (CUDA + "space: {family: [mma, wmma]}", "Did you mean 'wgmma'"),
        (CUDA + "space: {swizzle: true, cluster: [2, 1]}", "mma has swizzle, wgmma has cluster"),
        (
            CUDA + "space: {tile: [128, 100]}",
            r"64, 128, 192 or 256.*Nearest valid tile: \[128, 128\]",
        ),
        (
            CUDA + "space: {tile: [128, 256], stages: 8}",
            "bytes of shared memory.*Nearest valid stages: 4",
        ),
        (
            CUDA.replace("gemm", "gemm, batch: 2") + "space: {family: mma_schedule}",
            ":3: mma_schedule takes no batch",
        ),
        (CUDA.replace("gemm", "gemm, dtype: [fp16, int4]"), ":1: .*int4"),
        (CUDA + "space: {split_k: 999}", "999 steps of K"),
        (CPU + "search: {time_budget: soon}", ":3: .*90s, 10m"),
        (CPU + "space: {family: mma}", ":3: family mma needs target: cuda"),
        (CPU + "space: {tiles: [4, 2]}", "Did you mean 'tile'"),
        (CPU + "space: {tile: 4}", "2 positive whole numbers"),
        (CPU + "space: {tile: [[4, 2], [30, 4]]}", "125 vector registers.*Nearest valid"),
        (CPU + "space: {method: dot}", "packed, direct, fused"),
        (CUDA.replace("k: 1024", "k: 1001") + "space: {family: wgmma}", "multiple of 8, not 1001"),
        (CUDA.replace("gemm", "gemm, dtype: float32") + "space: {family: mma}", "not float32"),
        (CUDA + "space:\n  i_factors: [8, 4, 2, 16, 16]", ":4: i_factors multiply to 16384, but m"),
    ],
)
def test_errors_name_the_cause(plan, text, message):
    with pytest.raises(InputError, match=message):
        plan(text)


def test_a_mangled_spec_is_read_or_refused_and_never_crashes(plan):
    base = (
        "workload: {op: gemm, m: 64, n: [32], k: 32, dtype: float16, "
        "b_constant: true, epilogue: []}\n"
        "target: {kind: cpu, threads: 1}\nsearch: {trials: 4, seed: 0, time_budget: 5s}\n"
        "space: {family: cpu, tile: [2, 2], prefetch: true, unroll: [1, 2]}\n"
        "runner: {kind: local, cache: warm, timeout: 3}\nresults: r\n"
    )
    junk = ["null", "-1", ".nan", ".inf", "[]", "{}", "[[1]]", "{1: 2}", "''", "2020-01-01", "~x/y"]
    junk += [
        "cuda",
        "1e99",
        "!!binary aGk=",
        "!!set {a}",
        "[{a: 1}]",
        "? [1]",
        "9" * 400,
        "\0",
        "*x",
    ]
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        words = re.split(r"(\w+)", base)
        for _ in range(rng.randint(1, 2)):
            words[rng.randrange(1, len(words), 2)] = rng.choice(junk)
        try:
            outcomes.add(bool(plan("".join(words)).jobs))
        except InputError as refusal:
            assert "s.yaml:" in str(refusal)
            outcomes.add(False)
    assert outcomes == {True, False}
