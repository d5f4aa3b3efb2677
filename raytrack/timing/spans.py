"""The ``with`` block of a ``Timer``'s span or wait, and the sum of its runs on the host's clock.

``Span`` runs many times in each training step, so it makes as few calls as it can.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator
from typing import Any

from raytrack.inside import signs
from raytrack.timing.events import DeviceClock, Mark
from raytrack.timing.timings import EVALUATE, Total

_ACTIVITIES = {EVALUATE: signs.VALIDATION, "save": signs.SAVE}  # The spans whose length the watchdog learns apart.
_pulse = signs.pulse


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
        self.is_wait = is_wait
        self.label = name  # As ``torch.profiler`` shows it.
        if is_wait:
            self.label = f"wait/{name}"
        self.activity = _ACTIVITIES.get(name)
        self.clock = clock
        self.lock = lock
        self.device = device
        self.open = 0  # How many runs are under way.
        self.runs = 0  # How many have ended.
        self.changed = 0.0  # When a run last began or ended.
        self.ended = 0.0  # When one last ended.
        self.finished = 0.0  # The whole length of the runs that ended.
        self.covered = 0.0  # The time with any run open.
        self.overlap = 0.0  # The time of the further runs that were open meanwhile.

    def pass_time(self, now: float) -> None:
        """Count the time since the last change. Call it only while a run is open."""
        self.covered += now - self.changed
        self.overlap += (self.open - 1) * (now - self.changed)
        self.changed = now

    def take(self, now: float, to_wall: float) -> Total | None:
        """Return the total since the last cut, and start again. ``to_wall`` is the wall clock's lead on ours.

        A span's run counts whole where it ends. A wait's is split at each cut.
        """
        if self.open:
            self.pass_time(now)
        elif not self.runs:
            return None
        covered = None
        if self.overlap:
            covered = self.covered
        total = None
        if self.is_wait:
            total = Total(self.covered + self.overlap, self.runs, None, covered)
        elif self.runs:
            total = Total(self.finished, self.runs, self.ended + to_wall, covered)
        self.runs = 0
        self.finished = self.covered = self.overlap = 0.0
        return total


class Span(ContextDecorator):
    """One ``with`` block. Each use gets its own, which is how an exit finds its entry among overlapping ones."""

    __slots__ = ("_entries", "_tally")

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        # The start on the host, the start on the device and the profiler's range. A decorator may be entered again.
        self._entries: list[tuple[float, Mark | None, Any]] = []

    def __enter__(self) -> None:
        tally = self._tally
        profiled = None
        profiler = sys.modules.get("torch.autograd.profiler")
        if profiler is not None and getattr(profiler, "_is_profiler_enabled", False):
            profiled = profiler.record_function(tally.label)
            profiled.__enter__()
        mark = None
        if tally.device:
            mark = tally.device.start()
        with tally.lock:
            now = tally.clock()
            if tally.open:
                tally.pass_time(now)
            tally.changed = now
            tally.open += 1
        self._entries.append((now, mark, profiled))
        _pulse.count += 1
        if tally.activity:
            signs.begin(self, tally.activity)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        tally = self._tally
        started, mark, profiled = self._entries.pop()
        with tally.lock:
            tally.ended = now = tally.clock()
            if tally.open == 1:
                tally.covered += now - tally.changed
            else:
                tally.pass_time(now)
            tally.open -= 1
            tally.runs += 1
            tally.finished += now - started
        _pulse.count += 1
        if tally.activity:
            signs.end(self)
        if mark is not None and tally.device:
            tally.device.stop(tally.key, mark, now - started)
        if profiled is not None:
            profiled.__exit__(None, None, None)


def compiling() -> bool:
    """Say whether ``torch.compile`` is tracing the caller."""
    compiler = sys.modules.get("torch.compiler")
    try:
        return compiler is not None and compiler.is_dynamo_compiling()
    except AttributeError:  # Another thread is still importing it.
        return False
