"""Specs as people type and save them."""

import json
import random
import re

import jsonschema
import pytest
from ruamel.yaml import YAML

from fusetune.errors import InputError
from fusetune.operators.registry import WORKLOADS as OPERATORS
from fusetune.spec.plan import read_plan
from fusetune.spec.schema import schema_text
from fusetune.spec.sections import SECTIONS, WORKLOADS
from tests.support.commands import ROOT
from tests.support.stores import Tune

USUAL = """\
workload:
  op: gemm
  m: [8, 1000]
  n: 64
  k: 32
  dtype: float16
  b_constant: true
  epilogue: [bias, gelu]
target: {kind: cpu, threads: 1}
search: {trials: 20, time_budget: 90}
space: {family: cpu, method: packed, tile: [2, 1], k_block: [100, 200], prefetch: false}
results: mes résultats 🙂
"""
DATA = YAML(typ="safe").load(USUAL)


@pytest.fixture
def meaning(tmp_path):
    def read(spec):
        path = tmp_path / "ma spéc.yaml"
        path.write_bytes(spec.encode() if isinstance(spec, str) else spec)
        plan = read_plan(path, needs_device=False)
        jobs = [(job.setup, job.space.knobs) for job in plan.jobs]
        return jobs, plan.trials, plan.seconds, plan.results

    return read


