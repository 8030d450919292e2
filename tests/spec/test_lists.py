"""A spec whose workload is a list of operators."""

import json
import random

import jsonschema
import pytest
from ruamel.yaml import YAML

from fusetune.errors import InputError
from fusetune.spec.document import read_document
from fusetune.spec.plan import read_plan
from fusetune.spec.schema import schema_text
from fusetune.tuning.folders import folder_names
from tests.support.commands import ROOT

GEMM = "op: gemm, m: 64, n: 64, k: 64"
ADD = "op: elementwise, fn: add, n: 4096"


def listing(*entries, space="{}", target="{kind: cpu, threads: 1}"):
    """The first entry is on line 2, and the space follows the last."""
    lines = "".join(f"  - {{{entry}}}\n" for entry in entries)
    return f"workload:\n{lines}space: {space}\ntarget: {target}\n"


@pytest.fixture
def jobs(tmp_path):
    def read(text):
        (tmp_path / "s.yaml").write_text(text)
        return read_plan(tmp_path / "s.yaml", needs_device=False).jobs

    return read


def choices(job, knob):
    return {value for each in job.space.knobs if each.name == knob for value in each.choices}


def test_entries_keep_their_order_and_a_repeated_workload_is_one_job(jobs):
    spelled = "Name: o, OP: matmul, m: [64, 8], n: 64, k: 64, B-Constant: no"
    found = jobs(listing(f"name: q, {GEMM}", ADD, spelled, ADD))
    assert [job.names for job in found] == [("q", "o"), (), ("o",)]
    assert [job.entries for job in found] == [(0, 2), (1, 3), (2,)]
    assert folder_names(found) == ["q", "elementwise_n4096", "o"]


def test_folders_differ_whatever_the_entries(jobs):
    rng = random.Random(0)
    for _ in range(8):
        names = rng.sample(["a", "A", "a.b", "a_b", "a-2", "kernel.so", "n1", "m1_n1_k1"], 4)
        entries = [
            rng.choice(
                [
                    f"op: gemm, m: {rng.choice([1, [1, 2]])}, n: 1, k: 1, epilogue: {step}",
                    f"op: elementwise, fn: {step}, n: 1",
                ]
            )
            + (f", name: {names.pop()}" if names and rng.random() < 0.6 else "")
            for step in rng.choices(["relu", "gelu", "silu"], k=7)
        ]
        folders = folder_names(jobs(listing(*entries)))
        assert len({each.lower() for each in folders}) == len(folders)
        assert all(each and "." not in each for each in folders)


def test_a_pin_applies_to_the_entries_that_have_it(jobs):
    entries = f"name: a.0, {GEMM}", f"name: b, {GEMM}, epilogue: relu", ADD
    whole = jobs(listing(*entries))
    first, second, add = jobs(listing(*entries, space="{k_block: 32, kernel.a.*: {K-Block: 16}}"))
    assert (choices(first, "k_block"), choices(second, "k_block")) == ({16}, {32})
    assert add.space.size == whole[2].space.size


def test_a_family_applies_to_the_entries_that_it_takes(jobs):
    entries = GEMM, f"{GEMM}, dtype: float32", f"name: own, {GEMM}, epilogue: relu", ADD
    space = "{family: wgmma, kernel.own: {family: simt}}"
    found = jobs(listing(*entries, space=space, target="{arch: sm_90a}"))
    families = [choices(job, "family") for job in found]
    assert families == [{"wgmma"}, {"simt"}, {"simt"}, {"elementwise"}]
    with pytest.raises(InputError, match=r":4: family wgmma takes no entry"):
        jobs(listing(entries[1], ADD, space="{family: wgmma}", target="{arch: sm_90a}"))


MANY = f"op: gemm, m: {[*range(1, 14)]}, n: {[*range(1, 11)]}"
TWINS = f"name: q, {GEMM}", f"name: k, {GEMM}"


