"""One export for several instruction sets."""

import pickle
import re

import numpy as np
import pytest

import fusetune as ft
from fusetune.api.several_isas import parse_isas
from fusetune.devices import host
from fusetune.devices.target import EXTENSIONS, VECTOR_UNITS, CpuTarget
from fusetune.export.instruction_sets import InstructionSet, gpus_for
from fusetune.export.manifest import read_manifest
from fusetune.runners.rpc.pool import why_unlike
from tests.export.test_extensions import target_of
from tests.support import onnx_models

needs_avx2 = pytest.mark.skipif(bool(host.missing_features("avx2")), reason="needs AVX2")


def test_sets_are_read_best_first_and_mistakes_are_named():
    found = parse_isas("avx2, avx512,avx512+avx512_vnni,avx2", "--isa")
    assert [*map(str, found)] == ["avx512+avx512_vnni", "avx512", "avx2"]
    for text, message in [
        ("avx521", "--isa has no level 'avx521'. Use one of: avx512"),
        ("avx2+avx512_vnni", "avx2 has no extension 'avx512_vnni'"),
        ("avx2,", "no level ''"),
        ([], "names no instruction set"),
    ]:
        with pytest.raises(ValueError, match=message):
            parse_isas(text, "--isa")


def test_every_set_is_told_in_plain_words():
    sets = [*map(InstructionSet, VECTOR_UNITS)]
    sets += [InstructionSet(each.isa, (name,)) for name, each in EXTENSIONS.items()]
    assert len({each.processors.partition(": ")[2] for each in sets}) == len(sets)
    assert "sm_89" in gpus_for("sm_80") and "sm_80" not in gpus_for("sm_86")
    assert "sm_103" in gpus_for("sm_100") and "sm_103" not in gpus_for("sm_100a")


@needs_avx2
def test_a_spec_may_ask_for_a_lower_level(tmp_path):
    lower = target_of(tmp_path, "isa: sse4")
    assert lower.name.endswith(" sse4 threads=1") and lower.extensions == ()
    assert not why_unlike(host.host_cpu(1), lower)
    assert why_unlike(CpuTarget("Xeon", "sse4", 1), CpuTarget("Xeon", "avx2", 1))
    with pytest.raises(ValueError, match=r"spec.yaml:2: isa is neon, which .* lacks"):
        target_of(tmp_path, "isa: neon")


@needs_avx2
def test_the_best_set_that_the_processor_has_is_loaded(project, monkeypatch):
    project.write(
        "workload: {op: gemm, m: 8, n: 40, k: 32}\ntarget: {threads: 1, isa: avx2}\n"
        "search: {trials: 1, transfer: false}"
    )
    project.tune("run", "spec.yaml")
    out, _ = project.tune("export", "spec.yaml", "--out", "out", "--isa", "sse4,avx2")
    assert re.search(r"\(avx2\)\s+tuned to.*\(sse4\)\s+not timed", out, re.DOTALL)
    assert "runs on: x86-64 with AVX2: Intel Haswell" in out and "with SSE4.2" in out
    folder, a, b = project.folder / "out", np.ones((8, 32), "f4"), np.ones((32, 40), "f4")
    assert "ymm" in (folder / "kernel.s").read_text()
    assert "ymm" not in (folder / "sse4/kernel.s").read_text()
    for isa, chosen in [(None, "avx2"), ("avx512", "avx2"), ("sse4", "sse4")]:
        kernel = pickle.loads(pickle.dumps(ft.load(folder, isa=isa)))
        assert kernel.isa == chosen and (kernel(a, b) == 32).all()
    with pytest.raises(ValueError, match="holds only avx2 and sse4"):
        ft.load(folder, isa="neon")

    (folder / "kernel.so").unlink()  # only the chosen set's files are read
    monkeypatch.setitem(host.__cpu_features__, "AVX2", False)
    assert ft.load(folder).isa == "sse4"
    monkeypatch.setitem(host.__cpu_features__, "SSE42", False)
    with pytest.raises(ValueError, match="built for sse4, and this processor lacks SSE42"):
        ft.load(folder)


@needs_avx2
@pytest.mark.slow
def test_a_model_keeps_its_winners_decisions_and_a_later_export_leaves_nothing_behind(tmp_path):
    body, weights = "h = MatMul(x, w)  y = Relu(h)", {"w": np.ones((16, 24), "f4")}
    model = onnx_models.write(
        tmp_path / "m.onnx", "(float[4,16] x) => (float[4,24] y)", body, weights
    )
    spec = {
        "workload": {"op": "graph", "onnx": str(model)},
        "target": {"threads": 1, "isa": "avx2"},
        "search": {"trials": 1, "transfer": False},
        "results": str(tmp_path / "results"),
    }
    run, out = ft.run(spec), tmp_path / "out"
    run.export(out, isa=["avx2", "sse4"])
    (tuned,), (predicted,) = (each.kernels for each in read_manifest(out).builds)
    assert predicted.predicted and not tuned.predicted
    assert tuned.config | {"kernels": None} == predicted.config | {"kernels": None}
    for isa in ("avx2", "sse4"):
        assert (ft.load(out, isa=isa)(np.ones((4, 16), "f4"))[0] == 16).all()
    run.export(out)
    assert not (out / "sse4").exists()
