"""Named spans and waits."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from raytrack._log import Once
from raytrack.metrics.later import Later, is_tensor, on_gpu, whole
from raytrack.timing.cuda import CudaEvents
from raytrack.timing.estimator import RuntimeEstimator
from raytrack.timing.events import DeviceClock, EventSource
from raytrack.timing.interval import Interval
from raytrack.timing.spans import Span, Tally, compiling
from raytrack.timing.timings import EVALUATE, Timings, Total

_READ_AMOUNTS_FROM = 64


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
        self._estimator = None if total_steps is None else RuntimeEstimator(total_steps, every, unit=unit)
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
        self._compiled: str | None = None
        self._reported = False
        self._once = Once()
        source = CudaEvents() if device is True else device
        self._device = DeviceClock(source, clock) if source else None

    def __call__(self, name: str) -> AbstractContextManager[None]:
        """Time a ``with`` block. The name ``evaluate`` also gives the ``eval/`` figures.

        Args:
            name: It is reported under ``timing/<name>``.
        """
        if compiling():
            return self._untimed(name)
        span = Span(self._spans.get(name) or self._tally(name, False))
        return self._evaluation(span) if name == EVALUATE else span

    def wait(self, name: str) -> AbstractContextManager[None]:
        """Time a block in which this process only waits. One that spans a report is split there.

        Args:
            name: It is reported under ``wait/<name>``.
        """
        if compiling():
            return self._untimed(name)
        return Span(self._waits.get(name) or self._tally(name, True))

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
        with self._lock:
            self._added = (self._added or Timings()) + (replace(timings, elapsed=0.0) if timings.elapsed else timings)

    def collect(self, drain: bool = False) -> Timings:
        """Return the ``Timings`` since the last call, and clear them.

        Args:
            drain: Wait for the GPU to finish those spans. Otherwise, if it has not, all of these totals come with a
                later call.
        """
        intervals, timings = deque(self._cut()), Timings()
        while intervals and (drain or intervals[0].ready(to_its_end=False)):
            timings += intervals.popleft().timings(to_its_end=drain)
        self._unread += intervals
        return timings

    def _cut(self) -> list[Interval]:
        """All that has not been handed out yet, oldest first."""
        if self._compiled is not None:
            message = (
                f"The span {self._compiled!r} is inside torch.compile, so it is not timed. Put it around the call."
            )
            self._once.warn("compiled", message)
        device = self._device
        peak = device.source.peak_memory() if device else None
        with self._lock:
            now = self._clock()
            to_wall = time.time() - now
            spans, waits = (
                {name: total for name, tally in tallies.items() if (total := tally.take(now, to_wall))}
                for tallies in (self._spans, self._waits)
            )
            on_host = Timings(spans, waits, self._counts, now - self._since, peak_gpu_bytes=peak)
            newest = Interval(on_host, self._added, list(self._amounts), device, device.cut() if device else None)
            intervals = [*self._unread, newest]
            self._counts, self._amounts, self._added, self._unread, self._since = {}, deque(), None, deque(), now
        return intervals

    def _tally(self, name: str, is_wait: bool) -> Tally:
        if not isinstance(name, str):
            raise TypeError(f"a {'wait' if is_wait else 'span'}'s name must be a string, got {name!r}")
        with self._lock:
            tallies = self._waits if is_wait else self._spans
            return tallies.setdefault(name, Tally(name, is_wait, self._clock, self._lock, self._device))

    def _untimed(self, name: str) -> AbstractContextManager[None]:
        """A compiled graph cannot read a clock. It can set an attribute, which is how the warning gets out."""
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
