"""What a trial does while its verdict at a rung is not yet certain. ``halving.py`` asks, and keeps the ``Pace``."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import median
from typing import Any

from raytrack.metrics.lookup import score

WAIT = "wait"
PAUSE = "pause"
CONTINUE = "continue"
_CHEAP_RESTART = 10.0  # Seconds. Below this, no step is risked to save a restart.


@dataclass(frozen=True)
class Situation:
    """What is known of a trial at a rung."""

    wanted: bool  # Something else waits for its resources.
    chance: float  # That it will be promoted.
    restart_seconds: float | None
    stretch_seconds: float | None  # From here to the next rung.
    affordable: bool = True  # The budget has room for that stretch even if the trial is then stopped.


def at_a_rung(situation: Situation) -> tuple[str, str]:
    """Choose to wait, pause or continue, and give the reason."""
    if not situation.wanted:
        return WAIT, "it keeps its place, as no other trial needs it"
    if situation.affordable and _pause_wastes_more(situation):
        return CONTINUE, (
            f"it trains on, as a restart takes {situation.restart_seconds or 0.0:,.0f} s, the next rung is "
            f"{situation.stretch_seconds:,.0f} s away, and its chance of promotion is {situation.chance:.0%}"
        )
    return PAUSE, "another trial needs its place"


def _pause_wastes_more(situation: Situation) -> bool:
    """Weigh the two: a pause wastes a restart if the trial is promoted, and going on wastes the stretch if not."""
    restart = situation.restart_seconds or 0.0
    if restart < _CHEAP_RESTART or situation.stretch_seconds is None:
        return False
    return situation.chance * restart > (1 - situation.chance) * situation.stretch_seconds


def chance_of_promotion(place: int, entrants: int, reduction_factor: float) -> float:
    """Estimate it for the trial at ``place``, counted from 0, if those still to come are like the ``entrants`` so far.

    That is the binomial chance that more than ``place`` of the entrants are good enough to go on.
    """
    share = 1 / reduction_factor

    def exactly(good: int) -> float:
        log_ways = math.lgamma(entrants + 1) - math.lgamma(good + 1) - math.lgamma(entrants - good + 1)
        return math.exp(log_ways + good * math.log(share) + (entrants - good) * math.log1p(-share))

    return max(0.0, 1 - sum(exactly(good) for good in range(place + 1)))


@dataclass(frozen=True)
class _Step:
    seconds: float
    advanced: float  # In the scheduler's units.


class Pace:
    """What a step and a restart cost in this sweep."""

    def __init__(self) -> None:
        self._steps: deque[_Step] = deque(maxlen=1000)
        self._starts: deque[float] = deque(maxlen=3)  # The seconds up to the first report of recent attempts.
        self._last_t: dict[str, float] = {}
        self._warm: set[tuple[object, object]] = set()  # The host and pid of each process that has run an attempt.

    def observe(self, trial_id: str, t: float | None, result: dict[str, Any], held: float | None, reused: bool) -> None:
        """Time a report, whose attempt has ``held`` its resources for so long. The sweep's actors may be ``reused``."""
        seconds = score("time_this_iter_s", result) or 0.0
        if result.get("iterations_since_restore") == 1:
            # Where processes are reused, a restart will not pay again for starting one.
            paid_once = reused and self._meet_process(result)
            if held and not paid_once:
                self._starts.append(held)
            else:
                self._starts.append(seconds)
        elif t is not None and trial_id in self._last_t:
            self._steps.append(_Step(seconds, max(0.0, t - self._last_t[trial_id])))
        if t is not None:
            self._last_t[trial_id] = t

    def seconds_for(self, t: float) -> float | None:
        """Estimate how long a trial takes to advance by ``t``."""
        advanced = sum(step.advanced for step in self._steps)
        if not advanced:
            return None
        return t * sum(step.seconds for step in self._steps) / advanced

    @property
    def restart_seconds(self) -> float | None:
        """The time to an attempt's first report, less the step that this report also ends."""
        if not (self._steps and self._starts):
            return None
        return median(self._starts) - median(step.seconds for step in self._steps)

    def _meet_process(self, result: dict[str, Any]) -> bool:
        """Remember the process that made this result, and tell whether it is a new one."""
        process = (result.get("hostname"), result.get("pid"))
        is_new = process not in self._warm
        self._warm.add(process)
        return is_new
