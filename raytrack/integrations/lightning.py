"""``fit`` for Lightning's ``Trainer``, of the package ``lightning`` or ``pytorch_lightning``."""

import os
import time
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from raytrack import session
from raytrack._log import logger
from raytrack.integrations import _resume
from raytrack.integrations._fit_loop import LoopPlace, randomness_of
from raytrack.integrations._steps import (
    DATA,
    Steps,
    active_wandb_run,
    from_all_ranks,
    in_ray,
    refuse_other_reporters,
    require,
)
from raytrack.integrations._wrapping import wrap
from raytrack.state import hyperparameters
from raytrack.state.fingerprints import left_out
from raytrack.state.objects import parameters
from raytrack.timing.timings import EVALUATE

__all__ = ["fit"]

_FILE = "checkpoint.ckpt"
_OURS = "raytrack"
_VALIDATE_NOW = {"val_check_batch": 1, "check_val_every_n_epoch": 1, "_val_check_time_interval": None}


def fit(trainer: Any, module: Any, *arguments: Any, save_every: float | str | None = None, **options: Any) -> None:
    """In place of ``trainer.fit(module, ...)``: it resumes, reports each optimizer step, and saves for the sweep.

    Outside Ray it only trains, to the same weights.

    It takes the place of ``ModelCheckpoint``, and keeps its periods. Without one, it saves after each validation, or
    each epoch if there are none. The file is ``checkpoint.ckpt``. Find the best with ``Experiment.best``, not with
    ``ckpt_path="best"``.

    A validation between two optimizer steps belongs to the earlier one. What a callback changes after the last save, as
    ``StochasticWeightAveraging`` does, is in no checkpoint. To draw the rollouts that the scheduler asks for, call
    ``session.validation_rollouts(self.global_step, usual, every=1)`` in the module.

    A resume in the middle of an epoch is exact if the script sets its seed, so Lightning's warning about it can be
    ignored. Under ``as_trainable`` with several workers, give the trainer ``strategy=RayDDPStrategy()`` and
    ``plugins=[RayLightningEnvironment()]``.

    Args:
        trainer: A ``Trainer`` of ``lightning`` or ``pytorch_lightning``.
        module: The ``LightningModule``.
        save_every: Seconds, or ``"auto"``, as for ``session.should_save``. It adds to the saves after validations.
        arguments: For ``Trainer.fit``, such as the data loaders.
        options: For ``Trainer.fit``. A ``ckpt_path`` is used until the trial has a checkpoint of its own.
    """
    homes = [kind.__module__ for kind in type(trainer).__mro__ if kind.__module__.endswith(".trainer.trainer")]
    if not homes or "lightning" not in homes[-1]:
        raise TypeError(f"trainer must be Lightning's Trainer, got a {type(trainer).__name__}")
    if not in_ray(save_every):
        with ExitStack() as undo:
            wrap(undo, trainer.fit_loop.epoch_loop.val_loop, "run", randomness_of(trainer).left_alone)
            trainer.fit(module, *arguments, **options)
        return
    package = homes[-1].removesuffix(".trainer.trainer")
    require(trainer.fit_loop, ["_data_fetcher", "on_iteration_done"], package.partition(".")[0], "2.6")
    refuse_other_reporters(trainer.callbacks)
    if torch.distributed.is_torchelastic_launched() and hasattr(trainer.strategy, "setup_distributed"):
        trainer.strategy.setup_distributed()  # Lightning would only inside its ``fit``, and the ranks meet before.
    if (ranks := len(from_all_ranks(None))) != trainer.world_size:
        raise ValueError(
            f"the trial has {ranks} workers, and the trainer {trainer.world_size} processes. Under as_trainable, give "
            'it devices="auto", strategy=RayDDPStrategy() and plugins=[RayLightningEnvironment()]. Start a command '
            "with torchrun."
        )
    callbacks = import_module(f"{package}.callbacks")
    savers = [one for one in trainer.callbacks if isinstance(one, callbacks.ModelCheckpoint)]
    if savers and trainer.is_global_zero:
        logger.info("The sweep saves and keeps this trial's checkpoints, in place of ModelCheckpoint.")
    with ExitStack() as undo:
        download = undo.enter_context(ExitStack())
        # As a Checkpoint it comes last, after all that could change what it saves.
        reporting = type("Reporting", (_Reporting, callbacks.Checkpoint), {})(trainer, save_every, savers, download)
        reporting.attach(trainer, undo)
        undo.callback(setattr, trainer, "callbacks", trainer.callbacks)
        trainer.callbacks = [*(one for one in trainer.callbacks if one not in savers), reporting]
        if checkpoint := session.get_checkpoint():
            folder = download.enter_context(checkpoint.as_directory())
            if _resume.Saved.is_in(folder):
                reporting.saved = _resume.Saved(folder, trainer.global_rank, checkpoint.path)
            options["ckpt_path"] = os.path.join(folder, _FILE)
            options["weights_only"] = False  # The trial wrote it, with whatever hyperparameters it has.
        trainer.fit(module, *arguments, **options)


