import gzip
import random
import re
import shutil
from contextlib import closing

import pytest
from playwright.sync_api import sync_playwright

import fusetune as ft
from fusetune.analysis.report.reproducing import reproduction
from fusetune.analysis.rows import Rows
from fusetune.analysis.selection import Selection
from fusetune.analysis.winners import workload_summaries
from fusetune.devices import host
from fusetune.operators.gemm.workload import Gemm
from fusetune.results.notes import COMMAND, RUN, SOURCE, Note
from fusetune.results.record import Identity, Measurement
from fusetune.results.store import Store
from fusetune.spaces.space import config_json
from fusetune.spec.plan import read_plan
from tests.search.test_learned import FAMILY, NEW, trials_of
from tests.support.stores import CPU, baseline, confirmed, gemm, narrowed, row, store, store_model

HOSTILE = '</pre></title><script>alert(1)</script><img src="x.png" onerror=alert(1)>{{7*7}}' * 3


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def opened(browser, tune, tmp_path):
    """Whatever the folder holds, the page fetches nothing, runs nothing, and fits each screen."""

    def open_report():
        tune("report", tmp_path, "--out", tmp_path / "report.html")
        page, events = browser.new_page(offline=True), []
        for event in ("request", "dialog", "console", "pageerror"):
            page.on(event, lambda happened: events.append(happened))
        page.goto((tmp_path / "report.html").as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        for width in (1366, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert len(events) == 1
        assert page.locator("script, img").count() == 0
        return page

    return open_report


def answer(page, question, place=0):
    return page.locator("section", has_text=question).nth(place).inner_text()


def test_a_search_is_explained(tmp_path, opened):
    def time_ms(config):
        if config["idle"] == 3 and config["size"] > 20:
            raise MemoryError(f"size {config['size']} needs too much")
        return 1 + abs(config["size"] - 12) / 4 + 0.1 * config["mode"].count("a")

    space = ft.Space({"idle": [1, 2, 3], "size": range(1, 33), "mode": ["a", "b"]})
    tuner = ft.Tuner(space, results=tmp_path, name="toy")
    for size in (30, 31):
        tuner.tell({"idle": 3, "size": size, "mode": "a"}, error=f"size {size} needs too much")
    ft.tune(space, time_ms, trials=70, repeats=2, results=tmp_path, name="toy")
    page = opened()
    assert "size 12" in answer(page, "What won?")
    assert "Above all size." in answer(page, "Which knobs matter?")
    assert "Probably not" in answer(page, "Would more trials help?")
    assert "correlation of 0." in answer(page, "How well did the cost model predict?")
    assert "size 31 needs too much" in answer(page, "What failed?")
    assert "size 30 needs" not in answer(page, "What failed?")
    assert "choosing configs" in answer(page, "Where did the tuning time go?")
    assert "Within noise of the winner" in answer(page, "How sure is that?")
    assert page.locator(".plot circle").count() > 50


def test_the_answers_follow_the_figures(tmp_path, opened):
    store(tmp_path, [row(n, 100 / n) for n in range(1, 31)], gemm(1))
    store(tmp_path, confirmed(2.9, spread=0.5), gemm(2))
    store(tmp_path, confirmed(2.9), gemm(3))
    store(tmp_path, confirmed(3.3), gemm(4))
    store(tmp_path, [row(1, None)], gemm(5))
    page = opened()
    assert "still gaining" in answer(page, "Would more trials help?")
    expected = ["not confirmed", "Too close to call", "Faster than numpy", "Slower than numpy"]
    for place, words in enumerate(expected):
        assert words in answer(page, "How sure is that?", place)
    page.locator("nav a").last.click()
    assert "no correct candidate" in page.locator(":target").inner_text()


def test_a_model_shows_its_decisions_and_kernels(tmp_path, opened):
    config = config_json({"combine.qkv": "q+k", "kernels": {gemm(): {"family": "cpu"}}})
    decision = config_json({"knob": "combine.qkv", "value": "q+k", "against": "none"})
    rows = [Measurement(config, role, time_ms=4.0) for role in ("search", "confirm")]
    rows += [Measurement(decision, "decision", relative_time=1.25), baseline(5.0)]
    rows += [Measurement('{"against":"no combining"}', "decision", time_ms=5, relative_time=1.25)]
    for name, time_ms in (("matmul", 3.0), ("softmax", 1.0)):
        about = config_json({"kernel": name, "calls": 2, "product": None})
        rows.append(Measurement(about, "kernel", time_ms=time_ms))
    with closing(Store(tmp_path)) as run:
        run.add(Identity("graph toy", CPU, "warm", "0.27", {"graph": 1}), rows)
    page = opened()
    assert "+25.0%" in answer(page, "What was each decision worth?")
    assert "q+k, not none" in answer(page, "What was each decision worth?")
    assert "75.0%" in answer(page, "Which kernels take the time?")


def test_time_is_plotted_against_error(tmp_path, opened):
    def rows(limit, *finalists):
        known = [(("float32",) * 2, 4.0, 0), (("int8", "bfloat16"), 2.0, 0.01)]
        known += [(("int8",) * 2, 1.0, 0.04), (("int4",) * 2, 0.8, 1e30)]
        found = [narrowed(*each, limit, held_out=1.5 * each[2]) for each in known]
        found += [narrowed(*known[n], limit, "confirm", 1.5 * known[n][2]) for n in finalists]
        return [*found, narrowed(("precision.group0", "int8"), 3.0, 1e-5, limit, "probe", 2e-5)]

    store_model(tmp_path, rows(0.1, 0, 2))
    store_model(tmp_path, rows(0.02, 0, 1))
    store_model(tmp_path, rows(0, 0), "graph strict")
    store_model(tmp_path, [narrowed(("int8",), 1.0, 0.01, 0.02)], "graph unsure")
    page, question = opened(), "What does the speed cost in error?"
    assert "is the float32 model" in answer(page, question, 0)
    assert "No held-out input confirms it" in answer(page, question, 2)
    text, plot = answer(page, question, 1), page.locator("article").nth(1).locator(".plot").first
    assert "1 group in int8 and 1 in bfloat16. Its error is 0.01, within the limit of 0.02" in text
    assert "confirm it, with 0.015. It is 2.00× as fast" in text and "group0: int8" in text
    exact, winner, limit = (
        plot.locator(each).bounding_box() for each in (".exact", ".winner", ".limit")
    )
    beyond = [each.bounding_box()["x"] for each in plot.locator("circle.beyond").all()]
    assert len(beyond) == 5 and exact["y"] < winner["y"]
    assert exact["x"] < winner["x"] < limit["x"] < min(beyond) < max(beyond) < 360
    assert "Nothing failed" in answer(page, "What failed?", 1)
    assert page.locator("text.failed", has_text="failed").count() == 0


@pytest.mark.parametrize(
    "rest",
    [
        "int8->float32 bias",
        "uint8->int32",
        "uint8->int8 b_constant row_scale+column_scale+scale(0.5)",
        "float32->float32 compute=bfloat16",
        "float32->float32 b_constant b=int8 compute=int8",
        "float32->float32 b_constant b=int4 compute=int8 group=64 b_zero_points",
    ],
)
def test_the_spec_that_it_prints_has_a_narrow_gemms_keys(tmp_path, rest):
    device = host.host_cpu(1).with_extensions([]).name
    store(tmp_path, [Measurement("{}", time_ms=1.0)], gemm(rest=rest), device)
    (summary,) = workload_summaries(Rows(tmp_path), Selection())
    script = reproduction(summary, tmp_path, 0).script
    (tmp_path / "winner.yaml").write_text(script.split("END")[1].strip("'"))
    (job,) = read_plan(tmp_path / "winner.yaml").jobs
    assert (job.identity.workload, job.identity.device) == (gemm(rest=rest), device)


def test_names_errors_and_sources_stay_text(tmp_path, opened):
    rows = [row(HOSTILE + str(n), 1.0 + n) for n in range(9)] + [row(1, None, error=HOSTILE + "\0")]
    run_id = store(tmp_path, [*rows, *confirmed(0.5, tile=HOSTILE)], HOSTILE, HOSTILE)
    store(tmp_path, confirmed(1.0))
    Note(tmp_path, RUN, run_id).write({COMMAND: HOSTILE, HOSTILE: HOSTILE})
    Note(tmp_path, SOURCE, rows[0].program).write({})
    page = opened()
    assert f"{HOSTILE}\\x00" in answer(page, "What failed?")
    assert HOSTILE in answer(page, "How do I get it again?")


def test_the_spec_that_it_prints_pins_the_winner(tmp_path, opened):
    spec = tmp_path / "winner.yaml"
    spec.write_text("workload: {op: gemm, m: 9, n: 40, k: 7, batch: 2, epilogue: [bias, relu]}")
    (job,) = read_plan(spec, kind="cpu").jobs
    config = next(filter(job.space.valid, map(job.space.draw, [random.Random(0)] * 99)))
    store(tmp_path, [Measurement(config_json(config), time_ms=1.0)], job.setup.workload.name)
    script = opened().locator("pre").first.inner_text()
    spec.write_text(script.split("END")[1].strip("'"))
    (again,) = read_plan(spec, needs_device=False).jobs
    assert (again.setup.workload, [*again.space.configs()]) == (job.setup.workload, [config])


def test_the_page_stays_small_whatever_the_folder_holds(tmp_path, tune):
    with closing(Store(tmp_path)) as run:
        for m in range(22):
            identity = Identity(gemm(m + 1) + "<" * 9999, CPU, "warm", "0.27", {"cpu": 1})
            run.add(identity, [row(m, 1.0), row(-1, None, error="<" * 99_999)])
            Note(tmp_path, SOURCE, f"cpu{m}").write({"kernel.tir": '"' * 999_999})
    assert "20 workloads in full, of 22" in tune("report", tmp_path, "--out", tmp_path / "r.html")
    assert (tmp_path / "r.html").stat().st_size < 7e6


def test_a_damaged_note_is_skipped_and_a_newer_one_refused(tmp_path, tune):
    note = Note(tmp_path, RUN, store(tmp_path, confirmed(1.0)))
    note.write({COMMAND: "tune run"})
    note.path.write_bytes(note.path.read_bytes()[:-9])
    with pytest.warns(UserWarning, match=note.path.name):
        tune("report", tmp_path, "--out", tmp_path / "r.html")
    note.path.write_bytes(gzip.compress(b'{"format": 9}'))
    with pytest.raises(ValueError, match="notes format 9"):
        tune("report", tmp_path, "--out", tmp_path / "r.html")


def test_the_cost_model_is_scored_on_a_workload_that_it_did_not_learn_from(tmp_path, opened):
    for shape in (NEW, Gemm(64, 256, 512)):
        store(tmp_path, trials_of(shape), shape.name, version=FAMILY.version)
    text = " ".join(opened().locator("body").inner_text().split())
    assert "learnt from 1 other workload and the shipped measurements" in text
    assert len(re.findall(r"ranks these 40 with a correlation of (?:0\.[6-9]|1\.0)", text)) == 2