@pytest.mark.parametrize(
    ("spec", "error"),
    [
        ("workload: []", ":1: workload is an empty list"),
        (
            "workload:\n- gemm\n-\n",
            r"(?s):2: workload.0. can't be 'gemm'.*workload.1. can't be empty",
        ),
        (listing(GEMM, "op: gemm, m: 1, n: 0"), r"(?s):3: workload.1..n can't.*:3: .*k is missing"),
        (listing(GEMM, "op: elementwise, n: 1"), ":3: workload.1..fn is missing.*fn: add"),
        (listing(GEMM, "m: 1, n: 1, k: 1"), ":3: workload.1..op is missing"),
        (listing(ADD, f"{GEMM},\n    out_dtype: int32"), ":4: float32 inputs can't give int32"),
        (listing(ADD, "op: gemm, m: 1e9, n: 1e9, k: 1"), ":3: gemm m=1000000000 .* needs"),
        (listing(GEMM, "onnx: model.onnx"), ":3: workload.1. is a model"),
        (listing("op: custom, template: a.py:b"), ":2: workload.0. is a template"),
        (listing(GEMM, "op: tir, tir: a.py:b"), ":3: workload.1. is a TIR function"),
        (listing(f"name: a, {GEMM}", f"name: a, {ADD}"), ":3: the name 'a' is already"),
        (listing(f"name: ../a, {GEMM}"), ":2: workload.0..name can't be '../a'"),
        (listing(f"{GEMM}, space: {{unroll: 1}}"), ":2: .*kernel.NAME"),
        (listing(f"{MANY}, k: 1", f"{MANY}, k: 2"), ":3: workload.1. brings the list to 260"),
        (listing(GEMM, ADD, space="{k_blok: 32}"), ":4: 'k_blok' is not a knob.*'k_block'"),
        (listing(GEMM, ADD, space="{family: rows}"), ":4: there is no family 'rows'"),
        (listing(f"name: a, {GEMM}", ADD, space="{k_block: x}"), r":4: k_block .*In a: gemm"),
        (listing(*TWINS, space="{kernel.v: {unroll: 1}}"), ":4: no entry .* 'v'.*q, k"),
        (listing(*TWINS, space="{kernel.q: 1}"), ":4: kernel.q can't be 1"),
        (listing(*TWINS, space="{kernel.q: {\n  no: 1}}"), ":5: 'no' is not a knob"),
        (listing(*TWINS, space="{kernel.q: {family: mma}}"), ":4: op: gemm has no family 'mma'"),
        (
            listing(*TWINS, space="{kernel.q: {unroll: 1}, kernel.k: {unroll: 2}}"),
            ":4: q and k are one workload",
        ),
    ],
)
def test_an_error_has_its_own_line(jobs, spec, error):
    with pytest.raises(InputError, match=error):
        jobs(spec)


def test_a_pin_is_not_blamed_for_its_entrys_error(jobs):
    with pytest.raises(InputError) as raised:
        jobs(listing(ADD, "op: gemm, m: 0, n: 1, k: 1", space="{k_block: 32}"))
    assert "k_block" not in str(raised.value)


def test_with_no_file_an_error_names_its_workload():
    good = {"op": "gemm", "m": 1, "n": 2, "k": 3}
    spec = read_document({"workload": [good, good | {"out_dtype": "int32"}], "target": "cpu"})
    with pytest.raises(InputError, match=r"In gemm m=1 n=2 k=3 float32->int32"):
        read_plan(spec)


def test_the_schema_takes_lists_of_operators_only(jobs):
    validator = jsonschema.Draft7Validator(json.loads(schema_text()))
    example = (ROOT / "examples/layer.yaml").read_text()
    validator.validate(YAML(typ="safe").load(example))
    assert all(job.names for job in jobs(example + "target: cpu"))
    bad = ("op: graph, onnx: a", "op: gemm", f"{GEMM}, name: a b")
    for spec in ("workload: []", "workload: [1]", "workload: 1", *map(listing, bad)):
        assert not validator.is_valid(YAML(typ="safe").load(spec))
