import numpy as np
import pytest

from benchmarks.confidence import stop_rate
from raytrack.policy.finalists import play_off
from raytrack.policy.plan import halving_schedule
from raytrack.policy.stop_rule import Progress, StopRule
from raytrack.scheduling.work_left import halving_work_left, seconds_left


def first_stop(rule, scores):
    progress = Progress()
    for number, score in enumerate(scores, 1):
        progress, decision = rule.observe(progress, score)
        if decision:
            return number, decision.cause
    return None


@pytest.mark.parametrize(
    ("rule", "scores", "stop"),
    [
        (StopRule(target=0.6), [0.4, None, 0.65], (3, "target")),
        (StopRule(target=0.6), [0.6], (1, "target")),
        (StopRule("min", target=0.2), [0.5, 0.2], (2, "target")),
        (StopRule(patience=2), [0.3, 0.2, 0.4, 0.4, None], (5, "patience")),
        (StopRule(), [0.2, 0, 0.1, 0, 0], (5, "collapse")),
        (StopRule(), [0, 0, 0, 0.1], None),
        (StopRule(collapse=None), [0.2, 0, 0, 0], None),
        (StopRule("min"), [0.2, 0, 0, 0], None),
    ],
)
def test_when_a_trial_stops(rule, scores, stop):
    assert first_stop(rule, scores) == stop


@pytest.mark.parametrize(("prompts", "follows_plan"), [(500, False), (30, True)])
def test_confidence_rarely_stops_at_the_target_and_nearly_always_two_points_above(prompts, follows_plan):
    assert stop_rate(prompts, 0.0, follows_plan, runs=60) <= 0.05
    assert stop_rate(prompts, 0.02, follows_plan, runs=60) >= 0.95


def test_the_plan_validates_at_rungs_and_less_when_it_is_costly():
    cheap, costly = halving_schedule([1, 4, 16], 20, 0.1), halving_schedule([1, 3, 9], 20, 0.5)
    assert [cheap.rollouts(step, 8) for step in range(1, 7)] == [8, 8, 0, 16, 0, 16]
    assert [costly.rollouts(step, 8) for step in range(1, 7)] == [4, 0, 4, 4, 0, 0]
    assert costly.rollouts(4, 8, k=8) == 8


@pytest.mark.parametrize(("chances", "tied"), [([0.1, 0.3, 0.1, 0.05], False), ([0.3, 0.3, 0.1, 0.05], True)])
def test_a_play_off_finds_the_winner_or_says_that_it_is_a_tie(chances, tied):
    rng = np.random.default_rng(0)
    standings = play_off(4, lambda chosen, n: [rng.binomial(n, chances[one], 100) for one in chosen], 4, 32)
    assert chances[standings[0].entrant] == 0.3
    assert [one.tied for one in standings] == [False, tied, False, False]
    assert [one.rollouts_per_prompt for one in standings] == [64, 64, 32, 32]


def test_the_forecast_counts_only_the_trials_that_halving_will_let_through():
    assert halving_work_left([0] * 9, [], [1, 3], 9, 3) == 9 * 1 + 3 * 2 + 2 * 6
    assert halving_work_left([5, 3], [1] * 6 + [3], [1, 3], 9, 3) == 4 + 6
    assert (seconds_left(100, 10, 4), seconds_left(100, 60, 4)) == (25, 60)
