import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import tvm_ffi

import fusetune
from fusetune.arrays import mismatch, numpy_dtype
from fusetune.devices import host
from fusetune.export.manifest import read_manifest
from fusetune.operators.gemm import reference
from fusetune.operators.gemm.cpu.space import CPU
from fusetune.operators.gemm.workload import Gemm
from fusetune.results.record import Measurement
from fusetune.spaces.space import config_json
from fusetune.tuning.export import export
from tests.support.commands import ROOT
from tests.support.jobs import job_for

PLAIN = Gemm(40, 48, 2048)


def write(fork_server, folder, *jobs):
    winners = [(job, Measurement(config_json(job.space.default), time_ms=1.0)) for job in jobs]
    export(winners, fork_server, folder)
    return folder


@pytest.fixture(scope="module")
def plain(fork_server, tmp_path_factory):
    return write(fork_server, tmp_path_factory.mktemp("export"), job_for(CPU, PLAIN))


def case(gemm):
    inputs = reference.random_inputs(gemm, 7)
    typed = [
        array.view(numpy_dtype(each.dtype)) for array, each in zip(inputs, gemm.inputs, strict=True)
    ]
    return *typed, reference.compute(gemm, inputs, "float64")


def test_any_layout_of_the_right_shape_and_type_works(plain):
    kernel, (a, b, expected) = fusetune.load(plain), case(PLAIN)
    frozen = a.copy()
    frozen.flags.writeable = False
    odd = np.ndarray(a.shape, a.dtype, bytearray(a.nbytes + 1), 1)
    odd[...] = a
    for given in (a, np.asfortranarray(a), frozen, odd, tvm_ffi.from_dlpack(a)):
        np.testing.assert_allclose(kernel(given, b=b), expected, atol=1e-4)
    for out in (np.empty((40, 48), np.float32), np.empty((40, 96), np.float32)[:, ::2]):
        assert kernel(a, b, out=out) is out
        np.testing.assert_allclose(out, expected, atol=1e-4)


def test_contiguous_arrays_are_not_copied(plain):
    kernel, (a, b, _) = fusetune.load(plain), case(PLAIN)
    shifted = np.empty(a.size + 1, np.float32)[1:].reshape(a.shape)
    shifted[...] = a
    tracemalloc.start()
    kernel(shifted, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes / 4


def test_wrong_arguments_are_refused_with_a_message(plain):
    kernel, (a, b, _) = fusetune.load(plain), case(PLAIN)
    for call, message in [
        (lambda: kernel(b, a), r"got a \(2048, 48\).*takes a \(40, 2048\)"),
        (lambda: kernel(a.astype(float), b), "a must be float32, and it is float64"),
        (lambda: kernel(a.astype(">f4"), b), "a must be float32"),
        (lambda: kernel(a), r"takes \(a, b\)"),
        (lambda: kernel(a, b, b), r"takes \(a, b\)"),
        (lambda: kernel(a, a=a), r"takes \(a, b\)"),
        (lambda: kernel(a.tolist(), b), "not list"),
        (lambda: kernel(a, b, out=a), "out is"),
        (lambda: kernel(a, b, out=b[:40]), "out overlaps b"),
        (lambda: kernel.bind(w=b), "Can't bind w"),
        (lambda: kernel.bind(b=a), "Wrong shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_several_shapes_bfloat16_and_bound_constants(fork_server, tmp_path):
    settings = {"dtype": "bfloat16", "out_dtype": "bfloat16", "b_constant": True}
    gemms = [Gemm(m, 100, 96, epilogue=("bias", "silu"), **settings) for m in (1, 50)]
    kernel = fusetune.load(write(fork_server, tmp_path, *(job_for(CPU, gemm) for gemm in gemms)))
    for gemm in gemms:
        a, b, bias, expected = case(gemm)
        for c in (
            kernel(a, b, bias),
            kernel.bind(b=b)(a, bias),
            kernel.bind(b=b).bind(bias=bias)(a),
        ):
            assert mismatch(c, expected, *reference.tolerance(gemm, False)) is None


def test_exporting_again_replaces_the_export_and_nothing_else(fork_server, plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "out")
    (folder / "notes.txt").write_text("mine")
    old = fusetune.load(folder)
    new = fusetune.load(write(fork_server, folder, job_for(CPU, Gemm(3, 4, 5))))
    for kernel, gemm in ((old, PLAIN), (new, Gemm(3, 4, 5))):
        a, b, expected = case(gemm)
        np.testing.assert_allclose(kernel(a, b), expected, atol=1e-4)
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_winner_that_fails_its_check_is_not_exported(fork_server, tmp_path):
    with pytest.raises(fusetune.errors.FusetuneError, match="now fails"):
        write(fork_server, tmp_path, job_for(fault="corner"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"machine": "riscv64"}, "built for an riscv64 processor"),
        ({"arch": "neon" if host.machine() == "x86_64" else "avx2"}, "this processor lacks"),
        ({"tvm_version": "9.1.0"}, "built with apache-tvm 9.1.0, and this machine's 0"),
        ({"ffi_version": "0.0.9"}, "built with apache-tvm-ffi 0.0.9"),
        ({"kernels": []}, "damaged"),
    ],
)
def test_an_export_for_another_machine_is_refused(plain, tmp_path, change, message):
    replace(read_manifest(plain), **change).write(tmp_path)
    with pytest.raises(ValueError, match=message):
        fusetune.load(tmp_path)


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "manifest.json").write_text('{"fusetune_export": 99}')
    with pytest.raises(ValueError, match="export format 99"):
        fusetune.load(tmp_path)


