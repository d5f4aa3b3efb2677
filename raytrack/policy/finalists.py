"""Pick a winner among the best checkpoints by drawing fresh rollouts. ``revalidate`` calls ``play_off``."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from raytrack.passk.estimators import pass_at_k
from raytrack.passk.intervals import Z95, interval, rollout_error


@dataclass(frozen=True)
class Standing:
    """One finalist on fresh rollouts. ``tied`` means that they do not tell it from the winner."""

    entrant: int
    score: float
    low: float
    high: float
    rollouts_per_prompt: int
    tied: bool


@dataclass(frozen=True)
class _Tally:
    """One finalist's rollouts so far. The arrays are by prompt."""

    drawn: int
    passes: np.ndarray
    estimates: np.ndarray

    @property
    def n(self) -> np.ndarray:
        return np.full(len(self.passes), self.drawn)


def second_round(entrants: int) -> int:
    """Count how many of the entrants play a second round."""
    if entrants < 2:
        return 0
    return max(2, math.ceil(entrants / 2))


def ranking(entrants: int, play: Callable[[list[int]], Sequence[float]]) -> list[int]:
    """Rank the entrants, the best first. Everyone plays a round, and the better half another.

    ``play`` returns their scores over their rounds so far.
    """

    def play_and_rank(chosen: list[int]) -> list[int]:
        scores = dict(zip(chosen, play(chosen), strict=True))
        return sorted(chosen, key=lambda entrant: -scores[entrant])

    ranked = play_and_rank(list(range(entrants)))
    going_on = second_round(entrants)
    if not going_on:
        return ranked
    return play_and_rank(ranked[:going_on]) + ranked[going_on:]


def play_off(
    entrants: int, draw: Callable[[list[int], int], Sequence[np.ndarray]], k: int, rollouts: int
) -> list[Standing]:
    """Give each entrant ``rollouts`` a prompt in each of its rounds. The winner comes first.

    ``draw(entrants, n)`` returns, for each, how many of ``n`` new rollouts passed on each prompt.
    """
    tallies: dict[int, _Tally] = {}

    def play(chosen: list[int]) -> list[float]:
        for entrant, passes in zip(chosen, draw(chosen, rollouts), strict=True):
            drawn = rollouts
            if entrant in tallies:
                drawn += tallies[entrant].drawn
                passes = tallies[entrant].passes + passes
            # A copy, as ``draw`` may fill the same array again.
            tallies[entrant] = _Tally(drawn, np.array(passes), pass_at_k(drawn, passes, k))
        return [tallies[entrant].estimates.mean() for entrant in chosen]

    ranked = ranking(entrants, play)
    errors = {entrant: rollout_error(tally.estimates, tally.n, tally.passes, k) for entrant, tally in tallies.items()}
    winner = ranked[0]
    standings = []
    for entrant in ranked:
        tally = tallies[entrant]
        score = tally.estimates.mean()
        behind = tallies[winner].estimates.mean() - score
        within_noise = bool(behind <= Z95 * math.hypot(errors[winner], errors[entrant]))
        low, high = interval(tally.estimates, tally.n, k)
        standings.append(Standing(entrant, float(score), low, high, tally.drawn, entrant != winner and within_noise))
    return standings
