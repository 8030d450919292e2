"""An ONNX model is checked by something other than TVM, in its outputs' types and shapes too."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from tvm.relax import op as R

from fusetune.errors import InputError
from fusetune.passes import onnx_conversion
from fusetune.passes.pipeline import prepare
from fusetune.spec.plan import read_plan
from fusetune.workloads.graph.outline import Source
from tests.support import edges, onnx_models
from tests.support.graphs import Sketch, failures

SPEC = "workload: {op: graph, onnx: model.onnx}\ntarget: {kind: cpu, threads: 1}"


def test_awkward_outputs_operators_and_names(tmp_path, fork_server):
    body = """
    relu = Relu(x)  shape = Shape(x)  kept, mask = Dropout(x)
    normed, mean, inverse = LayerNormalization(x, scale)
    depth = Constant<value = int64 {4}>()  values = Constant<value = float[2] {0.25, 3}>()
    hot = OneHot(ids, depth, values)
    pads = Constant<value = int64[4] {1, 0, 0, 2}>()  twice = Constant<value = int64[2] {2, 1}>()
    low = Constant<value = float {0.1}>()
    clipped = Clip(x, low)  padded = Pad(clipped, pads)  tiled = Tile(padded, twice)
    """
    outputs = "relu, shape, mask, normed, mean, inverse, hot, tiled"
    signature = f"(float[8, 6] x, int64[3] ids) => ({outputs})"
    model = onnx.load(onnx_models.write(tmp_path / "model.onnx", signature, body, {"scale": (6,)}))
    model.graph.node[0].output[0] = model.graph.output[0].name = 'a\x01\x7f"??/\\\né'
    model.opset_import[0].version = onnx.defs.onnx_opset_version()
    model.ir_version = onnx.IR_VERSION
    onnx.save(model, tmp_path / "model.onnx")
    inputs = {"x": edges.ordinary((8, 6))["x"] - 0.7, "ids": np.array([0, 3, -2])}
    kernel = edges.exported(tmp_path, fork_server, inputs)
    expected = ReferenceEvaluator(model).run(None, inputs)
    for ours, theirs in zip(kernel(**inputs), expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-6)


def test_resize_keeps_the_scale_that_was_given(tmp_path, fork_server):
    body = """scales = Constant<value = float[4] {1, 1, 0.6, 0.6}>()
    linear = Resize<mode = "linear">(x, , scales)  nearest = Resize(x, , scales)
    smooth = Resize<mode = "cubic", antialias = 1>(x, , scales)"""
    signature = "(float[1, 1, 2, 4] x) => (linear, nearest, smooth)"
    onnx_models.write(tmp_path / "model.onnx", signature, body, opset=19)
    x = np.arange(1, 9, dtype="float32").reshape(1, 1, 2, 4)
    linear, *_ = edges.exported(tmp_path, fork_server)(x)
    assert linear.ravel() == pytest.approx([8 / 3, 13 / 3])


def test_what_onnxruntime_cannot_run_is_checked_by_the_onnx_reference(tmp_path, fork_server):
    signature = "(bfloat16[2, 2000] x) => (bfloat16[2, 1] y)"
    body = "a = Abs(x)  y = ReduceMean<axes = [1]>(a)"
    onnx_models.write(tmp_path / "model.onnx", signature, body)
    with pytest.warns(UserWarning, match="checked against onnx.reference, and has no baseline"):
        kernel = edges.exported(tmp_path, fork_server)
    assert kernel(np.full((2, 2000), -3, ml_dtypes.bfloat16))[0].tolist() == [[3], [3]]


@pytest.mark.slow
def test_a_model_that_nothing_else_can_run_is_refused(project):
    signature = "(float[2, 3] x) => (float[2, 3] y)"
    onnx_models.write(project.folder / "model.onnx", signature, "y = vendor.Relu(x)")
    project.write(SPEC)
    assert "nor can onnx.reference" in project.tune("run", "spec.yaml", status=2)[1]


def test_an_output_of_another_shape_is_refused(tmp_path, monkeypatch):
    body = "y = ConvTranspose<strides = [3, 2], output_shape = [10, 8]>(x, w)"
    signature = "(float[1, 1, 3, 3] x) => (y)"
    path = onnx_models.write(tmp_path / "given.onnx", signature, body, {"w": (1, 2, 3, 3)})
    assert prepare(Source(tmp_path, onnx=path), tmp_path)[0].outputs[0].shape == (1, 2, 10, 8)
    monkeypatch.delitem(onnx_conversion._OURS, "ConvTranspose")  # TVM's ignores output_shape
    with pytest.raises(InputError, match=r"ConvTranspose node.*\[1,2,9,7\], and onnxruntime gives"):
        prepare(Source(tmp_path, onnx=path), tmp_path)


def test_an_operator_that_tvm_misreads_is_named(project):
    body = """by = Constant<value = uint32[4] {1, 32, 33, 40}>()  a = Abs(x)  b = Ceil(a)
    whole = Cast<to = 12>(b)  shifted = BitShift<direction = "LEFT">(whole, by)
    y = Cast<to = 1>(shifted)"""
    onnx_models.write(project.folder / "model.onnx", "(float[4] x) => (float[4] y)", body)
    project.write(SPEC)
    _, err = project.tune("run", "spec.yaml", "--trials", "1", status=2)
    assert "disagree on the BitShift node that gives 'shifted'" in err


def test_default_kernels_and_folded_weights_sum_float16_in_float32(tmp_path, fork_server):
    s = Sketch(dtype="float16")
    x, w = (s.abs(each) for each in (s.input("x", 1, 2048, 2, 2), s.weight("w", 3, 2048, 1, 1)))
    outputs = [
        s.apply(
            lambda x, w, dtype=dtype: R.nn.conv2d(x, w, out_dtype=dtype),
            lambda x, w: np.einsum("nchw,ocij->nohw", x, w),
            *(x, w),
        )
        for dtype in (None, "float16")
    ]
    job = s.gives(*outputs, s.sum(w, 1, True)).job(
        tmp_path, fork_server, workload="tolerance: 2e-3"
    )
    assert not failures(job, fork_server, [job.space.default])


def test_a_relax_output_that_is_no_tensor_is_refused(tmp_path, fork_server):
    s = Sketch()
    x = s.input("x", 2, 3)
    spec = s.gives(s.relu(x), type(x)(x.expr.ty.shape, np.array([2, 3]))).write(tmp_path)
    with pytest.raises(InputError, match="each must be a tensor"):
        read_plan(spec, fork_server=fork_server)


def test_a_dropout_that_may_be_training_is_refused(project):
    signature = "(float[4] x, float rate, bool training) => (y)"
    onnx_models.write(project.folder / "model.onnx", signature, "y = Dropout(x, rate, training)")
    project.write(SPEC)
    assert "training_mode may be true" in project.tune("check", "spec.yaml", status=2)[1]


@pytest.mark.slow
def test_scans_scatters_recurrences_and_operators_that_onnx_defines(tmp_path, fork_server):
    body = """
    one = Constant<value = int64 {1}>()  two = Constant<value = int64[1] {2}>()
    sums = CumSum<reverse = 1, exclusive = 1>(x, one)  best, places = TopK<axis = 1>(x, two)
    rows = Constant<value = int64[1, 1] {1}>()  first = Constant<value = int64[1] {0}>()
    row = Gather(x, first)  scattered = ScatterND<reduction = "add">(x, rows, row)
    steps, last, cell = LSTM<hidden_size = 2>(x, w, r)
    attended = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(x, x, x)
    unit = LpNormalization(x)  grouped = GroupNormalization<num_groups = 1>(x, scale, scale)
    repeats = Constant<value = int64[3] {7, 4, 2}>()  tiled = Tile(x, repeats)
    above = Greater(x, sums)  below = Less(x, unit)  same = Equal(above, below)
    """
    outputs = "same, sums, best, places, scattered, steps, cell, attended, unit, grouped, tiled"
    weights = {"w": (1, 8, 4), "r": (1, 8, 2), "scale": (3,)}
    signature = f"(float[2, 3, 4] x) => ({outputs})"
    path = onnx_models.write(tmp_path / "model.onnx", signature, body, weights, opset=23)
    x = edges.ordinary((2, 3, 4))["x"]
    expected = ReferenceEvaluator(onnx.load(path)).run(None, {"x": x})
    for ours, theirs in zip(edges.exported(tmp_path, fork_server)(x), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-3, 1e-5)


def test_a_window_that_runtimes_disagree_on_is_refused(tmp_path):
    body = 'y = AveragePool<kernel_shape = [2], dilations = [2], auto_pad = "SAME_LOWER">(x)'
    path = onnx_models.write(tmp_path / "given.onnx", "(float[1, 1, 6] x) => (y)", body, opset=19)
    with pytest.raises(InputError, match=r"AveragePool node.*pad a dilated window"):
        prepare(Source(tmp_path, onnx=path), tmp_path)


def test_the_samples_own_nan_may_reach_an_output(tmp_path, fork_server):
    onnx_models.write(tmp_path / "model.onnx", "(float[3] x) => (y)", "y = Cast<to = 10>(x)")
    x = np.array([1, np.nan, 2], "float32")
    np.testing.assert_array_equal(edges.exported(tmp_path, fork_server, {"x": x})(x)[0], x)
