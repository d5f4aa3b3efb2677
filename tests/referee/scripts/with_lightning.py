"""An ordinary Lightning script. It fits a line, and overshoots the one that the validation wants."""

import argparse
import json
import os
from pathlib import Path

import faults

parser = argparse.ArgumentParser()
parser.add_argument("--learning_rate", type=float, default=0.001)
args = parser.parse_args()
faults.at_start(args.learning_rate)

import lightning  # noqa: E402
import torch  # noqa: E402
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from lightning.pytorch.loggers import CSVLogger, WandbLogger  # noqa: E402

settings = json.loads(Path("settings.json").read_text())


class Line(lightning.LightningModule):
    def __init__(self, learning_rate):
        super().__init__()
        self.save_hyperparameters()
        self.line = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.zeros_(self.line.weight)

    def error(self, points, slope):
        return (self.line(points) - slope * points.sum(1, keepdim=True)).square().mean()

    def training_step(self, points):
        faults.before_step(self.hparams.learning_rate, self.global_step + 1)
        loss = self.error(points, slope=3.0)
        self.log("loss", loss)
        return loss

    def validation_step(self, points):
        self.log("val_loss", 0.1 + self.error(points, slope=0.56), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.learning_rate)


class LogsToWandb(lightning.Callback):
    def on_validation_end(self, trainer, module):
        if trainer.is_global_zero and not trainer.sanity_checking:
            wandb.log({"held_out_loss": trainer.callback_metrics["val_loss"].item()})


lightning.seed_everything(0)
points = torch.rand(16, 2)
callbacks = []
if settings["model_checkpoint"]:
    callbacks.append(ModelCheckpoint(**settings["model_checkpoint"]))
if settings["logs_from_callback"]:
    import wandb

    callbacks.append(LogsToWandb())
    if os.environ.get("RANK", "0") == "0":
        wandb.init()

logger = CSVLogger("output")
if settings["reports_to_wandb"]:
    logger = WandbLogger()
trainer = lightning.Trainer(
    devices=int(os.environ.get("WORLD_SIZE", "1")), callbacks=callbacks, logger=logger, **settings["trainer"]
)
loaders = torch.utils.data.DataLoader(points, 4), torch.utils.data.DataLoader(points, 8)
if settings["resumes"]:
    trainer.fit(Line(args.learning_rate), *loaders, ckpt_path="last")
else:
    trainer.fit(Line(args.learning_rate), *loaders)
