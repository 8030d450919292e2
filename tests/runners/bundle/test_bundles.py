"""Bundles, packed by the real command and run by a Python that has only numpy and pyarrow."""

import contextlib
import shutil
import signal
import tarfile
import zipfile
from pathlib import Path

import psutil
import pytest

import fusetune
from fusetune.devices.cuda.compiler import find_compiler
from fusetune.devices.cuda.libraries import header_folder
from fusetune.errors import InputError
from tests.support.commands import ROOT, SMALL, alive, wait_until
from tests.support.templates import SPEC, write_spec

CUDA = "workload: {op: gemm, m: 32, n: 48, k: 128, dtype: bfloat16, epilogue: [bias, gelu]}\n"


def has_cuda_12():
    with contextlib.suppress(InputError):
        return bool(find_compiler(headers=False, cuda_major=12))
    return False


@pytest.fixture
def on_host(bare_python):
    def start(project, *words, **more):
        environment = {"PYTHONPATH": "", "PATH": "", "CUDA_HOME": str(header_folder().parent)}
        if "STAND_IN_FOLDER" in project.environment:
            environment.pop("PATH")  # the emulator needs g++
        return project.start(*words, python=bare_python, program=(), **environment, **more)

    return start


def pack(project, count, *words, **options):
    return project.tune(
        "bundle", "pack", "spec.yaml", "--candidates", str(count), *words, **options
    )


def measured(project, role="search"):
    frame = fusetune.load_results(project.folder / "spec-results")
    return frame[frame.role == role]


@pytest.mark.slow
def test_two_rounds_on_the_cpu_then_an_export(project, on_host):
    workload = "m: [1, 24], b_constant: true, dtype: bfloat16, epilogue: [bias, gelu]"
    project.write(SMALL.replace("m: 24", workload))
    out, _ = pack(project, 3)
    assert "× numpy" in project.finish(on_host(project, "spec.pyz"))[0]
    project.finish(on_host(project, "spec.pyz"))  # with nothing left, it only confirms again
    assert list(measured(project).status) == ["ok"] * 6
    import_ = out.split("then, here: tune ")[1].split()
    assert "0 were there already" in project.tune(*import_)[0]
    assert project.tune(*import_)[0].startswith("0 measurements were added")
    first = project.results()
    assert list(first.measurement_id) == list(measured(project).measurement_id)

    shutil.rmtree(project.folder / "spec-results")
    assert "2 new candidates, chosen after 3 trials" in pack(project, 2)[0]
    project.finish(on_host(project, "spec.pyz"))
    assert len(measured(project)) == 4
    assert set(measured(project).yardstick) <= set(first.program)
    assert set(measured(project, "confirm").program) > set(first.program)
    project.tune(*import_)
    assert len(project.results().drop_duplicates(["workload", "config"])) == 10
    project.tune("export", "spec.yaml", "--out", "out")
    assert not list(project.scratch.iterdir())


@pytest.mark.slow
def test_cuda_is_packed_with_no_gpu_and_compiled_on_the_host(project, gpu_project, on_host):
    project.write(CUDA)
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert "--arch sm_90" in pack(project, 1, "--target", "cuda", status=2, **hidden)[1]
    pack(project, 1, "--arch", "sm_80")
    assert "--arch sm_90" in project.finish(on_host(gpu_project, "spec.pyz"), 2)[1]
    pack(project, 4, "--arch", "sm_90")
    (project.folder / "poison-the-next-launch").touch()
    assert "× cuBLAS" in project.finish(on_host(gpu_project, "spec.pyz"))[0]
    assert list(measured(project).status) == ["run_error", "ok", "ok", "ok"]
    project.tune("bundle", "import", "spec-results")
    assert "after 4 trials on cuda Stand-in" in pack(project, 1, "--arch", "sm_90")[0]
    assert "resuming after 4 trials" in gpu_project.tune("run", "spec.yaml", "--trials", "4")[1]
    assert set(project.results("confirm").program) < set(measured(project).program)


@pytest.mark.slow
def test_a_host_with_no_headers_leaves_out_what_needs_them(gpu_project, bare_python):
    plain = "{family: mma, stages: [1, 2], swizzle: false, raster: 1, split_k: 1, "
    plain += "i_factors: [1, 1, 1, 1, 1], j_factors: [1, 1, 1, 1, 1], k_factors: [1, 1, 1]}"
    gpu_project.write(f"workload: {{op: gemm, m: 16, n: 16, k: 16}}\nspace: {plain}")
    pack(gpu_project, 2)
    toolkit, tools = gpu_project.folder / "toolkit", gpu_project.folder / "bin"
    toolkit.mkdir()
    (toolkit / "lib").symlink_to(header_folder().with_name("lib"))
    tools.mkdir()
    for name in ("g++", "as", "ld"):
        (tools / name).symlink_to(shutil.which(name))
    environment = {"PYTHONPATH": "", "PATH": str(tools), "CUDA_HOME": str(toolkit)}
    run = gpu_project.start("spec.pyz", python=bare_python, program=(), **environment)
    assert "Left out 1 candidates" in gpu_project.finish(run)[1]
    assert list(measured(gpu_project).status) == ["ok"]


