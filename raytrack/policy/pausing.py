"""What a trial does while its verdict at a rung is not yet certain."""

import math
from dataclasses import dataclass

WAIT, PAUSE, CONTINUE = "wait", "pause", "continue"
LONGEST_WAIT = 600.0  # Seconds. After that, its machine may be worth giving back.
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
