"""The threads on which W&B's client is called. Unlike an executor's, a process need not wait for them at its exit."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

Call = Callable[[], None]


class CallQueue:
    """Makes calls in order, on one thread, each through ``guarded``."""

    def __init__(self, name: str, guarded: Callable[[Call], None]) -> None:
        self._guarded = guarded
        self._calls: queue.Queue[Call | None] = queue.Queue()
        self.thread = threading.Thread(target=self._work, name=name, daemon=True)
        self.thread.start()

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


class BackgroundCall:
    """Makes one call on a thread of its own. ``outcome`` gets what it returns or raises."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.outcome: Future[Any] = Future()
        self.thread = threading.Thread(target=self._work, args=[call], daemon=True)
        self.thread.start()

    def _work(self, call: Callable[[], Any]) -> None:
        try:
            self.outcome.set_result(call())
        except BaseException as error:
            self.outcome.set_exception(error)