class _Reporting:
    """Saves after each validation, or each epoch if there are none, and at the periods of the ``savers``."""

    def __init__(self, trainer: Any, save_every: float | str | None, savers: list[Any], download: ExitStack) -> None:
        self._steps, self._download = Steps(save_every), download
        self._folder = self._steps.own_folder(trainer.default_root_dir)
        states = [vars(one) for one in savers]  # ModelCheckpoint shows only its period in epochs.
        self._every_steps = [one["_every_n_train_steps"] for one in states if one.get("_every_n_train_steps")]
        self._every_seconds = [one["_train_time_interval"] for one in states if one.get("_train_time_interval")]
        self._every_epochs = [one.every_n_epochs for one in savers if one.every_n_epochs] if savers else [1]
        self._at_epoch_end = any(one.get("_save_on_train_epoch_end") for one in states)
        self._saved_at = time.monotonic()
        self._saved_step: int | None = None
        self._last_step = 0
        self._save_owed = self._is_over = False
        self._seen: dict[str, Any] = {}
        self._usual_validation: dict[str, Any] = {}
        self._resumed: Any = None
        self.saved: _resume.Saved | None = None

    def attach(self, trainer: Any, undo: ExitStack) -> None:
        self._place = LoopPlace(trainer, undo)
        wrap(undo, trainer.strategy, "setup", self._set_up)
        wrap(undo, trainer.fit_loop, "on_run_start", partial(self._start, trainer))
        undo.push(partial(self._close_loggers, trainer))

    def _close_loggers(self, trainer: Any, error: Any, *_: Any) -> None:
        """Lightning closes all but W&B's."""
        if any(kind.__name__ == "WandbLogger" for one in trainer.loggers for kind in type(one).__mro__):
            self._steps.finish_at_end(active_wandb_run(), returns=error is None)

    def _set_up(self, set_up: Any, trainer: Any) -> None:
        set_up(trainer)
        for optimizer in trainer.optimizers:
            hyperparameters.note(optimizer)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._save_owed:  # Ours.
            checkpoint[_OURS] = {"metrics": self._seen, "stopped": trainer.should_stop}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if _OURS in checkpoint and session.get_checkpoint():
            self._resumed = checkpoint[_OURS]
            trainer.should_stop = self._resumed["stopped"]
            if self.saved and self.saved.own["place"]["loaders"] is None:  # The epoch is taken from its start.
                checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)

    def _start(self, trainer: Any, start: Any) -> None:
        """It follows every ``on_train_start``, the module's too."""
        start()
        self._download.close()
        self._last_step = trainer.global_step
        if names := _unsaved(trainer):
            raise _resume.unsaved_error(names, "Make them part of the module's state_dict.")
        if not trainer.enable_validation:
            self._steps.lacks_validation(("val",), "Give it validation data and a validation_step.")
        if self.saved:
            self.saved.check(_owners(trainer))
            self.saved.follow_config(_owners(trainer), [one.scheduler for one in trainer.lr_scheduler_configs])
        if self._resumed is not None:
            self._seen = self._resumed["metrics"]
            trainer.callback_metrics.update(self._seen)
            if self.saved:
                self._place.set(self.saved.own["place"], self.saved.world == trainer.world_size)
            elif ranks := self._resumed.get("random"):  # Version 0.1 kept only this.
                self._place.set({"random": ranks[trainer.global_rank % len(ranks)]}, same_workers=False)
        interval = (trainer.val_check_batch or np.inf) * (trainer.check_val_every_n_epoch or 1)
        period = interval // trainer.accumulate_grad_batches if trainer.enable_validation and interval < np.inf else 0
        self._steps.begin(trainer.estimated_stepping_batches, {EVALUATE: int(period)} if period else {})

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if self._resumed is not None:
            self._resumed = None
            trainer.fit_loop.on_iteration_done()  # Else Lightning skips this epoch's step of ReduceLROnPlateau.
        self._steps.report()
        self._steps.phase("train_step")

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        steps, step = self._steps, trainer.global_step
        self._note_logs(trainer)
        steps.phase(DATA)
        if step == self._last_step:
            return
        self._last_step = step
        steps.took(step)
        self._save_owed |= steps.should_save() or any(step % every == 0 for every in self._every_steps)
        self._save_owed |= step == trainer.max_steps or steps.is_last()
        if self._every_seconds:
            waited = time.monotonic() - self._saved_at
            self._save_owed |= from_all_ranks(waited >= min(self._every_seconds).total_seconds())[0]
        if trainer.enable_validation and steps.is_planned(has_own_period=True):
            self._usual_validation = {name: getattr(trainer, name) for name in _VALIDATE_NOW}
            vars(trainer).update(_VALIDATE_NOW)
        elif not trainer.is_last_batch:
            self._save(trainer)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        vars(trainer).update(self._usual_validation)
        self._usual_validation = {}
        if not trainer.sanity_checking:
            self._steps.phase(EVALUATE)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.sanity_checking:
            return
        steps = self._steps
        self._note_logs(trainer)
        steps.phase(DATA)
        if steps.step is None:  # Gradients are being accumulated, so these are still the last step's weights.
            steps.step = trainer.global_step
            self._save_owed |= self._saved_step != steps.step and self._epoch_is_due(trainer)
        else:  # A checkpoint of this step is made again, so that a resume neither repeats the validation nor skips it.
            self._save_owed |= bool(steps.folder) or self._epoch_is_due(trainer)
        if not trainer.is_last_batch:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._note_logs(trainer)
        self._save_owed |= (self._at_epoch_end or not trainer.enable_validation) and self._epoch_is_due(trainer)
        # Lightning ends an epoch that is cut short. Only a save from before that lets a longer run take up the rest.
        self._save_owed &= not self._is_over
        self._save(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._saved_step != trainer.global_step:
            self._steps.step, self._save_owed = trainer.global_step, True
        self._save(trainer)
        self._steps.report(final=True)

    def _epoch_is_due(self, trainer: Any) -> bool:
        return any((trainer.current_epoch + 1) % every == 0 for every in self._every_epochs)

    def _note_logs(self, trainer: Any) -> None:
        """Lightning keeps each metric until it is logged again, which would give every step the last validation."""
        metrics = dict(trainer.callback_metrics)
        old = {name: _identity(value) for name, value in self._seen.items()}
        self._steps.metrics |= {name: value for name, value in metrics.items() if _identity(value) != old.get(name)}
        self._steps.metrics["epoch"], self._seen = trainer.current_epoch, metrics

    def _save(self, trainer: Any) -> None:
        steps = self._steps
        if self._save_owed and steps.step is not None:  # Else gradients are still being accumulated.
            steps.phase("save")
            steps.folder = self._folder
            trainer.save_checkpoint(os.path.join(self._folder, _FILE), weights_only=False)
            if any(kind.__name__ == "AsyncCheckpointIO" for kind in type(trainer.strategy.checkpoint_io).__mro__):
                trainer.strategy.checkpoint_io.teardown()  # Its one way to wait. It starts again at the next save.
            _resume.write(self._folder, trainer.global_rank, _owners(trainer), place=self._place.get())
            self._save_owed, self._saved_at, self._saved_step = False, time.monotonic(), steps.step
            self._is_over = steps.step == trainer.max_steps or steps.is_last()
            trainer.should_stop |= steps.is_last()  # Not in the checkpoint, as max_t may be raised.
            steps.phase(DATA)


def _identity(value: Any) -> int:
    """Lightning hands out a new view of an old metric's tensor."""
    return int(value.data_ptr()) if isinstance(value, torch.Tensor) else id(value)


def _owners(trainer: Any) -> dict[str, Any]:
    """DeepSpeed keeps an optimizer's state in flat pieces of its own."""
    optimizers = [one for one in trainer.optimizers if not type(one).__module__.startswith("deepspeed")]
    return {"model": trainer.lightning_module, **{f"optimizers.{at}": one for at, one in enumerate(optimizers)}}


def _unsaved(trainer: Any) -> list[str]:
    """The trained parameters that a checkpoint would lack."""
    module, hooks = trainer.lightning_module, type(trainer.lightning_module)
    saves, loads = (
        not getattr(hooks, f"on_{one}_checkpoint").__module__.endswith(".core.hooks") for one in ("save", "load")
    )
    kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    if (saves and loads) or "DeepSpeedStrategy" in kinds or not kinds & {"SingleDeviceStrategy", "DDPStrategy"}:
        return []  # They may be kept anywhere. The check after a load still holds.
    weights = trainer._checkpoint_connector.dump_checkpoint()["state_dict"] if saves else module.state_dict()
    stepped = {id(one) for optimizer in trainer.optimizers for one in parameters(optimizer)}
    names = [name for name in left_out(module, weights.values()) if id(module.get_parameter(name)) in stepped]
    return names + _resume.outside(module, trainer.optimizers)
