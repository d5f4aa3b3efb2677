"""How often to save, given what a save costs and how often the sweep is interrupted."""

import math

UNTROUBLED_SECONDS = 4 * 3600.0  # The time between interruptions that is assumed until there has been one.


def between_interruptions(seconds_held: float, interruptions: int) -> float:
    """Estimate the seconds from one interruption to the next."""
    if interruptions:
        return seconds_held / interruptions
    return max(seconds_held, UNTROUBLED_SECONDS)


def save_period(cost: float, between: float) -> float:
    """Return the seconds between saves that lose least: Daly's refinement of Young's ``sqrt(2 * cost * between)``."""
    if cost >= 2 * between:
        return between
    ratio = cost / (2 * between)
    return math.sqrt(2 * cost * between) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost
