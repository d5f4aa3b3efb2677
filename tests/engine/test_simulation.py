from collections import Counter

import pytest

from tests.engine.simulation import PLANTED, World, first_violation


def test_no_schedule_loses_a_best_or_newest_checkpoint_or_repeats_a_step():
    seen = sum((World(seed).run() for seed in range(300)), Counter())
    troubles = {"crash", "outage", "dropped files", "rot", "saves cut short", "takeovers from a live driver"}
    assert all(seen[trouble] > 20 for trouble in troubles)


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(fault):
    assert first_violation(range(1000), **PLANTED[fault]) is not None
