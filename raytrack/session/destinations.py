"""Where this process's reports go."""

import sys
import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from raytrack import _ranks

if TYPE_CHECKING:
    from raytrack._ray.channel import Brief, Note
    from raytrack.store.folder import Folder

worker: Any = None  # The destination in a worker of ``as_trainable``.
through_handle: ContextVar[Any] = ContextVar("through_handle", default=None)


class Trainer(Protocol):
    """A worker of a plain Ray trainer, which stores checkpoints by itself."""

    has_ranks: bool
    plan: Any

    def checkpoint(self) -> Any: ...

    def send(self, metrics: dict[str, Any], checkpoint: Any) -> None: ...


class Trial(Protocol):
    """One attempt at a Tune trial: its function, a worker or a handle. raytrack stores its checkpoints."""

    has_ranks: bool
    plan: Any
    leads: bool
    folder: "Folder"
    brief: "Brief | None"
    loop_thread: threading.Thread | None  # None if raytrack cannot see the loop end, and so leaves nothing for then.
    attempt: Any

    def checkpoint(self) -> Any: ...

    def next_folder(self) -> "Folder":
        """Call it on every rank. It returns once Tune has seen the earlier reports, and wants the trial to go on."""

    def stored(self, folder: "Folder") -> None:
        """``checkpoint`` is this one from now on."""

    def deliver(self, metrics: dict[str, Any], note: "Note | None") -> None: ...


def current() -> Any:
    """A ``Trial``, a ``Trainer``, or ``None`` outside Ray."""
    if handled := through_handle.get():
        return handled
    if worker is not None or "ray.train" not in sys.modules:
        return worker
    from raytrack._ray.context import destination

    return destination()


def connect(destination: Trial | Trainer | None, timeout: float | None = None) -> _ranks.Ranks | None:
    """The other ranks that report with this one, if there are any."""
    if worker:
        return worker.connect(timeout)
    if destination is None or destination.has_ranks:
        return _ranks.current(timeout or _ranks.DEFAULT_TIMEOUT)
    return None
