"""An export's C library, in real C programs."""

import ctypes
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusetune as ft
from fusetune.arrays import ITEM_BYTES
from fusetune.devices import host
from fusetune.devices.target import EXTENSIONS, VECTOR_UNITS
from fusetune.operators.gemm.cpu.space import CPU
from fusetune.results.record import Measurement
from fusetune.spaces.space import config_json
from fusetune.spec.plan import read_plan
from fusetune.tuning.export import export
from fusetune.tuning.standalone.names import library_name
from fusetune.tuning.standalone.objects import SOURCES
from tests.support import onnx_models, templates
from tests.support.commands import ROOT
from tests.support.jobs import job_for

ODD_NAME = 'x*/\n#error "%s??/\\'
LAYER = """
workload:
  - {name: up, op: gemm, m: {max: 40}, n: 48, k: 24, b_constant: true}
  - {name: down, op: gemm, m: 3, n: 5, k: 7, dtype: float16, out_dtype: float16}
target: {kind: cpu, threads: 2}
space: {method: packed}
"""
MODEL = "workload: {op: graph, onnx: model.onnx, sample: sample.npz}\n"
RNG = np.random.default_rng(0)
NET_INPUTS = {"ids": np.array([4, 0, 2]), ODD_NAME: RNG.standard_normal((3, 8), "f4")}
CHECKS = "threads warm_calls sleeping_and_forking one_processor descriptions bad_calls weights"


def winners(fork_server, folder, spec, **options):
    (folder / "spec.yaml").write_text(spec)
    jobs = read_plan(folder / "spec.yaml", fork_server=fork_server, **options).jobs
    return [(job, Measurement(config_json(job.space.default), time_ms=1.0)) for job in jobs]


def write_model(folder):
    signature = "(int64[3] ids, float[3,8] x) => (float[3,8] y)"
    body = "rows = Gather(table, ids)  product = MatMul(rows, w)  y = Add(product, x)"
    path = onnx_models.write(
        folder / "model.onnx", signature, body, {"table": (5, 16), "w": (16, 8)}
    )
    model = onnx.load(path)
    model.graph.input[1].name = model.graph.node[-1].input[1] = ODD_NAME
    onnx.save(model, path)
    np.savez(folder / "sample.npz", **NET_INPUTS)


def run(folder, *command, status=0, env=None):
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def build_main(folder):
    """With the line that main.c gives, and with no warning as strict C99."""
    line = re.search(r"//   (.* main\.c .*)", (folder / "main.c").read_text())[1]
    run(folder, "sh", "-c", f"{line} -std=c99 -pedantic -Wall -Wextra -Werror")


def through_main(folder, inputs, like, *words, before=(), env=None):
    """`inputs` and `like` have arrays by name. Gives the outputs, typed as those in `like`."""
    if not (folder / "main").exists():
        build_main(folder)
    for number, array in enumerate(inputs.values()):
        array.tofile(folder / f"{number}.raw")
    files = [f"{name}={number}.raw" for number, name in enumerate([*inputs, *like])]
    run(folder, *before, "./main", *words, *files, env=env)
    numbered = enumerate(like.values(), len(inputs))
    return [np.fromfile(folder / f"{n}.raw", a.dtype).reshape(a.shape) for n, a in numbered]


@pytest.fixture(scope="module")
def both(fork_server, tmp_path_factory):
    here = tmp_path_factory.mktemp("standalone")
    export(winners(fork_server, here, LAYER), fork_server, here / "layer")
    write_model(here)
    spec = f"{MODEL}target: {{kind: cpu, threads: 1}}"
    export(winners(fork_server, here, spec), fork_server, here / "net")
    source = Path(__file__).with_name("standalone.c")
    run(here, "cc", "-I.", "-c", source, "-o", "program.o")
    link = "cc", "program.o", "-Wl,--wrap=posix_memalign"
    run(here, *link, "layer/liblayer.a", "net/libnet.a", "-lm", "-lpthread", "-o", "static")
    shared = (f"-L{n} -l{n} -Wl,-rpath,{here / n}" for n in ("layer", "net"))
    run(here, *link, *" ".join(shared).split(), "-lpthread", "-o", "shared")
    return here


@pytest.mark.parametrize("check", CHECKS.split())
def test_two_exports_in_one_program(both, check):
    assert run(both, "./static", check) == ""


def test_the_shared_libraries_need_only_libc_and_show_only_their_own_names(both):
    run(both, "./shared", "threads")
    needed = re.findall(r"NEEDED.*\[(lib\w+)", run(both, "readelf", "-d", "layer/liblayer.so"))
    assert {*needed} <= {"libc", "libm", "libpthread", "libgcc_s"}
    declared = {*re.findall(r"\b(net_\w+)\(", (both / "net/net.h").read_text())}
    for flag, file in (("-D", "net/libnet.so"), ("-g", "net/libnet.a")):
        symbols = run(both, "nm", flag, file)
        assert {*re.findall(r"^\w+ \w (\w+)", symbols, re.MULTILINE)} == declared
        assert not re.search("tvm|TVM|Py", symbols)
    assert not [*both.rglob(".objects")]


