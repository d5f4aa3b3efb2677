"""Estimate how long a run has left. A ``Timer`` with ``total_steps`` feeds an estimator at each report."""

import math
from collections.abc import Mapping
from statistics import fmean, median
from typing import Any

from raytrack.metrics.checks import whole_number
from raytrack.timing.trend import Trend

UNITS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}
_OPENING = 16  # Steps after a start that may turn out to be warm-up.
_RECENT = 9  # The usual step is the median of this many.
_WARM = 1.3  # A first run that is this many times slower than later ones is warm-up.
_STALL = 2.5  # A step that is this many times slower than usual has stalled.


def evaluation_period(total_steps: int, times: int) -> int:
    """The period that evaluates ``times`` times in ``total_steps``, or as few times more as a period can.

    Args:
        total_steps: The length of the run.
        times: The fewest evaluations that it should have.

    >>> evaluation_period(300, 12)
    25
    """
    if whole_number("times", times) > whole_number("total_steps", total_steps):
        raise ValueError(f"cannot evaluate {times} times in {total_steps} steps")
    return total_steps // times


class RuntimeEstimator:
    """Remaining time from the steps so far.

    It leaves out warm-up, follows drift, expects stalls to recur at their rate so far, and counts the
    periodic phases still due. A phase that has not run yet counts as free.

    If the step time has risen for 100 steps, it assumes 150 more steps of that rise. It does not extrapolate a fall.

    Args:
        total_steps: The length of the run.
        every: The period of each phase that does not run at every step, as in ``{"evaluate": 25}``.
        unit: Of the estimate: seconds, minutes, hours or days.

    >>> estimator = RuntimeEstimator(10, every={"evaluate": 5})
    >>> for step in range(1, 6):
    ...     estimator.update(step, 2.0, {"evaluate": 7.0} if step == 5 else None)
    >>> estimator.remaining()
    17.0
    """

    def __init__(self, total_steps: int, every: Mapping[str, int] | None = None, *, unit: str = "seconds") -> None:
        if unit not in UNITS:
            raise ValueError(f"unit must be one of {', '.join(UNITS)}; got {unit!r}")
        self.total_steps = whole_number("total_steps", total_steps)
        if every is not None and not isinstance(every, Mapping):
            raise TypeError(f'every must give each periodic span its period, as in {{"evaluate": 25}}; got {every!r}')
        self.every = {name: whole_number(f"every[{name!r}]", period) for name, period in (every or {}).items()}
        self.unit = unit
        self.step = 0
        # The ``[step, seconds]`` since the last start, until there are enough to tell warm-up. Then ``None``.
        self._opening: list[list[float]] | None = []
        self._recent: list[float] = []
        self._trend = Trend()
        self._stalled = 0.0  # The seconds that stalls have added.
        self._phases: dict[str, list[float]] = {}  # The last five times of each periodic phase.

    def update(self, step: int, seconds: float, phases: Mapping[str, float] | None = None) -> None:
        """Take the times of one step.

        Args:
            step: Counted from 1. Step 0 gives only the phases that ran before training.
            seconds: The step's own work. It is the time of one step, even if steps were skipped since the last update.
            phases: The seconds of each periodic phase that ran at this step.
        """
        step = whole_number("step", step, least=0)
        for name, value in (("seconds", seconds), *(phases or {}).items()):
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, got {value!r}")
        for name, value in (phases or {}).items():
            if name in self.every:
                self._phases[name] = [*self._phases.get(name, [])[-4:], float(value)]
            else:
                seconds += value  # With no period known, it is work that recurs at its rate so far.
        if step <= self.step:  # A rollback: the trend holds steps that will be run again.
            self._trend.forget_from(step)
            self._opening = []
        self.step = step
        if step == 0:
            return
        if self._opening is None:
            self._learn(step, float(seconds))
            return
        self._opening.append([step, float(seconds)])
        if len(self._opening) == _OPENING:
            self._close_opening()

    def remaining(self) -> float | None:
        """In ``unit``. ``None`` until there is a step after the first, which is taken for warm-up."""
        left = self.total_steps - self.step
        if left <= 0:
            return 0.0
        model = self
        if self._opening:  # A copy learns from the opening so far, which later steps may yet show to be warm-up.
            model = RuntimeEstimator(self.total_steps)
            model.load_state_dict(self.state_dict())
        if not model._trend.buckets:
            return None
        # A stall or two early on says little of their rate, so it is spread over some steps more.
        stalls = model._stalled / (model._trend.step_count() + _OPENING)
        seconds = left * (model._trend.mean_ahead(self.step, left) + stalls)
        for name, times in self._phases.items():
            due = self.total_steps // self.every[name] - self.step // self.every[name]
            seconds += due * _mean_without_warm_up(times)
        return seconds / UNITS[self.unit]

    def has_seen(self, phase: str) -> bool:
        """Say whether this periodic phase has run yet."""
        return phase in self._phases

    def state_dict(self) -> dict[str, Any]:
        """Plain lists and numbers, of bounded size."""
        return {
            "version": 1,
            "step": self.step,
            "opening": [list(pair) for pair in self._opening or []],
            "recent": list(self._recent),
            "trend": [list(bucket) for bucket in self._trend.buckets],
            "stalled": self._stalled,
            "phases": {name: list(times) for name, times in self._phases.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from ``state_dict``. The steps that follow may be warm-up again.

        Args:
            state: What ``state_dict`` returned.
        """
        if state.get("version") != 1:
            raise ValueError(f"this raytrack reads estimator state of version 1, got {state.get('version')!r}")
        self.step = state["step"]
        self._stalled = state["stalled"]
        self._recent = list(state["recent"])
        self._trend = Trend(state["trend"])
        self._phases = {name: list(times) for name, times in state["phases"].items() if name in self.every}
        self._opening = state["opening"]
        self._close_opening()
        self._opening = []

    def _close_opening(self) -> None:
        """Learn from the steps since the start, less the slow ones that lead them."""
        steps = self._opening
        self._opening = None
        if not steps:
            return
        settled = self._settled_seconds(steps)
        first = 1
        while first < len(steps) and steps[first][1] > _WARM * settled:
            first += 1
        self._recent = self._recent or [settled]
        for step, seconds in steps[first:]:
            self._learn(step, seconds)
        if not self._trend.buckets:
            self._recent = []

    def _settled_seconds(self, opening: list[list[float]]) -> float:
        """Return the best guess of a step's time once warm-up is over."""
        times = [seconds for _, seconds in opening]
        if len(times) > _OPENING // 2:
            return median(times[-3:])
        if self._recent:
            return median(self._recent)
        return times[-1]

    def _learn(self, step: float, seconds: float) -> None:
        self._recent = [*self._recent[1 - _RECENT :], seconds]
        usual = median(self._recent)
        if seconds > _STALL * usual:
            self._stalled += seconds - usual
            seconds = usual
        self._trend.add(step, seconds)


def _mean_without_warm_up(times: list[float]) -> float:
    first, *later = times
    if later and first > _WARM * max(later):
        return fmean(later)
    return fmean(times)
