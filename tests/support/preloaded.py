"""What the tests' fork servers import once, where each of thousands of workers would otherwise."""

import importlib

for _name in (
    "fusetune.runners.build",
    "fusetune.passes.onnx_import",
    "fusetune.tuning.models.build",
    "fusetune.operators.gemm.cpu.kernel",
    "fusetune.operators.rows.cpu",
    "scipy.special",
    "tests.support.faulty",
):
    importlib.import_module(_name)
