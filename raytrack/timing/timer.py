"""Named spans and waits."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from raytrack.timing.estimator import RuntimeEstimator
from raytrack.timing.events import EventPool, EventSource
from raytrack.timing.timings import EVALUATE, Timings, Total


class Timer:
    """Adds up time by name, in constant memory. Safe across threads and exceptions.

    A span has the name it is given, wherever it is nested. On a GPU it measures the device's time
    without waiting for the device, so a span that has not finished there counts in the next report.

    Args:
        total_steps: The length of the run. With it, reports include ``time/remaining_estimate``.
        every: The spans that run only every so many steps, as in ``{"evaluate": 25}``.
        unit: Of the remaining time: seconds, minutes, hours or days.
        device: False times the host even where there is a GPU.
        clock: Seconds on a monotonic clock.

    >>> timer = Timer()
    >>> with timer("policy/rollout"):
    ...     pass
    >>> timer.collect().summary()["timing/policy/rollout/count"]
    1
    """

    def __init__(
        self,
        total_steps: int | None = None,
        every: Mapping[str, int] | None = None,
        *,
        unit: str = "seconds",
        device: bool | EventSource = True,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        if total_steps is None and (every or unit != "seconds"):
            raise ValueError("every and unit shape the remaining time, which needs total_steps too")
        self._estimator = None if total_steps is None else RuntimeEstimator(total_steps, every, unit=unit)
        self._clock = clock
        self._lock = threading.Lock()
        self._spans: dict[str, list[Any]] = {}
        self._open_waits: dict[object, tuple[str, float]] = {}
        self._rest = Timings()
        self._since = clock()
        self._evaluation_ended: float | None = None
        self._reported = False
        source = _gpu() if device is True else device
        self._events = EventPool(source, self.record) if source else None

    def __call__(self, name: str) -> AbstractContextManager[None]:
        """Time a ``with`` block. The name ``evaluate`` also gives the ``eval/`` figures."""
        if self._events is not None or name == EVALUATE:
            return self._special_span(name)
        # Setting the slots here saves a Python-level __init__ on the hottest path.
        span = _Span()
        span.timer = self
        span.name = name
        return span

    @contextmanager
    def wait(self, name: str) -> Iterator[None]:
        """Time a block in which this process only waits. One that spans a report is split there."""
        token = object()
        with self._lock:
            self._open_waits[token] = name, self._clock()
        try:
            yield
        finally:
            with self._lock:
                self._rest += Timings(waits={name: Total(self._clock() - self._open_waits.pop(token)[1], 1)})

    def record(self, name: str, seconds: float) -> None:
        """Add a span that was measured elsewhere."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"seconds must be finite and not negative, got {seconds!r} for {name!r}")
        with self._lock:
            total = self._spans.setdefault(name, [0.0, 0, None])
            total[:] = total[0] + float(seconds), total[1] + 1, None

    def count(self, name: str, amount: float) -> None:
        """Add tokens or samples, to be reported as ``throughput/<name>_per_second``."""
        self.add(Timings(counts={name: float(amount)}))

    def add(self, timings: Timings) -> None:
        """Add what another process collected, usually as ``timings.under("policy")``."""
        with self._lock:
            self._rest += timings

    def collect(self, drain: bool = False) -> Timings:
        """Return the totals since the last call and clear them. ``drain`` waits for the GPU first."""
        peak = None
        if self._events is not None:
            self._events.read(drain)
            peak = self._events.source.peak_memory()
        with self._lock:
            now = self._clock()
            to_wall = time.time() - now
            spans = {
                name: Total(seconds, runs, None if ended is None else ended + to_wall)
                for name, (seconds, runs, ended) in self._spans.items()
            }
            timings = Timings(spans, elapsed=now - self._since, peak_gpu_bytes=peak) + self._rest
            for token, (name, started) in self._open_waits.items():
                timings += Timings(waits={name: Total(now - started, 0)})
                self._open_waits[token] = name, now
            self._spans, self._rest, self._since = {}, Timings(), now
        return timings

    @contextmanager
    def _special_span(self, name: str) -> Iterator[None]:
        span = _Span()
        span.timer, span.name = self, name
        span.__enter__()
        if name == EVALUATE and self._evaluation_ended is not None:
            self.add(Timings(between_evals=span.started - self._evaluation_ended))
        mark = self._events.start() if self._events else None
        try:
            yield
        finally:
            if not (self._events and mark and self._events.stop(name, mark)):
                span.__exit__(None, None, None)
            if name == EVALUATE:
                self._evaluation_ended = self._clock()


class _Span:
    __slots__ = ("name", "started", "timer")
    timer: Timer
    name: str

    def __enter__(self) -> None:
        self.started = self.timer._clock()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        timer = self.timer
        now = timer._clock()
        with timer._lock:
            try:
                total = timer._spans[self.name]
            except KeyError:
                total = timer._spans[self.name] = [0.0, 0, None]
            total[0] += now - self.started
            total[1] += 1
            total[2] = now


def _gpu() -> EventSource | None:
    if "torch" not in sys.modules:
        return None
    from raytrack.timing.cuda import cuda_events

    return cuda_events()
