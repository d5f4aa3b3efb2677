"""A timer's part in a report: its figures, and the estimate of the remaining time. ``session``'s loop calls this."""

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
        self._estimator = timer.estimator
        self._step = step
        self._first = not timer.was_reported
        self._intervals: list[Interval] = []

    @property
    def wants_state(self) -> bool:
        """Say whether this is the first report of a timer that estimates the remaining time."""
        return self._estimator is not None and self._first

    def restore(self, state: Mapping[str, Any]) -> None:
        # A checkpoint from a run that was finished is a starting point, not a place in this run.
        if self._estimator and state["step"] < self._estimator.total_steps:
            self._estimator.load_state_dict(state)

    def state(self) -> dict[str, Any] | None:
        """Return the estimator's state, to be kept with a checkpoint."""
        if self._estimator is None:
            return None
        return self._estimator.state_dict()

    def cut(self) -> None:
        """End this report's stretch of time. Never waits for the device."""
        self._intervals = self._timer.cut_for_report()

    def blocking(self) -> AbstractContextManager[None]:
        """Time how long this report blocks. That goes into the next one."""
        return self._timer.wait(_REPORT)

    def ready(self) -> bool:
        return all(interval.ready(to_its_end=True) for interval in self._intervals)

    def timings(self) -> Timings:
        """Return this rank's figures. It waits for the device unless the report is ``ready``."""
        first, *rest = (interval.timings(to_its_end=True) for interval in self._intervals)
        timings = sum(rest, first)
        timings.waits.setdefault(_REPORT, Total(0.0, 0))
        return timings

    def summary(self, ranks: Mapping[int, Timings]) -> dict[str, Any]:
        """Summarise all ranks' figures, teach them to the estimator, and add its estimate."""
        summary = summarize(ranks)
        estimator = self._estimator
        if estimator is None:
            return summary
        phases = _periodic_phases(summary, estimator.every)
        work_seconds = max(0.0, _elapsed(summary, ranks) - sum(phases.values()))
        step = self._step
        if step is None:
            step = estimator.step + 1
            if self._first and estimator.step == 0 and _has_only(phases, ranks):
                step = 0  # An evaluation before training.
        for name, period in estimator.every.items():
            if name in phases:
                times_due = step // period - estimator.step // period
                phases[name] /= max(1, times_due)
            elif step > 2 * period and not estimator.has_seen(name):
                self._timer.warn_of_missing_phase(name)
        estimator.update(step, work_seconds / max(1, step - estimator.step), phases)
        remaining = estimator.remaining()
        if remaining is not None:
            summary["time/remaining_estimate"] = remaining
            if estimator.unit != "seconds":
                summary["time/remaining_unit"] = estimator.unit
        return summary


def _periodic_phases(summary: Mapping[str, Any], every: Mapping[str, int]) -> dict[str, float]:
    """Return the seconds of each periodic span or wait that ran in this report."""
    phases = {}
    for name in every:
        for figure in (f"timing/{name}/max", f"wait/{name}/max"):
            if figure in summary:
                phases[name] = summary[figure]
    return phases


def _elapsed(summary: Mapping[str, Any], ranks: Mapping[int, Timings]) -> float:
    """Return the time that this report covers."""
    # A recorded span can be longer than the interval. The previous report's wait is for earlier steps' kernels.
    longest = [value for name, value in summary.items() if name.endswith("/max") and name != f"wait/{_REPORT}/max"]
    return max(longest + [timings.elapsed for timings in ranks.values()])


def _has_only(phases: Mapping[str, float], ranks: Mapping[int, Timings]) -> bool:
    """Say whether periodic phases ran, and no span but those and their parts."""
    roots = {name.partition("/")[0] for timings in ranks.values() for name in timings.spans}
    return bool(phases) and roots <= phases.keys()
