"""Run a call in the background, where the process must be able to exit without it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(work: Callable[..., T], *arguments: Any, **options: Any) -> Future[T]:
    """Call ``work`` on a daemon thread of its own. The future gets what it returns or raises.

    An executor would hold up the process's exit for a call that waits for an answer which never comes.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work(*arguments, **options))
        except BaseException as error:
            outcome.set_exception(error)

    outcome.set_running_or_notify_cancel()
    threading.Thread(target=run, name="raytrack", daemon=True).start()
    return outcome
