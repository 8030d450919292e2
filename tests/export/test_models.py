"""An exported model: arrays at any address, the checks of its driver, and damage."""

import json
import random
import shutil
import tracemalloc

import numpy as np
import pytest

import fusetune as ft
from fusetune.export import tensors
from fusetune.export.kernel import Kernel
from fusetune.spec.plan import read_plan
from tests.export.test_kernel import write
from tests.support import onnx_models
from tests.support.commands import ROOT

ROWS = 512
BODY = """
rows = Gather(table, ids)  y = MatMul(rows, w)
wave = Sin(x)  one = Constant<value = int64 {1}>()  z = CumSum(wave, one)  t = Atan(x)
"""
SIGNATURE = (
    f"(int64[3] ids, float[{ROWS},64] x) => (float[3,8] y, float[{ROWS},64] z, float[{ROWS},64] t)"
)
RNG = np.random.default_rng(0)
TABLE, W, X = (RNG.standard_normal(shape, "f4") for shape in ((5, 16), (16, 8), (ROWS, 64)))
IDS = np.array([4, 0, 2])
EXPECTED = TABLE[IDS] @ W, np.sin(X).cumsum(1), np.arctan(X)


@pytest.fixture(scope="module")
def folder(fork_server, tmp_path_factory):
    here = tmp_path_factory.mktemp("model")
    onnx_models.write(here / "model.onnx", SIGNATURE, BODY, {"table": TABLE, "w": W})
    np.savez(here / "sample.npz", ids=IDS, x=X)
    (here / "spec.yaml").write_text(
        "workload: {op: graph, onnx: model.onnx, sample: sample.npz}\n"
        "target: {kind: cpu, threads: 1}"
    )
    (job,) = read_plan(here / "spec.yaml", fork_server=fork_server).jobs
    return write(fork_server, here / "out", job)


def shifted(array, offset):
    memory = np.empty(array.nbytes + 128, "u1")
    moved = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + offset)
    moved[...] = array
    return moved


def assert_right(outputs):
    for found, expected in zip(outputs, EXPECTED, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_arrays_at_any_address_pass_with_no_copy_and_by_the_fast_path(folder, monkeypatch):
    kernel = ft.load(folder)
    bound = kernel.bind(ids=IDS)
    monkeypatch.delattr(Kernel, "_call")
    for offset in (0, 8, 16):
        ids, x = shifted(IDS, offset), shifted(X, offset)
        out = tuple(shifted(0 * each, offset) for each in EXPECTED)
        tracemalloc.start()
        assert kernel(ids, x=x, out=out) is out
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < X.nbytes / 4
        for outputs in (out, kernel(x=x, ids=ids), bound(x)):
            assert_right(outputs)


def test_what_the_driver_refuses_is_copied_or_named(folder):
    kernel, (y, z, t) = ft.load(folder), (np.zeros_like(each) for each in EXPECTED)
    assert_right(kernel(IDS.repeat(2)[::2], np.asfortranarray(X)))
    for call, message in [
        (lambda: kernel(IDS + 1, X, out=(y, z, t)), "ids holds 5, and must be from -5 to 4"),
        (lambda: kernel(IDS - 6, X), "ids holds -6"),
        (lambda: kernel(IDS.astype("u8"), X), "ids must be int64"),
        (lambda: kernel(IDS, X, out=(y, z, z)), "out overlaps"),
        (lambda: kernel(IDS, t, out=(y, z, t)), "out overlaps x"),
        (lambda: kernel.bind(x=t)(IDS, out=(y, z, t)), "out overlaps x"),
        (lambda: kernel(IDS, X, out=(y, z, np.broadcast_to(t, t.shape))), "read-only"),
        (lambda: kernel(IDS, y=X), r"takes \(ids, x\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not (y.any() or z.any() or t.any())


@pytest.fixture
def copy(folder, tmp_path, monkeypatch):
    """A copy of the export, whose library must never be opened."""
    monkeypatch.delattr(tensors, "load_library")
    return shutil.copytree(folder, tmp_path / "out")


@pytest.mark.parametrize("name", ["manifest.json", "kernel.so", "weights.bin"])
def test_a_flipped_bit_is_refused_before_any_code_runs(copy, name):
    rng, whole = random.Random(name), (copy / name).read_bytes()
    damaged = [whole[:-2], whole + b"0"]
    first_digit = whole.find(b"3")  # a manifest's version, which may not turn into an older one
    places = [(rng.randrange(len(whole)), rng.randrange(8)) for _ in range(150)]
    for place, bit in [(first_digit, 0), (first_digit, 1), *places]:
        damaged.append(content := bytearray(whole))
        content[place] ^= 1 << bit
    for content in damaged:
        (copy / name).write_bytes(content)
        with pytest.raises(ValueError, match=r"damaged|export format"):
            ft.load(copy)


@pytest.mark.parametrize("name", ["kernel.so", "weights.bin"])
def test_a_file_from_another_export_is_refused(copy, name):
    shutil.copy(ROOT / "tests/samples/export-2-model" / name, copy)
    with pytest.raises(ValueError, match=f"{name} is missing or damaged"):
        ft.load(copy)


def test_a_manifest_may_be_laid_out_afresh(folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "out") / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert_right(ft.load(path.parent)(IDS, X))
