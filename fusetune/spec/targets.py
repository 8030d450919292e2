"""From a spec's `target`, the flags and this machine to the target."""

from __future__ import annotations

from dataclasses import replace

from fusetune import host
from fusetune.cuda import driver
from fusetune.errors import InputError
from fusetune.spec.document import Document
from fusetune.spec.sections import TargetSection, parse_arch, read_section
from fusetune.target import OLDEST_CAPABILITY, CudaTarget, Target, compute_capability

_DEFAULT_ARCH = "sm_80"
_MOST_THREADS = 1024


def read_target(
    document: Document,
    kind: str | None,
    arch: str | None,
    needs_device: bool,
    written_for: str | None = None,
) -> tuple[Target | None, str]:
    """The target, and what the user should know about how it was chosen.

    A template is `written_for` one kind.
    """
    if arch and kind == "cpu":
        raise InputError("--arch is only for --target cuda. Remove one of them.")
    try:
        kind, arch = ("cuda", parse_arch(arch)) if arch else (kind, None)
    except ValueError as error:
        raise InputError(f"--arch {error}") from None
    section = read_section(document, "target", TargetSection)
    if section is None:
        return None, ""
    stated = section.kind or ("cuda" if section.arch else "auto")
    for key, owner in (("threads", "cpu"), ("arch", "cuda")):
        if getattr(section, key) and stated not in ("auto", owner):
            document.report(["target", key], f"{key} is only for kind: {owner}. Remove it.")
    kind, arch = kind or stated, arch or section.arch
    if written_for and kind not in ("auto", written_for):
        message = f"the template is written for {written_for}, not {kind}. Change one's target."
        document.report(["target"], message)
        return None, ""
    kind = written_for or kind
    try:
        described = kind == "cuda" and arch and not needs_device
        if gpu := None if kind == "cpu" or described else driver.find_gpu():
            return _present_gpu(gpu, arch), ""
        if kind != "cuda":
            why = "no NVIDIA GPU is visible, so target: auto is the CPU" if kind == "auto" else ""
            return _cpu(section.threads, needs_device), why
    except InputError as error:
        document.report(["target"], str(error))
        return None, ""
    if needs_device:
        message = "the target is cuda, but no NVIDIA GPU is visible. Run this where there is one, "
        message += "or use target: cpu. `tune check` and `tune bundle pack` need no GPU."
        document.report(["target"], message)
    why = "" if arch else f"no GPU is visible, so arch is {_DEFAULT_ARCH}"
    return CudaTarget.from_arch(arch or _DEFAULT_ARCH), why


def _cpu(threads: int | None, needs_device: bool) -> Target:
    most = host.usable_threads() if needs_device else _MOST_THREADS
    if threads and threads > most:
        where = "can run here" if needs_device else "is the limit"
        raise InputError(f"threads is {threads}, but {most} {where}. Use at most {most}.")
    return host.host_cpu(threads)


def _present_gpu(gpu: CudaTarget, arch: str | None) -> CudaTarget:
    if compute_capability(gpu.arch) < OLDEST_CAPABILITY:
        raise InputError(
            f"CUDA 13 needs sm_{OLDEST_CAPABILITY} or later, and the {gpu.model} is {gpu.arch}. "
            "Use a newer GPU, or target: cpu."
        )
    if arch and compute_capability(arch) != compute_capability(gpu.arch):
        raise InputError(f"arch is {arch}, but the {gpu.model} is {gpu.arch}. Remove arch.")
    return replace(gpu, arch=arch or gpu.arch)
