from dataclasses import replace

import pytest

from fusetune.operators.gemm.workload import Gemm
from fusetune.results.parts import read_parts
from fusetune.results.record import Identity, Measurement
from fusetune.results.related import distance, related_tables, without_sizes
from fusetune.results.store import Store
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Space, config_json

OURS = Identity(Gemm(128, 512, 512).name, "cpu here", "warm", "0.27", {"cpu": 2})
SPACE = Space((Knob("family", ("cpu",), "cpu"), Knob("tile", (1, 2, 3, 4), 1)))


def test_the_nearest_groups_of_the_same_families_come_first(tmp_path):
    store = Store(tmp_path)
    groups = {
        1: OURS,
        2: replace(OURS, workload=Gemm(1, 512, 512).name),
        3: replace(OURS, device="cpu elsewhere"),
        4: replace(OURS, workload=Gemm(192, 512, 512).name),
        5: replace(OURS, family_versions={"cpu": 1}),
        6: replace(OURS, family_versions={"mma": 1}),
        7: replace(OURS, workload=Gemm(128, 512, 512, dtype="int8", out_dtype="int32").name),
    }
    for mark, identity in groups.items():
        configs = [{"family": min(identity.family_versions), "tile": n} for n in range(1, 5)]
        store.add(identity, [Measurement(config_json(each), time_ms=mark) for each in configs])
    tables = related_tables(read_parts(tmp_path), OURS, SPACE)
    assert [table.times_ms[0] for table in tables] == [5, 4, 3]


def test_sizes_are_compared_under_their_own_keys():
    plain = "conv2d size=56x56 in=64 padding=1,1,1,1 float32"
    assert distance(plain, plain.replace("56x56", "56x14")) == pytest.approx(2)
    assert distance(plain, plain.replace(" padding", " stride=2x2 padding")) == 3
    assert without_sizes(plain) == without_sizes(plain.replace("56x56", "7x9"))
    assert distance("axpy x=float32[8,4]", "axpy x=float16[16,4]") == 1 + 6
