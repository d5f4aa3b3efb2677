import pytest

import raytrack
from raytrack import TrackingCallback
from tests.loops import KillDriver, first_time, keeping, logged_steps, run_until_killed, sweep


@pytest.mark.slow
def test_a_metric_beside_its_own_prefix_through_a_failure_and_a_restore(tmp_path, cluster):
    pytest.importorskip("lightning")

    def train(config):
        import lightning
        import torch
        from ray import tune
        from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(()))

            def training_step(self, batch):
                if self.current_epoch == 2 and first_time(tmp_path / "failed"):
                    raise RuntimeError("preempted")
                return self.weight**2

            def validation_step(self, batch):
                self.log_dict(
                    {"val/loss": abs(self.current_epoch - 3.0), "val/loss/ema": abs(self.current_epoch - 1.0)}
                )

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        checkpoint, data = tune.get_checkpoint(), torch.utils.data.DataLoader(torch.ones(1))
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(
            max_epochs=6, callbacks=[TuneReportCheckpointCallback()], accelerator="cpu", **quiet
        )
        trainer.fit(Model(), data, data, ckpt_path=checkpoint and f"{checkpoint.path}/checkpoint")

    def run():
        callbacks = [TrackingCallback(), KillDriver(tmp_path / "killed", 0, 4)]
        keep = keeping(1, "val/loss/ema", checkpoint_score_order="min")
        return sweep(train, tmp_path, 1, callbacks, checkpoint_config=keep, max_failures=1, resume="AUTO")

    run_until_killed(run)
    analysis = run()
    last, experiment = analysis.trials[0].last_result, raytrack.load(analysis)
    assert (last["val/loss"], last["val/loss/ema"]) == (2, 4) and "val" not in last
    assert [one.score("val/loss/ema") for one in experiment.checkpoints()] == [0, 4]
    assert logged_steps(analysis.trials[0]) == experiment.history()["training_iteration"].to_pylist()
