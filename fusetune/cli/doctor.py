"""`tune doctor`: report what this machine can build and run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from importlib import metadata

from fusetune.devices import host
from fusetune.devices.cuda import driver
from fusetune.devices.cuda.compiler import find_compiler
from fusetune.devices.opencl.discovery import find_opencl
from fusetune.devices.requirements import require, require_onnx
from fusetune.devices.target import CudaTarget, Target, extensions_of
from fusetune.errors import CandidateError, FusetuneError
from fusetune.operators import probe
from fusetune.operators.registry import families_for
from fusetune.runners.protocol import Limits, Setup
from fusetune.runners.workers import ForkServer
from fusetune.spaces.union import family_space
from fusetune.tuning.job import Job

_LIMITS = Limits(build_s=120, run_s=30)


def print_findings() -> None:
    """Print a yes or no for each capability. Building and running are really tried."""
    packages = ("fusetune", "apache-tvm", "apache-tvm-ffi", "numpy")
    print(", ".join(f"{name} {metadata.version(name)}" for name in packages))
    with closing(ForkServer()) as fork_server:
        questions: dict[str, Callable[[], str]] = {
            "run on the CPU": lambda: _probe(fork_server, host.host_cpu(), to_run=True),
            "CPU extensions": _extensions,
            "CPU baseline": lambda: f"numpy on {_blas(fork_server)}",
            "build for CUDA": lambda: _build_for_cuda(fork_server),
            "run on a GPU": lambda: _run_on_gpu(fork_server),
            "GPU baseline": probe.gpu_baseline,
            "run on OpenCL": lambda: _probe(fork_server, find_opencl(), to_run=True),
            "read ONNX": _onnx,
        }
        for question, answer in questions.items():
            try:
                finding = f"yes  {answer()}"
            except FusetuneError as error:
                finding = "no   " + str(error).replace("\n", " ")
            print(f"{question:<15} {finding}", flush=True)


def _probe(fork_server: ForkServer, target: Target, to_run: bool) -> str:
    """Build a small kernel for `target`, run it if `to_run`, and return the target's name."""
    require(target, to_run)
    workload = probe.workload_for(target)
    families = families_for(workload.op, target.kind)
    setup = Setup(workload, target, "warm", graphs=target.kind == "cuda")
    job = Job(setup, families, family_space(families, workload, target, {})[0], _LIMITS)
    with job.runner(fork_server) as runner:
        candidate = runner.build(job.space.default).result()
        if isinstance(candidate.outcome, CandidateError):
            raise FusetuneError(f"{probe.DESCRIPTION} doesn't build: {candidate.outcome.message}")
        if to_run and (error := runner.measure(candidate).error):
            raise FusetuneError(f"{probe.DESCRIPTION} fails: {error}")
    return target.name


def _extensions() -> str:
    """Return the extensions that narrow kernels can use here, and those that are missing."""
    target = host.host_cpu()
    missing = [name for name in extensions_of(target.isa) if name not in target.extensions]
    lacks = f"it lacks {' and '.join(missing)}" if missing else f"{target.isa} has none"
    if not target.extensions:
        raise FusetuneError(f"{lacks}. int8 and bfloat16 are still right, but gain less speed.")
    return ", ".join(target.extensions) + (f", but {lacks}" if missing else "")


def _blas(fork_server: ForkServer) -> str:
    """Return the name of numpy's BLAS in a worker, since that is where the baseline runs."""
    return fork_server.call("fusetune.devices.cpu:blas_name", limit_s=_LIMITS.run_s)


def _build_for_cuda(fork_server: ForkServer) -> str:
    _probe(fork_server, CudaTarget.from_arch("sm_80"), to_run=False)
    return f"with {find_compiler()}"


def _run_on_gpu(fork_server: ForkServer) -> str:
    if (gpu := driver.find_gpu()) is None:
        raise FusetuneError(f"{driver.why_no_gpu()}. It takes sm_75 or later, and driver 580.")
    return _probe(fork_server, gpu, to_run=True)


def _onnx() -> str:
    require_onnx()
    return f"with onnxruntime {metadata.version('onnxruntime')} as the baseline"
