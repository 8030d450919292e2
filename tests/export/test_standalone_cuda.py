"""A CUDA export's C library, on the stand-in driver. None of this is measured on a GPU."""

import os
import re
from ctypes import CDLL, POINTER, Structure, byref, c_int, c_int64, c_void_p, create_string_buffer

import numpy as np
import onnx
import pytest

from fusetune.operators.gemm.wgmma.space import WGMMA
from fusetune.tuning.export import export
from tests.export.test_cuda import GEMM, case, written
from tests.export.test_standalone import (
    MODEL,
    NET_INPUTS,
    ODD_NAME,
    run,
    through_main,
    winners,
    write_model,
)
from tests.support.driver import calls
from tests.support.driver.framework import Array, on, read
from tests.support.gpus import gpu_job


@pytest.fixture(scope="module")
def folder(fork_server, tmp_path_factory):
    """Its kernel has tensor maps, a persistent grid, a workspace and two launches."""
    job = gpu_job(WGMMA, GEMM, split_k=2, persistent=True, tile=[64, 64], stages=2)
    return written(fork_server, tmp_path_factory.mktemp("export") / "mm", job)


def test_main_needs_only_the_driver(folder, stand_in):
    driver = {**os.environ, **stand_in, "LD_LIBRARY_PATH": f"{stand_in['STAND_IN_FOLDER']}/driver"}
    a, b, c = case()
    assert np.array_equal(through_main(folder, {"a": a, "b": b}, {"c": c}, env=driver)[0], c)
    assert not re.search("cud|tvm", run(folder, "readelf", "-d", "libmm.so"))
    for setting, status, words in [
        ({"STAND_IN_CAPABILITY": "80"}, 6, "an sm_90 GPU, and this one is sm_80"),
        ({"STAND_IN_VERSION": "12040"}, 6, "supports CUDA 12.4"),
        ({"CUDA_VISIBLE_DEVICES": ""}, 6, "CUDA_ERROR_NO_DEVICE"),
        ({"STAND_IN_FAIL": "cuMemAlloc_v2 2 4"}, 7, "CUDA_ERROR_OUT_OF_MEMORY"),
        ({"STAND_IN_FAIL": "cuLaunchKernelEx 1 2"}, 8, "cuLaunchKernelEx gave"),
    ]:
        assert words in run(folder, "./main", status=status, env=driver | setting)


class Call(Structure):
    _fields_ = (
        *(("kernel", c_int), ("sizes", POINTER(c_int64))),
        *(("inputs", POINTER(c_void_p)), ("outputs", POINTER(c_void_p)), ("stream", c_void_p)),
    )


class Library:
    def __init__(self):
        self._library, self._context = CDLL("./libmm.so"), c_void_p()
        assert not self._library.mm_create(None, byref(self._context), None)
        calls.cu("CtxGetCurrent", byref(context := c_void_p()))
        assert not context  # as it was found
        calls.start()

    def __call__(self, stream, a, b, c, offset=0):
        inputs = (c_void_p * 2)(a.address.value + offset, b.address)
        call = Call(0, None, inputs, (c_void_p * 1)(c.address), stream)
        self._library.mm_run(self._context, byref(call), error := create_string_buffer(512))
        return error.value.decode()

    def free(self):
        self._library.mm_free(self._context)


def counts(*more):
    return [calls.count(name) for name in ("synchronisations", "cuMemFree_v2", *more)]


def a_warm_call_neither_waits_nor_allocates():
    multiply, (a, b, c) = Library(), case()
    with on(stream := calls.new_stream()):
        arrays, before = (Array(a), Array(b), Array(0 * c)), counts()
        assert not multiply(stream, *arrays)
        assert counts() == before
        before = counts("cuMemAlloc_v2", "cuFuncSetAttribute")
        assert not multiply(stream, *arrays)
        assert counts("cuMemAlloc_v2", "cuFuncSetAttribute") == before
        assert np.array_equal(read(arrays[2]), c)
    assert multiply(stream, *arrays, offset=2) == "a must be aligned to 16 bytes."
    multiply.free()
    assert calls.count("cuMemFree_v2") == calls.count("cuMemAlloc_v2") - len(arrays)


def streams_share_a_workspace_only_in_turn():
    multiply, (a, b, c) = Library(), case()
    a, b, outs = Array(a), Array(b), [Array(0 * c) for _ in range(18)]
    before = calls.count("cuMemAlloc_v2")
    calls.cu("CtxSynchronize")
    for out in outs:
        last = calls.new_stream()
        assert not multiply(last, a, b, out)
    assert calls.count("cuMemAlloc_v2") - before == 16
    with on(last):  # which waits for the stream whose memory it took, and for no other
        assert [np.array_equal(read(outs[n]), c) for n in (17, 15, 0)] == [True, True, False]


def even_the_first_call_can_be_captured():
    multiply, (a, b, c) = Library(), case()
    with on(stream := calls.new_stream()):
        arrays = Array(0 * a), Array(b), Array(0 * c)
        assert not multiply(calls.capture(stream), *arrays)
        graph, before = calls.end_capture(stream), calls.count("cuMemAlloc_v2")
        assert not multiply(stream, *arrays)
        assert calls.count("cuMemAlloc_v2") == before + 1  # the graph keeps its own memory
        arrays[0].set(a)
        calls.cu("GraphLaunch", graph, stream)
        assert np.array_equal(read(arrays[2]), c)


@pytest.mark.parametrize(
    "program",
    [
        a_warm_call_neither_waits_nor_allocates,
        streams_share_a_workspace_only_in_turn,
        even_the_first_call_can_be_captured,
    ],
    ids=lambda program: program.__name__,
)
def test_in_a_gpu_program(on_stand_in, folder, program):
    assert on_stand_in(program, folder=folder) is None  # it holds the assertions


@pytest.mark.slow
def test_a_model(fork_server, tmp_path, stand_in):
    write_model(tmp_path)
    rows = winners(fork_server, tmp_path, f"{MODEL}target: cuda", needs_device=False, arch="sm_90")
    with pytest.warns(UserWarning, match="was not run again"):
        export(rows, fork_server, tmp_path / "net")
    table, w = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "model.onnx").graph.initializer)
    y = table[NET_INPUTS["ids"]] @ w + NET_INPUTS[ODD_NAME]
    (found,) = through_main(tmp_path / "net", NET_INPUTS, {"y": y}, env=os.environ | stand_in)
    np.testing.assert_allclose(found, y, atol=1e-5)
