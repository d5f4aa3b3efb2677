import pytest

import raytrack
from tests.integrations.tiny import OneTrial, lightning_run, weights

lightning = pytest.importorskip("lightning")
fit = raytrack.integrations.lightning.fit
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("options", "scored"),
    [
        ({"plateau": True}, [3, 6, 9]),
        pytest.param({"val_check_interval": 4}, [2, 5, 8], marks=pytest.mark.slow),
        pytest.param({"limit_val_batches": 0}, [], marks=pytest.mark.slow),
        ({"package": "pytorch_lightning", "max_steps": 7, "check_val_every_n_epoch": 2}, [6]),
    ],
)
def test_a_row_a_step_and_the_same_weights_from_every_step(tmp_path, options, scored):
    trainer, bare, *data = lightning_run(tmp_path / "bare", **options)
    fit(trainer, bare, *data)
    trial, last = OneTrial(tmp_path / "trial"), trainer.global_step
    for start in (None, *range(1, last + 1)):
        trainer, module, *data = lightning_run(tmp_path / "output", **options)
        with trial.attempt_from(start):
            fit(trainer, module, *data, save_every=0)
        assert weights(module) == weights(bare), start
        assert trial.steps_with("loss") == trial.steps_with("global_step") == list(range((start or 0) + 1, last + 1))
        later = [step for step in scored if step > (start or 0)]
        assert trial.steps_with("val/loss") == trial.steps_with("timing/evaluate/mean") == later
    assert not [path for path in (tmp_path / "output").rglob("*") if path.is_file()]


def test_model_checkpoints_period_holds_and_the_plan_adds_validations(tmp_path):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=4)
    trainer, module, *data = lightning_run(tmp_path / "output", callbacks=[saver], check_val_every_n_epoch=2)
    trial = OneTrial(tmp_path / "trial", {"metric": "val/loss", "at": (2, 9)})
    with trial.attempt_from():
        fit(trainer, module, *data)
    assert (list(trial.saves), trial.steps_with("val/loss")) == ([2, 4, 6, 8, 9], [2, 6, 9])
    assert saver in trainer.callbacks and trial.rows[4]["time/remaining_estimate"] > 0


def test_each_validation_is_saved_by_default(tmp_path):
    trial = OneTrial(tmp_path / "trial")
    with trial.attempt_from():
        fit(*lightning_run(tmp_path, val_check_interval=4))
    assert list(trial.saves) == [2, 5, 8, 9]


def test_rays_own_callback_beside_it_is_refused(tmp_path):
    from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback

    with OneTrial(tmp_path).attempt_from(), pytest.raises(ValueError, match="remove TuneReportCheckpointCallback"):
        fit(*lightning_run(tmp_path, callbacks=[TuneReportCheckpointCallback()]))


def test_a_validation_between_steps_is_saved_with_the_weights_that_it_scored(tmp_path):
    trial = OneTrial(tmp_path / "trial")
    trainer, module, data, held_out = lightning_run(tmp_path, accumulate_grad_batches=4, val_check_interval=5)
    with trial.attempt_from():
        fit(trainer, module, data, held_out)
    scored = {row["global_step"]: row["val/loss"] for row in trial.rows if "val/loss" in row}
    assert (list(scored), list(trial.saves)) == ([1, 3, 5], [1, 3, 5, 6])
    for step, loss in scored.items():
        path = f"{trial.saves[step]}/checkpoint.ckpt"
        assert trainer.validate(module, held_out, path, verbose=False, weights_only=False) == [{"val/loss": loss}]


def test_a_trainer_that_stopped_early_stays_stopped_and_may_validate_by_the_clock(tmp_path):
    trial = OneTrial(tmp_path / "trial", {"metric": "val/loss", "at": (1, 2, 9)})
    for start in (None, 2):
        stopper = lightning.pytorch.callbacks.EarlyStopping(
            "val/loss", min_delta=9, patience=1, check_on_train_epoch_end=False
        )
        trainer, *others = lightning_run(tmp_path, callbacks=[stopper], val_check_interval={"hours": 1})
        with trial.attempt_from(start):
            fit(trainer, *others)
        assert (trainer.global_step, list(trial.saves)) == (2, [1, 2])


def test_a_trainer_with_its_default_progress_bar_resumes(tmp_path):
    trial = OneTrial(tmp_path / "trial")
    for start in (None, 2, 3):
        with trial.attempt_from(start):
            fit(*lightning_run(tmp_path, enable_progress_bar=True, max_epochs=2), save_every=0)
        assert trial.steps_with("loss") == list(range((start or 0) + 1, 7))
