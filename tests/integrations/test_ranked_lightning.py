"""Lightning in a sweep that ranks it: what is saved, where it starts from, and what the script finds afterwards."""

import os
import signal

import pytest
import torch
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

import raytrack
from raytrack.integrations.common.steps import CutShort
from raytrack.store.folder import Folder
from tests.command.trial import Trial
from tests.integrations.tiny import RankedTrial, lightning_run, weights

lightning = pytest.importorskip("lightning.pytorch")
fit = raytrack.integrations.lightning.fit
pytestmark = pytest.mark.filterwarnings("ignore")
SCORES = {2: 0.1, 4: 0.9, 6: 0.2, 8: 0.3, 9: 0.4}
EVERY_SECOND_STEP = {"val_check_interval": 4, "check_val_every_n_epoch": None}


def test_a_score_from_the_modules_last_hook_earns_a_save_and_the_last_step_is_validated(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrack.integrations.common.steps.active_wandb_run", lambda: "a run")
    trial = RankedTrial(tmp_path / "t1", "bleu", command=True)
    saver = lightning.callbacks.ModelCheckpoint(every_n_train_steps=100)
    trainer, module, *data = lightning_run(tmp_path, callbacks=[saver], num_sanity_val_steps=0, **EVERY_SECOND_STEP)
    type(module).on_validation_end = lambda self: trial.logged.update(bleu=SCORES[self.global_step])
    trial.run(fit, trainer, module, *data)
    assert {row["global_step"]: row["bleu"] for row in trial.rows if "bleu" in row} == SCORES
    assert list(trial.saves) == [2, 4, 9]
    assert trial.settings[0]["max_epochs"] == 3 and trial.settings[0]["optimizers.0.0.lr"] == 0.05


def test_the_script_finds_its_best_and_its_last_checkpoint_after_fit(tmp_path):
    saver = lightning.callbacks.ModelCheckpoint(monitor="val/loss", mode="max", save_last=True)
    trainer, module, data, held_out = lightning_run(tmp_path / "output", callbacks=[saver])
    trial = RankedTrial(tmp_path / "t1", "val/loss", "max", command=True)
    trial.run(fit, trainer, module, data, held_out, ckpt_path="last")
    losses = [row["val/loss"] for row in trial.rows if "val/loss" in row]
    assert max(losses) != losses[-1] and trainer.default_root_dir == str(tmp_path / "output/t1")
    for name, loss in (("best", max(losses)), ("last", losses[-1])):
        assert trainer.validate(module, held_out, name, verbose=False, weights_only=False) == [{"val/loss": loss}]


def test_a_checkpoint_in_other_storage_is_downloaded_when_the_script_asks_for_it(tmp_path):
    trainer, module, data, held_out = lightning_run(tmp_path / "output", max_epochs=1)
    trial = RankedTrial(tmp_path / "trial", "val/loss", "min")
    trial.folder = Folder(SubTreeFileSystem(str(tmp_path), LocalFileSystem()), "trial")
    trial.run(fit, trainer, module, data, held_out)
    assert not trainer.checkpoint_callback.best_model_path
    [scores] = trainer.validate(module, held_out, "best", verbose=False, weights_only=False)
    assert scores["val/loss"] == trial.rows[-1]["val/loss"]


def test_a_trial_that_starts_from_the_scripts_checkpoint_has_its_own_rate_and_schedule(tmp_path):
    base, module, *data = lightning_run(tmp_path, max_epochs=1)
    base.fit(module, *data)
    base.save_checkpoint(tmp_path / "base.ckpt")
    trainer, module, *data = lightning_run(tmp_path, max_epochs=2)
    optimizer = torch.optim.Adam(module.parameters(), 0.4)
    module.configure_optimizers = lambda: ([optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)])
    trial = RankedTrial(tmp_path / "trial", "val/loss", "min")
    trial.run(fit, trainer, module, *data, ckpt_path=tmp_path / "base.ckpt", weights_only=False)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.4 * 0.5 * 0.1)


@pytest.mark.parametrize(("how", "step"), [("SIGTERM", 1), ("SIGTERM", 2), ("SIGTERM", 3), ("should_stop", 1)])
def test_a_trainer_that_a_signal_stops_fails_and_resumes_with_every_validation(tmp_path, how, step):
    def interrupt(trainer, *_):
        if trainer.global_step == step and how == "SIGTERM":
            os.kill(os.getpid(), signal.SIGTERM)
        elif trainer.global_step == step:
            trial.signalled = trainer.should_stop = True

    trial = RankedTrial(tmp_path / "t1", None, command=True)
    bare = lightning_run(tmp_path, **EVERY_SECOND_STEP)
    fit(*bare)
    callbacks = [lightning.callbacks.LambdaCallback(on_train_batch_end=interrupt)]
    with pytest.raises(CutShort):
        trial.run(fit, *lightning_run(tmp_path, callbacks=callbacks, num_sanity_val_steps=0, **EVERY_SECOND_STEP))
    validated = trial.steps_with("val/loss")
    assert list(trial.saves)[-1] == step
    trial.signalled, resumed = False, lightning_run(tmp_path, **EVERY_SECOND_STEP)
    trial.run(fit, *resumed, start=step)
    assert {*validated, *trial.steps_with("val/loss")} >= {2, 4, 6, 8}
    assert weights(resumed[1]) == weights(bare[1])


def test_a_wrong_metric_is_refused_at_the_first_validation(tmp_path):
    trial = RankedTrial(tmp_path / "t1", "val_acc", command=True)
    with pytest.raises(ValueError, match=r"'val_acc'.*'val/loss'"):
        trial.run(fit, *lightning_run(tmp_path))
    assert len(trial.rows) == 2


def test_each_trial_has_its_own_logs_and_may_save_its_config_again(tmp_path):
    class Parser:
        def save(self, config, path, **options):
            open(path, "w").close()

    from lightning.pytorch.cli import SaveConfigCallback

    for name in ("t1", "t2", "t2"):
        logger = lightning.loggers.CSVLogger(tmp_path / "logs", version=0)
        run = lightning_run(tmp_path, logger=logger, callbacks=[SaveConfigCallback(Parser(), None)], max_steps=1)
        RankedTrial(tmp_path / name, None, command=True).run(fit, *run)
    assert sorted(path.parts[-4] for path in (tmp_path / "logs").rglob("config.yaml")) == ["t1", "t2"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", "ddp_spawn"])
def test_a_trainer_with_two_devices_starts_its_own_processes(tmp_path, local_only, strategy):
    script = f"""
        from tests.integrations import tiny
        trainer, module, *loaders = tiny.lightning_run("output", max_steps=4, devices=2, strategy="{strategy}")
        trainer.fit(module, *loaders)
        trainer.validate(module, loaders[1], ckpt_path="best", weights_only=False)
    """
    trial = Trial(tmp_path)
    assert [row["global_step"] for row in trial.run(script, trainer="lightning")] == [1, 2, 3, 4]
    assert len(torch.load(tmp_path / "trial" / trial.latest / "raytrack.pt", weights_only=False)) == 2
