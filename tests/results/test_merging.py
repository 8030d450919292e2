import random
import shutil
import subprocess
import sys
import time

import pandas as pd
import pytest

import fusetune as ft
from fusetune.results.merging import compact, merge
from fusetune.results.notes import RUN, Note
from fusetune.results.parts import SCHEMA
from tests.support.commands import ROOT
from tests.support.stores import GPU, confirmed, store

COMPACTOR = """
import pathlib, sys
from fusetune.results.merging import compact
while True:
    print(compact(pathlib.Path(sys.argv[1])), flush=True)
"""


def test_stores_merge_in_any_order_and_double_nothing(tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    Note(a, RUN, run_id := store(a, confirmed(1.0))).write({"command": "tune run"})
    store(b, confirmed(2.0), device=GPU)
    assert len(merge([a], b).added) == 3
    assert (len((merged := merge([b, a, b], a)).added), merged.already_there) == (3, 3)
    merge([a, b], c)
    for folder in (b, c):
        pd.testing.assert_frame_equal(ft.load_results(a), ft.load_results(folder))
        assert len(pd.read_parquet(folder)) == 6
    assert Note(c, RUN, run_id).read() == {"command": "tune run"}


def test_compaction_upgrades_and_keeps_what_it_cannot_hold(tmp_path):
    shutil.copytree(ROOT / "tests/samples/results-1", tmp_path, dirs_exist_ok=True)
    store(tmp_path, confirmed(1.0))
    before = ft.load_results(tmp_path)
    before[:2].assign(mine=1).to_parquet(tmp_path / "mine.parquet")
    (tmp_path / "torn.parquet").write_bytes(b"PAR1")
    with pytest.warns(UserWarning, match="torn"):
        assert compact(tmp_path) == (2, 10)
        pd.testing.assert_frame_equal(ft.load_results(tmp_path), before)
    _, part, _ = sorted(tmp_path.iterdir())
    assert [*pd.read_parquet(part)] == SCHEMA.names


def test_rows_that_pandas_wrote_again_are_read(tmp_path):
    store(tmp_path / "a", confirmed(1.0))
    frame = ft.load_results(tmp_path / "a")
    frame.to_parquet(tmp_path / "copy.parquet")
    frame.assign(workload=None).to_parquet(tmp_path / "nameless.parquet")
    frame[["time_ms"]].to_parquet(tmp_path / "other.parquet")
    with pytest.warns(UserWarning, match="a row has no workload|it has no run_id column") as said:
        pd.testing.assert_frame_equal(ft.load_results(tmp_path), frame)
    assert len(said) == 2


@pytest.mark.slow
def test_compactions_that_race_and_are_killed_lose_nothing(tmp_path):
    rng, runs = random.Random(0), [store(tmp_path, confirmed(1.0))]
    command = [sys.executable, "-c", COMPACTOR, tmp_path]
    compactors = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    try:
        assert all(each.stdout.readline() for each in compactors)
        for each in compactors:
            for _ in range(8):
                runs.append(store(tmp_path, confirmed(1.0)))
                assert ft.load_results(tmp_path).run_id.tolist()[::3] == runs
            time.sleep(rng.random() / 50)
            assert each.poll() is None
            each.kill()
    finally:
        for each in compactors:
            each.kill()
            each.communicate()
    compact(tmp_path)
    assert pd.read_parquet(tmp_path).run_id.tolist()[::3] == runs
