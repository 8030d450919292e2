import pytest

from tests.support.stores import GPU, confirmed, gemm, row, store


def verdicts(found):
    return [each["verdict"] for each in found]


def test_only_a_change_beyond_the_noise_counts(tmp_path, tune):
    old, new = tmp_path / "old", tmp_path / "new"
    for m, time_ms, spread in [(1, 1.03, 0.01), (2, 1.2, 0.3), (3, 0.8, 0.01)]:
        store(old, confirmed(1.0), gemm(m))
        store(new, confirmed(time_ms, spread=spread), gemm(m))
    store(old, confirmed(1.0), gemm(4))
    store(new, confirmed(9.0), gemm(4), timing="cold")
    expected = ["same", "same", "faster", "only_old", "only_new"]
    assert verdicts(tune.json("compare", old, new)) == expected
    assert verdicts(tune.json("compare", new, old, status=1))[2] == "slower"
    assert verdicts(tune.json("compare", old, new, "--tolerance", "2%", status=1))[0] == "slower"
    assert "-20.0%" in tune("compare", old, new)


def test_a_workload_that_now_only_fails_is_a_regression(tmp_path, tune):
    store(tmp_path / "old", confirmed(1.0))
    store(tmp_path / "new", [row(1, None)])
    assert "now failing" in tune("compare", tmp_path / "old", tmp_path / "new", status=1)
    assert verdicts(tune.json("compare", tmp_path / "new", tmp_path / "old")) == ["mended"]


def test_a_winner_that_later_fails_is_a_regression_within_one_folder(tmp_path, tune):
    good, bad = store(tmp_path, confirmed(1.0)), store(tmp_path, [row(1, None, "confirm")])
    assert verdicts(tune.json("compare", tmp_path, status=1)) == ["broken"]
    runs = "--run", good, "--run", bad
    assert verdicts(tune.json("compare", tmp_path, *runs, status=1)) == ["broken"]
    assert "failed: 1 wrong" in tune("best", tmp_path)


def test_a_damaged_file_cannot_hide_a_workload(tmp_path, tune):
    for side in ("old", "new"):
        store(tmp_path / side, confirmed(1.0), gemm(1))
    store(tmp_path / "old", confirmed(1.0), gemm(2))
    (tmp_path / "new/part-torn.parquet").touch()
    with pytest.warns(UserWarning, match="torn"), pytest.raises(ValueError, match="was skipped"):
        tune("compare", tmp_path / "old", tmp_path / "new")


def test_runs_devices_and_families_in_one_folder(tmp_path, tune):
    first = store(tmp_path, confirmed(1.0))
    with pytest.raises(ValueError, match="No workload has two confirmed runs"):
        tune("compare", tmp_path)
    second = store(tmp_path, [*confirmed(2.0), row(7, 4.0, "confirm", "mma")])
    for time_ms in (0.1, None):  # cut short
        store(tmp_path, [row(time_ms, time_ms)])
    assert tune.json("compare", tmp_path, status=1)[0]["ratio"] == 2
    assert tune.json("compare", tmp_path, "--run", second, "--run", first)[0]["ratio"] == 0.5
    assert tune.json("compare", tmp_path, "--family", "mma", "--family", "cpu")[0]["ratio"] == 0.5
    store(tmp_path, confirmed(0.5), device=GPU, timing="cold")
    assert tune.json("compare", tmp_path, "--device", "cpu", "--device", "h100")[0]["ratio"] == 0.25


def test_a_comparison_of_nothing_is_refused(tmp_path, tune):
    store(tmp_path / "old", confirmed(1.0), gemm(1))
    store(tmp_path / "new", confirmed(1.0), gemm(2))
    (tmp_path / "empty").mkdir()
    for words, message in [
        (["old", "new"], "no workload in common"),
        (["old", "absent"], "not a folder"),
        (["old", "empty"], "holds no measurements"),
        (["old", "new", "old"], "once or twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            tune("compare", *(tmp_path / word for word in words))
    with pytest.raises(ValueError, match=r"5% or 0\.05"):
        tune("compare", tmp_path / "old", "--tolerance", "5")
