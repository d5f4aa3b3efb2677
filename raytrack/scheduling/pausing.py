"""What a trial does while its verdict at a rung is not yet certain."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import median
from typing import Any

from raytrack.metrics.lookup import score

WAIT, PAUSE, CONTINUE = "wait", "pause", "continue"
_CHEAP_RESTART = 10.0  # Seconds. Below this, no step is risked to save a restart.


@dataclass(frozen=True)
class Situation:
    wanted: bool  # Something else waits for its resources.
    chance: float  # That it will be promoted.
    restart_seconds: float | None
    stretch_seconds: float | None  # From here to the next rung.
    affordable: bool = True  # The budget has room for that stretch even if the trial is then stopped.


def at_a_rung(now: Situation) -> tuple[str, str]:
    """The action and its reason. A pause wastes a restart if the trial is promoted, and going on wastes the stretch
    if it is not.
    """
    if not now.wanted:
        return WAIT, "it keeps its place, as no other trial needs it"
    restart, stretch = now.restart_seconds or 0.0, now.stretch_seconds
    dear = restart >= _CHEAP_RESTART and stretch is not None and now.chance * restart > (1 - now.chance) * stretch
    if dear and now.affordable:
        return CONTINUE, (
            f"it trains on, as a restart takes {restart:,.0f} s, the next rung is {stretch:,.0f} s away, and its "
            f"chance of promotion is {now.chance:.0%}"
        )
    return PAUSE, "another trial needs its place"


def chance_of_promotion(place: int, entrants: int, reduction_factor: float) -> float:
    """For the trial at ``place``, counted from 0, if those still to come are like the ``entrants`` so far."""
    share, n = 1 / reduction_factor, entrants

    def exactly(good: int) -> float:
        ways = math.lgamma(n + 1) - math.lgamma(good + 1) - math.lgamma(n - good + 1)
        return math.exp(ways + good * math.log(share) + (n - good) * math.log1p(-share))

    return max(0.0, 1 - sum(map(exactly, range(place + 1))))


class Pace:
    """What a step and a restart cost in this sweep."""

    def __init__(self) -> None:
        self._steps: deque[tuple[float, float]] = deque(maxlen=1000)  # Seconds, and the t that they advanced.
        self._starts: deque[float] = deque(maxlen=3)
        self._last_t: dict[str, float] = {}
        self._warm: set[tuple[object, object]] = set()

    def observe(self, trial_id: str, t: float | None, result: dict[str, Any], held: float | None, reused: bool) -> None:
        """The attempt has ``held`` its resources so long. A ``reused`` process does not pay for its start again."""
        seconds = score("time_this_iter_s", result) or 0.0
        if result.get("iterations_since_restore") == 1:
            cold = reused and (process := (result.get("hostname"), result.get("pid"))) not in self._warm
            if cold:
                self._warm.add(process)
            self._starts.append(held if held and not cold else seconds)
        elif t is not None and trial_id in self._last_t:
            self._steps.append((seconds, max(0.0, t - self._last_t[trial_id])))
        if t is not None:
            self._last_t[trial_id] = t

    def seconds_for(self, t: float) -> float | None:
        advanced = sum(step[1] for step in self._steps)
        return t * sum(step[0] for step in self._steps) / advanced if advanced else None

    @property
    def restart_seconds(self) -> float | None:
        """An attempt's first report ends both its start-up and a step."""
        return median(self._starts) - median(step[0] for step in self._steps) if self._steps and self._starts else None
