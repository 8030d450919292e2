"""cuBLASLt as the baseline of a GEMM on an NVIDIA GPU. Runs in a worker."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from fusetune.arrays import round_up
from fusetune.devices.cuda.device import Gpu
from fusetune.devices.cuda.launcher import Module
from fusetune.devices.cuda.streams import Stream
from fusetune.devices.cuda.timing import Binder, Queue
from fusetune.devices.interface import Baseline, Buffer
from fusetune.devices.target import CudaTarget
from fusetune.errors import CandidateError, Status
from fusetune.operators.gemm import cublas
from fusetune.operators.gemm.gpu.source import epilogue_program
from fusetune.operators.gemm.workload import Gemm

# int8 reaches the tensor cores only with B alone transposed and rows of whole words. It is fastest
# with rows that are multiples of this.
_INT8_ROW = 16


def cublas_baseline(
    gemm: Gemm, target: CudaTarget, device: Gpu, buffers: Mapping[str, Buffer]
) -> Baseline | None:
    """Return a baseline with a call for each algorithm that cuBLASLt proposes, or None without it.

    An int8 GEMM is first adapted to the layout that is fastest. Epilogue steps that cuBLASLt can't
    fuse run in a second kernel.
    """
    if not (library := cublas.find_cublas(target.cuda_major)):
        return None
    description = {"library": "cuBLASLt", "version": cublas.version(library)}
    adapted = gemm
    if gemm.dtype == "int8":
        n, k = round_up(gemm.n, _INT8_ROW), round_up(gemm.k, _INT8_ROW)
        adapted = replace(gemm, n=n, k=k, a_transposed=False, b_transposed=True)
    own = _adapted_buffers(gemm, adapted, device, buffers)
    if adapted != gemm:
        description["layout"] = "TN with padded rows, prepared untimed"

    for fused in dict.fromkeys((cublas.fusable_steps(gemm), 0)):
        matmul = cublas.Matmul(library, replace(adapted, epilogue=gemm.epilogue[:fused]))
        if algorithms := matmul.algorithms(_addresses(own)):
            break
    else:
        message = f"cuBLASLt has no algorithm for {gemm.dtype} on {target.arch} at this shape"
        raise CandidateError(Status.RUN_ERROR, message)
    description["algorithm"] = f"best of {len(algorithms)}"
    finish: Binder | None = None
    if rest := gemm.epilogue[fused:]:
        program = epilogue_program(replace(adapted, epilogue=rest))
        finish = device.program_binder(Module.compile(program.source, target), program)
    if gemm.epilogue:
        ways = ["fused"] if fused else []
        if rest:
            ways.append("in a second kernel")
        description["epilogue"] = ", and partly ".join(ways)

    def bind(algorithm: cublas.Algorithm, arrays: Mapping[str, Buffer]) -> Queue:
        addresses, finishing = _addresses(arrays), finish(arrays) if finish else None

        def queue(stream: Stream) -> None:
            matmul.queue(algorithm, addresses, stream)
            if finishing:
                finishing(stream)

        return queue

    def unpad() -> None:
        if own["c"] is not buffers["c"]:
            device.write(buffers["c"], device.read(own["c"])[..., : gemm.n])

    calls = [device.work(partial(bind, each), own, unpad) for each in algorithms]
    return Baseline(description, *calls)


def _addresses(buffers: Mapping[str, Buffer]) -> dict[str, int]:
    return {name: buffer.address for name, buffer in buffers.items()}


def _adapted_buffers(
    gemm: Gemm, adapted: Gemm, device: Gpu, buffers: Mapping[str, Buffer]
) -> dict[str, Buffer]:
    """Return the buffers for `adapted`, which is `gemm` in another layout or with padded rows.

    An array is copied only if its layout differs.
    """
    own = dict(buffers)
    turned = {
        "a": adapted.a_transposed != gemm.a_transposed,
        "b": adapted.b_transposed != gemm.b_transposed,
    }
    for argument in adapted.arguments:
        transposes = turned.get(argument.name, False)
        if transposes or argument != buffers[argument.name].argument:
            content = device.read(buffers[argument.name])
            content = content.swapaxes(-1, -2) if transposes else content
            padding = [(0, a - b) for a, b in zip(argument.shape, content.shape, strict=True)]
            own[argument.name] = device.allocate(argument, 0, aligned=True)
            device.write(own[argument.name], np.pad(content, padding))
    return own
