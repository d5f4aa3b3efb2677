"""Pick a winner among the best checkpoints by drawing fresh rollouts."""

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


def play_off(
    entrants: int, draw: Callable[[list[int], int], Sequence[np.ndarray]], k: int, rollouts: int
) -> list[Standing]:
    """Give each entrant ``rollouts`` a prompt, and the better half as many again. The winner comes first.

    ``draw(entrants, n)`` returns, for each, how many of ``n`` new rollouts passed on each prompt.
    """
    everyone = list(range(entrants))
    passes = dict(zip(everyone, draw(everyone, rollouts), strict=True))
    drawn = dict.fromkeys(everyone, rollouts)
    estimates = {one: pass_at_k(rollouts, passes[one], k) for one in everyone}
    ranked = sorted(everyone, key=lambda one: -estimates[one].mean())
    final = ranked[: max(2, math.ceil(entrants / 2))]
    if entrants > 1:
        for one, more in zip(final, draw(final, rollouts), strict=True):
            passes[one], drawn[one] = passes[one] + more, 2 * rollouts
            estimates[one] = pass_at_k(drawn[one], passes[one], k)
    ranked = sorted(final, key=lambda one: -estimates[one].mean()) + ranked[len(final) :]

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