@pytest.mark.parametrize(
    "spec",
    [
        *(USUAL.encode(each) for each in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        USUAL.replace("\n", "\r\n").encode("utf-16"),
        USUAL.replace("\n", "\r"),
        f"---\n{USUAL}...\n",
        USUAL.upper().replace("MES RÉSULTATS", "mes résultats"),
        USUAL.replace("_", "-"),
        re.sub(r"\b(\d+|true|false)\b", r'"\1"', USUAL),
        USUAL.replace("1000", "1e3").replace("100,", "1e2,").replace("64", "64.0"),
        USUAL.replace("1000", "1_000").replace("true", "yes").replace("false", "off"),
        *(USUAL.replace("float16", each) for each in ("fp16", "Half", "F16")),
        *(USUAL.replace("90", each) for each in ("90s", "1.5m", "1m30s", "9e1", "90 Seconds")),
        *(USUAL.replace("[bias, gelu]", each) for each in ("bias+gelu", "Bias, GELU")),
        USUAL.replace("  n:", "  batch:\n  n:") + "runner:\n",
        USUAL.replace("family: cpu", "family: , unroll: "),
        USUAL.replace(": ", ":\t"),
        USUAL.replace(": ", ":\xa0").replace("  ", "\xa0\xa0"),
        USUAL.replace("gemm", "\uff47\uff45\uff4d\uff4d"),
        f"```yaml\n{USUAL}```",
        "// mine\n" + json.dumps(DATA, indent=1).replace('\n "target"', '\n // here\n "target"'),
        json.dumps(DATA, separators=(",", ":")),
        json.dumps({"$schema": "spec.schema.json", **DATA}, indent="\t"),
    ],
    ids=lambda _: "",
)
def test_each_spelling_means_the_same(meaning, spec):
    assert meaning(spec) == meaning(USUAL)


def test_architectures_and_types_have_other_names(meaning):
    for arch in ("SM_90", "sm90", "90", "9.0"):
        jobs, *_ = meaning(
            f"workload: {{op: MatMul, M: 8, N: 8, K: 8, dtype: bf16}}\ntarget: {{arch: {arch}}}"
        )
        assert (jobs[0][0].target.arch, jobs[0][0].workload.dtype) == ("sm_90", "bfloat16")


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (USUAL.replace("  k:", "  N:"), ":5: 'n' is already set on line 4"),
        (USUAL.replace("method", "Tile"), "'tile' is pinned twice"),
        (USUAL.replace("  k:", "\tk:"), ":5: .*Indent with spaces"),
        (USUAL.replace("search", "Serach"), "Did you mean 'search'"),
        (USUAL + "trials: 5", ":13: .*It goes under search"),
        (USUAL.replace("threads: 1", "threads:1"), "space after its colon"),
        (USUAL.replace("n: 64", "n: 1,024"), ":4: workload.n can't be '1,024'"),
        (USUAL.replace("1000", "1,024"), ":3: the comma before 024"),
        (USUAL.replace("64", "9" * 5000), ":4: workload.n can't be"),
        (USUAL.replace("90", "2026-13-45"), ":10: search.time_budget can't be '2026-13-45'"),
        (USUAL.replace("90", "1:30"), "such as 90s"),
        (USUAL.replace("🙂", "").encode("cp1252"), ":12: .*Save it as UTF-8"),
        (USUAL + "---\n" + USUAL, "Remove the ---"),
        ("# nothing\n", "the spec is empty"),
        ("workload: !!python/object/apply:os.getpid []", "Remove the tag"),
        ('results: "\\ud800"', "not valid YAML"),
        ("#" * 300_000, "256 KiB.*larger"),
        ("a: " + "[" * 200_000, "16 levels deep"),
        ("a: [" + "1," * 100_000, "5,000 values"),
        (BOMB, "aliases expand"),
        (f"a: &a {'x' * 100_000}\nb: [*a, *a, *a]", "aliases expand"),
        ("a: &a {<<: *a}", "aliases expand"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_what_is_unclear_is_refused_by_name(meaning, spec, message):
    with pytest.raises(InputError, match=message):
        meaning(spec)


def test_random_edits_never_give_a_traceback(meaning):
    pieces = [
        *"[]{}:,-?&*!|>'\"#%@`\\\t\n\r \0\x85\ufeff~=.",
        "<<: ",
        "&a ",
        "*a",
        "!!int ",
        "\xff",
    ]
    pieces += ["0x", "1e999", "2020-13-45", "%YAML 9.9\n---\n", "!!omap ", "\\U99999999", "_"]
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        spec = bytearray(rng.choice([USUAL, json.dumps(DATA)]).encode())
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(spec))
            spec[start : start + rng.choice([0, 0, 1, 9])] = rng.choice(pieces).encode()
        try:
            outcomes.add(bool(meaning(bytes(spec))))
        except InputError as refusal:
            assert re.search(r"\.yaml:\d+: ", str(refusal))
            outcomes.add(False)
    assert outcomes == {True, False}


def test_starters_are_valid_with_or_without_their_comments(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for op in (*OPERATORS, "graph"):
        assert f"tune run {op}.yaml" in Tune(capsys)("init", "--op", op)
        starter = (tmp_path / f"{op}.yaml").read_text()
        for spec in (starter, re.sub(r"(?m)^( *)# (?=\w+: )", r"\1", starter)):
            jsonschema.validate(YAML(typ="safe").load(spec), json.loads(schema_text()))
            (tmp_path / "s.yaml").write_text(spec)
            assert op == "graph" or read_plan(tmp_path / "s.yaml", needs_device=False).jobs
    assert (tmp_path / "gemm.yaml").read_text() == (ROOT / "gemm.yaml").read_text()
    with pytest.raises(InputError, match="there already"):
        Tune(capsys)("init")


def test_the_schema_is_published_and_tells_good_specs_from_bad():
    schema = json.loads((ROOT / "docs/spec.schema.json").read_text())
    assert schema == json.loads(schema_text()), "Run: tune schema > docs/spec.schema.json"
    validator = jsonschema.Draft7Validator(schema)
    validator.check_schema(schema)
    for spec in (DATA, *map(YAML(typ="safe").load, ROOT.glob("examples/*.yaml"))):
        validator.validate(spec)
    for old, new in [("n: 64", "n: 0"), ("dtype", "dtyp"), ("gelu", "gleu"), ("d: cpu", "d: tpu")]:
        assert not validator.is_valid(YAML(typ="safe").load(USUAL.replace(old, new)))


def test_every_key_is_in_the_docs():
    pages = ("spec", "graphs", "convolution", "attention")
    docs = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages)
    for model in (*SECTIONS.values(), *WORKLOADS.values()):
        assert not [key for key in model.model_fields if not re.search(rf"`{key}`|{key}: ", docs)]
