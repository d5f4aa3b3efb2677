"""A plan through real Tune, for a loop that scores each checkpoint just after it has reported it."""

import pytest
from ray import tune

import raytrack
from raytrack import session
from tests.loops import keeping, last_steps, note, notes, report, resumed_step, sweep


@pytest.mark.slow
def test_all_of_the_plans_trials_run_and_none_trains_past_its_rung(tmp_path, cluster):
    def train(config):
        for step in range(resumed_step() + 1, 21):
            note(tmp_path / "steps", step)
            validates = bool(session.validation_rollouts(step, usual=8))
            report(step, {}, save=validates, step=step, scored_later=validates)
            if validates:
                session.report({"score": config["i"] + step / 100}, step=step)

    plan = raytrack.plan_sweep(4, 20, "score", seed=0)
    options = {"config": {"i": tune.uniform(0, 1)}, "checkpoint_config": keeping(1, "score"), **plan}
    reached = last_steps(sweep(train, tmp_path, **options))
    assert len(reached) == 14 and set(reached) == {2, 6, 20}
    assert len(notes(tmp_path / "steps")) == sum(reached)
