"""A loop that reports scores late, and has not said so with ``scored_later``."""

from dataclasses import replace

import pytest

from raytrack.policy.objective import Objective
from raytrack.policy.retention import Keeping
from raytrack.session.checkpoints import Save
from tests.engine import tune
from tests.engine.simulation import World
from tests.engine.workers import Actor, Staged


def run(monkeypatch, first_score):
    def train(actor, loop):
        for step in (1, 2):
            metrics = {"score": 0.5} if step == 2 else {}
            loop.report(metrics, step, Save(is_state=True, staged=Staged(actor, step, metrics.get("score"))))
        actor.world.fibers.sleep(600)
        loop.report({"score": first_score}, 1, None)

    brief = tune.Brief
    monkeypatch.setattr(tune, "Brief", lambda *a, **k: replace(brief(*a, **k), keeping=Keeping(Objective("score"), 1)))
    monkeypatch.setattr(Actor, "_train", train)
    fixed = {"rates": {}, "scheduler": "none", "style": "background", "scoring": "loop", "ranks": 1}
    World(0, count=1, steps=2, keep=1, overall=False, **fixed).run()


def test_a_best_score_whose_checkpoint_is_already_deleted_stops_the_sweep(monkeypatch):
    monkeypatch.setattr("tests.engine.audit.Audit.check", lambda self: None)  # It would object to the same loss.
    with pytest.raises(ValueError, match="best scores, for step 1, after that checkpoint was deleted"):
        run(monkeypatch, 0.9)


def test_a_score_that_would_not_have_kept_its_checkpoint_does_not(monkeypatch, said):
    run(monkeypatch, 0.1)
    assert said("came after its checkpoint was")
