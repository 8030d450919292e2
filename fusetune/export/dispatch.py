"""Run multithreaded kernels on one shared thread, unless the main thread calls them.

TVM gives each calling thread a pool of its own, whose threads spin. A server with a thread for each
request would keep adding pools, and they would compete for the same processors.
"""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from fusetune.devices import native


class _Dispatcher:
    """Runs calls one at a time on a daemon thread.

    An executor doesn't suit, because it refuses work once the main thread has ended.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start afresh, with an empty queue and a new thread, as a forked child must."""
        self._calls: queue.SimpleQueue[tuple[Future[None], Callable[[], None]]] = (
            queue.SimpleQueue()
        )
        self._thread = threading.Thread(target=self._serve, name="fusetune kernels", daemon=True)
        self._starting = threading.Lock()
        self.main_thread_id = threading.main_thread().ident

    def run(self, call: Callable[[], None]) -> None:
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        self._calls.put((done := Future[None](), call))
        done.result()

    def _serve(self) -> None:
        while True:
            # Local variables here would keep the last call's arrays alive while the thread waits.
            _run_into_future(*self._calls.get())


def _run_into_future(done: Future[None], call: Callable[[], None]) -> None:
    try:
        call()
        done.set_result(None)
    except BaseException as error:
        done.set_exception(error)


_dispatcher = _Dispatcher()
os.register_at_fork(after_in_child=_dispatcher.reset)


def on_threads(threads: int, function: Callable[..., Any], *arguments: Any) -> None:
    """Call a kernel that was tuned for this many threads."""
    if threads == 1 or threading.get_ident() == _dispatcher.main_thread_id:
        native.use_threads(threads)
        function(*arguments)
        return

    def call() -> None:
        native.use_threads(threads)
        function(*arguments)

    _dispatcher.run(call)
