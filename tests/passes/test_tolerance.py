import pytest

from fusetune.passes.pipeline import prepare
from fusetune.workloads.graph.outline import Source
from tests.support import onnx_models


@pytest.mark.parametrize(("in_a_row", "tolerance"), [(True, 1e-3), (False, 1e-4)])
def test_only_a_deep_model_gets_a_looser_default(tmp_path, in_a_row, tolerance):
    lines = [f"m{n} = MatMul(x{n * in_a_row}, w) x{n + 1} = Add(x{n}, m{n})" for n in range(101)]
    signature, file = "(float[1, 2] x0) => (float[1, 2] x101)", tmp_path / "deep.onnx"
    onnx_models.write(file, signature, "\n".join(lines), {"w": (2, 2)})
    assert prepare(Source(tmp_path, onnx=file), tmp_path)[0].tolerance == tolerance
