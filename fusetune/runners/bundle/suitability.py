"""Check that this host can run what a bundle holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusetune.devices import host, native
from fusetune.devices.cuda import driver
from fusetune.devices.cuda.compiler import find_compiler
from fusetune.devices.target import (
    NO_EXTENSIONS,
    OLDEST_CAPABILITY,
    CpuTarget,
    CudaTarget,
    Target,
    compute_capability,
    extensions_of,
)
from fusetune.errors import InputError
from fusetune.runners.bundle.contents import Batch


def this_machine(batches: Sequence[Batch]) -> Target:
    """Return the local device that will be measured. Raise if it can't run what was packed."""
    setups = [batch.setup for batch in batches]
    packed = setups[0].target
    if isinstance(packed, CpuTarget):
        if packed.unit.machine != host.machine() or host.missing_features(packed.isa):
            raise InputError(
                f"This bundle is for {packed.isa}, which this processor lacks. "
                "Pack it on one like this."
            )
        needed = (
            n for batch in batches for each in batch.candidates.values() for n in each.extensions
        )
        if missing := host.missing_extensions(needed):
            shared = [name for name in packed.extensions if name in host.extensions()]
            key = f"[{', '.join(shared)}]" if shared else NO_EXTENSIONS
            raise InputError(
                f"This bundle's kernels use {' and '.join(missing)}, which this processor lacks. "
                f"Pack it with target: {{kind: cpu, extensions: {key}}}."
            )
        if packed.threads > (usable := host.usable_threads()):
            raise InputError(
                f"This bundle is for {packed.threads} threads, and {usable} can run here. Give it "
                f"more processors, or pack it with target: {{kind: cpu, threads: {usable}}}."
            )
        own = tuple(name for name in host.extensions() if name in extensions_of(packed.isa))
        return replace(host.host_cpu(packed.threads), isa=packed.isa, extensions=own)
    assert isinstance(packed, CudaTarget)
    gpu = driver.find_gpu()
    if gpu is None:
        raise InputError(f"This bundle is for an {packed.arch} GPU, and {driver.why_no_gpu()}.")
    if compute_capability(gpu.arch) < OLDEST_CAPABILITY:
        raise InputError(
            f"The {gpu.model} is {gpu.arch}, and the kernels need sm_{OLDEST_CAPABILITY}."
        )
    if compute_capability(gpu.arch) != compute_capability(packed.arch):
        raise InputError(
            f"This bundle is for {packed.arch}, and the {gpu.model} is {gpu.arch}. "
            f"Pack it with --arch {gpu.arch}."
        )
    if not all(each.workload.is_packed_as_source(packed) for each in setups):
        driver.require_recent_driver()
        native.start("cuda")
    return with_usable_compiler(gpu)


def measured_as(batch: Batch, device: Target) -> Target:
    """Return the target whose name a batch's timings are stored under.

    It states the packed extensions if the spec did, or if a run here would have built with others.
    """
    packed = batch.setup.target
    if not (isinstance(packed, CpuTarget) and isinstance(device, CpuTarget)):
        return device
    if packed.states_extensions or {*batch.forgone} & {*device.extensions}:
        return device.with_extensions(packed.extensions)
    return device


def with_usable_compiler(gpu: CudaTarget) -> CudaTarget:
    """Return the target with the driver's CUDA version set. Raise if no compiler suits it.

    Bare cubins need no TVM, so they can be built by an older CUDA for an older driver.
    """
    gpu = replace(gpu, cuda_major=driver.cuda_major())
    if not _can_compile(gpu, headers=False):
        raise InputError(
            f"No CUDA compiler was found that this driver can use: it needs NVRTC or nvcc of CUDA "
            f"12 or 13, and no later than its own {gpu.cuda_major}. Put that nvcc on the PATH, "
            "set CUDA_HOME, or install driver 580 or later."
        )
    return gpu


def _can_compile(gpu: CudaTarget, headers: bool) -> bool:
    try:
        return bool(find_compiler(headers, gpu.cuda_major))
    except InputError:
        return False


def unbuildable(batch: Batch, target: Target) -> set[str]:
    """Return the configs that can't be built here for lack of CUDA's headers."""
    if not isinstance(target, CudaTarget) or _can_compile(target, headers=True):
        return set()
    return {config for config, packed in batch.candidates.items() if packed.needs_headers}
