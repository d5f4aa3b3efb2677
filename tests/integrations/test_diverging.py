"""What the real trainers report when their weights become NaN, and what the rule makes of it."""

import math

import pytest

import raytrack
from raytrack.policy.divergence import Streak, observe
from tests.integrations.tiny import OneTrial, lightning_run, supervised

pytest.importorskip("accelerate")


def stopped_at(rows):
    streak = Streak()
    for row in rows:
        streak = observe(streak, row, row["global_step"])
        if streak.verdict:
            return row["global_step"]
    return None


def diverging(folder, **options):
    """Make a trainer whose gradient is NaN from step 3."""
    trainer = supervised(folder, **options)
    weight = next(trainer.model.parameters())
    weight.register_hook(lambda gradient: gradient * (math.nan if trainer.state.global_step >= 2 else 1))
    return trainer


@pytest.mark.parametrize(("options", "step"), [({}, 3), ({"logging_steps": 500, "save_steps": 4}, 4)])
def test_transformers_is_stopped_though_it_hides_the_nan_loss(tmp_path, options, step):
    trial = OneTrial(tmp_path / "trial")
    with trial.attempt_from():
        raytrack.integrations.transformers.fit(diverging(tmp_path, **options))
    assert stopped_at(trial.rows) == step


def test_its_logs_alone_show_it_too(tmp_path):
    trainer = diverging(tmp_path, max_steps=10, save_strategy="no")
    trainer.train()
    rows = [{**row, "global_step": row["step"]} for row in trainer.state.log_history]
    assert rows[5]["loss"] == 0 and stopped_at(rows) == 8


@pytest.mark.slow
def test_lightning_is_stopped(tmp_path):
    trainer, module, *loaders = lightning_run(tmp_path)
    next(module.parameters()).register_hook(lambda gradient: gradient * (math.nan if trainer.global_step >= 2 else 1))
    trial = OneTrial(tmp_path / "trial")
    with trial.attempt_from():
        raytrack.integrations.lightning.fit(trainer, module, *loaders)
    assert stopped_at(trial.rows) in (3, 4)
