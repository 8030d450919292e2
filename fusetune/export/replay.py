"""Run a model's kernels as one CUDA graph."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from fusetune.arrays import Argument
from fusetune.devices.cuda import memory
from fusetune.devices.cuda.memory import Pool
from fusetune.devices.cuda.streams import MOST_STREAMS, Graph, Stream
from fusetune.export.device_array import DeviceArray
from fusetune.export.variant import Variant

_MOST_SIZES = 32  # that a stream remembers, each with at most one graph


def replay(variant: Variant, arguments: Sequence[Any], stream: Stream, pool: Pool) -> bool:
    """Run a model on this stream, through its CUDA graph for these sizes if it is worth one.

    Return False, with nothing run, if another thread invalidated the capture, for example by
    synchronising the device.
    """
    replays = variant.replays
    if not (found := replays.get(stream)):
        for oldest in [*replays][: 1 - MOST_STREAMS]:
            replays.pop(oldest, None)
        found = replays[stream] = _OnStream(variant, stream)
    try:
        found.run(variant, arguments, pool)
    except RuntimeError as error:
        if "CAPTURE_INVALIDATED" not in str(error):
            raise
        return False
    return True


class _OnStream:
    """A model's workspace on one stream, and its graphs for the sizes that were used last.

    A capture costs more than launching the kernels, and a decoder's sizes change at every call. So
    sizes get a graph only when they come again. The first sizes get one at once, since they are the
    only ones of most models.
    """

    def __init__(self, variant: Variant, stream: Stream) -> None:
        assert variant.entry.model
        self._stream, self._lock = stream, threading.Lock()
        workspace = DeviceArray(variant.entry.model.workspace, Pool(), stream)
        self._last = [*variant.last_arguments(), workspace.tensor]
        self._graphs: dict[tuple[Argument, ...], _Replay | None] = {}  # the last used comes last

    def run(self, variant: Variant, arguments: Sequence[Any], pool: Pool) -> None:
        sizes, graphs = variant.entry.inputs, self._graphs
        with self._lock:  # threads may share a stream
            is_worth_one = sizes in graphs or not graphs
            graph = graphs.pop(sizes, None)
            if is_worth_one and not graph:
                graph = _Replay(variant, arguments, self._last, self._stream)
            graphs[sizes] = graph
            if len(graphs) > _MOST_SIZES:
                del graphs[next(iter(graphs))]
            if graph:
                graph.run(arguments)
            else:
                variant.function([*arguments, *self._last], self._stream, pool)


class _Replay:
    """A model's CUDA graph for one stream and one set of sizes.

    A graph's addresses are fixed, so it has its own arrays for all but the bound inputs, and each
    run copies the inputs in and the outputs out.
    """

    def __init__(
        self, variant: Variant, arguments: Sequence[Any], last: Sequence[Any], stream: Stream
    ) -> None:
        entry = variant.entry
        self._stream, self._pool, self._arrays = stream, Pool(), [*arguments, *last]
        self._copied_in: dict[int, int] = {}  # sizes in bytes, by place among the arguments
        self._copied_out: dict[int, int] = {}
        for place, each in enumerate(entry.arguments):
            if each.name not in variant.bound:
                self._arrays[place] = DeviceArray(each, self._pool, stream).tensor
                (self._copied_in if each in entry.inputs else self._copied_out)[place] = each.nbytes
        self._graph = Graph(lambda captured: variant.function(self._arrays, captured, self._pool))

    def run(self, arguments: Sequence[Any]) -> None:
        self._copy(self._arrays, arguments, self._copied_in)
        self._graph.launch(self._stream)
        self._copy(arguments, self._arrays, self._copied_out)

    def _copy(self, targets: Sequence[Any], sources: Sequence[Any], sizes: dict[int, int]) -> None:
        for place, nbytes in sizes.items():
            if nbytes:
                addresses = targets[place].data_ptr(), sources[place].data_ptr()
                memory.copy(*addresses, nbytes, self._stream)
