"""The ``with`` block of a span or a wait, and the sum of its runs on the host's clock."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator
from typing import Any

from raytrack.timing.events import DeviceClock
from raytrack.timing.timings import Total


class Tally:
    """The runs of one name since the last cut. They may overlap, on threads or in tasks. Guarded by ``lock``."""

    def __init__(
        self,
        name: str,
        is_wait: bool,
        clock: Callable[[], float],
        lock: AbstractContextManager[bool],
        device: DeviceClock | None,
    ) -> None:
        self.key = name, is_wait
        self.label = f"wait/{name}" if is_wait else name
        self.clock, self.lock, self.device = clock, lock, device
        self.open = self.runs = 0
        self.changed = self.ended = 0.0  # When a run last began or ended, and when one last ended.
        self.finished = 0.0  # The whole length of the runs that ended.
        self.covered = self.overlap = 0.0  # Time with any run open, and the further runs' time in it.

    def pass_time(self, now: float) -> None:
        """Only while a run is open."""
        self.covered += now - self.changed
        self.overlap += (self.open - 1) * (now - self.changed)
        self.changed = now

    def take(self, now: float, to_wall: float) -> Total | None:
        """A span's run counts whole where it ends. A wait's is split at each cut."""
        if self.open:
            self.pass_time(now)
        elif not self.runs:
            return None
        covered = self.covered if self.overlap else None
        total = None
        if self.key[1]:
            total = Total(self.covered + self.overlap, self.runs, None, covered)
        elif self.runs:
            total = Total(self.finished, self.runs, self.ended + to_wall, covered)
        self.runs, self.finished, self.covered, self.overlap = 0, 0.0, 0.0, 0.0
        return total


class Span(ContextDecorator):
    """Each use gets its own, which is how an exit finds its entry among overlapping ones."""

    __slots__ = ("_entries", "_tally")

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._entries: list[tuple[float, Any, Any]] = []

    def __enter__(self) -> None:
        tally, shown = self._tally, None
        profiler = sys.modules.get("torch.autograd.profiler")
        if profiler is not None and getattr(profiler, "_is_profiler_enabled", False):
            shown = profiler.record_function(tally.label)
            shown.__enter__()
        mark = tally.device.start() if tally.device else None
        with tally.lock:
            now = tally.clock()
            if tally.open:
                tally.pass_time(now)
            tally.changed = now
            tally.open += 1
        self._entries.append((now, mark, shown))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        tally = self._tally
        started, mark, shown = self._entries.pop()
        with tally.lock:
            tally.ended = now = tally.clock()
            if tally.open == 1:
                tally.covered += now - tally.changed
            else:
                tally.pass_time(now)
            tally.open -= 1
            tally.runs += 1
            tally.finished += now - started
        if mark is not None and tally.device:
            tally.device.stop(tally.key, mark, now - started)
        if shown is not None:
            shown.__exit__(None, None, None)


def compiling() -> bool:
    """True only as ``torch.compile`` traces the caller."""
    compiler = sys.modules.get("torch.compiler")
    try:
        return compiler is not None and compiler.is_dynamo_compiling()
    except AttributeError:  # Another thread is still importing it.
        return False
