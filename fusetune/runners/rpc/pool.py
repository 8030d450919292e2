"""The device pool: connect to every matching server, and share the measurements among them."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
import warnings
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from fusetune.devices import host
from fusetune.devices.target import CpuTarget, Target, is_within
from fusetune.errors import DeviceLost, FusetuneError, InputError
from fusetune.runners.protocol import Setup
from fusetune.runners.rpc.addresses import Address, Offer, Remote
from fusetune.runners.rpc.connection import Connection
from fusetune.runners.rpc.endpoints import source_of
from fusetune.runners.rpc.wire import SILENCE_S
from fusetune.runners.workers import ForkServer

_STEP_S = 0.1
_RETRY_S = 0.5  # before a server that was lost is tried again


@dataclass
class _Work:
    """A queued call of a measurer's method."""

    method: str
    arguments: tuple[Any, ...]
    tries_left: int
    future: Future[Any] = field(default_factory=Future)


@dataclass
class _Member:
    """A server that a thread is connected to, or connecting to."""

    connection: Connection = field(init=False)
    offers: queue.SimpleQueue[Offer] = field(default_factory=queue.SimpleQueue)
    wants_offer: bool = False
    answered: bool = False


class DevicePool:
    """A queue of measurer calls, served by one thread for each connected server.

    A background thread finds servers, and reconnects to those that were lost.
    """

    def __init__(
        self, fork_server: ForkServer, remote: Remote, setup: Setup, limit_s: float
    ) -> None:
        self._fork_server, self._remote = fork_server, remote
        self._setup, self._limit_s = setup, limit_s
        self._changed = threading.Condition()  # guards all the fields below
        self._waiting: deque[_Work] = deque()
        self._members: dict[Address, _Member] = {}
        self._lost: dict[Address, float] = {}  # when each was lost, until it comes back
        self._mismatched: set[Address] = set()
        self._empty_since, self._cause = time.monotonic(), "no server answers"
        self._end: FusetuneError | None = None
        self._first_answer = threading.Event()
        self._is_here = False
        threading.Thread(target=self._discover, daemon=True).start()

    @property
    def size(self) -> int:
        """The number of connected servers that have a matching device."""
        with self._changed:
            return sum(member.answered for member in self._members.values())

    @property
    def is_here(self) -> bool:
        """Whether the pool is one device that this machine's builds would slow down."""
        if self._remote.tracked or self._setup.target.kind == "cuda":
            return False
        self._first_answer.wait()
        return self._is_here

    def submit(self, method: str, *arguments: Any, tries: int) -> Future[Any]:
        """Queue a call of a measurer's method.

        The result is None if `tries` devices are lost while they run it.
        """
        work = _Work(method, arguments, tries)
        with self._changed:
            if self._end:
                raise self._end
            self._waiting.append(work)
            self._changed.notify_all()
        return work.future

    def close(self, reason: FusetuneError | None = None) -> None:
        """Disconnect from every server, and fail the queued calls with `reason`."""
        with self._changed:
            self._end = self._end or reason or FusetuneError("The run has ended.")
            waiting, self._waiting = self._waiting, deque()
            members = [*self._members.values()]
            self._changed.notify_all()
        self._first_answer.set()
        for future in (work.future for work in waiting):
            if future.running() or future.set_running_or_notify_cancel():
                future.set_exception(self._end)
        for member in members:
            member.connection.close()

    def _discover(self) -> None:
        """Keep asking for servers that aren't connected. Close the pool if it stays empty."""
        with contextlib.closing(source_of(self._remote)) as source:
            while not self._end:
                try:
                    wanted = self._wanted(source.servers())
                    offer = source.offer(_STEP_S) if wanted else None
                    if not wanted:
                        source.leave_queue()
                    elif offer and not self._take(offer):
                        source.decline(offer)
                    elif offer:
                        continue
                    elif not self.size and any(map(source.is_busy, wanted - self._lost.keys())):
                        self._empty_since = time.monotonic()  # a busy server isn't a lost one
                except DeviceLost as error:
                    self._cause = str(error)
                with self._changed:
                    empty_s = not self.size and time.monotonic() - self._empty_since
                if empty_s > self._remote.wait_s and not self._is_joining():
                    self.close(self._no_device())
                time.sleep(_STEP_S)

    def _is_joining(self) -> bool:
        """Return whether a connection is being made to a server that isn't marked as lost."""
        with self._changed:
            return bool(self._members.keys() - self._lost.keys())

    def _no_device(self) -> DeviceLost:
        return DeviceLost(
            f"No device is left: {self._remote} has offered none for {self._remote.wait_s:g} s "
            f"({self._cause.rstrip('.')}). Every measurement so far is saved, and the same command "
            "resumes. runner.reconnect_timeout sets the wait."
        )

    def _wanted(self, listed: set[Address]) -> set[Address]:
        """Return the listed servers for which an offer is needed now."""
        with self._changed:
            self._mismatched &= listed  # its address may come back as another device
            held = {address for address, member in self._members.items() if not member.wants_offer}
            recently_lost = {
                a for a, when in self._lost.items() if time.monotonic() - when < _RETRY_S
            }
            return listed - held - recently_lost - self._mismatched

    def _take(self, offer: Offer) -> bool:
        """Pass an offer to its server's thread, starting one if needed. Return False to decline."""
        with self._changed:
            if self._end or offer.address in self._mismatched:
                return False
            if member := self._members.get(offer.address):
                wanted, member.wants_offer = member.wants_offer, False
                if wanted:
                    member.offers.put(offer)
                return wanted
            member = self._members[offer.address] = _Member()
            member.offers.put(offer)
            member.connection = Connection(self._fork_server, lambda: self._lease(member))
        threading.Thread(target=self._serve, args=(offer.address, member), daemon=True).start()
        return True

    def _lease(self, member: _Member) -> Offer:
        """Wait for the next offer of a member's server."""
        with self._changed:
            member.wants_offer = member.offers.empty()
        try:
            return member.offers.get(timeout=SILENCE_S)
        except queue.Empty:
            raise DeviceLost("it wasn't offered again") from None

    def _serve(self, address: Address, member: _Member) -> None:
        """Run queued calls on one server, until it is lost or the pool closes."""
        work = None
        try:
            if self._admit(address, member):
                member.connection.set_up(self._setup, self._limit_s)
                while work := self._next_work():
                    work.future.set_result(member.connection.run(work.method, *work.arguments))
                    with self._changed:
                        self._empty_since = math.inf
                        self._lost.pop(address, None)
        except DeviceLost as error:
            self._note_loss(address, error)
        except Exception as error:  # such as a bad reference function, which fails on any device
            self.close(error if isinstance(error, FusetuneError) else FusetuneError(repr(error)))
        finally:
            member.connection.close()
            self._leave(address, work)

    def _admit(self, address: Address, member: _Member) -> bool:
        """Open the connection, and return whether the server's device suits this run."""
        wanted = self._setup.target
        try:
            found = member.connection.open(wanted.kind, wanted.cross)
            reason = why_unlike(found.target, wanted)
            if found.stock and self._setup.graphs:
                reason = reason or "it is TVM's own server, which can't time in a CUDA graph"
        except InputError as error:
            reason = str(error).rstrip(".")
        if reason and not self._remote.tracked:
            raise DeviceLost(reason)
        if reason:
            with self._changed:
                self._mismatched.add(address)
                self._cause = f"{address}: {reason}"
            warnings.warn(f"{address} is left out of this run: {reason}.", stacklevel=1)
            return False
        member.answered, self._is_here = True, found.boot_id == host.boot_id()
        self._first_answer.set()
        return True

    def _next_work(self) -> _Work | None:
        with self._changed:
            while not self._end:
                if not self._waiting:
                    self._changed.wait()
                    continue
                work = self._waiting.popleft()
                if work.future.running() or work.future.set_running_or_notify_cancel():
                    return work
        return None

    def _note_loss(self, address: Address, error: DeviceLost) -> None:
        with self._changed:
            is_news = address not in self._lost and not self._end
            self._lost[address], self._cause = time.monotonic(), f"{address}: {error}"
        if is_news:
            cause = str(error).rstrip(".")
            warnings.warn(f"Lost {address}: {cause}. It is used again if it returns.", stacklevel=1)

    def _leave(self, address: Address, work: _Work | None) -> None:
        """Remove a server, and requeue its unfinished call if that has tries left."""
        with self._changed:
            del self._members[address]
            if not self.size:
                self._empty_since = min(self._empty_since, time.monotonic())
            if work is None or work.future.done():
                return
            work.tries_left -= 1
            if self._end:
                work.future.set_exception(self._end)
            elif work.tries_left:
                self._waiting.appendleft(work)
                self._changed.notify_all()
            else:
                work.future.set_result(None)


def why_unlike(found: Target, wanted: Target) -> str:
    """Return why a device's timings can't be ranked with the wanted one's, or "" if they can."""
    name, reason = found.name, ""
    if isinstance(found, CpuTarget) and isinstance(wanted, CpuTarget):
        found = found.at_level(wanted.isa) if is_within(wanted.isa, found.isa) else found
        if wanted.states_extensions:
            reason = found.why_not_with(wanted.extensions)
            found = found.with_extensions(wanted.extensions)
        elif found.extensions != wanted.extensions:  # a virtual machine may hide some
            reason = f"its extensions are {found.extension_names}, not {wanted.extension_names}"
        found = replace(found, threads=min(found.threads, wanted.threads))
    return (
        reason
        if (found.name, found.cross) == (wanted.name, wanted.cross)
        else f"its device is {name}"
    )
