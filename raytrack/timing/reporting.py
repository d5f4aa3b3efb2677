"""A timer's part in a report."""

from collections.abc import Mapping
from typing import Any

from raytrack.timing.timer import Timer
from raytrack.timing.timings import Timings, Total, summarize


class Reporter:
    """Takes a ``Timer`` through one ``session.report``."""

    def __init__(self, timer: Timer, step: int | None) -> None:
        if not isinstance(timer, Timer):
            raise TypeError(f"timer must be a raytrack.Timer, got {type(timer).__name__}")
        self._timer = timer
        self._estimator = timer._estimator
        self._step = step
        self._began = timer._clock()

    @property
    def wants_state(self) -> bool:
        """Whether this is the first report of a timer that estimates the remaining time."""
        return self._estimator is not None and not self._timer._reported

    def restore(self, state: Mapping[str, Any]) -> None:
        # A checkpoint from a run that was finished is a starting point, not a place in this run.
        if self._estimator and state["step"] < self._estimator.total_steps:
            self._estimator.load_state_dict(state)

    def state(self) -> dict[str, Any] | None:
        return self._estimator.state_dict() if self._estimator else None

    def collect(self, final: bool) -> Timings:
        estimator = self._estimator
        last = estimator is not None and (self._step or estimator.step + 1) >= estimator.total_steps
        self._timer._reported = True
        timings = self._timer.collect(drain=final or last)
        self._began = self._timer._since
        return timings + Timings(waits={"report": Total(0.0, 0)})

    def summary(self, ranks: Mapping[int, Timings]) -> dict[str, Any]:
        summary = summarize(ranks)
        estimator = self._estimator
        if estimator is None:
            return summary
        phases = {name: summary[key] for name in estimator.every if (key := f"timing/{name}/max") in summary}
        # Spans that were recorded or measured on the device can be longer than the host's own interval.
        longest = max(value for name, value in summary.items() if name.endswith("/max"))
        elapsed = max(longest, *(timings.elapsed for timings in ranks.values()))
        step = self._step
        if step is None:
            before_training = estimator.step == 0 and any(estimator.every[name] > 1 for name in phases)
            step = 0 if before_training else estimator.step + 1
        seconds = max(0.0, elapsed - sum(phases.values())) / max(1, step - estimator.step)
        estimator.update(step, seconds, phases)
        if (remaining := estimator.remaining()) is not None:
            summary["time/remaining_estimate"] = remaining
            if estimator.unit != "seconds":
                summary["time/remaining_unit"] = estimator.unit
        return summary

    def done(self) -> None:
        """The time that this report blocked goes into the next one."""
        self._timer.add(Timings(waits={"report": Total(self._timer._clock() - self._began, 1)}))