def test_a_damaged_or_missing_export_is_refused(plain, tmp_path):
    library = shutil.copytree(plain, tmp_path / "out") / "kernel.so"
    library.write_bytes(library.read_bytes()[:5000])
    with pytest.raises(ValueError, match="missing or damaged"):
        fusetune.load(library.parent)
    with pytest.raises(ValueError, match="tune export"):
        fusetune.load(tmp_path)


@pytest.mark.skipif(bool(host.missing_features("avx2")), reason="the sample is built for AVX2")
def test_format_1_still_runs():
    a, b, bias, expected = case(Gemm(5, 12, 8, epilogue=("bias", "relu")))
    kernel = fusetune.load(ROOT / "tests/samples/export-1")
    np.testing.assert_allclose(kernel.bind(b=b)(a, bias), expected, atol=1e-5)


@pytest.mark.skipif(bool(host.missing_features("avx2")), reason="the sample is built for AVX2")
def test_format_2_still_runs_a_model():
    table = np.linspace(-1, 1, 40).reshape(5, 8)
    expected = table[[1, 4, 3]] @ np.linspace(1, -1, 32).reshape(8, 4)
    y, z = fusetune.load(ROOT / "tests/samples/export-2-model")(ids=np.array([1, 4, 3]))
    np.testing.assert_allclose(y, expected, atol=1e-5)
    np.testing.assert_allclose(z, np.exp(y) / np.exp(y).sum(axis=1, keepdims=True), atol=1e-6)


@pytest.mark.skipif(bool(host.missing_features("avx2")), reason="the sample is built for AVX2")
def test_format_2_still_runs_with_an_updated_input_and_a_second_output():
    kernel = fusetune.load(ROOT / "tests/samples/export-2")
    x, y, signs = np.linspace(-1, 1, 1001, dtype="f4"), np.ones(1001, "f4"), np.zeros(1001, "i1")
    assert [*map(id, kernel.bind(x=x)(y, out=signs))] == [id(y), id(signs)]
    np.testing.assert_allclose(y, 1 + 3 * x, atol=1e-6)
    assert np.array_equal(signs, x > 0)
    for misuse, message in [
        (lambda: kernel(y, y), "y overlaps x"),
        (lambda: kernel.bind(y=y), "the kernel updates it"),
        (lambda: kernel(x, y, out=(y, signs)), "out takes"),
    ]:
        with pytest.raises(ValueError, match=message):
            misuse()
