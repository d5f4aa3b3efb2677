import pytest

import raytrack
from tests.integrations.tiny import OneTrial, supervised, weights

pytest.importorskip("accelerate")
fit = raytrack.integrations.transformers.fit
STEPS = {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 2}
EPOCHS = {"eval_strategy": "epoch", "save_strategy": "epoch"}


@pytest.mark.parametrize(
    ("options", "scored", "saved"),
    [(STEPS, [4, 8], [2, 4, 6, 8]), pytest.param(EPOCHS, [3, 6, 8], [3, 6, 8], marks=pytest.mark.slow)],
)
def test_a_row_a_step_and_the_same_weights_from_every_checkpoint(tmp_path, options, scored, saved):
    options = {"eval_on_start": True, "save_total_limit": 1, "metric_for_best_model": "loss", **options}
    bare, trial = supervised(tmp_path / "bare", **options), OneTrial(tmp_path / "trial")
    assert fit(bare).global_step == 8 and [one.name for one in (tmp_path / "bare").iterdir()] == ["checkpoint-8"]
    for start in (None, *saved):
        trainer = supervised(tmp_path / "output", **options)
        with trial.attempt_from(start):
            assert fit(trainer).global_step == 8
        assert weights(trainer.model) == weights(bare.model)
        assert trial.steps_with("global_step") == list(range(start + 1 if start else 0, 9))
        if start is None:
            assert (trial.steps_with("eval_loss"), list(trial.saves)) == ([0, *scored], saved)
            assert trial.steps_with("timing/evaluate/mean") == [0, *scored]
            assert trial.steps_with("timing/save/mean") == saved
            assert trial.steps_with("loss") == trial.steps_with("timing/optimizer/mean") == list(range(1, 9))
            assert trial.rows[4]["time/remaining_estimate"] > trial.rows[8]["time/remaining_estimate"] == 0
    assert not [path for path in (tmp_path / "output").rglob("*") if path.is_file()]
    assert trainer.args.output_dir == str(tmp_path / "output")


def test_the_plan_adds_evaluations_with_their_saves(tmp_path):
    trial = OneTrial(tmp_path / "trial", {"metric": "eval_loss", "every": 5, "at": (2, 8)})
    with trial.attempt_from():
        fit(supervised(tmp_path, save_strategy="no"))
    assert (trial.steps_with("eval_loss"), list(trial.saves)) == ([2, 5, 8], [2, 5, 8])


def test_a_version_without_a_hook_is_named(tmp_path, monkeypatch):
    trainer = supervised(tmp_path)
    monkeypatch.delattr("transformers.TrainerCallback.on_pre_optimizer_step")
    with OneTrial(tmp_path).attempt_from(), pytest.raises(RuntimeError, match=r"on_pre_optimizer_step.*tested with"):
        fit(trainer)


@pytest.mark.slow
def test_early_stopping_ends_with_a_checkpoint_and_at_the_same_step_after_a_resume(tmp_path):
    from transformers import EarlyStoppingCallback

    trial = OneTrial(tmp_path / "trial")
    for start in (None, 4, 6):
        trainer = supervised(tmp_path, eval_strategy="steps", eval_steps=2, save_steps=4, metric_for_best_model="loss")
        trainer.add_callback(EarlyStoppingCallback(2, 100))
        with trial.attempt_from(start):
            result = fit(trainer)
        assert (result.global_step, list(trial.saves)) == (6, [2, 4, 6]) and "train_loss" in result.metrics


def test_a_trainer_that_had_chosen_to_stop_trains_no_further_after_a_resume(tmp_path):
    from transformers import TrainerCallback

    class StopAtTwo(TrainerCallback):
        def on_step_end(self, args, state, control, **objects):
            control.should_training_stop = state.global_step == 2

    trial = OneTrial(tmp_path / "trial")
    for start in (None, 2):
        trainer = supervised(tmp_path)
        trainer.add_callback(StopAtTwo)
        with trial.attempt_from(start):
            assert fit(trainer).global_step == 2
