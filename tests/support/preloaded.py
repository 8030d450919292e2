"""What the tests' fork servers import once, where each of thousands of workers would otherwise."""

import importlib

from tests.support.compiled import compile_once

for _name in (
    "fusetune.runners.build",
    "fusetune.passes.onnx_import",
    "fusetune.tuning.models.build",
    "fusetune.operators.gemm.cpu.kernel",
    "fusetune.operators.rows.cpu",
    "fusetune.operators.attention.cpu.kernel",
    "fusetune.operators.conv.cpu.kernel",
    "tvm.relax.script",
    "onnxruntime",
    "scipy.special",
    "pytest",  # with the next, for the workers that call a test module's functions
    "tests.support.commands",
    "tests.support.faulty",
):
    importlib.import_module(_name)
compile_once()
