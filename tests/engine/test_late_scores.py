"""A loop that saves at a rung with ``scored_later=True``, and reports the score before its next step."""

import pytest

from raytrack.scheduling.budget import spend
from raytrack.scheduling.planned import Planned
from raytrack.session.checkpoints import Save
from tests.engine.simulation import World
from tests.engine.workers import Actor, Staged

SPENDING = spend(4, 20)


def train(actor, loop):
    world = actor.world
    for step in range(actor.first + 1, world.steps + 1):
        world.fibers.sleep(1)
        world.trained.append((actor.trial.id, step))
        if step not in actor.plan["at"]:
            loop.report({}, step, None)
            continue
        score = world.score(actor.trial.id, step)
        loop.report({}, step, Save(is_state=True, scored_later=True, staged=Staged(actor, step, score)))
        world.validate(actor.trial)
        loop.report({"score": score}, step, None)


@pytest.fixture
def planned(monkeypatch):
    def make(**choices):
        fixed = {"rates": {}, "scheduler": "own", "style": "background", "scoring": "later", "ranks": 1, "places": 1}
        world = World(0, count=SPENDING.trials, steps=20, overall=False, **(fixed | choices))
        world.make_judge = lambda: Planned(SPENDING, "score")
        world.score = lambda trial, step: (int(trial[1:]) * 5 % 14 + step / 100) / 15
        world.validate = lambda trial: world.fibers.sleep(3)
        world.trained = []
        return world

    monkeypatch.setattr(Actor, "_train", train)
    return make


@pytest.mark.parametrize("choices", [{}, {"places": 2, "ranks": 2}, {"places": 2, "style": "checked"}])
def test_each_trial_waits_at_its_own_rung_and_all_of_the_plan_runs(planned, choices):
    world = planned(**choices)
    world.run()
    furthest = dict(world.trained)
    assert len(furthest) == 14
    for stage in SPENDING.stages:
        assert sum(step >= stage.until for step in furthest.values()) == stage.trials
    assert set(furthest.values()) == {*SPENDING.rungs, 20}


def test_a_notice_does_not_wait_for_the_validation_and_no_step_is_redone(planned):
    def validate(trial):
        if not happened:
            happened.append("notice")
            world.holder.driver.notice(trial, "its node was drained")
            world.fibers.sleep(500)
            happened.append("validated")

    world, happened = planned(), []
    world.validate = validate
    world.run()
    assert happened == ["notice"] and world.trained.count(("t0", 1)) == 1
