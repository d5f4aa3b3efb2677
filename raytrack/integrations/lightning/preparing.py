"""Prepare a Lightning trainer to be a trial: start its processes, and give it folders of its own."""

import os
from typing import Any

import torch

from raytrack.inside import placement
from raytrack.integrations.common.classes import is_a
from raytrack.integrations.common.steps import Steps
from raytrack.integrations.common.surroundings import announce_set_aside, from_all_ranks, is_command
from raytrack.session import loop


def start_processes(trainer: Any) -> None:
    """Make the process group now. Lightning would only inside its ``fit``, and the ranks must meet before."""
    strategy = trainer.strategy
    if hasattr(strategy, "setup_distributed"):
        if torch.distributed.is_torchelastic_launched():
            strategy.setup_distributed()
        elif is_command() and trainer.world_size > 1 and not torch.distributed.is_initialized():
            _launch(trainer)
    ranks = len(from_all_ranks(None))
    if ranks == trainer.world_size:
        return
    advice = 'Under as_trainable, give it devices="auto", strategy=RayDDPStrategy() and '
    advice += "plugins=[RayLightningEnvironment()]."
    if is_command():
        advice = "Give the trainer as many devices as the command starts processes."
    loop.current().refuse(f"the trial has {ranks} workers, and the trainer {trainer.world_size} processes. {advice}")


def _launch(trainer: Any) -> None:
    """Have Lightning run the script again for each further device. Those processes come here too, and start none."""
    strategy = trainer.strategy
    if trainer.num_nodes > placement.current().nodes:
        loop.current().refuse(
            f"the trainer has num_nodes={trainer.num_nodes}, but a trial runs on one node. "
            f"Give --nodes {trainer.num_nodes}."
        )
    spawns = getattr(strategy, "_start_method", "popen") != "popen"
    if spawns:
        strategy._start_method = "popen"
        strategy._configure_launcher()
    strategy.launcher.launch(strategy.setup_distributed, trainer=trainer)
    if spawns:
        announce_set_aside("The strategy's way to spawn or fork", "each process must run the script, as with ddp")


def separate_folders(trainer: Any, steps: Steps) -> None:
    """Give a command's trial its own root folder and logs, also for what the script does after ``fit``."""
    trainer._default_root_dir = steps.trial_folder(trainer._default_root_dir)
    for logger in trainer.loggers:
        for name in ("_save_dir", "_root_dir"):
            if vars(logger).get(name):
                setattr(logger, name, steps.trial_folder(os.fspath(getattr(logger, name))))
    for callback in trainer.callbacks:
        if is_a(callback, "SaveConfigCallback"):
            callback.overwrite = True  # LightningCLI's config.yaml is there already when the trial is retried.
