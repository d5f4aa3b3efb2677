"""Device time from pooled event pairs, read only once the device has passed them."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Protocol

_READ_FROM = 64
_MOST_PENDING = 8192


class EventSource(Protocol):
    """Makes events with the ``record``, ``query``, ``synchronize`` and ``elapsed_time`` of CUDA's."""

    def device(self) -> Hashable | None:
        """The current device, or ``None`` while events must not be used."""

    def event(self) -> Any: ...

    def peak_memory(self) -> int | None: ...


class EventPool:
    """Only the thread that made the pool touches events; spans on other threads use the host's clock."""

    def __init__(self, source: EventSource, on_time: Callable[[str, float], None]) -> None:
        self.source = source
        self._on_time = on_time
        self._thread = threading.get_ident()
        self._free: dict[Hashable, list[Any]] = {}
        self._pending: deque[tuple[str, Hashable, Any, Any]] = deque()

    def start(self) -> tuple[Hashable, Any] | None:
        """Mark the start of a span, or return ``None`` if the host has to time it."""
        device = self._device()
        if device is None:
            return None
        if len(self._pending) >= _READ_FROM:
            self.read()
        return (device, self._recorded(device)) if len(self._pending) < _MOST_PENDING else None

    def stop(self, name: str, mark: tuple[Hashable, Any]) -> bool:
        """Mark the end of a span. False if the device changed or a graph capture began meanwhile."""
        device, start = mark
        if self._device() != device:
            return False
        self._pending.append((name, device, start, self._recorded(device)))
        return True

    def read(self, drain: bool = False) -> None:
        """Pass on the finished spans. Only ``drain`` waits for the device."""
        if self._device() is None:
            return
        while self._pending:
            name, device, start, end = self._pending[0]
            if drain:
                start.synchronize()
                end.synchronize()
            elif not (end.query() and start.query()):
                return
            self._pending.popleft()
            self._on_time(name, start.elapsed_time(end) / 1000)
            self._free[device] += start, end

    def _device(self) -> Hashable | None:
        return self.source.device() if threading.get_ident() == self._thread else None

    def _recorded(self, device: Hashable) -> Any:
        # An event belongs to the device of its first record, so each device has its own pool.
        free = self._free.setdefault(device, [])
        event = free.pop() if free else self.source.event()
        event.record()
        return event
