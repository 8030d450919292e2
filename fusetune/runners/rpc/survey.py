"""Ask the servers what they are, and choose the device that a run is for."""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from fusetune.devices.target import CpuTarget, Cross
from fusetune.errors import DeviceLost, FusetuneError, InputError
from fusetune.runners.rpc.addresses import Address, Offer, Remote
from fusetune.runners.rpc.connection import Connection
from fusetune.runners.rpc.endpoints import Direct, Tracked, source_of
from fusetune.runners.rpc.messages import Description
from fusetune.runners.workers import ForkServer

_GRACE_S = 3.0  # for a server that was started just before the run
_STEP_S = 0.25

Answers = dict[Address, Description | FusetuneError]


def survey(
    remote: Remote,
    kind: str,
    cross: Cross | None,
    named: str,
    fork_server: ForkServer | None,
    extensions: Sequence[str] | None = None,
) -> list[Description]:
    """Describe the largest group of identical servers with `named` in their device's name.

    If the spec states `extensions`, a CPU must have those, and its others make no difference.
    """
    with ExitStack() as stack:
        fork_server = fork_server or stack.enter_context(closing(ForkServer()))
        source = stack.enter_context(closing(source_of(remote)))

        def ask(offer: Offer) -> Description | FusetuneError:
            # Each session is held to the end, so that the tracker offers another server.
            connection = stack.enter_context(closing(Connection(fork_server, lambda: offer)))
            try:
                found = connection.open(kind, cross)
            except (DeviceLost, InputError) as error:
                return error
            if isinstance(found.target, CpuTarget) and extensions is not None:
                if reason := found.target.why_not_with(extensions):
                    return InputError(f"{reason}. Correct target.extensions.")
                found = replace(found, target=found.target.with_extensions(extensions))
            if named.lower() in found.target.name.lower():
                return found
            return InputError(f"its device is {found.target.name}, and runner.device is {named}.")

        fork_server.wait_until_started()
        answers: Answers = {}
        deadline = time.monotonic() + _GRACE_S
        while True:
            try:
                unasked = source.servers() - {a for a in answers if not _is_lost(answers[a])}
                offer = source.offer(_STEP_S) if unasked else None
            except DeviceLost as error:
                if time.monotonic() >= deadline:
                    advice = " A single server takes runner.host and port."
                    closed = "closed the connection" in str(error)
                    message = _unreachable(remote, error) + (advice if closed else "")
                    raise DeviceLost(message) from None
                time.sleep(_STEP_S)
                continue
            again = offer is not None and offer.address in answers
            if offer:
                answers[offer.address] = ask(offer)
            if offer and not again:
                continue
            if not unasked or any(isinstance(each, Description) for each in answers.values()):
                return _chosen(remote, answers)
            if _warn_if_busy(remote, source, unasked - answers.keys()):
                deadline = time.monotonic() + _GRACE_S
            elif time.monotonic() >= deadline:
                return _chosen(remote, answers)
            time.sleep(_STEP_S)


def _is_lost(answer: object) -> bool:
    return isinstance(answer, DeviceLost)


def _warn_if_busy(remote: Remote, source: Direct | Tracked, others: set[Address]) -> bool:
    """Return whether another run holds any of these servers, and warn if so."""
    if busy := any(map(source.is_busy, others)):
        warnings.warn(f"Waiting for a server of {remote}: other runs hold them.", stacklevel=1)
    return busy


def _unreachable(remote: Remote, cause: object) -> str:
    full_stop = "" if str(cause).endswith("?") else "."
    return f"Can't reach {remote}: {str(cause).rstrip('.')}{full_stop}"


def _chosen(remote: Remote, answers: Answers) -> list[Description]:
    """Return the group of servers to use, or raise an error that says why there is none."""
    groups: dict[tuple[str, tuple[str, ...]], list[Description]] = {}
    for each in answers.values():
        if isinstance(each, Description):
            extensions = each.target.extensions if isinstance(each.target, CpuTarget) else ()
            groups.setdefault((each.target.name, extensions), []).append(each)
    if groups:
        # With `auto`, a GPU goes before any number of machines that have none.
        name = min(groups, key=lambda n: (groups[n][0].target.kind == "cpu", -len(groups[n]), n))
        return groups[name]
    for address, answer in answers.items():
        if isinstance(answer, InputError):
            raise InputError(f"the server at {address} can't be used: {answer}")
    causes = [f"{a}: {answer}" if remote.tracked else str(answer) for a, answer in answers.items()]
    advice = ". Start or restart `tune serve` there. A tracker takes runner.tracker and key"
    if remote.tracked:
        advice = ""
    raise DeviceLost(_unreachable(remote, ("; ".join(causes) or "no server answers") + advice))
