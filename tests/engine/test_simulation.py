from collections import Counter

import pytest

from tests.engine.simulation import PLANTED, RATES, World, first_violation


def test_every_sweep_ends_in_time_and_within_its_budget_and_keeps_its_best_checkpoints():
    seen = sum((World(seed).run() for seed in range(300)), Counter())
    kinds = {"halving", "counted", "plan", "later", "evaluator", "background", "2 ranks", "programs"}
    troubles = {*RATES, "dropped files", "saves cut short", "takeovers from a live driver"}
    troubles |= {"additions", "forks", "hangs", "stalls"}
    assert [name for name in kinds | troubles if seen[name] < 10] == []


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(fault):
    assert first_violation(range(1500), fault) is not None


def test_a_trial_that_starts_over_is_not_taken_for_one_that_passed_its_rungs_unscored():
    world = World(44387)
    world.user.rate = 0
    assert world.run()["plan"]


@pytest.mark.parametrize("seed", [25607, 26387])
def test_a_plan_finishes_its_finalists_though_allowances_change_after_a_cut(seed):
    assert World(seed).run()["plan"]