@pytest.mark.slow
def test_cuda_candidates_take_little_room_and_no_pickle(project):
    project.write("workload: {op: gemm, m: 4096, n: 4096, k: 4096}")
    pack(project, 200, "--arch", "sm_90")
    assert (project.folder / "spec.pyz").stat().st_size < 200 / 3000 * 20 * 2**20
    with (
        zipfile.ZipFile(project.folder / "spec.pyz") as outer,
        tarfile.open(fileobj=outer.open("payload.tar.xz"), mode="r|xz") as inner,
    ):
        names = inner.getnames()
    assert sum(name.startswith("candidates/") for name in names) == 200
    assert {Path(name).suffix for name in names} == {".py", ".cu", ".cuh", ".json"}


@pytest.mark.slow
def test_faults_cost_one_candidate_each(project, on_host):
    faults = "[none, corner, segfault, hang, build_error]"
    project.write(
        SMALL + f"space: {{family: faulty, fault: {faults}, passes: 1}}\nrunner: {{timeout: 3}}"
    )
    assert "all that its space has left" in pack(project, 9)[0]
    project.finish(on_host(project, "spec.pyz"))
    assert sorted(measured(project).status) == ["build_error", "crash", "ok", "timeout", "wrong"]


@pytest.mark.slow
def test_the_time_limit_holds_even_in_a_hang(project, on_host):
    project.write(SMALL + "space: {family: faulty, fault: hang}\nrunner: {timeout: 1h}")
    pack(project, 1)
    assert (
        "time limit is up" in project.finish(on_host(project, "spec.pyz", "--time-limit", "4s"))[1]
    )
    assert measured(project).empty  # the config is not to blame for the limit


@pytest.mark.parametrize(("cause", "status"), [(signal.SIGTERM, 130), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_a_run_that_is_ended_resumes_with_nothing_lost_or_doubled(project, on_host, cause, status):
    project.write(SMALL)
    pack(project, 8)
    run = on_host(project, "spec.pyz", FULL_TIMINGS="1")  # so that it is still under way
    wait_until(lambda: len(list(project.folder.glob("spec-results/part-*"))) >= 2)
    family = psutil.Process(run.pid).children(recursive=True)
    run.send_signal(cause)
    project.finish(run, status)
    wait_until(lambda: not alive(family), 20)
    before = set(measured(project).measurement_id)
    project.finish(on_host(project, "spec.pyz"))
    assert before <= set(measured(project).measurement_id)
    assert len(measured(project)) == measured(project).config.nunique() == 8


def flip_a_bit(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def test_a_damaged_archive_runs_nothing(project, on_host):
    shutil.copy(ROOT / "tests/samples/bundle-1.pyz", project.folder / "spec.pyz")
    flip_a_bit(project.folder / "spec.pyz", 30_000)
    assert "spec.pyz is damaged" in project.finish(on_host(project, "spec.pyz"), 2)[1]
    assert not (project.folder / "spec-results").exists()
    assert "is damaged" in project.tune("bundle", "upgrade", "spec.pyz", status=2)[1]


def test_a_damaged_result_is_named_and_can_be_imported_later(project):
    sample = next((ROOT / "tests/samples/results-1").glob("*.parquet"))
    (project.folder / "back").mkdir()
    torn = project.folder / "back/part-torn.parquet"
    torn.write_bytes(sample.read_bytes()[:-9])
    assert "part-torn.parquet" in project.tune("bundle", "import", "back", status=2)[1]
    shutil.copy(sample, project.folder / "back")
    project.tune("bundle", "import", "back", status=2)
    shutil.copy(sample, torn)
    assert "7 were there already" in project.tune("bundle", "import", "back")[0]
    assert "holds no results" in project.tune("bundle", "import", "absent", status=2)[1]


@pytest.mark.parametrize(("version", "trials"), [(1, 2), (2, 1), (3, 1)])
@pytest.mark.slow
def test_a_bundle_of_each_format_runs_and_its_results_import(gpu_project, on_host, version, trials):
    shutil.copy(ROOT / f"tests/samples/bundle-{version}.pyz", gpu_project.folder / "old.pyz")
    if version < 3:  # whose own code never starts the driver in its measuring worker
        assert "NOT_INITIALIZED" in gpu_project.finish(on_host(gpu_project, "old.pyz"), 1)[1]
        gpu_project.tune("bundle", "upgrade", "old.pyz")
    gpu_project.finish(on_host(gpu_project, "old.pyz"))
    gpu_project.tune("bundle", "import", "old-results")
    assert list(gpu_project.results().status) == ["ok"] * trials


@pytest.mark.skipif(has_cuda_12(), reason="this machine has a compiler that suits that driver")
def test_a_host_never_compiles_with_a_later_cuda_than_its_drivers(gpu_project, on_host):
    gpu_project.environment["STAND_IN_VERSION"] = "12040"
    run = on_host(gpu_project, ROOT / "tests/samples/bundle-3.pyz")
    assert "no later than its own 12" in gpu_project.finish(run, 2)[1]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.slow
def test_a_template_is_checked_on_a_host_that_cannot_run_its_python(gpu_project, on_host, target):
    write_spec(gpu_project, target)
    gpu_project.write(SPEC.replace("[none, wrong]", "none, width: 32"))
    pack(gpu_project, 1)
    if target == "cuda":  # the emulator looks for a cubin's source
        gpu_project.tune("check", "spec.yaml", "--emit", "source")
    gpu_project.finish(on_host(gpu_project, "spec.pyz"))
    gpu_project.tune("bundle", "import", "spec-results")
    assert list(gpu_project.results("confirm").status) == ["ok"]
    if target == "cpu":
        gpu_project.write(SPEC.replace("[none, wrong]", "wrong, width: 32"))
        pack(gpu_project, 1)
        assert "outputs are wrong" in gpu_project.finish(on_host(gpu_project, "spec.pyz"), 1)[1]
