"""Estimate how much training a whole sweep has left, and how long that takes."""

from collections.abc import Sequence
from itertools import pairwise

from raytrack.scheduling.ladder import quota


def halving_work_left(
    alive: Sequence[float], ended: Sequence[float], rungs: Sequence[float], max_t: float, reduction_factor: float
) -> float:
    """Count the units of time still to be trained, given where each live (or queued) and ended trial stands."""
    work = 0.0
    places = len(alive) + len(ended)
    for start, end in pairwise([0.0, *rungs, max_t]):
        begun = [t for t in alive if t > start]
        work += sum(max(0.0, end - t) for t in begun)
        open_places = places - len(begun) - sum(t > start for t in ended)
        yet_to_begin = max(0, min(open_places, len(alive) - len(begun)))
        work += (end - start) * yet_to_begin
        places = quota(places, reduction_factor)
    return work


def seconds_left(work: float, longest: float, slots: int) -> float:
    """Share the work evenly over the slots, but end no sooner than the longest single trial can."""
    return max(work / max(1, slots), min(work, longest))
