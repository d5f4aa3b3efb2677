"""Learn that a Tune function has returned, while it can still report.

Ray has no hook for that. But after the function, on its thread, Ray puts one last result on the attempt's result
queue. So the queue is wrapped, as the scheduler and the stopper are in the driver, and no method of Ray's is replaced.
The function's return value, its yields and ``tune.report`` go through the same queue, and so stay in order too.
"""

import threading
from collections.abc import Callable
from typing import Any


class _ResultQueue:
    def __init__(self, queue: Any, first: Callable[[], None]) -> None:
        self._queue, self._first = queue, first

    def put(self, *arguments: Any, **options: Any) -> None:
        self._first()
        self._queue.put(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


def call_before_each_result(destination: Any, function: Callable[[], None]) -> bool:
    """Have ``function`` called before each result of this attempt. False unless this is a Tune function's thread."""
    session: Any = getattr(destination, "_session", None)
    if destination.has_ranks or getattr(session, "training_thread", None) is not threading.current_thread():
        return False
    if not isinstance(session.result_queue, _ResultQueue):
        session.result_queue = _ResultQueue(session.result_queue, function)
    return True
