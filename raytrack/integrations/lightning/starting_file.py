"""The checkpoint that a Lightning trainer starts from, and what ``LightningReporting`` checks and mends after the load.

That is the trial's own latest checkpoint. Until the trial has one, it is the base that the script names, if any.
"""

import os
from contextlib import ExitStack
from typing import Any

from raytrack import session
from raytrack.integrations.common import resuming
from raytrack.integrations.common.classes import comes_from, is_a
from raytrack.integrations.common.surroundings import announce_set_aside
from raytrack.integrations.lightning.best_file import FILE
from raytrack.integrations.lightning.fit_loop import LoopPlace
from raytrack.state import hyperparameters
from raytrack.state.fingerprints import left_out
from raytrack.state.objects import parameters


class StartingFile:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._download = ExitStack()
        self._saved: resuming.Saved | None = None  # Of the trial's own checkpoint. An older one lacks it.
        self._is_base = False
        self._configured: resuming.Configured | None = None  # For a start from the script's base.

    def choose(self, ckpt_path: object) -> dict[str, Any]:
        """Return the options of ``Trainer.fit`` that replace the script's. It downloads the trial's checkpoint."""
        checkpoint = session.get_checkpoint()
        if checkpoint:
            folder = self._download.enter_context(checkpoint.as_directory())
            if resuming.Saved.is_in(folder):
                self._saved = resuming.Saved(folder, self._trainer.global_rank, checkpoint.path)
            # The trial wrote it, with whatever hyperparameters it has.
            return {"ckpt_path": os.path.join(folder, FILE), "weights_only": False}
        if ckpt_path in ("last", "best", "hpc"):
            announce_set_aside(f'ckpt_path="{ckpt_path}"', "each trial resumes from its own checkpoints")
            return {"ckpt_path": None}
        self._is_base = bool(ckpt_path)
        return {}

    def release_download(self) -> None:
        self._download.close()

    def set_up(self, set_up: Any, trainer: Any) -> None:
        """Note the config's settings as the strategy makes the optimizers, before those are loaded."""
        set_up(trainer)
        for optimizer in _optimizers(trainer):
            hyperparameters.note(optimizer)
        if self._saved:
            self._saved.keep_precision(owners_of(trainer))
        if self._is_base:
            self._configured = resuming.Configured(_schedulers(trainer))

    def takes_epoch_from_its_start(self) -> bool:
        """Whether the resume finds its place by fetching the epoch's batches again, as its loaders have no state."""
        return self._saved is not None and self._saved.of_rank["place"]["loaders"] is None

    def restore_config_over_base(self) -> None:
        if self._configured:
            self._configured.restore(_optimizers(self._trainer))

    def check_resume(self) -> None:
        """Check that what was loaded is what was saved, and follow a config that has changed since."""
        if self._saved:
            self._saved.check(owners_of(self._trainer))
            self._saved.follow_config(owners_of(self._trainer), _schedulers(self._trainer))

    def restore_place(self, place: LoopPlace, resumed: dict[str, Any]) -> None:
        """Go back to the saved place in the data. ``resumed`` is raytrack's entry in Lightning's checkpoint."""
        trainer = self._trainer
        if self._saved:
            place.set(self._saved.of_rank["place"], same_workers=self._saved.world == trainer.world_size)
        elif resumed.get("random"):  # Version 0.1 kept only this.
            by_rank = resumed["random"]
            place.set({"random": by_rank[trainer.global_rank % len(by_rank)]}, same_workers=False)


def _schedulers(trainer: Any) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]


def owners_of(trainer: Any) -> dict[str, Any]:
    """Return by name what a checkpoint has a fingerprint of."""
    owners = {"model": trainer.lightning_module}
    for index, optimizer in enumerate(_optimizers(trainer)):
        owners[f"optimizers.{index}"] = optimizer
    return owners


def _optimizers(trainer: Any) -> list[Any]:
    """List the trainer's optimizers, without DeepSpeed's wrappers around them."""
    optimizers = []
    for optimizer in trainer.optimizers:
        if comes_from(optimizer, "deepspeed."):
            optimizer = getattr(optimizer, "optimizer", optimizer)
        optimizers.append(optimizer)
    return optimizers


def unsaved_parameters(trainer: Any) -> list[str]:
    """Name the trained parameters that a checkpoint would lack."""
    module = trainer.lightning_module
    has_both_hooks = _overrides(module, "on_save_checkpoint") and _overrides(module, "on_load_checkpoint")
    if has_both_hooks or not _saves_plain_state_dict(trainer.strategy):
        return []  # They may be kept anywhere. The check after a load still holds.
    weights = _saved_weights(trainer)
    stepped: set[int] = set()
    for optimizer in trainer.optimizers:
        stepped.update(map(id, parameters(optimizer)))
    names = [name for name in left_out(module, weights.values()) if id(module.get_parameter(name)) in stepped]
    return names + resuming.outside(module, trainer.optimizers)


def _saved_weights(trainer: Any) -> Any:
    if _overrides(trainer.lightning_module, "on_save_checkpoint"):
        return trainer._checkpoint_connector.dump_checkpoint()["state_dict"]
    return trainer.lightning_module.state_dict()


def _overrides(module: object, hook: str) -> bool:
    return not getattr(type(module), hook).__module__.endswith(".core.hooks")


def _saves_plain_state_dict(strategy: object) -> bool:
    if is_a(strategy, "DeepSpeedStrategy"):
        return False
    return is_a(strategy, "SingleDeviceStrategy") or is_a(strategy, "DDPStrategy")