def test_main_gives_what_python_does(both):
    (y,) = ft.load(both / "net")(**NET_INPUTS)
    assert np.array_equal(through_main(both / "net", NET_INPUTS, {"y": y})[0], y)
    layer = ft.load(both / "layer")
    for name, (m, n, k), dtype in (("up", (13, 48, 24), "f4"), ("down", (3, 5, 7), "f2")):
        a, b = (RNG.standard_normal(shape).astype(dtype) for shape in ((m, k), (k, n)))
        c, words = layer[name](a, b), [f"--kernel={name}", *[f"m={m}"] * (name == "up")]
        assert np.array_equal(
            through_main(both / "layer", {"a": a, "b": b}, {"c": c}, *words)[0], c
        )
    printed = run(both, "layer/main", "--kernel=down", "a=layer/0.raw", "b=layer/1.raw")
    assert printed.startswith(f"c [3, 5]: {c[0, 0]:g} {c[0, 1]:g}")
    assert "from 1 to 40" in run(both, "layer/main", "m=41", status=3)
    assert run(both, "net/main").startswith("y [3, 8]:")


def test_cpp_includes_the_headers_and_python_loads_one_beside_tvm(both):
    (both / "user.cc").write_text('#include "net/net.h"\nint main() { return net_find("") + 1; }')
    flags = "-pedantic", "-Wall", "-Wextra", "-Werror", "-include", "layer/layer.h"
    run(both, "g++", *flags, "user.cc", "net/libnet.a", "-lpthread", "-o", "user")
    run(both, "./user")
    (before,) = ft.load(both / "net")(**NET_INPUTS)
    library = ctypes.CDLL(str(both / "layer/liblayer.so"), ctypes.RTLD_GLOBAL)
    assert library.layer_find(b"down") == 1
    assert np.array_equal(ft.load(both / "net")(**NET_INPUTS)[0], before)


def test_the_documented_program(both):
    code = (ROOT / "docs/c.md").read_text().split("```c\n")[1].split("```")[0]
    (both / "example.c").write_text(code.replace("net", "layer").replace("NET_SIZE", "LAYER_SIZE0"))
    run(both, "cc", "-Ilayer", "example.c", "layer/liblayer.a", "-lm", "-lpthread", "-o", "example")
    assert run(both, "./example") == ""


def test_the_c_sources_know_every_type_and_instruction_set():
    header, processor = ((SOURCES / name).read_text() for name in ("library.h", "processor.c"))
    assert all(f"PREFIX_{dtype.upper()}" in header for dtype in ITEM_BYTES)
    assert all(f'"{name}"' in processor for name in (*VECTOR_UNITS, *EXTENSIONS))


def test_names():
    folders = {"a/gemm": "gemm", "my model-2": "my_model_2", "3d": "export3d", "模型": "export"}
    for folder, name in (folders | {"math": "exportmath"}).items():
        assert library_name(None, Path(folder)) == name
    for name in ("", "2x", "a-b", "a\n", "é", "pthread", "x" * 65):
        with pytest.raises(ValueError, match="The C library"):
            library_name(name, Path())


@pytest.mark.slow
def test_another_export_replaces_the_library_and_leaves_the_users_files(fork_server, tmp_path):
    job = job_for(CPU)
    rows = [(job, Measurement(config_json(job.space.default), time_ms=1.0))]

    def files():
        return sorted(each.name for each in tmp_path.iterdir() if each.suffix in (".h", ".a", ".c"))

    export(rows, fork_server, tmp_path, library="first")
    shutil.copy(tmp_path / "first.h", tmp_path / "copy.h")
    (tmp_path / "main.c").write_text("mine")
    with pytest.warns(UserWarning, match="main.c is not an export's"):
        export(rows, fork_server, tmp_path, library="second")
    assert files() == ["copy.h", "libsecond.a", "main.c", "second.h"]
    with pytest.warns(UserWarning, match=r"no C library. It would replace .*copy.h"):
        export(rows, fork_server, tmp_path, library="copy")
    assert (files(), (tmp_path / "main.c").read_text()) == (["copy.h", "main.c"], "mine")


@pytest.mark.slow
def test_a_template_updates_its_input_at_any_address(project):
    templates.write_spec(project)
    project.write(templates.SPEC.replace(", wrong", ""))
    project.tune("run", "spec.yaml")
    printed, _ = project.tune("export", "spec.yaml", "--out", "out", "--name", "axpy")
    run(project.folder, "sh", "-c", re.search("in C, with out/axpy.h: (.*)", printed)[1])
    x, y = RNG.standard_normal((2, 1001), "f4")
    like = dict(zip("ys", ft.load(project.folder / "out")(x, y.copy()), strict=True))
    found = through_main(project.folder / "out", {"x": x, "y": y}, like)
    assert all(map(np.array_equal, found, like.values()))


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or host.missing_features("avx2"), reason="needs qemu and AVX2"
)
def test_one_library_chooses_among_instruction_sets(fork_server, tmp_path):
    job = job_for(CPU)
    best, lesser = (
        [(each, Measurement(config_json(each.space.default), time_ms=1.0))]
        for each in (
            job_for(CPU, replace(job.setup.workload, b_constant=True), target=host_at(isa))
            for isa in ("avx2", "sse4")
        )
    )
    export(best, fork_server, tmp_path, {"sse4": lesser})
    a, b = (RNG.integers(-3, 4, each.shape).astype("f4") for each in job.setup.workload.inputs)
    for before in ((), ("qemu-x86_64", "-cpu", "Nehalem")):
        (c,) = through_main(tmp_path, {"a": a, "b": b}, {"c": a @ b}, before=before)
        assert np.array_equal(c, a @ b)
    refusal = run(tmp_path, "qemu-x86_64", "-cpu", "core2duo", "./main", status=6)
    assert "need sse4, which this processor lacks" in refusal


def host_at(isa):
    return replace(host.host_cpu(1), isa=isa, extensions=())
