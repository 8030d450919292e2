import re

import pytest

from fusetune.errors import InputError
from fusetune.spec.document import read_document
from fusetune.spec.plan import read_plan
from fusetune.spec.sizes import parse_range, resolved

GEMM = {"op": "gemm", "n": 8, "k": 8}


def jobs_of(workload):
    return read_plan(read_document({"workload": workload, "target": "cpu"})).jobs


@pytest.mark.parametrize(
    "keys",
    [
        {"m": {"max": 40}},
        {"m": {"Min": 1, "MAX": "40"}},
        {"m": "1..40"},
        {"m": "1 to 40"},
        {"sizes": {"m": {"max": 40}}},
        {"m": "m", "sizes": {"M": "1-40"}},
    ],
)
def test_a_range_may_be_written_in_several_ways(keys):
    (job,) = jobs_of(GEMM | keys)
    assert job.exported_name == "gemm m=1..40 n=8 k=8 float32->float32"
    assert job.identity.workload == "gemm m=10 n=8 k=8 float32->float32"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"m": {"min": 2}}, "workload.m needs max"),
        ({"m": {"maxi": 2}}, "has no key 'maxi'. Did you mean 'max'?"),
        ({"m": {"min": 9, "max": 4}}, "runs backwards, from 9 to 4"),
        ({"m": {"max": 4, "typical": 5}}, "has a typical that can't be 5"),
        ({"m": {"max": 10**9}}, "from 1 to 1048576"),
        ({"m": {"min": 0, "max": 4}}, "m can't be 0 in an operator"),
        ({"m": ["1..4", 16]}, "A range stands alone"),
        ({"m": 4, "k": {"max": 9}}, "k can't vary. Only m can."),
        ({"m": 4, "sizes": {"m": {"max": 9}}}, "has m twice"),
        ({"sizes": {"m": [1, 9]}}, "Give one size, or a range"),
        ({"sizes": {"m": "rows"}}, "'rows', which is no name"),
    ],
)
def test_a_bad_range_is_named(keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        jobs_of(GEMM | keys)


def test_a_size_may_follow_from_others_and_any_name_becomes_an_identifier():
    given = {"new": parse_range("1..8"), "past": parse_range("0..9"), "total": "past + new"}
    sizes, ranges = resolved(given | {'2 "x"': parse_range("1..2"), "one": parse_range("3..3")})
    assert sizes["total"] == sizes["new"] + sizes["past"] and sizes["one"] == 3
    assert str(ranges) == "new from 1 to 8, past from 0 to 9, _2_x_ from 1 to 2"
