"""onnxruntime as the baseline of a model or of one operator, on the CPU. Runs in a worker."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusetune.devices.cpu import as_array
from fusetune.devices.interface import Baseline, Buffer


def has_onnxruntime() -> bool:
    return all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))


def onnx_session(model: str | bytes, threads: int, optimised: bool = True) -> Any:
    """Open a file or a serialised model on the CPU, with all graph optimisations or with none."""
    import onnxruntime

    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.graph_optimization_level = (
        levels.ORT_ENABLE_ALL if optimised else levels.ORT_DISABLE_ALL
    )
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnxruntime_baseline(
    model: str | bytes, threads: int, inputs: Mapping[str, Buffer], outputs: Sequence[Buffer]
) -> Baseline:
    """Return a baseline that is bound to the buffers, so that a call copies nothing."""
    import onnxruntime

    session = onnx_session(model, threads)
    binding = session.io_binding()
    written = [*zip((each.name for each in session.get_outputs()), outputs, strict=True)]
    for bind, buffers in ((binding.bind_input, inputs.items()), (binding.bind_output, written)):
        for name, buffer in buffers:
            dtype, shape = np.dtype(buffer.argument.dtype).type, buffer.argument.shape
            bind(name, "cpu", 0, dtype, shape, buffer.address)
    passed_through = [  # onnxruntime doesn't write an output that is also an input
        (as_array(buffer), as_array(inputs[name])) for name, buffer in written if name in inputs
    ]

    def call() -> None:
        session.run_with_iobinding(binding)
        for output, source in passed_through:
            output[...] = source

    return Baseline({"library": "onnxruntime", "version": onnxruntime.__version__}, call)
