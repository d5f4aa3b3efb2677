"""Pick a winner among the best checkpoints by drawing fresh rollouts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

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


def second_round(entrants: int) -> int:
    return 0 if entrants < 2 else max(2, math.ceil(entrants / 2))


def ranking(entrants: int, play: Callable[[list[int]], Sequence[float]]) -> list[int]:
    """Everyone plays a round, and the better half another. ``play`` returns their scores over their rounds so far."""

    def played(chosen: list[int]) -> list[int]:
        scores = dict(zip(chosen, play(chosen), strict=True))
        return sorted(chosen, key=lambda one: -scores[one])

    ranked, final = played(list(range(entrants))), second_round(entrants)
    return played(ranked[:final]) + ranked[final:] if final else ranked


def play_off(
    entrants: int, draw: Callable[[list[int], int], Sequence[np.ndarray]], k: int, rollouts: int
) -> list[Standing]:
    """Give each entrant ``rollouts`` a prompt in each of its rounds. The winner comes first.

    ``draw(entrants, n)`` returns, for each, how many of ``n`` new rollouts passed on each prompt.
    """
    everyone = list(range(entrants))
    passes: dict[int, Any] = dict.fromkeys(everyone, 0)
    drawn, estimates = dict.fromkeys(everyone, 0), {}

    def play(chosen: list[int]) -> list[float]:
        for one, more in zip(chosen, draw(chosen, rollouts), strict=True):
            passes[one], drawn[one] = passes[one] + more, drawn[one] + rollouts
            estimates[one] = pass_at_k(drawn[one], passes[one], k)
        return [estimates[one].mean() for one in chosen]

    ranked = ranking(entrants, play)
    n = {one: np.full(len(passes[one]), drawn[one]) for one in everyone}
    errors = {one: rollout_error(estimates[one], n[one], passes[one], k) for one in everyone}
    winner = ranked[0]
    standings = []
    for one in ranked:
        behind = estimates[winner].mean() - estimates[one].mean()
        tied = one != winner and bool(behind <= Z95 * math.hypot(errors[winner], errors[one]))
        low, high = interval(estimates[one], n[one], k)
        standings.append(Standing(one, float(estimates[one].mean()), low, high, drawn[one], tied))
    return standings
