"""Time a ``Timer``'s spans on the device, without ever waiting for it.

Each run of a span records an event at its start and another at its end. The pair is read only once the device has
passed it, and both events are then used again. This runs at every span, so its records are plain tuples.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Protocol

_READ_FROM = 64  # With this many unread runs, each new one first reads those that have finished.
_MOST_PENDING = 8192  # Past this many, only the host times a run.

Mark = tuple[Any, list[Any], Any]  # A stream, its free events, and the event that was recorded on it.
Run = tuple[Hashable, float, Mark, Any]  # The span's key, its seconds on the host, its start, and its end event.


class EventSource(Protocol):
    """Makes events with the ``record``, ``query``, ``synchronize`` and ``elapsed_time`` of CUDA's."""

    def device(self) -> Hashable | None:
        """Return the stream that work goes to now, or ``None`` while events must not be used."""

    def event(self) -> Any:
        """Make a new event for that stream."""

    def peak_memory(self) -> int | None: ...


class Stretch:
    """The events between two cuts. The one that closes a stretch opens the next, so no device time is left out."""

    def __init__(self, began: float, stream: Any = None, opening: Any = None) -> None:
        self.began = began
        self.stream = stream
        self.opening = opening
        self.lead = 0.0  # Host seconds before the opening event, in the stretch where the device was first used.
        self.closing: Any = None
        self.runs: deque[Run] = deque()
        self.totals: dict[Hashable, tuple[float, float]] = {}  # Host and device seconds of the runs read so far.

    def read(self, wait: bool) -> bool:
        """Add up the runs that the device has finished, and say whether that is all of them."""
        closed = self.closing is not None and self.closing.query()
        while self.runs:
            key, host, (stream, free, start), end = self.runs[0]
            if not ((closed and stream is self.stream) or end.query()):
                if not wait:
                    return False
                end.synchronize()
            self.runs.popleft()
            host_total, device_total = self.totals.get(key, (0.0, 0.0))
            self.totals[key] = host_total + host, device_total + start.elapsed_time(end) / 1000
            free += start, end
        return True

    def elapsed(self, wait: bool) -> float | None:
        """Return how long the device took over this stretch, if that is known."""
        if self.closing is None:
            return None
        if not self.closing.query():
            if not wait:
                return None
            self.closing.synchronize()
        return self.lead + self.opening.elapsed_time(self.closing) / 1000


class DeviceClock:
    """Records the events of one timer. Only the thread that made it does; other threads use the host's clock."""

    def __init__(self, source: EventSource, clock: Callable[[], float]) -> None:
        self.source = source
        self._clock = clock
        self._thread = threading.get_ident()
        self._free: dict[Hashable, list[Any]] = {}
        self._stretch = Stretch(clock())
        self._last: tuple[Any, list[Any]] = None, []  # The stream of the last run, and its free events.

    def on_its_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def stream(self) -> Any:
        """Return the current stream, or ``None`` where events must not be touched."""
        if threading.get_ident() != self._thread:
            return None
        return self.source.device()

    def start(self) -> Mark | None:
        """Mark the start of a run, or return ``None`` if only the host can time it."""
        stream = self.stream()
        if stream is None:
            return None
        stretch = self._stretch
        if stretch.opening is None:
            stretch.opening = self._recorded([])
            stretch.stream = stream
            stretch.lead = self._clock() - stretch.began
        if len(stretch.runs) >= _READ_FROM:
            stretch.read(wait=False)
            if len(stretch.runs) >= _MOST_PENDING:
                return None
        if stream is not self._last[0]:  # A stream is slow to hash, and seldom changes.
            self._last = stream, self._free.setdefault(stream, [])
        free = self._last[1]
        return stream, free, self._recorded(free)

    def stop(self, key: Hashable, mark: Mark, host_seconds: float) -> None:
        """Mark the end of a run, unless the stream changed or a graph capture began meanwhile."""
        stream = self.stream()
        if stream is mark[0] or (stream is not None and stream == mark[0]):
            self._stretch.runs.append((key, host_seconds, mark, self._recorded(mark[1])))

    def cut(self) -> Stretch:
        """End the current stretch and return it."""
        stream = self.stream()
        event = None
        if stream is not None:
            event = self._recorded([])
        stretch = self._stretch
        self._stretch = Stretch(self._clock(), stream, event)
        if event is not None and stretch.opening is not None and stream == stretch.stream:
            stretch.closing = event
        return stretch

    def _recorded(self, free: list[Any]) -> Any:
        """Record an event on the current stream: a free one if there is any, or else a new one."""
        event = free.pop() if free else self.source.event()
        event.record()
        return event
