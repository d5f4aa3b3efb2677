"""How long a whole sweep has left."""

from collections.abc import Sequence
from itertools import pairwise

from raytrack.scheduling.ladder import quota


def halving_work_left(
    alive: Sequence[float], ended: Sequence[float], rungs: Sequence[float], max_t: float, reduction_factor: float
) -> float:
    """The units of time still to be trained, given where each live (or queued) and ended trial stands."""
    work = 0.0
    places = len(alive) + len(ended)
    for start, end in pairwise([0.0, *rungs, max_t]):
        begun = [t for t in alive if t > start]
        work += sum(max(0.0, end - t) for t in begun)
        open_places = places - len(begun) - sum(t > start for t in ended)
        work += (end - start) * max(0, min(open_places, len(alive) - len(begun)))
        places = quota(places, reduction_factor)
    return work


def seconds_left(work: float, longest: float, slots: int) -> float:
    """Shared evenly over the slots, but no sooner than the longest single trial can finish."""
    return max(work / max(1, slots), min(work, longest))
