"""Choose the target from a spec's `target` section, the flags and the device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

from fusetune.devices import host
from fusetune.devices.cuda.driver import why_no_gpu
from fusetune.devices.discovery import find_device
from fusetune.devices.linker import find_linker, triple_of
from fusetune.devices.target import (
    NO_EXTENSIONS,
    OLDEST_CAPABILITY,
    VECTOR_UNITS,
    CpuTarget,
    Cross,
    CudaTarget,
    OpenClTarget,
    Target,
    compute_capability,
    extensions_of,
    is_within,
)
from fusetune.errors import InputError
from fusetune.runners.rpc.survey import survey
from fusetune.runners.workers import ForkServer
from fusetune.spec.document import Document
from fusetune.spec.runners import remote_of
from fusetune.spec.sections import RunnerSection, TargetSection, read_section
from fusetune.workloads.keys import parse_arch

_DEFAULT_ARCH = "sm_80"
_MOST_THREADS = 1024
_KINDS_BY_KEY = {
    "threads": ["cpu"],
    "isa": ["cpu"],
    "extensions": ["cpu"],
    "arch": ["cuda"],
    "triple": ["cpu", "cuda"],
    "cc": ["cpu", "cuda"],
}


@dataclass(frozen=True)
class Choice:
    """The chosen target. If there is none, the document holds the reason."""

    target: Target | None = None
    why: str = ""  # what the user should know about how it was chosen
    stock: bool = False  # whether TVM's own RPC server offers it


# Picks the target, given a function that finds the device, and the spec's kind and arch.
Settle = Callable[[Callable[[], Target], str, str | None], Target]


def read_target(
    document: Document,
    runner: RunnerSection,
    fork_server: ForkServer | None,
    kind: str | None,
    arch: str | None,
    needs_device: bool,
    written_for: str | None = None,
    settle: Settle | None = None,
) -> Choice:
    """Choose the spec's target, and record the spec's errors in the document.

    `kind` and `arch` come from the flags, and override the spec. `written_for` is the one kind that
    a template supports. `settle` may replace the device with a GPU that isn't present.
    """
    if arch and kind in ("cpu", "opencl"):
        raise InputError("--arch is only for --target cuda. Remove one of them.")
    try:
        kind, arch = ("cuda", parse_arch(arch)) if arch else (kind, None)
    except ValueError as error:
        raise InputError(f"--arch {error}") from None
    if (section := read_section(document, "target", TargetSection)) is None:
        return Choice()
    stated = section.kind or ("cuda" if section.arch else "auto")
    for key, kinds in _KINDS_BY_KEY.items():
        if getattr(section, key) is not None and stated not in ("auto", *kinds):
            message = f"{key} is only for kind: {' or '.join(kinds)}. Remove it."
            document.report(["target", key], message)
    kind, arch = kind or stated, arch or section.arch
    if written_for and kind not in ("auto", written_for):
        message = f"the template is written for {written_for}, not {kind}. Change one's target."
        document.report(["target"], message)
        return Choice()
    kind, remote = written_for or kind, remote_of(runner)
    if needs_device and remote and document.errors:  # report them before waiting on the network
        return Choice()
    choice = Choice()

    def find() -> Target:
        nonlocal choice
        if not needs_device:
            choice = _build_only_target(kind, arch, cross, asks_here=not remote)
        elif not remote:
            choice = _local_target(kind, cross)
        else:
            required = None if section.isa else section.extensions
            found = survey(remote, kind, cross, runner.device or "", fork_server, required)
            plural = "s" if len(found) > 1 else ""
            servers = f"{len(found)} server{plural} of " if remote.tracked else ""
            stock = any(each.stock for each in found)
            choice = Choice(found[0].target, f"{servers}{remote}", stock)
        assert choice.target
        target = choice.target
        if isinstance(target, CpuTarget) and section.isa:
            target = _at_level(target, section, needs_device, is_here=not remote)
        if isinstance(target, CpuTarget) and (wanted := section.extensions) is not None:
            if remote and not needs_device and not cross:  # the server's level is not yet known
                wanted = tuple(name for name in wanted if name in extensions_of(target.isa))
            target = _with_extensions(target, wanted, needs_device)
        return _with_settings(target, section.threads, arch, needs_device)

    try:
        cross = _cross(section)
        target = settle(find, kind, arch) if settle else find()
        if settle and isinstance(target, CudaTarget) and not target.present:
            return Choice(replace(target, arch=arch or target.arch, cross=cross), "not here")
        return replace(choice, target=target)
    except InputError as error:
        document.report(["target"], str(error))
        return Choice(CudaTarget.from_arch(arch or _DEFAULT_ARCH) if kind == "cuda" else None)


def _cross(section: TargetSection) -> Cross | None:
    """Return the cross compiler that the section asks for, or None for a native build."""
    if section.triple:
        cross = Cross(section.triple, section.cc or f"{section.triple}-gcc")
        if cross.machine == host.machine() and not section.cc:
            return None
    elif not section.cc:
        return None
    elif triple := triple_of(section.cc):
        cross = Cross(triple, section.cc)
    else:
        raise InputError(f"the compiler {section.cc} was not found. Install it, or correct cc.")
    find_linker(cross)
    return cross


def _local_target(kind: str, cross: Cross | None) -> Choice:
    """Choose this machine's device of this kind, or raise an InputError if it has none."""
    if cross and cross.machine != host.machine():
        raise InputError(
            f"the target's processor is {cross.machine}, and this machine's is {host.machine()}. "
            "Give the spec a runner that reaches one, such as runner: {kind: rpc, port: 9090}."
        )
    if (found := find_device(kind)) is None:
        raise InputError(
            f"the target is cuda, but {why_no_gpu()}. Run this where there is one, "
            "or use target: cpu. `tune check` and `tune bundle pack` need no GPU."
        )
    fell_back = kind == "auto" and found.kind == "cpu"
    why = "no NVIDIA GPU is visible, so target: auto is the CPU" if fell_back else ""
    return Choice(found if isinstance(found, OpenClTarget) else replace(found, cross=cross), why)


def _build_only_target(kind: str, arch: str | None, cross: Cross | None, asks_here: bool) -> Choice:
    """Choose a target for a command that builds kernels and doesn't run them.

    This is the local device if it is present and would do the measuring. Otherwise it is described
    from `arch`, `cross` and defaults.
    """
    foreign = cross and cross.machine != host.machine()
    if kind == "opencl":
        with contextlib.suppress(InputError):
            if asks_here:
                return _local_target(kind, None)
        return Choice(OpenClTarget(), "so the limits are those that most devices meet")
    described = kind == "cuda" and arch
    if asks_here and not foreign and not described and find_device(kind):
        return _local_target(kind, cross)
    if kind == "cuda":
        gpu = replace(CudaTarget.from_arch(arch or _DEFAULT_ARCH), cross=cross)
        return Choice(gpu, "" if arch else f"no GPU is visible, so arch is {_DEFAULT_ARCH}")
    if not (cross and foreign):
        why = "this machine's, since only a run asks the remote device"
        return Choice(replace(host.host_cpu(), cross=cross), why)
    levels = [isa for isa, unit in VECTOR_UNITS.items() if unit.machine == cross.machine]
    if not levels:
        raise InputError(f"there are no kernels for {cross.machine}, only x86_64 and aarch64.")
    return Choice(CpuTarget("(no device)", levels[-1], 1, cross=cross))


def _at_level(target: CpuTarget, section: TargetSection, is_real: bool, is_here: bool) -> CpuTarget:
    """Return the target at the section's level, with those of its extensions that are asked for."""
    assert section.isa
    levels = [isa for isa, unit in VECTOR_UNITS.items() if unit.machine == target.unit.machine]
    levels = [isa for isa in levels if is_within(isa, target.isa) or not is_real]
    if section.isa not in levels:
        raise InputError(
            f"isa is {section.isa}, which the {target.model} lacks. Use {' or '.join(levels)}."
        )
    lower = target.at_level(section.isa)
    if section.extensions and is_here:
        own = [name for name in host.extensions() if name in extensions_of(lower.isa)]
        return replace(lower, extensions=tuple(own))
    return lower


def _with_extensions(target: CpuTarget, wanted: tuple[str, ...], is_real: bool) -> CpuTarget:
    if reason := target.why_not_with(wanted, is_real):
        offered = target.extensions if is_real else extensions_of(target.isa)
        choices = f"{', '.join(offered)} or {NO_EXTENSIONS}" if offered else NO_EXTENSIONS
        raise InputError(f"target.extensions can't be used: {reason}. Use {choices}.")
    return target.with_extensions(wanted)


def _with_settings(target: Target, threads: int | None, arch: str | None, is_real: bool) -> Target:
    """Apply the spec's `threads` and `arch` to the target, and refuse what it can't support."""
    if isinstance(target, CpuTarget) and threads:
        if threads > (most := target.threads if is_real else _MOST_THREADS):
            where = "can run on the device" if is_real else "is the limit"
            raise InputError(f"threads is {threads}, but {most} {where}. Use at most {most}.")
        return replace(target, threads=threads)
    if not isinstance(target, CudaTarget):
        return target
    if compute_capability(target.arch) < OLDEST_CAPABILITY:
        raise InputError(
            f"CUDA 13 needs sm_{OLDEST_CAPABILITY} or later, and the {target.model} is "
            f"{target.arch}. Use a newer GPU, or target: cpu."
        )
    if arch and compute_capability(arch) != compute_capability(target.arch):
        raise InputError(f"arch is {arch}, but the {target.model} is {target.arch}. Remove arch.")
    return replace(target, arch=arch or target.arch)
