"""An export of several operators, some of which take the same arrays."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import fusetune
from fusetune.devices import host
from fusetune.results.record import Measurement
from fusetune.spaces.space import config_json
from fusetune.spec.document import read_document
from fusetune.spec.plan import read_plan
from fusetune.tuning.export import export
from tests.support.commands import ROOT

GEMM = {"op": "gemm", "m": 3, "n": 5, "k": 4}
ENTRIES = [
    GEMM | {"name": "plain", "m": [3, 2]},
    GEMM | {"name": "same"},
    GEMM | {"epilogue": "relu"},
    GEMM | {"name": "biased", "epilogue": "bias", "b_constant": True},
    GEMM | {"dtype": "float16"},
    {"op": "elementwise", "fn": "exp", "n": 5},
]
RELU = "gemm m=3 n=5 k=4 float32->float32 relu"
A, B, BIAS = (np.arange(-6, n - 6, dtype="f4") for n in (12, 20, 5))
A, B = A.reshape(3, 4), B.reshape(4, 5)


def winners(entries):
    spec = read_document({"workload": entries, "target": {"kind": "cpu", "threads": 1}})
    return [
        (job, Measurement(config_json(job.space.default), time_ms=1.0))
        for job in read_plan(spec).jobs
    ]


@pytest.fixture(scope="module")
def layer(fork_server, tmp_path_factory):
    export(winners(ENTRIES), fork_server, folder := tmp_path_factory.mktemp("layer"))
    return fusetune.load(folder)


def test_a_name_or_a_workload_finds_its_kernel(layer):
    assert [*layer][:4] == ["plain", "same", RELU, "biased"]
    assert "same" in layer and "other" not in layer
    for kernel in (layer["plain"], layer["same"], pickle.loads(pickle.dumps(layer["same"]))):
        assert np.array_equal(kernel(A, B), A @ B)
    assert np.array_equal(layer["plain"].bind(b=B)(A[:2]), A[:2] @ B)
    assert np.array_equal(layer[RELU](A, B), np.maximum(A @ B, 0))
    assert [each.name for each in layer["biased"].bind(b=B).inputs] == ["a", "bias"]


def test_arrays_that_only_one_kernel_takes_need_no_name(layer):
    assert np.array_equal(layer(A[:2], B), A[:2] @ B)
    assert np.array_equal(layer(A.astype("f2"), b=B.astype("f2")), A @ B)
    for c in (layer(A, B, BIAS), layer(bias=BIAS, b=B, a=A), layer.bind(bias=BIAS)(A, B)):
        assert np.array_equal(c, A @ B + BIAS)
    np.testing.assert_allclose(layer(BIAS), np.exp(BIAS), rtol=1e-5)


def test_a_call_that_fits_several_kernels_or_none_is_refused(layer):
    ambiguous = rf"2 kernels .* kernel\['plain'\], kernel\['{RELU}'\]"
    for call, message in [
        (lambda: layer(A, B), ambiguous),
        (lambda: layer(np.asfortranarray(A), b=B, out=np.empty((3, 5), "f4")), ambiguous),
        (lambda: layer.bind(b=B)(A), ambiguous),
        (lambda: layer["biased"](A, B), r"takes \(a, b, bias\), not 2"),
        (lambda: layer(), r"takes \(a, b\) or \(a, b, bias\) or \(a\), not 0"),
        (lambda: layer(B, A), r"Wrong shape: got a \(4, 5\)"),
        (lambda: layer(A, B.astype("f2")), "Wrong type: got a float32, b float16"),
        (lambda: layer["plian"], "Did you mean 'plain'"),
        (lambda: layer[0], "no kernel 0"),
        (lambda: layer.bind(w=B), "Can't bind w"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_an_entrys_folder_never_replaces_the_users_files(fork_server, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/config.json").write_text("mine")
    (first, row), *others = winners(ENTRIES[1:3])
    with pytest.raises(ValueError, match=r"has a src/config\.json"):
        export([(replace(first, names=("src",)), row), *others], fork_server, tmp_path)


@pytest.mark.skipif(bool(host.missing_features("avx2")), reason="the sample is built for AVX2")
def test_format_3_still_runs():
    kernel = fusetune.load(ROOT / "tests/samples/export-3")
    assert np.array_equal(kernel["same"](A, B), A @ B)
    assert np.array_equal(kernel[RELU](A, B), np.maximum(A @ B, 0))
