"""Whether this host can run what was packed."""

from __future__ import annotations

import shutil
from dataclasses import replace

from fusetune import host, native
from fusetune.bundle.contents import Batch, travels_as_source
from fusetune.cuda import driver
from fusetune.cuda.compiler import find_compiler
from fusetune.cuda.libraries import header_folder
from fusetune.errors import InputError
from fusetune.runners.protocol import Setup
from fusetune.target import CpuTarget, CudaTarget, Target, compute_capability


def this_machine(setup: Setup) -> Target:
    """The device that the measurements will belong to, if it can run what was packed."""
    packed = setup.target
    if isinstance(packed, CpuTarget):
        if packed.unit.machine != host.machine() or host.missing_features(packed.isa):
            raise InputError(
                f"This bundle is for {packed.isa}, which this processor lacks. "
                "Pack it on one like this."
            )
        if packed.threads > (usable := host.usable_threads()):
            raise InputError(
                f"This bundle is for {packed.threads} threads, and {usable} can run here. Give it "
                f"more processors, or pack it with target: {{kind: cpu, threads: {usable}}}."
            )
        return replace(host.host_cpu(packed.threads), isa=packed.isa)
    assert isinstance(packed, CudaTarget)
    gpu = driver.find_gpu()
    if gpu is None:
        raise InputError(f"This bundle is for an {packed.arch} NVIDIA GPU, and none is visible.")
    if compute_capability(gpu.arch) != compute_capability(packed.arch):
        raise InputError(
            f"This bundle is for {packed.arch}, and the {gpu.model} is {gpu.arch}. "
            f"Pack it with --arch {gpu.arch}."
        )
    if not travels_as_source(setup.workload, packed):
        native.start("cuda")
    try:
        find_compiler(headers=False)
    except InputError:
        raise InputError(
            "No CUDA compiler was found. Put nvcc on the PATH, or set CUDA_HOME."
        ) from None
    return gpu


def unbuildable(batch: Batch) -> set[str]:
    """The configs that need CUDA's headers, if there are none here."""
    if header_folder() or shutil.which("nvcc"):
        return set()
    return {config for config, packed in batch.candidates.items() if packed.needs_headers}
