"""One export for several instruction sets."""

import pickle
import re
import shutil

import numpy as np
import pytest

import fusetune as ft
from fusetune.api.several_isas import parse_isas
from fusetune.devices import host
from fusetune.devices.target import EXTENSIONS, VECTOR_UNITS, CpuTarget
from fusetune.export.instruction_sets import InstructionSet, gpus_for
from fusetune.export.manifest import read_manifest
from fusetune.operators.gemm.cpu.space import CPU
from fusetune.runners.rpc.pool import why_unlike
from tests.export.test_extensions import target_of
from tests.export.test_kernel import write
from tests.export.test_ranged import SAMPLE, needs_avx2
from tests.support import onnx_models
from tests.support.jobs import job_for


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
def test_the_best_set_that_the_processor_has_is_loaded(tmp_path, monkeypatch):
    folder = shutil.copytree(SAMPLE, tmp_path / "out")
    for isa, chosen in [(None, "avx2"), ("avx512", "avx2"), ("sse4", "sse4")]:
        assert pickle.loads(pickle.dumps(ft.load(folder, isa=isa))).isa == chosen
    with pytest.raises(ValueError, match="holds only avx2 and sse4"):
        ft.load(folder, isa="neon")

    (folder / "kernel.so").unlink()  # only the chosen set's files are read
    monkeypatch.setitem(host.__cpu_features__, "AVX2", False)
    assert ft.load(folder).isa == "sse4"
    monkeypatch.setitem(host.__cpu_features__, "SSE42", False)
    with pytest.raises(ValueError, match="built for sse4, and this processor lacks SSE42"):
        ft.load(folder)


def test_a_set_that_this_processor_lacks_is_exported_with_a_warning(
    fork_server, tmp_path, monkeypatch
):
    job = job_for(CPU)
    monkeypatch.setattr(host, "missing_features", lambda isa: ["a feature"])
    with pytest.warns(UserWarning, match=f"not run again. .* can't run {job.setup.target.isa}"):
        write(fork_server, tmp_path, job)


@needs_avx2
@pytest.mark.slow
def test_a_model_keeps_its_winners_decisions_at_a_level_that_was_never_tuned(project):
    signature, weights = "(float[4,16] x) => (float[4,24] y)", {"w": np.ones((16, 24), "f4")}
    onnx_models.write(project.folder / "m.onnx", signature, "h = MatMul(x, w) y = Relu(h)", weights)
    project.write(
        "workload: {op: graph, onnx: m.onnx}\ntarget: {threads: 1, isa: avx2}\n"
        "search: {trials: 1, transfer: false}"
    )
    project.tune("run", "spec.yaml")
    text, _ = project.tune("export", "spec.yaml", "--out", "out", "--isa", "sse4,avx2")
    assert re.search(r"\(avx2\)\s+tuned to.*\(sse4\)\s+not timed", text, re.DOTALL)
    assert "runs on: x86-64 with AVX2: Intel Haswell" in text and "with SSE4.2" in text
    out = project.folder / "out"
    (tuned,), (predicted,) = (each.kernels for each in read_manifest(out).builds)
    assert tuned.config | {"kernels": None} == predicted.config | {"kernels": None}
    for isa in ("avx2", "sse4"):
        assert (ft.load(out, isa=isa)(np.ones((4, 16), "f4"))[0] == 16).all()
