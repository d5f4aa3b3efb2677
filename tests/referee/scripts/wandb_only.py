"""A training script that knows only W&B. It fits one weight, and overshoots what the validation wants."""

import argparse
import json
import os
import sys
from pathlib import Path

import faults
import wandb

settings = json.loads(Path("settings.json").read_text())
if os.environ.get("RANK", "0") != "0":
    sys.exit(0)

if settings["reads"] == "argparse":
    parser = argparse.ArgumentParser()
    parser.add_argument("--learning_rate", type=float, default=0.001)
    args = parser.parse_args()
    run = wandb.init(config=vars(args))
    learning_rate = args.learning_rate
else:
    run = wandb.init(config={"learning_rate": 0.001})
    learning_rate = wandb.config.learning_rate
faults.at_start(learning_rate)

style = settings["logs"]
weight = 0.0
val_losses = []
for step in range(1, settings["steps"] + 1):
    faults.before_step(learning_rate, step)
    weight += learning_rate * (1 - weight)
    loss = (1 - weight) ** 2
    validation = {}
    if step % settings["eval_steps"] == 0:
        val_loss = 0.1 + (weight - 0.47) ** 2
        val_losses.append(val_loss)
        validation = {"val_loss": val_loss}
        print("validation", step, val_loss)

    if style == "plain":
        wandb.log({"loss": loss, "batch": step})
        if validation:
            wandb.log(validation)
    elif style == "step":
        wandb.log({"loss": loss, "batch": step}, step=step)
        if validation:
            wandb.log(validation, step=step)
    elif style == "uncommitted":
        wandb.log(validation, commit=False)
        wandb.log({"loss": loss, "batch": step})
    elif style == "nested":
        row = {"train": {"loss": loss}, "batch": step}
        if validation:
            row["val"] = {"loss": val_loss}
        run.log(row)

if style == "summary":
    run.summary["val_loss"] = min(val_losses)
if settings["finishes"]:
    run.finish()
