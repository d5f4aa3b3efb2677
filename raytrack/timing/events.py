"""Device time from pooled event pairs, read only once the device has passed them."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Protocol

_READ_FROM = 64
_MOST_PENDING = 8192

Mark = tuple[Any, list[Any], Any]  # A stream, its free events, and the event that was recorded on it.


class EventSource(Protocol):
    """Makes events with the ``record``, ``query``, ``synchronize`` and ``elapsed_time`` of CUDA's."""

    def device(self) -> Hashable | None:
        """The stream that work goes to now, or ``None`` while events must not be used."""

    def event(self) -> Any:
        """A new event for that stream."""

    def peak_memory(self) -> int | None: ...


class Stretch:
    """The events between two cuts. The one that closes a stretch opens the next, so no device time is left out."""

    def __init__(self, began: float, stream: Any = None, opening: Any = None) -> None:
        self.began = began
        self.stream = stream
        self.opening = opening
        self.lead = 0.0  # Host seconds before the opening event, in the stretch where the device was first used.
        self.closing: Any = None
        self.runs: deque[tuple[Hashable, float, Mark, Any]] = deque()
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
            hosts, devices = self.totals.get(key, (0.0, 0.0))
            self.totals[key] = hosts + host, devices + start.elapsed_time(end) / 1000
            free += start, end
        return True

    def elapsed(self, wait: bool) -> float | None:
        """How long the device took over this stretch, if that is known."""
        if self.closing is None:
            return None
        if not self.closing.query():
            if not wait:
                return None
            self.closing.synchronize()
        return self.lead + self.opening.elapsed_time(self.closing) / 1000


class DeviceClock:
    """Only the thread that made it touches events; spans on other threads use the host's clock."""

    def __init__(self, source: EventSource, clock: Callable[[], float]) -> None:
        self.source = source
        self._clock = clock
        self._thread = threading.get_ident()
        self._free: dict[Hashable, list[Any]] = {}
        self._stretch = Stretch(clock())
        self._last: tuple[Any, list[Any]] = None, []

    def on_its_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def stream(self) -> Any:
        """``None`` where events must not be touched."""
        return self.source.device() if threading.get_ident() == self._thread else None

    def start(self) -> Mark | None:
        """Mark the start of a run, or return ``None`` if only the host can time it."""
        if (stream := self.stream()) is None:
            return None
        stretch = self._stretch
        if stretch.opening is None:
            stretch.stream, stretch.opening = stream, self._recorded([])
            stretch.lead = self._clock() - stretch.began
        if len(stretch.runs) >= _READ_FROM and not stretch.read(wait=False) and len(stretch.runs) >= _MOST_PENDING:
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
        stream = self.stream()
        event = None if stream is None else self._recorded([])
        stretch, self._stretch = self._stretch, Stretch(self._clock(), stream, event)
        if event is not None and stretch.opening is not None and stream == stretch.stream:
            stretch.closing = event
        return stretch

    def _recorded(self, free: list[Any]) -> Any:
        event = free.pop() if free else self.source.event()
        event.record()
        return event
