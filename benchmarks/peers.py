"""onnxruntime and OpenVINO, each at its best settings."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Arrays = dict[str, Any]


def bound_call(session: Any, inputs: Arrays) -> Callable[[], Any]:
    """With its arrays bound, so that it allocates and copies none."""
    binding, outputs = session.io_binding(), session.run(None, inputs)
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for each, array in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_output(each.name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def call() -> Any:
        session.run_with_iobinding(binding)
        return outputs[0]

    return call


def openvino_request(model: Path, inputs: Arrays, threads: int, **more: str) -> Any:
    """At fixed sizes, for latency and in float32."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: [*array.shape] for name, array in inputs.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"INFERENCE_NUM_THREADS": str(threads), "ENABLE_HYPER_THREADING": "YES"}
    return core.compile_model(graph, "CPU", settings | more).create_infer_request()


def openvino_call(model: Path, inputs: Arrays, threads: int) -> Callable[[], Any]:
    request = openvino_request(model, inputs, threads)
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def openvino_bound_call(model: Path, a: Any, precision: str) -> Callable[[], Any]:
    """On one thread, with the model's one input bound. Its matmul must run in `precision`."""
    hint = "bf16" if precision == "bf16" else "f32"
    request = openvino_request(model, {"a": a}, 1, INFERENCE_PRECISION_HINT=hint)
    request.get_input_tensor().data.view(a.dtype)[...] = a
    layers = (
        each.get_rt_info() for each in request.get_compiled_model().get_runtime_model().get_ops()
    )
    used = [x["runtimePrecision"].astype(str) for x in layers if x["layerType"] == "FullyConnected"]
    assert used == [precision], f"OpenVINO multiplies in {used}"
    output = request.get_output_tensor().data

    def call() -> Any:
        request.infer(share_outputs=True)
        return output

    return call


def onnxruntime_call(model: Path, inputs: Arrays) -> Callable[[], Any]:
    """On one thread, with every optimisation."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return bound_call(onnxruntime.InferenceSession(model, options), inputs)
