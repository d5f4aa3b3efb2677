"""``Timer``, with which a training loop times its spans and waits. ``reporting.py`` takes it through a report."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from raytrack._log import Once
from raytrack.inside import signs
from raytrack.metrics.later import Later, is_tensor, on_gpu, whole
from raytrack.timing.cuda import CudaEvents
from raytrack.timing.estimator import RuntimeEstimator
from raytrack.timing.events import DeviceClock, EventSource
from raytrack.timing.interval import Interval
from raytrack.timing.spans import Span, Tally, compiling
from raytrack.timing.timings import EVALUATE, Timings, Total

_READ_AMOUNTS_FROM = 64  # Past this many counts on the GPU, each new one first reads those that have arrived.


class Timer:
    """Adds up time by name, in constant memory. Safe across threads and exceptions.

    A span has the name it is given, wherever it is nested. On a GPU it has both its host time and its
    device time, and never waits for the device.

    ``session.report(timer=...)`` reports these names. A span counts in the first report after it ends.

    - ``timing/<span>/mean``, ``min`` and ``max`` are a rank's seconds in the span, over the ranks that ran it.
      ``count`` is summed over ranks. ``share`` is its part of the time since the last report, with each moment counted
      once.
    - ``timing/<span>/slowest_rank`` is ``None`` when the totals are within 20%, or when the ranks left the span
      together, as they do after a collective.
    - ``timing/<span>/host_seconds`` and ``device_seconds`` come on a GPU, where the other figures use the device's
      clock. Device time includes idle gaps.
    - ``wait/<name>/...`` are the same for a wait, in host time, with ``gpu_idle_seconds`` and ``gpu_idle_share``.
      ``wait/report`` is how long the previous report blocked, and ``wait/save`` is the stall for a ``state``.
    - ``throughput/<name>_per_second`` comes from ``count``.
    - ``gpu/peak_memory_bytes`` is the highest ``max_memory_allocated`` of any rank, which raytrack never resets.
    - ``eval/blocked_seconds`` is the time in the span ``evaluate``, and ``eval/wait_time_between_evals`` is the time
      from one evaluation's end to the next one's start.
    - ``time/remaining_estimate`` is in the unit that ``time/remaining_unit`` names. Its state travels in the
      checkpoint.

    In a sweep, each span, wait and count shows the watchdog that the trial is making progress.

    Work on a side stream counts only once it is joined. The host's clock alone times spans on other threads, spans
    during graph capture, and spans beyond 8,192 unfinished ones. While ``torch.profiler`` records, each span shows
    under its name. A span inside ``torch.compile`` does not break the graph, and is not timed.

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
        self.estimator: RuntimeEstimator | None = None
        if total_steps is not None:
            self.estimator = RuntimeEstimator(total_steps, every, unit=unit)
        self._clock = clock
        self._lock = threading.RLock()  # A signal handler may use the timer.
        self._spans: dict[str, Tally] = {}
        self._waits: dict[str, Tally] = {}
        self._counts: dict[str, float] = {}
        self._amounts: deque[tuple[str, Later]] = deque()
        self._added: Timings | None = None
        self._unread: deque[Interval] = deque()  # Cut by collect, and not yet finished on the device.
        self._since = clock()
        self._evaluation_ended: float | None = None
        self._compiled: str | None = None  # A span that torch.compile has traced.
        self.was_reported = False
        self._once = Once()
        signs.forward_from_program()
        self._device: DeviceClock | None = None
        if device is True:
            self._device = DeviceClock(CudaEvents(), clock)
        elif device:
            self._device = DeviceClock(device, clock)

    def __call__(self, name: str) -> AbstractContextManager[None]:
        """Time a ``with`` block. The name ``evaluate`` also gives the ``eval/`` figures.

        Args:
            name: It is reported under ``timing/<name>``.
        """
        if compiling():
            return self._untimed(name)
        span = Span(self._spans.get(name) or self._tally(name, is_wait=False))
        if name == EVALUATE:
            return self._evaluation(span)
        return span

    def wait(self, name: str) -> AbstractContextManager[None]:
        """Time a block in which this process only waits. One that spans a report is split there.

        Args:
            name: It is reported under ``wait/<name>``.
        """
        if compiling():
            return self._untimed(name)
        return Span(self._waits.get(name) or self._tally(name, is_wait=True))

    def record(self, name: str, seconds: float) -> None:
        """Add a span that was measured elsewhere.

        Args:
            name: As for a span.
            seconds: How long it took.
        """
        if not 0 <= seconds < math.inf:
            raise ValueError(f"seconds must be finite and not negative, got {seconds!r} for {name!r}")
        self.add(Timings({name: Total(float(seconds), 1)}))

    def count(self, name: str, amount: Any) -> None:
        """Add tokens or samples, to be reported as ``throughput/<name>_per_second``. Never waits for the GPU.

        Args:
            name: What is counted.
            amount: A number, or a tensor of one element.
        """
        if is_tensor(amount) and math.prod(amount.shape) != 1:
            raise ValueError(f"the count of {name!r} must be one number, got a tensor of shape {tuple(amount.shape)}")
        amount = whole(amount)
        signs.give()
        with self._lock:
            if not on_gpu(amount):
                self._counts[name] = self._counts.get(name, 0.0) + float(amount)
                return
            self._amounts.append((name, Later(float, amount)))
            while len(self._amounts) > _READ_AMOUNTS_FROM and self._amounts[0][1].ready():
                name, arrived = self._amounts.popleft()
                self._counts[name] = self._counts.get(name, 0.0) + arrived.value()

    def add(self, timings: Timings) -> None:
        """Add what another process's timer collected.

        Args:
            timings: From its ``collect``, usually as ``timings.under("policy")``.
        """
        if timings.elapsed:  # That process ran at the same time as this one.
            timings = replace(timings, elapsed=0.0)
        signs.give()
        with self._lock:
            self._added = (self._added or Timings()) + timings

    def collect(self, drain: bool = False) -> Timings:
        """Return the ``Timings`` since the last call, and clear them.

        Args:
            drain: Wait for the GPU to finish those spans. Otherwise, if it has not, all of these totals come with a
                later call.
        """
        intervals = deque(self._cut())
        timings = Timings()
        while intervals and (drain or intervals[0].ready(to_its_end=False)):
            timings += intervals.popleft().timings(to_its_end=drain)
        self._unread += intervals
        return timings

    # ``Reporter`` calls the next two, and reads ``estimator`` and ``was_reported``. They are no part of the API.

    def cut_for_report(self) -> list[Interval]:
        self.was_reported = True
        return self._cut()

    def warn_of_missing_phase(self, name: str) -> None:
        self._once.warn(name, f"every names {name!r}, but no span or wait of that name has run.")

    def _cut(self) -> list[Interval]:
        """End the current interval, and return all that have not been handed out yet, oldest first."""
        if self._compiled is not None:
            message = (
                f"The span {self._compiled!r} is inside torch.compile, so it is not timed. Put it around the call."
            )
            self._once.warn("compiled", message)
        device = self._device
        peak = None
        if device:
            peak = device.source.peak_memory()
        with self._lock:
            now = self._clock()
            to_wall = time.time() - now
            spans = _take_totals(self._spans, now, to_wall)
            waits = _take_totals(self._waits, now, to_wall)
            on_host = Timings(spans, waits, self._counts, now - self._since, peak_gpu_bytes=peak)
            stretch = None
            if device:
                stretch = device.cut()
            intervals = [*self._unread, Interval(on_host, self._added, list(self._amounts), device, stretch)]
            self._counts = {}
            self._amounts = deque()
            self._added = None
            self._unread = deque()
            self._since = now
        return intervals

    def _tally(self, name: str, is_wait: bool) -> Tally:
        """Make the tally of a name, at its first use."""
        kind = "span"
        tallies = self._spans
        if is_wait:
            kind = "wait"
            tallies = self._waits
        if not isinstance(name, str):
            raise TypeError(f"a {kind}'s name must be a string, got {name!r}")
        with self._lock:
            return tallies.setdefault(name, Tally(name, is_wait, self._clock, self._lock, self._device))

    def _untimed(self, name: str) -> AbstractContextManager[None]:
        """Time nothing. A compiled graph cannot read a clock, but it can set an attribute for a later warning."""
        self._compiled = name
        return nullcontext()

    @contextmanager
    def _evaluation(self, span: Span) -> Iterator[None]:
        if self._evaluation_ended is not None:
            self.add(Timings(between_evals=self._clock() - self._evaluation_ended))
        try:
            with span:
                yield
        finally:
            self._evaluation_ended = self._clock()


def _take_totals(tallies: dict[str, Tally], now: float, to_wall: float) -> dict[str, Total]:
    totals = {}
    for name, tally in tallies.items():
        total = tally.take(now, to_wall)
        if total is not None:
            totals[name] = total
    return totals
