"""Halving that counts validations, and trials that never save, on a simulated sweep."""

import math
import random

import pytest

from raytrack.scheduling.counted import CountedHalving
from raytrack.scheduling.halving import Halving
from raytrack.scheduling.judge import Judge
from raytrack.scheduling.ladder import quota
from tests.engine.simulation import World
from tests.engine.test_decisions import PLAIN, reached, states, sweep


def counted(*rungs, **options):
    return lambda: CountedHalving("score", list(rungs), **options)


def stops(world):
    return [state.stop and (state.stop.rung, state.stop.score) for state in states(world)]


@pytest.mark.parametrize("scoring", ["loop", "later", "evaluator"])
def test_a_rung_is_a_trials_nth_validation_and_the_leaders_have_no_end(scoring):
    world = sweep(counted(2), [0.9, 0.8, 0.1], 30, places=4, stride=3, scoring=scoring)
    assert stops(world) == [None, None, (2, 0.1)]
    assert reached(world)[:2] == [30, 30] and 6 <= reached(world)[2] < 30
    assert "ranks 3 of 3 at validation 2" in states(world)[2].stop.reason


def test_a_score_that_is_not_finite_is_not_counted():
    world = sweep(counted(2), [0.9, 0.8, [math.nan, 0.95, math.inf, 0.1, 1, 1]], 6, can_save=False)
    assert stops(world)[2] == (2, 0.1) and reached(world) == [6, 6, 4]


def test_max_t_is_still_a_step():
    world = sweep(counted(1, max_t=9), [0.9, 0.8, 0.1], 30, stride=3)
    assert reached(world) == [9, 9, 3]


def test_trials_are_told_of_no_rung_in_steps():
    assert CountedHalving("score", [3, 9]).plan() == Judge("score").plan()
    assert CountedHalving("score", [3, 9], max_t=50).plan().at == (50,)


def test_a_trial_that_ends_before_the_first_rung_says_what_is_counted(said):
    sweep(counted(50), [0.9], 6, stride=2)
    assert said("ended at validation 3", "--first-rung")


def test_a_fork_goes_on_from_its_parents_count():
    world = sweep(counted(1, 3), [0.9], 8, stride=2, keep=9, overall=False)
    world.holder.connection.dead = True
    world.user.add(next(save for save in world.audit.committed["t0"] if save.step == 4))
    world.score = lambda trial, step: 0.9 if trial == "t0" else step / 100
    world.run()
    assert [(decision.rung, decision.score) for decision in states(world)[1].decisions] == [(3, 0.06)]


def in_steps():
    judge = Halving("score", max_t=100, grace_period=2, reduction_factor=3)
    judge.expects_checkpoints = False
    return judge


@pytest.mark.parametrize("make_judge", [counted(2, 6), in_steps])
def test_trials_that_never_save_are_stopped_one_at_a_time(make_judge, said):
    world = sweep(make_judge, [0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.95], 10, can_save=False)
    # The third may yet pass the first rung, but only with the two before it, and they fill the second.
    assert reached(world) == [10, 10, 6, 2, 2, 2, 2, 2, 10]
    assert not said("checkpoint")


@pytest.mark.parametrize("seed", range(12))
def test_no_trial_that_never_saves_is_stopped_that_would_pass_every_rung(seed):
    rng = random.Random(seed)
    scores = [[level + rng.random() / 3 for _ in range(6)] for level in (rng.random() for _ in range(10))]
    leaders = list(range(10))
    for rung in (1, 2, 4):
        leaders.sort(key=lambda trial: -scores[trial][rung - 1])
        del leaders[quota(len(leaders), 2) :]
    world = sweep(counted(1, 2, 4, reduction_factor=2), scores, 6, places=1 + seed % 3, can_save=False)
    assert [reached(world)[trial] for trial in leaders] == [6] * len(leaders)


@pytest.mark.parametrize("dies", ["the trial", "the driver"])
def test_a_trial_that_starts_again_from_nothing_counts_from_nothing(dies):
    choices = {"scheduler": "own", "make_judge": counted(4), "steps": 8, "count": 3, "places": 1, "can_save": False}
    world, deaths = World(0, **PLAIN | choices), []

    def score(trial, step):
        if (trial, step) == ("t2", 4) and not deaths:
            deaths.append(step)
            world.holder.trials[trial].actor.error = dies == "the trial"
            world.holder.connection.dead = dies == "the driver"
        return step / 100 if trial == "t2" else 0.9

    world.score = score
    world.run()
    assert deaths and stops(world) == [None, None, (4, 0.04)]


def test_a_step_that_the_script_logged_is_the_trials_time():
    assert Judge("score").time_of(None, {"training_iteration": 3, "logged_step": 300}) == 300


def test_a_resume_with_a_larger_max_t_goes_on_counting():
    scores = [0.9, 0.8, [0.7] * 5 + [0.1] * 7, 0.3, 0.2]
    world = sweep(counted(1, 3, max_t=4, reduction_factor=2), scores, 12, stride=2)
    assert reached(world) == [4, 4, 4, 2, 2]
    world.holder.connection.dead, world.make_judge = True, counted(1, 3, max_t=10, reduction_factor=2)
    world.run()
    assert reached(world) == [10, 10, 6, 2, 2] and stops(world)[2] == (3, 0.1)
