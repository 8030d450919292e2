"""A device behind TVM's own server, which has only the runtime. Runs in a connection's worker."""

from __future__ import annotations

import re
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import tvm

from fusetune.arrays import Argument, Array, mismatch
from fusetune.devices import host
from fusetune.devices.interface import MIB, POISON, Buffer, Call, Tolerance, as_bytes, from_bytes
from fusetune.devices.library import Library
from fusetune.devices.target import CpuTarget, Cross, CudaTarget, Target
from fusetune.errors import CandidateError, DeviceFault, DeviceLost, InputError, Status
from fusetune.runners import harness
from fusetune.runners.measurer import too_slow
from fusetune.runners.protocol import Setup
from fusetune.runners.rpc.agent import SIGNAL_MESSAGE, load, read_files, start_agent
from fusetune.runners.rpc.client import session
from fusetune.runners.rpc.messages import Description

# Linux's names for CPU features, where they aren't just numpy's in lower case.
_FLAGS = {"SSE42": "sse4_2", "FMA3": "fma"}

_state: dict[str, Any] = {}


def describe(kind: str, asked: Cross | None) -> Description:
    """Start the agent on the server, and describe the server's device."""
    if kind == "opencl":
        raise InputError("it is a stock server, and OpenCL needs `tune serve`.")
    _state["agent"], machine = start_agent(asked)
    files = read_files(_state["agent"], host.DESCRIBING_FILES)
    target: Target | None = None if kind == "cpu" else _gpu()
    if target is None and kind == "cuda":
        raise InputError("it has no NVIDIA GPU that its runtime can use.")
    if target is None:
        flags = host.cpu_info(files.__getitem__).get("flags", "").split()
        threads = host.within_quota(_state["agent"]["processors"](), files.__getitem__)

        def has(feature: str) -> bool:
            return machine == "aarch64" or _FLAGS.get(feature, feature.lower()) in flags

        target = host.describe_cpu(machine, has, threads, files.__getitem__)
    return Description(target, machine, host.boot_id(files.__getitem__), stock=True)


def _gpu() -> CudaTarget | None:
    if not (device := session().cuda()).exist:
        return None
    # The runtime doesn't tell how much shared memory a block can opt in to.
    usual = CudaTarget.from_arch(f"sm_{device.compute_version.replace('.', '')}")
    return replace(
        usual,
        model=str(device.device_name),
        multiprocessors=device.multi_processor_count,
        l2_bytes=device.l2_cache_size_bytes,
        memory_bytes=device.total_global_memory,
    )


def prepare(setup: Setup) -> None:
    if setup.cache == "streamed":
        raise DeviceLost("a stock server can't time a model's kernels as the others do")
    harness.prepare(setup, _Device(setup.target, _state["agent"]))


def use(limit_s: float, method: str, *arguments: Any) -> Any:
    """Call a method of the harness. Turn an RPC error into a kernel's failure or a lost device."""
    _state["limit_s"] = limit_s
    if method == "sample":  # TVM's timer makes its own untimed call
        arguments = (*arguments[:-1], False)
    try:
        return harness.use(method, *arguments)
    except DeviceFault:
        raise
    except (RuntimeError, ValueError, TypeError) as error:
        if found := re.search(rf"{SIGNAL_MESSAGE}(\d\d)", str(error)):
            if (cause := signal.Signals(int(found[1]))) == signal.SIGALRM:
                raise too_slow(limit_s) from None
            raise CandidateError(Status.CRASH, f"the session was ended by {cause.name}") from None
        try:
            _state["agent"]["alarm"](0)
        except RuntimeError:
            raise DeviceLost("the connection ended") from None
        raise CandidateError(Status.RUN_ERROR, str(error).strip().splitlines()[-1]) from None


class _Device:
    """The harness's `Device`, implemented by calls to the server's runtime and the agent."""

    def __init__(self, target: Target, agent: Any) -> None:
        self._on_gpu = isinstance(target, CudaTarget)
        self._device, self._cpu = session().device(target.kind), session().cpu()
        # Copy on the server, since TVM's client refuses to copy between two kinds of remote device.
        self._copy = session().get_function("runtime.TVMTensorCopyFromTo")
        self._poison, self._same, self._alarm = agent["poison"], agent["same"], agent["alarm"]
        if isinstance(target, CpuTarget):
            agent["use_threads"](target.threads)
            self._flush_bytes = max(target.l2_bytes, target.l3_bytes, 16 * MIB)
        else:
            assert isinstance(target, CudaTarget)
            self._flush_bytes = max(2 * target.l2_bytes, 32 * MIB)
        self._timing: dict[str, int] | None = None  # how the next call is to be timed
        self._time_ms = 0.0

    def allocate(self, argument: Argument, spare_bytes: int, aligned: bool) -> Buffer:
        memory = tvm.runtime.empty((argument.nbytes + spare_bytes,), "uint8", self._device)
        return Buffer(argument, 0, memory)

    def _raw(self, buffer: Buffer) -> Any:
        return buffer.owner._create_view((buffer.argument.nbytes,), "uint8")

    def write(self, buffer: Buffer, content: Array) -> None:
        self._raw(buffer).copyfrom(as_bytes(content))

    def read(self, buffer: Buffer) -> Array:
        return from_bytes(self._raw(buffer).numpy(), buffer.argument)

    def _in_host_memory(self, buffer: Buffer) -> Any:
        """Return the array where the agent can read it.

        A GPU's array is copied to the server's memory, and never sent here.
        """
        return self._snapshot(buffer) if self._on_gpu else buffer.owner

    def _snapshot(self, buffer: Buffer) -> Any:
        self._copy(buffer.owner, copy := tvm.runtime.empty(buffer.owner.shape, "uint8", self._cpu))
        return copy

    def poison(self, buffer: Buffer) -> None:
        self._poison(memory := self._in_host_memory(buffer), *_span(buffer), POISON)
        if self._on_gpu:
            self._copy(memory, buffer.owner)
            self._device.sync()

    def watch(self, buffer: Buffer) -> Callable[[], bool]:
        before = self._snapshot(buffer)
        return lambda: bool(self._same(self._in_host_memory(buffer), *_span(buffer), before))

    def judge(self, buffer: Buffer, expected: Array) -> Callable[[Tolerance], str | None]:
        def verdict(tolerance: Tolerance) -> str | None:
            return mismatch(self.read(buffer), expected, *tolerance, buffer.argument.name)

        return verdict

    def bind(self, kernel: Library, buffers: Mapping[str, Buffer]) -> Call:
        module = load(kernel.path)
        if kernel.packed_b:
            packed = self.allocate(kernel.packed_b, 0, aligned=True)
            second = [*buffers][1]
            self._bound(module, "pack_b", [buffers[second], packed])()
            buffers = {**buffers, second: packed}
        return self._bound(module, kernel.function, [*buffers.values()])

    def _bound(self, module: Any, name: str, buffers: list[Buffer]) -> Call:
        """Return a call of the named function, which is timed while `_timing` is set."""
        arrays = [b.owner._create_view(b.argument.shape, b.argument.dtype) for b in buffers]
        function = module[name]
        timer_for = cache(partial(module.time_evaluator, name, self._device))

        def call(*step: int) -> None:
            if self._timing is None:
                with self._limited(1):
                    function(*arrays, *step)
                    self._device.sync()
                return
            timer = timer_for(**self._timing)
            with self._limited(2):  # it makes an untimed call first
                self._time_ms = timer(*arrays, *step).mean * 1e3

        return call

    @contextmanager
    def _limited(self, calls: int) -> Iterator[None]:
        """Have the agent end the session if the block outlasts the time limit for `calls` calls."""
        self._alarm(round(calls * _state["limit_s"] * 1e6) + 1)
        yield
        self._alarm(0)

    def time_ms(self, call: Call, repeats: int, cold: bool, *step: int) -> float:
        flushed = {"number": 1, "repeat": repeats, "cache_flush_bytes": self._flush_bytes}
        self._timing = flushed if cold else {"number": repeats}
        call(*step)
        self._timing = None
        return self._time_ms

    def settle(self) -> None:
        """Do nothing, since only our kernels run there, all on one pool of threads."""


def _span(buffer: Buffer) -> tuple[int, int]:
    return buffer.address, buffer.argument.nbytes
