"""A timer's part in a report."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from raytrack.timing.interval import Interval
from raytrack.timing.timer import Timer
from raytrack.timing.timings import Timings, Total, summarize

_REPORT = "report"


class Reporter:
    """Takes a ``Timer`` through one ``session.report``."""

    def __init__(self, timer: Timer, step: int | None) -> None:
        if not isinstance(timer, Timer):
            raise TypeError(f"timer must be a raytrack.Timer, got {type(timer).__name__}")
        self._timer = timer
        self._estimator = timer._estimator
        self._step = step
        self._first = not timer._reported
        self._intervals: list[Interval] = []

    @property
    def wants_state(self) -> bool:
        """Whether this is the first report of a timer that estimates the remaining time."""
        return self._estimator is not None and self._first

    def restore(self, state: Mapping[str, Any]) -> None:
        # A checkpoint from a run that was finished is a starting point, not a place in this run.
        if self._estimator and state["step"] < self._estimator.total_steps:
            self._estimator.load_state_dict(state)

    def state(self) -> dict[str, Any] | None:
        return self._estimator.state_dict() if self._estimator else None

    def cut(self) -> None:
        """End this report's stretch of time. Never waits for the device."""
        self._timer._reported = True
        self._intervals = self._timer._cut()

    def blocking(self) -> AbstractContextManager[None]:
        """The time that this report blocks goes into the next one."""
        return self._timer.wait(_REPORT)

    def ready(self) -> bool:
        return all(interval.ready(to_its_end=True) for interval in self._intervals)

    def timings(self) -> Timings:
        """Waits for the device unless it is ``ready``."""
        first, *rest = (interval.timings(to_its_end=True) for interval in self._intervals)
        timings = sum(rest, first)
        timings.waits.setdefault(_REPORT, Total(0.0, 0))
        return timings

    def summary(self, ranks: Mapping[int, Timings]) -> dict[str, Any]:
        summary = summarize(ranks)
        estimator = self._estimator
        if estimator is None:
            return summary
        keys = {name: (f"timing/{name}/max", f"wait/{name}/max") for name in estimator.every}
        phases = {name: summary[key] for name, either in keys.items() for key in either if key in summary}
        # A recorded span can be longer than the interval. The previous report's wait is for earlier steps' kernels.
        longest = [value for name, value in summary.items() if name.endswith("/max") and name != f"wait/{_REPORT}/max"]
        elapsed = max(longest + [timings.elapsed for timings in ranks.values()])
        own = max(0.0, elapsed - sum(phases.values()))
        step = self._step
        if step is None:
            # A first report with only periodic spans, and their parts, is an evaluation before training.
            roots = {name.partition("/")[0] for timings in ranks.values() for name in timings.spans}
            before_training = self._first and estimator.step == 0 and phases and roots <= phases.keys()
            step = 0 if before_training else estimator.step + 1
        for name, period in estimator.every.items():
            if name in phases:
                phases[name] /= max(1, step // period - estimator.step // period)
            elif step > 2 * period and name not in estimator._phases:
                self._timer._once.warn(name, f"every names {name!r}, but no span or wait of that name has run.")
        estimator.update(step, own / max(1, step - estimator.step), phases)
        if (remaining := estimator.remaining()) is not None:
            summary["time/remaining_estimate"] = remaining
            if estimator.unit != "seconds":
                summary["time/remaining_unit"] = estimator.unit
        return summary
