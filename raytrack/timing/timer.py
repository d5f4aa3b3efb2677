"""Named spans and waits."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from raytrack._log import Once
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
        self._host_spans: dict[str, _HostSpan] = {}
        self._open_waits: dict[object, tuple[str, float]] = {}
        self._rest = Timings()
        self._since = clock()
        self._evaluation_ended: float | None = None
        self._reported = False
        self._once = Once()
        source = _gpu() if device is True else device
        self._events = EventPool(source, self.record) if source else None

    def __call__(self, name: str) -> AbstractContextManager[None]:
        """Time a ``with`` block. The name ``evaluate`` also gives the ``eval/`` figures."""
        try:
            return self._host_spans[name]
        except KeyError:
            if not isinstance(name, str):
                raise TypeError(f"a span's name must be a string, got {name!r}") from None
        if self._events is not None or name == EVALUATE:
            return self._special_span(name)
        with self._lock:
            return self._host_spans.setdefault(name, _HostSpan(self._clock, self._lock))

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
        self.add(Timings({name: Total(float(seconds), 1)}))

    def count(self, name: str, amount: float) -> None:
        """Add tokens or samples, to be reported as ``throughput/<name>_per_second``."""
        self.add(Timings(counts={name: float(amount)}))

    def add(self, timings: Timings) -> None:
        """Add what another process collected, usually as ``timings.under("policy")``."""
        with self._lock:
            self._rest += replace(timings, elapsed=0.0) if timings.elapsed else timings

    def collect(self, drain: bool = False) -> Timings:
        """Return the totals since the last call and clear them. ``drain`` waits for the GPU first."""
        peak = None
        if self._events is not None:
            self._events.read(drain)
            peak = self._events.source.peak_memory()
        with self._lock:
            now = self._clock()
            to_wall = time.time() - now
            totals = {name: span.take(to_wall) for name, span in self._host_spans.items()}
            spans = {name: total for name, total in totals.items() if total.runs}
            timings = Timings(spans, elapsed=now - self._since, peak_gpu_bytes=peak) + self._rest
            for token, (name, started) in self._open_waits.items():
                timings += Timings(waits={name: Total(now - started, 0)})
                self._open_waits[token] = name, now
            self._rest, self._since = Timings(), now
        return timings

    @contextmanager
    def _special_span(self, name: str) -> Iterator[None]:
        started = self._clock()
        if name == EVALUATE and self._evaluation_ended is not None:
            self.add(Timings(between_evals=started - self._evaluation_ended))
        mark = self._events.start() if self._events else None
        try:
            yield
        finally:
            ended = self._clock()
            if not (self._events and mark and self._events.stop(name, mark)):
                self.add(Timings({name: Total(ended - started, 1, time.time())}))
            if name == EVALUATE:
                self._evaluation_ended = ended


class _HostSpan:
    """All the runs of one name. Appending to a list is atomic, so the hot path takes no lock.

    Runs that overlap on several threads may swap start times, which leaves their sum as it is.
    """

    __slots__ = ("_clock", "_done", "_ended", "_lock", "_runs", "_seconds", "_starts")

    def __init__(self, clock: Callable[[], float], lock: AbstractContextManager[bool]) -> None:
        self._clock, self._lock = clock, lock
        self._starts: list[float] = []
        self._done: list[float] = []
        self._seconds, self._runs, self._ended = 0.0, 0, 0.0

    def __enter__(self) -> None:
        self._starts.append(self._clock())

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        started = self._starts.pop()
        self._ended = now = self._clock()
        self._done.append(now - started)
        if len(self._done) > 256:
            with self._lock:
                self._fold()

    def take(self, to_wall: float) -> Total:
        """With the lock held."""
        self._fold()
        total = Total(self._seconds, self._runs, self._ended + to_wall)
        self._seconds, self._runs = 0.0, 0
        return total

    def _fold(self) -> None:
        done = self._done[:]
        del self._done[: len(done)]
        self._seconds += sum(done)
        self._runs += len(done)


def _gpu() -> EventSource | None:
    if "torch" not in sys.modules:
        return None
    from raytrack.timing.cuda import cuda_events

    return cuda_events()
