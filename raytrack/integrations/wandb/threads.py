"""Make calls to W&B's client in order, off the driver's thread. The process need not wait for them at its exit."""

import queue
from collections.abc import Callable
from concurrent.futures import Future

from raytrack._threads import in_background

Call = Callable[[], None]


class CallQueue:
    """Makes calls in order, on one thread, each through ``guarded``. ``ended`` is done once that thread is."""

    def __init__(self, guarded: Callable[[Call], None]) -> None:
        self._guarded = guarded
        self._calls: queue.Queue[Call | None] = queue.Queue()
        self.ended: Future[None] = in_background(self._work)

    def put(self, call: Call) -> None:
        self._calls.put(call)

    def waiting(self) -> int:
        return self._calls.qsize()

    def close(self) -> None:
        """Let the thread end once it has made the calls that are waiting."""
        self._calls.put(None)

    def _work(self) -> None:
        for call in iter(self._calls.get, None):
            self._guarded(call)
