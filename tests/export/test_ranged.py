"""Exports whose sizes vary."""

import pickle
import random

import numpy as np
import pytest

import fusetune as ft
from fusetune.devices import host
from fusetune.export import replay
from fusetune.export.kernel import Kernel
from fusetune.spec.plan import read_plan
from fusetune.tuning.export import export
from tests.export.test_choosing import winners
from tests.export.test_cuda import written
from tests.support import onnx_models
from tests.support.commands import ROOT
from tests.support.driver import calls
from tests.support.driver.framework import Array, read

needs_avx2 = pytest.mark.skipif(bool(host.missing_features("avx2")), reason="the sample needs it")
SAMPLE = ROOT / "tests/samples/export-3-ranged"
TABLE = np.arange(40, dtype="f4").reshape(5, 8)


def write_decoder(folder, target):
    """The spec of the sample: a cache that may be empty, and a mask as long as it will be."""
    signature = (
        "(int64[length] ids, float[past, 8] cache, float[total, 1] mask)"
        " => (float[total, 8] y, float[total, 8] present)"
    )
    body = "x = Gather(table, ids)  present = Concat<axis = 0>(cache, x)  y = Mul(present, mask)"
    onnx_models.write(folder / "decoder.onnx", signature, body, {"table": TABLE})
    np.savez(folder / "sample.npz", **case(2, 3)[0])
    sizes = "{length: {max: 6}, past: {min: 0, max: 9}, total: past + length}"
    workload = f"{{op: graph, onnx: decoder.onnx, sample: sample.npz, sizes: {sizes}}}"
    (folder / "spec.yaml").write_text(f"workload: {workload}\ntarget: {target}")
    return folder / "spec.yaml"


def case(length, past):
    rng = np.random.default_rng([length, past])
    ids, cache = rng.integers(5, size=length), rng.standard_normal((past, 8), "f4")
    mask, present = rng.standard_normal((past + length, 1), "f4"), np.vstack([cache, TABLE[ids]])
    return {"ids": ids, "cache": cache, "mask": mask}, (present * mask, present)


def assert_equal(found, expected):
    for each, right in zip(found, expected, strict=True):
        np.testing.assert_array_equal(each, right, strict=True)


@needs_avx2
@pytest.mark.parametrize("isa", ["avx2", "sse4"])
@pytest.mark.parametrize("is_fast", [True, False])
def test_every_size_in_range_runs(monkeypatch, isa, is_fast):
    kernel = ft.load(SAMPLE, isa=isa)
    if is_fast:
        monkeypatch.delattr(Kernel, "_call")
    for length, past in np.ndindex(6, 10):
        inputs, expected = case(length + 1, past)
        for each in inputs.values():
            each.flags.writeable = is_fast  # which only the general path takes
        assert_equal(kernel(**inputs), expected)
        kernel(*inputs.values(), out=(out := tuple(map(np.zeros_like, expected))))
        assert_equal(out, expected)


@needs_avx2
def test_sizes_are_shown_as_plain_data_and_a_bound_input_fixes_some():
    kernel, (inputs, expected) = ft.load(SAMPLE), case(2, 3)
    assert kernel.sizes == {"length": (1, 6), "past": (0, 9)}
    assert [e.shape for e in kernel.inputs] == [("length",), ("past", 8), ("length+past", 1)]
    cached = pickle.loads(pickle.dumps(kernel.bind(cache=inputs["cache"])))
    assert (cached.sizes, cached.outputs[0].shape) == ({"length": (1, 6)}, ("length+3", 8))
    assert_equal(cached(inputs["ids"], inputs["mask"]), expected)
    masked = kernel.bind(mask=inputs["mask"])
    assert_equal(masked(inputs["ids"], inputs["cache"]), expected)
    with pytest.raises(ValueError, match=r"mask is \(5, 1\), and its axis 0 must be length\+past"):
        masked(inputs["ids"][:1], inputs["cache"])
    assert_equal(kernel.bind(**inputs)(), expected)


@needs_avx2
def test_a_size_out_of_range_or_at_odds_is_named():
    kernel, (inputs, _) = ft.load(SAMPLE), case(2, 3)
    huge = np.broadcast_to(np.float32(0), (2**40, 8))  # for which no output may be allocated
    for change, message in [
        (case(7, 3)[0], r"ids is \(7,\), so length is 7, and must be from 1 to 6"),
        (case(0, 3)[0], "length is 0, and must be from 1 to 6"),
        ({"cache": huge}, r"cache is \(\d+, 8\), so past is \d+, and must be from 0 to 9"),
        (
            {"mask": inputs["mask"][1:]},
            r"must be length\+past, which is 5, since ids has length = 2 and cache has past = 3",
        ),
        ({"cache": TABLE.T}, r"got .*cache \(8, 5\).* takes .*cache \(past, 8\)"),
        ({"ids": np.array(1)}, r"got ids \(\)"),
        ({"out": (TABLE[:4], TABLE[:4])}, r"out is \(4, 8\), and y is \(5, 8\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernel(**inputs | change)
    with pytest.raises(ValueError, match=r"length\+past, which is from 1 to 15"):
        kernel.bind(mask=np.ones((16, 1), "f4"))


@pytest.mark.slow
def test_a_call_finds_the_entry_whose_range_it_is_in(fork_server, tmp_path):
    gemm = {"op": "gemm", "n": 5, "k": 4}
    entries = [gemm | {"m": {"max": 3}}, gemm | {"m": {"min": 3, "max": 5}, "epilogue": "relu"}]
    export(winners(entries), fork_server, tmp_path)
    a, b = (np.arange(-10, n - 10, dtype="f4") for n in (24, 20))
    a, b = a.reshape(6, 4), b.reshape(4, 5)
    kernel = ft.load(tmp_path).bind(b=b)
    for m in (1, 5, 2, 4) * 2:
        assert np.array_equal(kernel(a[:m]), np.maximum(a[:m] @ b, 0) if m > 3 else a[:m] @ b)
    for m, message in [(3, "2 kernels of this export"), (6, "from 1 to 3. Or: .* from 3 to 5")]:
        with pytest.raises(ValueError, match=message):
            kernel(a[:m])
    with pytest.raises(ValueError, match="out overlaps b"):
        kernel(a[:2], out=b[:2])


def graphs_and_memory_are_bounded():
    calls.start()
    kernel, rng, replay._MOST_SIZES = ft.load("."), random.Random(0), 3
    for past in range(6):  # a decoder's steps, which never repeat
        inputs, expected = case(1, past)
        assert_equal(kernel(**inputs), expected)
    assert calls.count("cuGraphInstantiateWithFlags") == 1
    for _ in range(30):
        inputs, expected = case(rng.choice([1, 6]), rng.choice([1, 4, 9]))
        assert_equal(map(read, kernel(*map(Array, inputs.values()))), expected)
    made = calls.count("cuGraphInstantiateWithFlags")
    assert made > 3 >= made - calls.count("cuGraphExecDestroy")


@pytest.mark.slow
def test_on_a_gpu(on_stand_in, fork_server, tmp_path):
    spec = write_decoder(tmp_path, "{kind: cuda, arch: sm_90}")
    (job,) = read_plan(spec, needs_device=False, fork_server=fork_server).jobs
    folder = written(fork_server, tmp_path / "out", job)
    assert on_stand_in(graphs_and_memory_are_bounded, folder=folder) is None
