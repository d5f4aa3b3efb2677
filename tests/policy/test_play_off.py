"""Choosing a winner among finalists on fresh rollouts."""

import numpy as np
import pytest

from raytrack.policy.finalists import play_off

PROMPTS = 50


def standings_after(*rounds):
    """Each round has, by entrant, how many of its 8 rollouts pass on every prompt."""
    remaining = list(rounds)

    def draw(entrants, rollouts):
        passes = remaining.pop(0)
        return [np.full(PROMPTS, passes[entrant]) for entrant in entrants]

    return play_off(len(rounds[0]), draw, k=1, rollouts=8)


def test_the_second_round_overturns_a_lucky_lead():
    standings = standings_after({0: 6, 1: 5, 2: 1, 3: 2}, {0: 2, 1: 6})
    assert [standing.entrant for standing in standings] == [1, 0, 3, 2]
    assert [standing.rollouts_per_prompt for standing in standings] == [16, 16, 8, 8]


def test_a_finalist_is_scored_on_both_of_its_rounds():
    winner, runner_up = standings_after({0: 8, 1: 2}, {0: 4, 1: 5})
    assert winner.entrant == 0
    assert winner.score == pytest.approx(12 / 16)
    assert runner_up.score == pytest.approx(7 / 16)


def test_only_a_finalist_within_the_noise_of_the_winner_is_tied():
    standings = standings_after({0: 5, 1: 5, 2: 1}, {0: 5, 1: 5})
    assert [standing.tied for standing in standings] == [False, True, False]
